"""Start runs and look at them from Python. The command line is a view of this."""

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from paceline.backends.local.backend import LocalBackend
from paceline.backends.protocol import Backend
from paceline.backends.status import RunStatus
from paceline.errors import InvalidCall, InvalidValue, UsageError
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.store.checkpoints import Manifest
from paceline.store.logs import LogLine, LogReader
from paceline.store.metrics import Report, read_metrics
from paceline.store.runs import RunFolder, Store

PathLike = str | os.PathLike[str]

_POLL_SECONDS = 0.05


class Run:
    """Get one from `submit` or `get_run`."""

    def __init__(self, files: RunFolder) -> None:
        self._files = files
        self._backend: Backend = LocalBackend()
        self.name = files.name
        self.path = str(files.folder)

    def __repr__(self) -> str:
        return f"<Run {self.name}>"

    def status(self) -> RunStatus:
        return self._backend.status(self._files)

    def wait(self, timeout: float | None = None) -> RunStatus:
        """Until it has succeeded, failed or been suspended. Raises TimeoutError."""
        began = time.monotonic()
        while (status := self.status()).state.is_active:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{self.name} is still {status.state} after {timeout:g} s.")
            time.sleep(_POLL_SECONDS)
        return status

    def logs(self, *, follow: bool = False) -> Iterator[LogLine]:
        """What every rank and pod has printed, in time order."""
        reader = LogReader(self._files.logs)
        while True:
            is_last_look = not follow or not self.status().state.is_active
            yield from reader.read()
            if is_last_look:
                return
            time.sleep(_POLL_SECONDS)

    def metrics(self) -> list[Report]:
        """The history, without the steps that a restart has trained again."""
        return read_metrics(self._files.metrics)

    def checkpoints(self) -> list[Manifest]:
        """Oldest first. Each one's folder is `checkpoints/ID` under `path`."""
        return self._files.checkpoints.published()

    def stop(self, *, kill: bool = False, wait: bool = True) -> RunStatus:
        """Save at one agreed step and suspend. With `kill`, do not save."""
        if self.status().state.is_active:
            self._backend.update(self._files, lambda job: job.suspended())
            if kill:
                self._backend.kill(self._files)
        return self.wait() if wait else self.status()

    def resume(
        self,
        *,
        args: Sequence[str] | None = None,
        nproc: int | None = None,
        nodes: int | str | None = None,
        max_restarts: int | None = None,
        config: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        secrets: Sequence[str] = (),
        mounts: Sequence[str] = (),
        entrypoint: str | None = None,
        hang_timeout: float | None = None,
        on: str = "local",
        detach: bool = True,
    ) -> "Run":
        """Go on from the newest checkpoint. What is not given stays as it was."""
        from paceline.job.compose import revise

        _check_backend(on)
        options = Options(
            args=args,
            nproc=nproc,
            nodes=nodes,
            max_restarts=max_restarts,
            hang_timeout=hang_timeout,
            config=config,
            env=env or {},
            secrets=secrets,
            mounts=mounts,
            entrypoint=entrypoint,
        )
        _tell(self._backend.relaunch(self._files, lambda job: revise(job, options), detach=detach))
        return self

    def scale(self, nodes: int) -> None:
        """Change the number of nodes, within the MIN:MAX of a run that has one."""
        if not (state := self.status().state).is_active:
            raise InvalidCall(
                f"{self.name} is {state}. Use `paceline resume {self.name} --nodes {nodes}`."
            )
        self._backend.update(self._files, lambda job: job.scaled(nodes))

    def download(self, folder: PathLike) -> None:
        """Copy the run's files into a new or empty folder."""
        target = Path(folder)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidValue(f"{folder} exists and is not an empty folder. Give a new one.")
        try:
            self._files.folder.copy_to(target)
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}.") from None

    def remove(self, *, force: bool = False) -> None:
        """Delete the run with its checkpoints. With `force`, an active one is killed first."""
        if force:
            self.stop(kill=True)
        self._backend.remove(self._files)


def submit(
    target: PathLike,
    context: PathLike | None = None,
    *,
    args: Sequence[str] = (),
    name: str | None = None,
    nproc: int | None = None,
    nodes: int | str | None = None,
    max_restarts: int | None = None,
    seed: int | None = None,
    test: bool = False,
    config: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    secrets: Sequence[str] = (),
    mounts: Sequence[str] = (),
    entrypoint: str | None = None,
    hang_timeout: float | None = None,
    keep_checkpoints: int | None = None,
    spawn: bool = False,
    on: str = "local",
    store: PathLike | None = None,
    detach: bool = True,
) -> Run:
    """Start a script, a config or a manifest, as `paceline run` does, and return at once.

    With `detach=False`, the run is killed if this process ends first.
    """
    from paceline.job.compose import compose

    _check_backend(on)
    if not isinstance(target, str | os.PathLike):
        raise InvalidValue(f"submit takes the path of a script or a config, not {target!r}.")
    options = Options(
        args=args,
        nproc=nproc,
        nodes=nodes,
        max_restarts=max_restarts,
        seed=seed,
        test=test,
        hang_timeout=hang_timeout,
        keep_checkpoints=keep_checkpoints,
        spawn=spawn,
        config=config,
        env=env or {},
        secrets=secrets,
        mounts=mounts,
        entrypoint=entrypoint,
    )
    home = _open_store(store)
    composed = compose(Path(target), None if context is None else Path(context), options)
    if name is not None:
        job = dataclasses.replace(composed.job, name=dns_safe(name))
        composed = dataclasses.replace(composed, job=job)
    files, notes = LocalBackend().create(home, composed, exact_name=name is not None, detach=detach)
    _tell(notes)
    return Run(files)


def get_run(name: str, *, store: PathLike | None = None) -> Run:
    """By its name, or by a prefix that fits only one."""
    home = _open_store(store)
    as_given_to_submit = home.run(dns_safe(name))
    is_named = any(map(str.isalnum, name)) and as_given_to_submit.exists()
    return Run(as_given_to_submit if is_named else home.find(name))


def list_runs(
    store: PathLike | None = None, on_error: Callable[[UsageError], None] | None = None
) -> list[RunStatus]:
    """Oldest first. One run that cannot be read does not hide the others."""
    statuses = []
    for files in _open_store(store).runs():
        try:
            statuses.append(Run(files).status())
        except UsageError as error:
            if on_error:
                on_error(error)
    return sorted(statuses, key=lambda status: status.created)


def _open_store(location: PathLike | None) -> Store:
    url = Store.location(location)
    if "://" in url and not url.startswith("file://"):
        raise InvalidValue(f"the store {url} is no folder on this machine, which local runs need.")
    return Store(url)


def _check_backend(name: str) -> None:
    if name != "local":
        raise InvalidValue(f"--on is '{name}', and this release has only the backend 'local'.")


def _tell(notes: Sequence[str]) -> None:
    for note in notes:
        print(f"paceline: {note}", file=sys.stderr)
