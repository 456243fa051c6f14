"""With bubblewrap, a pod sees its volumes at their own paths, and its peers under their names.

It is a view of this machine, not a wall around the pod.
"""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import paceline
from paceline.backends.local.standin.volumes import Binding
from paceline.backends.local.variables import LOOPBACK

_NEEDED_FOLDERS = ("/usr/bin", "/usr/lib", "/bin", "/lib", "/etc/hosts")


@functools.cache
def bubblewrap() -> str | None:
    """Its path, if it is installed and this user may use it."""
    program = None if os.environ.get("PACELINE_NO_BUBBLEWRAP") else shutil.which("bwrap")
    trial = [program or "", "--dev-bind", "/", "/", "--unshare-uts", "--hostname", "trial", "true"]
    return (
        program if program and subprocess.run(trial, capture_output=True).returncode == 0 else None
    )


def would_hide(pod_path: PurePosixPath, others: Sequence[str]) -> bool:
    """Whether a mount there would cover Python, paceline, the system or one of `others`."""
    needed = (sys.prefix, sys.base_prefix, paceline.__file__, *_NEEDED_FOLDERS, *others)
    spellings = (spelt for path in needed for spelt in (Path(path), Path(path).resolve()))
    return any(path.is_relative_to(pod_path) for path in spellings)


def wrapper(
    bindings: Sequence[Binding], hostname: str, hosts: Sequence[str], cwd: str, folder: Path
) -> list[str]:
    """The words that go before the command."""
    own_hosts = folder / "hosts"
    known = Path("/etc/hosts").read_text(errors="replace") if Path("/etc/hosts").exists() else ""
    own_hosts.write_text(
        "".join([known, "\n", *(f"{LOOPBACK} {host}\n" for host in (hostname, *hosts))])
    )
    bindings = [Binding(PurePosixPath("/etc/hosts"), own_hosts), *bindings]
    targets = [Path(os.path.realpath(binding.pod_path)) for binding in bindings]
    words = [bubblewrap() or "", "--die-with-parent", "--unshare-uts", "--hostname", hostname[:63]]
    words += _mirror(Path("/"), [target for target in targets if not target.exists()])
    for binding, target in zip(bindings, targets, strict=True):
        words += ["--bind", str(binding.host_path), str(target)]
    for binding, target in zip(bindings, targets, strict=True):
        words += ["--remount-ro", str(target)] if binding.read_only else []
    return [*words, "--chdir", cwd, "--"]


def _mirror(folder: Path, new_paths: Sequence[Path]) -> Iterator[str]:
    """Bind the folder's entries one by one, so that making `new_paths` changes nothing on disk."""
    yield from ("--dir", str(folder))
    for entry in folder.iterdir() if os.access(folder, os.R_OK) else ():
        if entry.is_symlink():
            yield from ("--symlink", str(entry.readlink()), str(entry))
        elif entry.is_dir() and any(path.is_relative_to(entry) for path in new_paths):
            yield from _mirror(entry, new_paths)
        else:
            yield from ("--dev-bind-try", str(entry), str(entry))
