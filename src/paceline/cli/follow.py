"""Show a run's logs until it comes to rest, and pass Ctrl-C on to it."""

import contextlib
import fcntl
import itertools
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from paceline.cli.describe import closing_lines
from paceline.client import Run
from paceline.client.run import log_text
from paceline.errors import ClusterError, PacelineError
from paceline.job.status import RunStatus, State, describe_size
from paceline.search.space import trial_name
from paceline.store.logs import LogReader

_MOST_BARS = 8


class Follower:
    """Takes over signals before the run starts, so that none can leave it unsaved or half made."""

    def __init__(self, detach: bool, after: Run | None = None, only_watches: bool = False) -> None:
        """With `only_watches`, Ctrl-C ends the following, and not the run."""
        self._detach, self._only_watches = detach, only_watches
        self._signals: list[int] = []
        self._earlier: list[str] = []
        with contextlib.suppress(ClusterError):  # the resume may bring the image that reaches it
            self._earlier += after.files.logs.names() if after and not detach else ()

    def __enter__(self) -> "Follower":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def follow(self, run: Run, with_first_trial: bool = False, ranks: Collection[int] = ()) -> int:
        """Follow the run and return the exit status. `ranks` limits whose output is shown."""
        if self._detach:
            _say(f"started {run.name}. Follow it with `paceline logs -f {run.name}`.")
            print(run.name)
            return 0
        status, answered = run.status(), 0
        where = f" in {status.cluster}" if status.cluster else ""
        _say(f"running {run.name} on {describe_size(status)}{where}, in {run.path}")
        first = [run.files.trial(trial_name(run.name, 1)).logs] * with_first_trial
        reader = LogReader(
            run.files.logs,
            *first,
            skip=self._earlier,
            is_wanted=lambda header: not ranks or header["rank"] in (None, *ranks),
        )
        with _progress_bar(reader) as show:
            for status, lines in run.watch(reader):
                for line in lines:
                    _print(log_text(line, status.has_several_ranks), sys.stdout)
                show(status)
                has_lost_terminal = status.cluster and set(self._signals) - {signal.SIGINT}
                if has_lost_terminal or (self._signals and self._only_watches):
                    _say(f"{run.name} goes on. Follow it with `paceline logs -f {run.name}`.")
                    return 1
                if answered < len(self._signals):
                    answered = len(self._signals)
                    self._stop(run, status, is_first=answered == 1)
        _say("\n".join(closing_lines(status)))
        return 0 if status.state is State.SUCCEEDED else 1

    def _stop(self, run: Run, status: RunStatus, is_first: bool) -> None:
        if self._signals.count(signal.SIGINT) > 1:
            _say("killing the run without a save.")
            run.stop(kill=True, wait=False)
        else:
            if is_first:
                what = "saving, then stopping" if status.can_resume else "passing the signal on"
                _say(f"{what}. Ctrl-C again kills the run.")
            run.stop(wait=False, interrupt=self._signals[0] == signal.SIGINT)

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
def _progress_bar(reader: LogReader) -> Iterator[Callable[[RunStatus], None]]:
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        yield lambda status: None
        return
    from rich import progress
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns)
    task = bar.add_task("", total=None)
    live = Live(console=Console(soft_wrap=True), transient=True, auto_refresh=False)

    def show(status: RunStatus) -> None:
        state, step = str(status.state), status.step or 0
        bar.update(task, description=state, completed=step, total=status.total_steps)
        with contextlib.suppress(OSError, PacelineError):
            if _is_debugger_at_the_terminal():
                live.stop()
                return
            own = itertools.islice(reader.unfinished(), _MOST_BARS) if not status.cluster else ()
            texts = (
                Text.from_ansi(log_text(line, status.has_several_ranks), no_wrap=True)
                for line in own
            )
            live.start()
            live.update(Group(*texts, bar), refresh=True)

    try:
        yield show
    finally:
        with contextlib.suppress(OSError):
            live.stop()


def _is_debugger_at_the_terminal() -> bool:
    """A rank that has reached a breakpoint holds a lock on the terminal."""
    try:
        fcntl.flock(1, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(1, fcntl.LOCK_UN)
    return False
