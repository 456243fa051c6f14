"""A run, wherever it is."""

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.backends.base import Backend
from paceline.backends.trial import TrialBackend
from paceline.client.watching import watch
from paceline.common.console import tell
from paceline.errors import (
    InvalidCall,
    InvalidValue,
    PacelineError,
    RunFailed,
    UsageError,
    store_errors,
)
from paceline.job.names import is_pod_meant
from paceline.job.options import Options
from paceline.job.plan import CALL_MODULE
from paceline.job.status import RunStatus, State
from paceline.kubeflow.names import MAIN_CONTAINER
from paceline.store.checkpoints import CheckpointManifest
from paceline.store.logs import LogLine, LogReader
from paceline.store.metrics import Report, describe, read_metrics
from paceline.store.runs import RunFolder


class Run:
    """Get one from `submit` or `get_run`."""

    def __init__(self, backend: Backend, guessed_from: str | None = None) -> None:
        self._backend, self._guessed_from = backend, guessed_from
        self.name = backend.files.name

    def __repr__(self) -> str:
        return f"<Run {self.name}>"

    def _repr_html_(self) -> str | None:
        from paceline.client.notebook import as_html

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
    def path(self) -> str:
        """The run's folder. On a cluster, a URL."""
        return str(self._files.folder)

    @property
    def _number(self) -> int:
        with store_errors():
            return self.status().number

    @property
    def _files(self) -> RunFolder:
        return self._backend.files

    def status(self) -> RunStatus:
        with store_errors():
            return self._backend.status()

    def wait(self, timeout: float | None = None, *, logs: bool = False) -> RunStatus:
        """Until it has succeeded, failed or been suspended. Raises TimeoutError.

        With `logs`, its lines are printed as they come, under a live view in a notebook.
        """
        from paceline.client.notebook import live_view

        began, reader = time.monotonic(), LogReader(self._files.logs) if logs else None
        with live_view() if logs else contextlib.nullcontext(lambda _: None) as show:
            for status, lines in watch(self._backend, reader):
                show(status)
                for line in lines:
                    print(log_text(line, status.has_several_ranks), flush=True)
                is_late = timeout is not None and time.monotonic() - began > timeout
                if is_late and status.state.is_active:
                    raise TimeoutError(f"{self.name} is still {status.state} after {timeout:g} s.")
        return status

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
            plan, cause = self._files.plan(), status.cause
            if status.state is State.SUCCEEDED:
                is_call = plan.program.target == CALL_MODULE
                return call.read_result(self._files, plan.launch) if is_call else None
            message = (
                f"{self.name} has failed: {cause.message if cause else 'the cause is unknown'}"
            )
            error = call.read_error(
                self._files, plan.launch, cause.rank if cause else None, message
            )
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
        """What the ranks and pods have printed, in time order. `tail` starts N lines back."""

        def is_wanted(header: Mapping[str, Any]) -> bool:
            return rank in (None, header["rank"]) and (not pod or is_pod_meant(header["pod"], pod))

        is_active = self.status().state.is_active  # which collects the output of a manifest's pods
        reader = LogReader(self._files.logs, is_wanted=is_wanted)
        with store_errors():
            read = reader.last(tail) if tail is not None else iter(()) if follow else reader.read()
            if not follow and is_active:
                read = itertools.chain(read, reader.unfinished())
        yield from read if tail is None else collections.deque(read, maxlen=tail)
        for _, lines in watch(self._backend, reader) if follow else ():
            yield from lines

    def metrics(self) -> list[Report]:
        """The history, without the steps that a restart has trained again."""
        with store_errors():
            return read_metrics(self._files.metrics)

    def trials(self) -> "list[Run]":
        """Those of a search that have started, in order. Any other run has none."""
        with store_errors():
            return [Run(TrialBackend(self._backend, files)) for files in self._files.trials()]

    def checkpoints(self) -> list[CheckpointManifest]:
        """Oldest first. Each one's folder is `checkpoints/ID` under `path`."""
        with store_errors():
            return self._files.checkpoints.published()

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
        if self.status().state.is_active:
            with store_errors():
                self._backend.stop(kill=kill, interrupt=interrupt)
        return self.wait() if wait else self.status()

    def resume(
        self,
        *,
        args: Sequence[str] | None = None,
        nproc: int | str | None = None,
        nodes: int | str | None = None,
        max_restarts: int | None = None,
        config: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        secrets: Sequence[str] = (),
        mounts: Sequence[str] = (),
        entrypoint: str | None = None,
        hang_timeout: float | None = None,
        data: Sequence[str] = (),
        on: str | None = None,
        store: str | None = None,
        profile: str | None = None,
        detach: bool = True,
        **cluster: Any,
    ) -> "Run":
        """Go on from the newest checkpoint. What is not given stays as it was.

        Another `on`, `store` or namespace moves the run there.
        """
        from paceline.client.resuming import resume

        self.check_exact_name()
        options = Options(
            args=args,
            nodes=nodes,
            max_restarts=max_restarts,
            hang_timeout=hang_timeout,
            config=config,
            env=env or {},
            secrets=secrets,
            mounts=mounts,
            entrypoint=entrypoint,
            data=data,
        )
        can_resume = self.status().can_resume
        with store_errors():
            self._backend = resume(
                self._backend, options, nproc, on, store, profile, cluster, detach
            )
        self.name = self._files.name
        if not can_resume:
            tell("the script starts again from its top, since paceline keeps no state of it.")
        return self

    def scale(self, nodes: int) -> None:
        """Change the number of nodes, within the MIN:MAX of a run that has one."""
        self.check_exact_name()
        if not (state := self.status().state).is_active:
            raise InvalidCall(
                f"{self.name} is {state}. Use `paceline resume {self.name} --nodes {nodes}`."
            )
        with store_errors():
            plan = self._files.plan()
            if not (plan.may_restart_any_script or self._files.can_resume(plan)):
                raise InvalidCall(
                    f"another size would start the script of {self.name} again from its top. If "
                    f"that is meant, stop it and use `paceline resume {self.name} --nodes {nodes}`."
                )
            self._backend.scale(nodes)

    def download(self, folder: str | os.PathLike[str]) -> None:
        """Copy the run's files into a new or empty folder."""
        from paceline.store.events import make_events_from_metrics
        from paceline.store.folder import Folder
        from paceline.store.runs import copy_folder

        target = Path(folder).absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidValue(f"{folder} exists and is not an empty folder. Give a new one.")
        self.status()
        try:
            with store_errors():
                copy_folder(self._files.folder, Folder.at(target), leave_alone=(".",))
            if self._backend.is_remote:
                make_events_from_metrics(RunFolder(Folder.at(target)))
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}.") from None

    def remove(self, *, force: bool = False) -> None:
        """Delete the run with its checkpoints. With `force`, an active one is killed first."""
        self.check_exact_name()
        with store_errors():
            self._backend.remove(force=force)


def log_text(line: LogLine, has_several_ranks: bool) -> str:
    if line.container is not None:
        source = line.pod if line.container == MAIN_CONTAINER else f"{line.pod}/{line.container}"
        return f"[{source}] {line.text}"
    is_labelled = has_several_ranks and line.rank is not None
    return f"[rank {line.rank}] {line.text}" if is_labelled else line.text
