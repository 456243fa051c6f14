"""A run, wherever it is."""

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.backends.base import Backend, Handle
from paceline.client.locations import backend_of
from paceline.client.moving import delete_copies, former_homes
from paceline.client.notebook import as_html, live_view
from paceline.client.performance import Performance, read_performance
from paceline.client.trials import SearchTrials
from paceline.common.console import tell
from paceline.errors import (
    InvalidCall,
    InvalidValue,
    PacelineError,
    RunFailed,
    Unreachable,
    UsageError,
    store_errors,
)
from paceline.job.names import is_pod_meant
from paceline.job.plan import CALL_MODULE
from paceline.job.status import RunStatus, State
from paceline.kubeflow.names import MAIN_CONTAINER
from paceline.store.checkpoints import CheckpointManifest
from paceline.store.events import make_events_from_metrics
from paceline.store.folder import Folder
from paceline.store.logs import LogLine, LogReader
from paceline.store.metrics import Report, describe, read_metrics
from paceline.store.runs import RunFolder, Store, copy_folder


class Run:
    """Get one from `submit` or `get_run`."""

    def __init__(
        self, backend: Backend[Any] | SearchTrials, handle: Handle, guessed_from: str | None = None
    ) -> None:
        self._backend, self._handle, self._guessed_from = backend, handle, guessed_from

    def __repr__(self) -> str:
        return f"<Run {self.name}>"

    def _repr_html_(self) -> str | None:
        with contextlib.suppress(PacelineError):
            if (status := self.status()).is_waiting_for_pods:
                return as_html(status)
            latest = {report.group: report for report in self.metrics()}
            metrics = "\n".join(f"{group}: {describe(r.metrics)}" for group, r in latest.items())
            return as_html(
                status, metrics, (log_text(line, status.has_several_ranks) for line in self.logs())
            )
        return None

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def path(self) -> str:
        """The run's folder. On a cluster, a URL."""
        return str(self.files.folder)

    @property
    def number(self) -> int:
        """Its ID in `paceline ls`."""
        return self.status().number

    @property
    def files(self) -> RunFolder:
        """The run's folder, with a reader for each of its parts."""
        return self._handle.files

    def status(self) -> RunStatus:
        with store_errors():
            return self._backend.observe(self._handle)

    def wait(self, timeout: float | None = None, *, logs: bool = False) -> RunStatus:
        """Wait until the run has succeeded, failed or been suspended, or raise TimeoutError.

        With `logs`, its lines are printed as they come, under a live view in a notebook.
        """
        began, reader = time.monotonic(), LogReader(self.files.logs) if logs else None
        with live_view() if logs else contextlib.nullcontext(lambda _: None) as show:
            for status, lines in self.watch(reader):
                show(status)
                for line in lines:
                    print(log_text(line, status.has_several_ranks), flush=True)
                is_late = timeout is not None and time.monotonic() - began > timeout
                if is_late and status.state.is_active:
                    raise TimeoutError(f"{self.name} is still {status.state} after {timeout:g} s.")
        return status

    def watch(self, reader: LogReader | None = None) -> Iterator[tuple[RunStatus, list[LogLine]]]:
        """Yield the status and the reader's new lines until the run is at rest.

        Only the first look may fail. After it, the last status repeats until the cluster answers.
        """
        status: RunStatus | None = None
        is_cut_off, told = False, set[tuple[str, str]]()
        while True:
            lines: list[LogLine] = []
            try:
                seen = self.status()
                if reader and not seen.is_waiting_for_pods:
                    with store_errors():
                        lines = list(reader.read())
                status, is_cut_off = seen, False
            except Unreachable as error:
                if status is None:
                    raise
                if not is_cut_off:
                    tell(f"{error} Trying again.")
                is_cut_off = True
            tell(*(str(each) for each in status.problems if (each.kind, each.remedy) not in told))
            told |= {(each.kind, each.remedy) for each in status.problems}
            yield status, lines
            if not status.state.is_active:
                return
            time.sleep(self._backend.poll_interval)

    def result(self, timeout: float | None = None, *, logs: bool = False) -> Any:
        """Wait, and return what a function returned on rank 0. None for any other target.

        If the run has failed, this raises the rank's own exception where it can be rebuilt here,
        and RunFailed otherwise. The remote traceback is its `__cause__`.
        """
        from paceline.calls import call

        status = self.wait(timeout, logs=logs)
        if status.state is State.SUSPENDED:
            raise RunFailed(f"{self.name} is Suspended, and has no result yet. Resume it.")
        with store_errors():
            plan, cause = self.files.plan(), status.cause
            if status.state is State.SUCCEEDED:
                is_call = plan.program.target == CALL_MODULE
                return call.read_result(self.files, plan.launch) if is_call else None
            message = (
                f"{self.name} has failed: {cause.message if cause else 'the cause is unknown'}"
            )
            error = call.read_error(self.files, plan.launch, cause.rank if cause else None, message)
        remote = cause and cause.traceback and f"{cause.message}\n\n{cause.traceback.rstrip()}"
        raise error from (call.RemoteTraceback(remote) if remote else None)

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        rank: int | None = None,
        pod: str | None = None,
    ) -> Iterator[LogLine]:
        """Yield the output of the ranks and pods in time order. `tail` starts N lines back."""

        def is_wanted(header: Mapping[str, Any]) -> bool:
            return rank in (None, header["rank"]) and (not pod or is_pod_meant(header["pod"], pod))

        is_active = self.status().state.is_active  # which collects the output of a manifest's pods
        reader = LogReader(self.files.logs, is_wanted=is_wanted)
        with store_errors():
            read = reader.last(tail) if tail is not None else iter(()) if follow else reader.read()
            if not follow and is_active:
                read = itertools.chain(read, reader.unfinished())
        yield from read if tail is None else collections.deque(read, maxlen=tail)
        for _, lines in self.watch(reader) if follow else ():
            yield from lines

    def performance(self) -> Performance | None:
        """Return the pace, the time left, the waits and the nodes' resources, once measured."""
        status = self.status()
        with store_errors():
            return read_performance(self.files, status)

    def metrics(self) -> list[Report]:
        """Return the reports, without the steps that a restart has trained again."""
        with store_errors():
            return read_metrics(self.files.metrics)

    def trials(self) -> "list[Run]":
        """Return the trials of a search that have started, in order. Other runs have none."""
        with store_errors():
            return [self.trial(files.name) for files in self.files.trials()]

    def trial(self, name: str) -> "Run":
        """Return a trial of this search by its full name, such as `NAME.3`."""
        assert not isinstance(self._backend, SearchTrials)
        trials = SearchTrials(self._backend, self._handle)
        return Run(trials, Handle(self.files.trial(name), None), self._guessed_from)

    def checkpoints(self) -> list[CheckpointManifest]:
        """Return the checkpoints, oldest first. Each is in `checkpoints/ID` under `path`."""
        with store_errors():
            return self.files.checkpoints.published()

    def check_exact_name(self) -> None:
        """Refuse a run that was found by a part of its name. Whatever changes a run asks this."""
        if self._guessed_from is not None:
            raise InvalidValue(
                f"no run is named '{self._guessed_from}'. Did you mean '{self.name}'? A change "
                "takes a run's exact name, or its number."
            )

    def stop(self, *, kill: bool = False, wait: bool = True, interrupt: bool = False) -> RunStatus:
        """Save at one agreed step and suspend. With `kill`, do not save.

        The ranks get SIGTERM or, with `interrupt`, SIGINT as from Ctrl-C.
        """
        self.check_exact_name()
        try:
            if self.status().state.is_active:
                with store_errors():
                    self._backend.stop(self._handle, kill=kill, interrupt=interrupt)
        except Unreachable as error:
            raise Unreachable(
                f"{self.name} is not stopped, since that needs its store and its cluster: {error} "
                "Then stop it again."
            ) from None
        return self.wait() if wait else self.status()

    def resume(self, *, detach: bool = True, **options: Any) -> "Run":
        """Go on from the newest checkpoint. What is not given stays as it was.

        `options` are those of `submit`, but for `seed`, `test` and `paused`. Another `on`, `store`
        or namespace moves the run there.
        """
        from paceline.client.starting import resume  # needs pydantic

        self.check_exact_name()
        can_resume = self.status().can_resume
        with store_errors(), contextlib.ExitStack() as stack:
            backend, handle = self._backend, self._handle
            if isinstance(backend, SearchTrials):
                entry = stack.enter_context(backend.taken_out(handle))
                backend, handle = backend_of(entry), Handle(entry, entry)
            self._backend, self._handle = resume(backend, handle, options, detach)
        if not can_resume:
            tell("the script starts again from its top, since paceline keeps no state of it.")
        return self

    def fork(
        self,
        *,
        step: int | None = None,
        checkpoint: str | None = None,
        name: str | None = None,
        detach: bool = True,
        **options: Any,
    ) -> "Run":
        """Start a new run from the newest checkpoint up to `step`, or from the one with that id.

        `options` are those of `resume`. This run stays as it is, and may be active.
        """
        from paceline.client.forking import fork  # needs pydantic

        self.check_exact_name()
        own = self._backend.backend if isinstance(self._backend, SearchTrials) else self._backend
        with store_errors():
            return Run(*fork(own, self._handle, step, checkpoint, name, detach, options))

    def scale(self, nodes: int) -> None:
        """Change the number of nodes, within the MIN:MAX of a run that has one."""
        self.check_exact_name()
        if not (state := self.status().state).is_active:
            raise InvalidCall(
                f"{self.name} is {state}. Use `paceline resume {self.name} --nodes {nodes}`."
            )
        with store_errors():
            plan = self.files.plan()
            if not (plan.may_restart_any_script or self.files.can_resume(plan)):
                raise InvalidCall(
                    f"another size would start the script of {self.name} again from its top. If "
                    f"that is meant, stop it and use `paceline resume {self.name} --nodes {nodes}`."
                )
            self._backend.scale(self._handle, nodes)

    def exec(self, command: Sequence[str] = (), *, pod: str | None = None) -> int:
        """Run a command, or else a shell, where the ranks work, and return its exit status."""
        with store_errors():
            return self._backend.exec(self._handle, pod, command)

    def download(self, folder: str | os.PathLike[str]) -> None:
        """Copy the run's files into a new or empty folder."""
        target = Path(folder).absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidValue(f"{folder} exists and is not an empty folder. Give a new one.")
        self.status()
        try:
            with store_errors():
                copy_folder(self.files.folder, Folder.at(target), leave_alone=(".",))
            if (copy := RunFolder(Folder.at(target))).plan().shipped:  # pods write no events
                make_events_from_metrics(copy)
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}.") from None

    def remove(self, *, force: bool = False) -> None:
        """Delete the run with its checkpoints. With `force`, an active one is killed first."""
        self.check_exact_name()
        entry = self._handle.entry
        with store_errors():
            homes = former_homes(entry) if entry else []
            self._backend.delete(self._handle, force=force)
            if entry:
                delete_copies(self.name, homes, Store.holding(entry))


def log_text(line: LogLine, has_several_ranks: bool) -> str:
    if line.container is not None:
        source = line.pod if line.container == MAIN_CONTAINER else f"{line.pod}/{line.container}"
        return f"[{source}] {line.text}"
    is_labelled = has_several_ranks and line.rank is not None
    return f"[rank {line.rank}] {line.text}" if is_labelled else line.text
