"""The interface of a backend.

The client starts a job in the same way for `run` and for `resume`: `fit`, `admit`, `prepare`,
`submit`. It locks and names the run, stores its code and moves its files, so no backend does.
"""

import abc
import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from paceline.backends.table import DEFAULT_BACKEND
from paceline.common.determined import path_with_this_python, python_path_with_alias
from paceline.common.process import as_status
from paceline.common.records import Json
from paceline.errors import InvalidValue
from paceline.job.options import Options
from paceline.job.plan import OUTPUT_VARIABLE
from paceline.job.spec import Job, Submission
from paceline.job.status import RunStatus
from paceline.store.runs import Pointer, RunFolder, Store


@dataclass(frozen=True)
class Handle:
    """Where the files of one run are."""

    files: RunFolder
    """Its folder in the store that its nodes write to."""
    entry: RunFolder | None
    """Its folder on this machine: the same one, or one with a pointer. None if there is none."""
    lock: int | None = None
    """The descriptor of the entry's lock, while this process starts the run."""


@dataclass(frozen=True)
class Request:
    """All that a backend will send or start for one launch."""

    submission: Submission
    objects: list[Json]
    """What it consists of, in a form that can be printed."""
    notes: list[str]
    """What the user should know about it."""


@dataclass(frozen=True)
class Choice:
    """The settings that a command has chosen for a backend."""

    settings: Json
    explicit: frozenset[str] = frozenset()
    """The keys that came from flags or keywords. These outrank a config's or a manifest's own."""
    earlier: Json | None = None
    """The settings that the run last had on this backend, if it has been there."""


R = TypeVar("R", bound=Request)


class Backend(abc.ABC, Generic[R]):
    """One place where jobs run. Making an instance contacts nothing."""

    poll_interval = 0.1
    """The seconds between two looks at an active run."""
    inherits_environment = True
    """True if the ranks get the environment variables of the submitting process."""

    def __init__(self, local: Store, pointer: Pointer | None = None) -> None:
        self.local = local
        """This machine's store."""
        self.pointer = pointer
        """What a run's entry holds to find this backend again. None for the default backend."""

    @classmethod
    def chosen(cls, local: Store, choice: Choice) -> "Backend[Any]":
        """Make the backend for a command's settings."""
        name = choice.settings["on"]
        pointer = Pointer(None, choice.settings, backend=name)
        return cls(local, None if name == DEFAULT_BACKEND else pointer)

    # What every backend implements.

    @abc.abstractmethod
    def ranks_per_node(self, kind: str) -> int:
        """Resolve `--nproc auto`, `gpu` or `cpu`."""

    @abc.abstractmethod
    def prepare(self, submission: Submission, files: RunFolder | None) -> R:
        """Build the request, and start nothing. `files` holds the code, if the job has a run."""

    @abc.abstractmethod
    def submit(self, handle: Handle, request: R, status: RunStatus) -> None:
        """Write the job and its first `status` into the run's folder, and start the nodes."""

    @abc.abstractmethod
    def observe(self, handle: Handle) -> RunStatus:
        """Return the run's status, as `derive_status` makes it from a look at the nodes."""

    @abc.abstractmethod
    def stop(self, handle: Handle, *, kill: bool, interrupt: bool = False) -> None:
        """Ask an active run to save and suspend. With `kill`, it does not save."""

    @abc.abstractmethod
    def scale(self, handle: Handle, nodes: int) -> None:
        """Change the number of nodes of an active run."""

    @abc.abstractmethod
    def exec(self, handle: Handle, node: str | None, command: Sequence[str]) -> int:
        """Run a command, or else a shell, where the ranks work. Return its exit status."""

    @abc.abstractmethod
    def delete(self, handle: Handle, *, force: bool) -> None:
        """Delete the run with its files. Only with `force` may it be active."""

    # Optional steps of a start.

    @property
    def has_gpus(self) -> bool | None:
        """True if the nodes have GPUs. None if they are this machine."""
        return None

    def fit(self, submission: Submission, options: Options) -> Submission:
        """Adapt the job to the nodes, without contacting them."""
        return submission

    @contextlib.contextmanager
    def admit(
        self, submission: Submission, status: RunStatus, previous: Pointer | None
    ) -> Iterator[Submission]:
        """Have the scheduler check the job, and settle `pointer` and `store`.

        The start happens inside the block, so what was made for it can be undone if that fails.
        """
        yield submission.with_job(cluster=None)

    def is_name_free(self, name: str, job: Job) -> bool:
        return True

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """A backend whose start may wait for long lets Ctrl-C through in this block."""
        return contextlib.nullcontext()

    def render(self, submission: Submission, code: bytes | None, form: str) -> Request:
        """Build the request in one of the table's `forms`, for a job that has no run."""
        return self.prepare(submission, None)

    def render_manifest(
        self, path: Path, options: Options, name: str | None, form: str
    ) -> tuple[list[Json], list[str]]:
        """Return the objects of a manifest in one of the table's `forms`, and notes."""
        raise InvalidValue(f"{path} is a Kubernetes manifest, which cannot become {form}.")

    # Only for a backend whose runs have their files in another store than this machine's.

    @property
    def store(self) -> Store | None:
        """The store that the nodes write to. None means this machine's."""
        return None

    @property
    def store_id(self) -> object:
        """Equal for two backends that have the same store."""
        return None

    @property
    def store_label(self) -> str:
        return str((self.store or self.local).folder)

    def shared_store(self, *, to_write: bool) -> Store:
        """Return the store for datasets and models. With `to_write`, make it if it is absent."""
        return self.store or self.local

    def mounting_store(self) -> tuple[Json, str]:
        """Return the keywords of a small job that mounts the store, and the path that it has."""
        raise InvalidValue(f"no job can mount {self.store_label}. Pull into a folder instead.")

    def for_stored_run(self, settings: Json) -> "Backend[Any]":
        """Return the backend of a run that is in this store, and was sent with `settings`."""
        return self

    def take_over(self, old: "Backend[Any]") -> "Backend[Any]":
        """Return the backend through which to read a run that is about to resume here."""
        return old

    def release(self, job: Job) -> None:
        """Delete what the scheduler still holds of a launch that has ended."""

    def delete_copy(self, name: str) -> None:
        """Delete the files that a run left in this store when it moved away."""
        if self.store and (copy := self.store.run(name)).pointer.read():
            copy.remove()

    def handle(self, entry: RunFolder) -> Handle:
        """Locate the run that has this entry on this machine."""
        return Handle(self.store.run(entry.name) if self.store else entry, entry)


def run_here(command: Sequence[str], folder: str, run: RunFolder, env: Mapping[str, str]) -> int:
    """Run a command, or else a shell, on this machine with the environment of a run's ranks."""
    inherited = {**os.environ, **env}
    variables = {
        **inherited,
        "PATH": path_with_this_python(inherited),
        "PYTHONPATH": python_path_with_alias(inherited),
        OUTPUT_VARIABLE: run.output.path,
    }
    argv = list(command) or [os.environ.get("SHELL") or "sh"]
    cwd = folder if Path(folder).is_dir() else run.folder.path
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    try:
        return as_status(subprocess.call(argv, cwd=cwd, env=variables))
    except OSError as error:
        raise InvalidValue(f"'{argv[0]}' cannot be run: {error.strerror}.") from None
    finally:
        signal.signal(signal.SIGINT, before)
