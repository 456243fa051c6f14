"""Which of a project's files are its code: not what is ignored, secret or bulk.

This one rule serves the run's record, what is sent to a cluster, and a checkpoint's code.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from pathspec import GitIgnoreSpec

from paceline.common.console import tell
from paceline.common.redaction import holds_a_credential
from paceline.store.catalog import INCOMPLETE, RECEIPT
from paceline.store.code_archive import is_code

MAX_BYTES = 128 * 2**20
MAX_FILES = 50_000
LARGEST_FILE = 10 * 2**20
MOST_DATA_FILES, MOST_DATA_BYTES = 1000, 32 * 2**20
"""The limits for a folder that has no Python in it."""
_MOST_BULKY_FOLDERS = 10

_ALWAYS_LEFT_OUT = GitIgnoreSpec.from_lines(
    [
        *(".git", ".hg/", ".svn/", ".detignore", ".idea/", ".vscode/", ".DS_Store"),
        *("__pycache__/", "*.py[co]", ".mypy_cache/", ".ruff_cache/", ".pytest_cache/"),
        *(".ipynb_checkpoints/", "node_modules/", "*.tfevents.*", "/shared_fs"),
        # These commonly hold credentials.
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
        *(".aws/", ".ssh/", ".kube/", ".docker/", ".gnupg/", ".kaggle/", "kubeconfig", ".s3cfg"),
        *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key", "*.p12", "*.pfx"),
        *("kaggle.json", "client_secret*.json", "token.json", ".pgpass", "credentials"),
        *("*_token.txt", "*_key.txt", ".token"),
        *(f"*{n}.{s}" for n in ("secrets", "credentials") for s in ("json", "yaml", "yml", "toml")),
        *(".terraform/", "*.tfstate", "*.tfstate.*", "*.tfvars"),
    ]
)

_Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass
class Selection:
    files: dict[Path, int] = field(default_factory=dict)
    """The size of each selected file."""
    bulk: list[Path] = field(default_factory=list)
    """Files and folders that are left out for their size."""


def select_files(
    root: Path, leave_out: Collection[Path] = (), with_bulk: bool = False
) -> Selection:
    """Select the project's code. A folder is read only until it proves to be a dataset."""
    walk = _Walk(root, leave_out, with_bulk)
    found = walk.select(root, _inherited_rules(root))
    size = sum(found.files.values())
    for path in sorted(found.files, key=lambda p: (is_code(p.name), -found.files[p])):
        if size <= MAX_BYTES and len(found.files) <= MAX_FILES:
            break
        size -= found.files.pop(path)
        found.bulk.append(path)
    return found


def is_left_out(root: Path, path: Path) -> bool:
    """Return True if an ignore file, or the list of files that hold credentials, names it."""
    gitignores, own = _inherited_rules(root), _own_rules(root)
    for folder, child in itertools.pairwise([*reversed(path.parents), path]):
        if folder.is_relative_to(root):
            gitignores += _rules_in(folder, ".gitignore")
            if _is_ignored(child, [*gitignores, *own]):
                return True
    return False


