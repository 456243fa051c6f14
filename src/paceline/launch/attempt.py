"""One pod's part in an attempt: run its ranks, stop them when the job must, and report.

Any pod can ask all pods to save or to kill their ranks, through the `Link`. While ranks run,
nothing here waits for the network or for a bucket.
"""

import contextlib
import dataclasses
import shutil
import signal
import socket
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from paceline.common.console import listed, tell
from paceline.common.heartbeat import Phase
from paceline.common.retry import retry_during_outage
from paceline.common.shared_files import SnapshotMemory
from paceline.job.plan import Plan
from paceline.launch.attempt_records import AttemptRecords, PodNews, StoreNews, try_to_end
from paceline.launch.background import Background
from paceline.launch.diagnosis import main_stack
from paceline.launch.link import Beat, Link, Verdict
from paceline.launch.membership import LEASE_SECONDS, Membership
from paceline.launch.meter import Meter
from paceline.launch.ranks import CLEAN_UP_SECONDS, Rank, Ranks
from paceline.launch.resources import ResourceSampler, Sampled
from paceline.launch.watchdog import Stall, Watchdog
from paceline.store.attempts import (
    KillRequest,
    Outcome,
    PodActivity,
    PodReport,
    PodState,
    SaveRequest,
    Start,
)
from paceline.store.runs import RunFolder
from paceline.store.spool import Spool

_TICK_SECONDS = 0.01
_QUIET_CHECK_SECONDS = 0.15
"""Checks are rare while all is well: if the ranks fill the cores, each check delays them all."""
_SETTLE_SECONDS = 1.5
"""After a rank has only lost contact with another, wait this long for the true cause to show."""
_EXIT_SECONDS = 5.0
"""How long a rank that has raised may run its exit handlers."""
_WRITE_SECONDS = 30.0
"""How long a rank may take to finish the checkpoint that it is writing."""
_REASON_SECONDS = 2.0
"""How long a pod that must leave waits for the store to say why, before its ranks save."""


class Listeners(NamedTuple):
    """The first member's sockets, which hold the ports that `Start` names."""

    for_ranks: socket.socket | None = None
    for_link: socket.socket | None = None


