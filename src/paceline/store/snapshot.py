"""A zip of the user's code: the record of what a run was started with."""

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from pathspec import GitIgnoreSpec

from paceline.errors import UsageError
from paceline.store.folder import Folder
from paceline.store.used_data import INCOMPLETE, RECEIPT

MAX_BYTES = 128 * 2**20
MAX_FILES = 50_000

_ALWAYS_LEFT_OUT = GitIgnoreSpec.from_lines(
    [
        *(".git", ".hg/", ".svn/", ".detignore", ".idea/", ".vscode/", ".DS_Store"),
        *("__pycache__/", "*.py[co]", ".mypy_cache/", ".ruff_cache/", ".pytest_cache/"),
        *(".ipynb_checkpoints/", "node_modules/", "*.tfevents.*", "/shared_fs"),
        # These commonly hold credentials.
        *(".env", ".env.*", ".netrc", ".aws/", ".ssh/", ".kube/"),
        *(".terraform/", "*.tfstate", "*.tfstate.*", "*.tfvars"),
    ]
)

_Rules = list[tuple[Path, GitIgnoreSpec]]


def select_files(root: Path, leave_out: Collection[Path] = ()) -> list[Path]:
    """The files under `root` that no ignore file excludes. Stops as soon as a limit is passed."""
    files: list[Path] = []
    sizes: Counter[str] = Counter()
    total = 0
    detignore = _rules_in(root, ".detignore")
    for path in _walk(root, root, _inherited_rules(root), detignore, leave_out):
        size = path.stat().st_size
        files.append(path)
        sizes[path.relative_to(root).parts[0]] += size
        total += size
        if total > MAX_BYTES or len(files) > MAX_FILES:
            largest = ", ".join(f"{n} ({s / 2**20:.0f} MiB)" for n, s in sizes.most_common(3))
            raise UsageError(
                f"{root} holds more than {MAX_BYTES // 2**20} MiB or {MAX_FILES:,} files, the "
                f"limit for a snapshot of the code. Largest so far: {largest}. List what is not "
                f"code in {root / '.detignore'} or .gitignore; a local run still sees those files."
            )
    return files


def pack(files: Mapping[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(
        buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, path in files.items():
            # Another process may remove a file meanwhile, and zip has no way to spell some names.
            with contextlib.suppress(FileNotFoundError, UnicodeEncodeError):
                archive.write(path, name)
    return buffer.getvalue()


def save(code: Folder, launch: int, snapshot: bytes) -> None:
    code.write(f"{launch:06d}.zip", snapshot)


def changes_since_saved(code: Folder, present: Mapping[str, Path], new: str = ".py") -> list[str]:
    """Files that differ from the newest snapshot. New ones count if their names end in `new`."""
    names = code.names()
    if not names:
        return []
    with zipfile.ZipFile(io.BytesIO(code.read(names[-1]) or b"")) as archive:
        saved = {entry.filename: entry.CRC for entry in archive.infolist()}
    changed = [
        name
        for name, checksum in saved.items()
        if name not in present or zlib.crc32(present[name].read_bytes()) != checksum
    ]
    return sorted(changed + [n for n in present if n not in saved and n.endswith(new)])


def _walk(
    root: Path, folder: Path, gitignores: _Rules, detignore: _Rules, leave_out: Collection[Path]
) -> Iterator[Path]:
    gitignores = [*gitignores, *_rules_in(folder, ".gitignore")]
    rules = [*gitignores, *detignore, (root, _ALWAYS_LEFT_OUT)]
    is_copy = folder != root and any((folder / sign).exists() for sign in (RECEIPT, INCOMPLETE))
    for path in sorted(filter(_is_python, folder.iterdir()) if is_copy else folder.iterdir()):
        is_left_out = any(_is_or_copies(path, other) for other in leave_out)
        if is_left_out or not os.access(path, os.R_OK) or _is_ignored(path, rules):
            continue
        if path.is_file() and not _holds_kubernetes_secret(path):
            yield path
        elif path.is_dir() and not path.is_symlink() and not _is_environment(path):
            yield from _walk(root, path, gitignores, detignore, leave_out)


def _is_or_copies(path: Path, other: Path) -> bool:
    """As `job.yaml~`, `.job.yaml.swp` and `Copy of job.yaml` do, and `my_job.yaml` does not."""
    if not other.suffix or path.parent != other.parent:
        return path == other
    return bool(re.search(rf"(^[.#~_]*|\s){re.escape(other.name)}", path.name))


def _holds_kubernetes_secret(path: Path) -> bool:
    is_manifest = re.search(r"\.(ya?ml|json)\b", path.name)  # or an editor's copy of one
    if not is_manifest or path.stat().st_size > 2**20:
        return False
    return bool(
        re.search(rb"""kind["']?:\s*["']?Secret\b""", path.read_bytes().replace(b"\0", b""))
    )


def _is_environment(folder: Path) -> bool:
    return any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))


def _is_python(path: Path) -> bool:
    """A dataset or a model may have been pulled into a package, such as `data` or `model`."""
    return path.suffix == ".py" or os.path.exists(path / "__init__.py")  # noqa: PTH110


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """The last rule that speaks of the path decides."""
    suffix = "/" if path.is_dir() else ""
    for base, spec in reversed(rules):
        ignored = spec.check_file(path.relative_to(base).as_posix() + suffix).include
        if ignored is not None:
            return ignored
    return False


def _inherited_rules(root: Path) -> _Rules:
    """The .gitignore files between the top of the repository and `root`."""
    rules: _Rules = []
    for folder in (root, *root.parents):
        if folder != root:
            rules = [*_rules_in(folder, ".gitignore"), *rules]
        if (folder / ".git").exists():
            # Code in a folder that the repository ignores is still the code of this run.
            return [] if _is_ignored(root, rules) else rules
    return []


def _rules_in(folder: Path, name: str) -> _Rules:
    path = folder / name
    if not path.is_file():
        return []
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    lines = data.decode(encoding, errors="replace").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """Git skips a line that is no valid pattern, and so do we."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