class _Walk:
    def __init__(self, root: Path, leave_out: Collection[Path], with_bulk: bool) -> None:
        self._root, self._leave_out, self._with_bulk = root, leave_out, with_bulk
        self._own_rules = _own_rules(root)

    def select(self, folder: Path, gitignores: _Rules) -> Selection:
        gitignores = [*gitignores, *_rules_in(folder, ".gitignore")]
        rules = [*gitignores, *self._own_rules]
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if folder != self._root and any(entry.name in (RECEIPT, INCOMPLETE) for entry in entries):
            entries = [entry for entry in entries if _is_python(Path(entry))]
        found = self._files(folder, [entry for entry in entries if entry.is_file()], rules)
        has_python = folder == self._root or _has_python(found)
        subfolders = (entry for entry in entries if entry.is_dir(follow_symlinks=False))
        for entry in subfolders:
            is_skipped = not has_python and self._is_bulk(found) and not _is_python(Path(entry))
            for path in () if is_skipped else self._wanted([entry], rules):
                if not _is_environment(path):
                    below = self.select(path, gitignores)
                    found.files |= below.files
                    found.bulk += below.bulk
                    has_python = has_python or _has_python(below)
            if is_skipped and folder not in found.bulk:
                found.bulk.append(folder)
        return Selection(bulk=[folder]) if not has_python and self._is_bulk(found) else found

    def _files(self, folder: Path, entries: list[os.DirEntry[str]], rules: _Rules) -> Selection:
        most = MAX_FILES if self._with_bulk else MOST_DATA_FILES
        programs = [entry for entry in entries if entry.name.endswith(".py")]
        others = [entry for entry in entries if not entry.name.endswith(".py")]
        paths, found = list(itertools.islice(self._wanted(others, rules), most + 1)), Selection()
        if len(paths) > most:
            settings = [entry for entry in others if is_code(entry.name)][:most]
            paths, found.bulk = list(self._wanted(settings, rules)), [folder]
        for path in sorted([*paths, *self._wanted(programs, rules)]):
            with contextlib.suppress(FileNotFoundError):
                if (size := path.stat().st_size) > LARGEST_FILE and not self._with_bulk:
                    found.bulk.append(path)
                elif not _holds_secret(path, size):
                    found.files[path] = size
        return found

    def _wanted(self, entries: list[os.DirEntry[str]], rules: _Rules) -> Iterator[Path]:
        for path in map(Path, entries):
            is_withheld = any(_is_or_copies(path, other) for other in self._leave_out)
            if not is_withheld and not _is_ignored(path, rules) and os.access(path, os.R_OK):
                yield path

    def _is_bulk(self, found: Selection) -> bool:
        return not self._with_bulk and (
            len(found.files) > MOST_DATA_FILES
            or len(found.bulk) > _MOST_BULKY_FOLDERS
            or sum(found.files.values()) > MOST_DATA_BYTES
        )


def _has_python(found: Selection) -> bool:
    return any(path.suffix == ".py" for path in found.files)


def _own_rules(root: Path) -> _Rules:
    return [*_rules_in(root, ".detignore"), (root, _ALWAYS_LEFT_OUT)]


def _is_or_copies(path: Path, other: Path) -> bool:
    """Match `job.yaml~`, `.job.yaml.swp` and `Copy of job.yaml`, but not `my_job.yaml`."""
    if not other.suffix or path.parent != other.parent:
        return path == other
    return bool(re.search(rf"(^[.#~_]*|\s){re.escape(other.name)}", path.name))


def _holds_secret(path: Path, size: int) -> bool:
    """Look for a credential in the file. Python files are exempt, since a job needs them."""
    if path.suffix == ".py" or size > 2**20:
        return False
    if not re.search(r"\.(ya?ml|json)\b", path.name):  # no manifest, or an editor's copy of one
        return holds_a_credential(path.read_text(errors="replace"))
    try:
        text = yaml.reader.Reader(path.read_bytes()).buffer
    except yaml.YAMLError:
        text = path.read_text(errors="replace")
    return bool(re.search(r"""kind["']?:\s*["']?Secret\b""", text)) or holds_a_credential(text)


def _is_environment(folder: Path) -> bool:
    return any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))


def _is_python(path: Path) -> bool:
    """Recognise a module or a package. A dataset may have been pulled into one, such as `data`."""
    return path.suffix == ".py" or os.path.exists(path / "__init__.py")  # noqa: PTH110


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """Apply the ignore rules. The last one that matches the path decides."""
    suffix = "/" if path.is_dir() else ""
    for base, spec in reversed(rules):
        ignored = spec.check_file(path.relative_to(base).as_posix() + suffix).include
        if ignored is not None:
            return ignored
    return False


def _inherited_rules(root: Path) -> _Rules:
    """Return the rules of the .gitignore files between the repository's top and `root`."""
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
    lines = path.read_text("utf-8-sig", errors="surrogateescape").splitlines()
    if any("\0" in line for line in lines):
        tell(f"{path} is not UTF-8, so it ignores nothing, as for git. Save it as UTF-8.")
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """Git skips a line that is no valid pattern, and so do we."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True