class PodAttempt:
    def __init__(self, run: RunFolder, plan: Plan, start: Start, membership: Membership) -> None:
        self._run, self.plan, self.start = run, plan, start
        self._membership, self._me, self._clock = membership, membership.me, membership.clock
        self._source = run.read_job()["source"]
        self._ranks: Ranks | None = None
        self._verdict, self._stored = Verdict(), StoreNews()
        self._save: SaveRequest | None = None
        self._own_kill: KillRequest | None = None
        self._leaving_since: float | None = None
        self._saving_since: float | None = None
        self._killing_since: float | None = None
        self._troubled_since: float | None = None
        self._problem: str | None = None
        self._report: PodReport | None = None
        self._activity, self._checked_at = PodActivity(), 0.0
        self._has_shown_stall = False
        self._sampler = ResourceSampler()
        self._sampling: Background[Sequence[int], Sampled | None] | None = None

    def run(
        self,
        scratch: Path,
        listeners: Listeners,
        snapshots: SnapshotMemory | None,
        must_leave: Callable[[], bool],
    ) -> None:
        """Start this pod's ranks, and return once the attempt has ended on every pod."""
        run, start, clock = self._run, self.start, self._clock
        scratch = scratch / f"attempt-{start.number}"
        ranks = self._ranks = Ranks(
            run, self.plan, self._source, start, self._me, scratch, listeners.for_ranks, snapshots
        )
        records = AttemptRecords(run, start, self._membership)
        self._meter = Meter(scratch, ranks.all[0].number, self._sample, clock)
        try:
            with contextlib.ExitStack() as closing:
                link = Link(start, self._me, self.plan.hang_timeout, listeners.for_link, clock)
                closing.callback(link.close)
                exchange: Callable[[PodNews], StoreNews | None] = records.exchange
                if not run.folder.is_local:
                    exchange = closing.enter_context(contextlib.closing(Background(exchange)))
                self._link, self._exchange = link, exchange
                self._see_through(ranks, must_leave)
            last = self._news(PodActivity(), {})
            retry_during_outage(lambda: records.write(last), clock)
            self._membership.start_waiting()
            while not retry_during_outage(self._try_to_end, clock):
                self._membership.pause()
        finally:
            ranks.kill()
            if self._sampling:  # only after the report, since a broken GPU may hold it up
                self._sampling.close()
            ranks.wait()
            shutil.rmtree(scratch, ignore_errors=True)

    def kill(self) -> None:
        if self._ranks:
            self._ranks.kill()

    def _sample(self, rank_pids: Sequence[int]) -> Sampled | None:
        """The sampler is forked late, so that it does not delay the first step."""
        if rank_pids and not self._sampling:
            with contextlib.suppress(OSError):  # no room for another process
                self._sampling = Background(self._sampler)
        return self._sampling(rank_pids) if self._sampling else None

    def _see_through(self, ranks: Ranks, must_leave: Callable[[], bool]) -> None:
        """Return once no pod's ranks run, as far as this pod can learn."""
        watchdog = Watchdog(ranks.all, self._clock)
        while any(rank.is_running for rank in ranks.all):
            ranks.poll(_TICK_SECONDS)
            self._check(ranks, watchdog, must_leave())
        report = PodReport(ranks.finish(), self._problem, usage=self._meter.overall())
        # A report also says that the next attempt will find all that this pod has written.
        spool = Spool.of(self._run)
        sending = spool and spool.send_all_in_thread()
        while True:
            if not (sending and sending.is_alive()):
                self._report, sending = report, None
            self._check(ranks, watchdog, must_leave())
            if self._report and (self._verdict.is_over or self._stored.is_over):
                return
            self._clock.sleep(_TICK_SECONDS * (1 + len(self.start.members) / 50))

    def _try_to_end(self) -> bool:
        self._membership.publish(PodState.RUNNING, self.start.number, self._activity)
        return try_to_end(self._run, self.start, self._membership)

    def _news(self, activity: PodActivity, pids: dict[str, int]) -> PodNews:
        watches = self._me == self.start.members[0] or not self._verdict.number
        is_leaving = self._leaving_since is not None
        return PodNews(activity, pids, watches, is_leaving, self._own_kill, self._report)

    def _check(self, ranks: Ranks, watchdog: Watchdog, must_leave: bool) -> None:
        """Share this pod's progress, and act on any reason to save or to kill the ranks."""
        now = self._clock.monotonic()
        has_news = must_leave or any(r.process.exit_code is not None for r in ranks.all)
        if has_news or now - self._checked_at >= _QUIET_CHECK_SECONDS:
            self._checked_at = now
            activity = watchdog.measure()
            pids = {str(rank.number): rank.process.pid for rank in ranks.all if rank.is_running}
            usage = self._meter.latest(activity.step, list(pids.values()))
            activity = self._activity = dataclasses.replace(activity, usage=usage)
            is_leaving = must_leave or any(rank.heartbeat.preempted for rank in ranks.all)
            if is_leaving and not (self._leaving_since or self._save or self._killing_since):
                self._leaving_since = now
            self._stored = self._exchange(self._news(activity, pids)) or self._stored
            if self._killing_since is None:
                self._save_if_needed(ranks, now)
                self._kill_if_needed(ranks, activity, now)
            beat = Beat(activity, not pids, self._save, self._own_kill or self._stored.kill)
            self._verdict = self._link.exchange(beat)
        if self._killing_since is not None:
            for rank in ranks.all:
                if now - self._killing_since >= _grace_seconds(rank):
                    rank.kill()

    def _save_if_needed(self, ranks: Ranks, now: float) -> None:
        self._save = self._save or self._stored.save or self._verdict.save
        if not self._save and self._leaving_since and now - self._leaving_since > _REASON_SECONDS:
            self._save = SaveRequest(Outcome.PREEMPTED)
        if self._save and self._saving_since is None:
            self._saving_since = now
            for rank in ranks.all:
                if not rank.heartbeat.preempted and not rank.has_failed:
                    rank.ask_to_save(signal.SIGINT if self._save.interrupted else signal.SIGTERM)

    def _kill_if_needed(self, ranks: Ranks, activity: PodActivity, now: float) -> None:
        request = self._verdict.kill or self._stored.kill
        if request is None:
            request = self._own_kill = self._own_kill_request(ranks, activity, now)
        if request:
            if request.hung_seconds is not None:
                ranks.dump_stacks()
            self._killing_since = now

    def _own_kill_request(
        self, ranks: Ranks, activity: PodActivity, now: float
    ) -> KillRequest | None:
        """Return a request if a pod is silent, the job hangs, a save is late or a rank failed."""
        if (silent := self._verdict.silent) and activity.ranks:
            self._problem = f"the pods lost contact with pod {silent}"
            if self._me == next((m for m in self.start.members if m.name != silent), None):
                tell(
                    f"{self._problem}, so the ranks are stopped. It has {LEASE_SECONDS:g} s more "
                    "to report."
                )
            return KillRequest()
        stall = self._verdict.stall
        if stall and (stall.is_certain or self.plan.hang_timeout_was_given):
            return KillRequest(stall.seconds)
        if stall and not self._has_shown_stall:
            self._show_stall(stall, ranks)
        self._has_shown_stall = stall is not None
        if seconds := max(rank.output.waited_seconds for rank in ranks.all):
            return KillRequest(seconds)  # NCCL has timed out, and the stacks may show on whom
        # During a save, a rank may well exit while another is still writing.
        if since := self._saving_since or self._leaving_since:
            is_over = bool(activity.ranks) and self._is_save_overdue(ranks, activity, now - since)
        else:
            is_over = self._has_failed(ranks, now)
        return KillRequest() if is_over else None

    def _is_save_overdue(self, ranks: Ranks, activity: PodActivity, seconds: float) -> bool:
        idle = min((rank.idle_for for rank in activity.ranks), default=0.0)
        is_in_fit = any(Phase(rank.heartbeat.phase).in_fit for rank in ranks.all)
        # Ranks that a script has started may leave at different steps, and wait for ever.
        if not self.plan.rank_variables and not is_in_fit and min(idle, seconds) > CLEAN_UP_SECONDS:
            return True
        if seconds > self.plan.grace_seconds:
            self._problem = f"the ranks did not save within {self.plan.grace_seconds} s"
            return True
        return False

    def _has_failed(self, ranks: Ranks, now: float) -> bool:
        failed = [rank for rank in ranks.all if rank.has_failed]
        if any(not (error := rank.error) or not error.is_consequence for rank in failed):
            return True
        if failed or ranks.tcp_store_problem():
            self._troubled_since = self._troubled_since or now
            if now - self._troubled_since > _SETTLE_SECONDS:
                self._problem = ranks.tcp_store_problem()
                return True
        return False

    def _show_stall(self, stall: Stall, ranks: Ranks) -> None:
        ranks.dump_stacks()
        why = "It may be waiting for something outside"
        if stall.missing:
            missing = listed(list(map(str, stall.missing)))
            why = f"Rank {missing} has not come to the collective in which the others wait"
        if self._me == self.start.members[0]:
            tell(
                f"the job has not moved for {stall.seconds:.0f} s. {why}. It is left running; "
                "with --hang-timeout, it would be ended."
            )
        ranks_by_stack: dict[str, list[str]] = {}
        for rank in ranks.all:
            if rank.is_running and (dump := rank.files.read_stack()):
                ranks_by_stack.setdefault(main_stack(dump), []).append(str(rank.number))
        for stack, numbers in ranks_by_stack.items():
            tell(f"stack of rank {', '.join(numbers)}:\n{textwrap.indent(stack, '  ')}")


def _grace_seconds(rank: Rank) -> float:
    """Return how long the rank may go on after a request to kill."""
    if rank.frozen or not rank.is_running:
        return 0.0
    if rank.heartbeat.writing or rank.heartbeat.uploading:
        return _WRITE_SECONDS
    return _EXIT_SECONDS if (error := rank.error) and not error.is_consequence else 0.0
