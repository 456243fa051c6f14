"""Show a run's logs until it comes to rest, and pass Ctrl-C on to it."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from paceline.backends.status import RunStatus
from paceline.cli.summary import closing_lines, describe_size, log_text
from paceline.client import Run
from paceline.states import State
from paceline.store.logs import LogReader

_POLL_SECONDS = 0.05


class Follower:
    """Takes over signals before the run starts, so that none can leave it unsaved or half made."""

    def __init__(self, detach: bool, after: Run | None = None) -> None:
        self._detach = detach
        self._signals: list[int] = []
        self._reader = LogReader(after._files.logs) if after else None
        if self._reader:
            self._reader.skip_to_end()

    def __enter__(self) -> "Follower":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def follow(self, run: Run) -> int:
        """The command's exit status."""
        status = run.status()
        if self._detach:
            _say(f"started {run.name}. Follow it with `paceline logs -f {run.name}`.")
            print(run.name)
            return 0
        _say(f"running {run.name} on {describe_size(status)}, in {run.path}")
        reader, answered = self._reader or LogReader(run._files.logs), 0
        with _progress_bar() as show:
            while True:
                if answered < len(self._signals):
                    answered = len(self._signals)
                    self._stop(run, is_first=answered == 1)
                status = run.status()
                for line in reader.read():
                    _print(log_text(line, status.nodes * status.nproc > 1), sys.stdout)
                show(status)
                if not status.state.is_active:
                    break
                time.sleep(_POLL_SECONDS)
        _say("\n".join(closing_lines(status)))
        return 0 if status.state is State.SUCCEEDED else 1

    def _stop(self, run: Run, is_first: bool) -> None:
        if self._signals.count(signal.SIGINT) > 1:
            _say("killing the run without a save.")
            run.stop(kill=True, wait=False)
        else:
            if is_first:
                _say("saving, then stopping. Ctrl-C again kills the run.")
            run.stop(wait=False)

    def _note(self, number: int, _: Any) -> None:
        self._signals.append(number)


def _say(text: str) -> None:
    _print(f"paceline: {text}", sys.stderr)


def _print(text: str, stream: Any) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:  # the terminal or the pipe is gone, which must not cost the run
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[RunStatus], None]]:
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        yield lambda status: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns, console=Console(soft_wrap=True), transient=True, auto_refresh=False
    )
    task = bar.add_task("", total=None)

    def show(status: RunStatus) -> None:
        bar.update(
            task,
            description=str(status.state),
            completed=status.step or 0,
            total=status.total_steps,
        )
        with contextlib.suppress(OSError):
            bar.refresh()

    with contextlib.suppress(OSError), bar:
        yield show
