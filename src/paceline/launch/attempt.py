"""One pod's part in one attempt: run the ranks, halt them when the job must, and report."""

import contextlib
import shutil
import signal
import socket
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

from paceline.common.console import listed, tell
from paceline.common.heartbeat import Phase
from paceline.common.process import describe_exit
from paceline.common.redaction import mask
from paceline.common.shared_files import SnapshotMemory
from paceline.job.plan import Plan
from paceline.launch.diagnosis import main_stack
from paceline.launch.peers import Peers
from paceline.launch.ranks import CLEAN_UP_SECONDS, Rank, Ranks
from paceline.launch.referee import Referee
from paceline.launch.watchdog import Stall, VitalsMeter, stall_of
from paceline.store.attempts import (
    KillRequest,
    Member,
    Outcome,
    PodReport,
    PodState,
    SaveRequest,
    Start,
    Vitals,
)
from paceline.store.runs import RunFolder

_TICK_SECONDS = 0.01
_CALM_LOOK_SECONDS = 0.15
"""Where the ranks fill the cores, each look holds all of them up."""
_SETTLE_SECONDS = 1.5
"""A rank that only lost its peer waits this long for the true cause to show itself."""
_EXIT_SECONDS = 5.0
"""For a rank that has raised to run its exit handlers."""
_WRITE_SECONDS = 30.0
"""For the chief to finish the checkpoint that it is writing."""


class PodAttempt:
    def __init__(
        self, run: RunFolder, plan: Plan, start: Start, me: Member, peers: Peers, referee: Referee
    ) -> None:
        self._run, self._plan, self._start, self._me = run, plan, start, me
        self._peers, self._referee = peers, referee
        self._files = run.attempts.files(start.number)
        self._ranks: Ranks | None = None
        self._saving_since: float | None = None
        self._killing_since: float | None = None
        self._troubled_since: float | None = None
        self._problem: str | None = None
        self._looked_at = 0.0
        self._has_shown_stall = False

    def run(
        self,
        scratch: Path,
        listener: socket.socket | None,
        snapshots: SnapshotMemory | None,
        must_leave: Callable[[], bool],
    ) -> None:
        scratch = scratch / f"attempt-{self._start.number}"
        ranks = self._ranks = Ranks(
            self._run, self._plan, self._start, self._me, scratch, listener, snapshots
        )
        meter = VitalsMeter(ranks.all)
        try:
            while any(rank.is_running for rank in ranks.all):
                ranks.logs.pump(_TICK_SECONDS)
                ranks.poll()
                self._watch(ranks, meter, must_leave())
            for rank in ranks.all:
                rank.kill()  # whatever it has left behind
            ranks.logs.drain()
            reports = [rank.report(self._me.name) for rank in ranks.all]
            self._run.reserve.spend_if_full()
            self._files.report(self._me).create(PodReport(reports, self._problem))
            # The host of the TCPStore stays, since other nodes may still use it.
            while not self._referee.try_to_conclude():
                time.sleep(_TICK_SECONDS * self._run.folder.poll_factor)
                self._watch(ranks, meter, must_leave())
        finally:
            ranks.kill()
            ranks.wait()
            shutil.rmtree(scratch, ignore_errors=True)

    def kill(self) -> None:
        if self._ranks:
            self._ranks.kill()

    def _watch(self, ranks: Ranks, meter: VitalsMeter, must_leave: bool) -> None:
        now = time.monotonic()
        has_news = must_leave or any(r.process.exit_code is not None for r in ranks.all)
        pause = (_TICK_SECONDS if has_news else _CALM_LOOK_SECONDS) * self._run.folder.poll_factor
        if now - self._looked_at >= pause:
            self._looked_at = now
            vitals = meter.measure()
            pids = {str(rank.number): rank.process.pid for rank in ranks.all if rank.is_running}
            self._peers.publish(PodState.RUNNING, self._start.number, vitals, pids)
            if self._killing_since is None:
                with contextlib.suppress(OSError):  # training may outlast an outage, or a full disk
                    self._look_for_requests_to_save(ranks, must_leave, now)
                    self._look_for_reasons_to_kill(ranks, vitals, now)
        if self._killing_since is not None:
            for rank in ranks.all:
                if now - self._killing_since >= self._reprieve(rank):
                    rank.kill()

    def _look_for_requests_to_save(self, ranks: Ranks, must_leave: bool, now: float) -> None:
        if self._saving_since is not None:
            return
        is_leaving = must_leave or any(rank.pulse.preempted for rank in ranks.all)
        if is_leaving:
            with contextlib.suppress(OSError):  # this pod's ranks still get their signal
                self._files.save_request.create(SaveRequest(self._why_leaving()))
        if is_leaving or self._files.save_request.read():
            plans = (self._run.plan(), self._run.search_run().plan())
            number = signal.SIGINT if any(plan.interrupted for plan in plans) else signal.SIGTERM
            self._saving_since = now
            for rank in ranks.all:
                if not rank.pulse.preempted and not rank.has_failed:
                    rank.ask_to_save(number)

    def _why_leaving(self) -> Outcome:
        plan = self._run.plan()
        if plan.suspended or self._run.search_run().plan().suspended:
            return Outcome.STOPPED
        return Outcome.RESIZED if self._me.index >= plan.nodes else Outcome.PREEMPTED

    def _look_for_reasons_to_kill(self, ranks: Ranks, vitals: Vitals, now: float) -> None:
        request = self._files.kill_request.read()
        if request is None and (wish := self._own_wish_to_kill(ranks, vitals, now)):
            request = wish
            with contextlib.suppress(OSError):
                self._files.kill_request.create(wish)
                request = self._files.kill_request.read()
        if request is not None or self._files.end.read():
            if request and request.hung_seconds is not None:
                ranks.dump_stacks()
            self._killing_since = now

    def _own_wish_to_kill(self, ranks: Ranks, vitals: Vitals, now: float) -> KillRequest | None:
        if self._referee.has_lost_a_pod():
            return KillRequest()
        pods = [vitals, *self._referee.vitals_of_others(self._me)]
        stall = stall_of(pods, self._plan.hang_timeout)
        if stall and (stall.is_certain or self._plan.hang_timeout_was_given):
            return KillRequest(stall.seconds)
        if stall and not self._has_shown_stall:
            self._show(stall, ranks)
        self._has_shown_stall = stall is not None
        if seconds := max(rank.output.waited_seconds for rank in ranks.all):
            return KillRequest(seconds)  # NCCL has timed out, and the stacks may show on whom
        if self._saving_since is not None:  # a rank may well exit while another is still saving
            idle = min((rank.idle_for for rank in vitals.ranks), default=0.0)
            is_own = not self._plan.rank_variables and not any(
                Phase(r.pulse.phase).in_fit for r in ranks.all
            )
            # Ranks that a script has started may leave at different steps, and wait for ever.
            if is_own and min(idle, now - self._saving_since) > CLEAN_UP_SECONDS:
                return KillRequest()
            if now - self._saving_since > self._plan.grace_seconds:
                self._problem = f"the ranks did not save within {self._plan.grace_seconds} s"
                return KillRequest()
            return None
        failed = [rank for rank in ranks.all if rank.has_failed]
        if any(not (error := rank.error) or not error.is_consequence for rank in failed):
            return KillRequest()
        if failed or (ranks.store_host and ranks.store_host.exit_code is not None):
            self._troubled_since = self._troubled_since or now
            if now - self._troubled_since > _SETTLE_SECONDS:
                self._problem = self._store_host_problem(ranks)
                return KillRequest()
        return None

    def _show(self, stall: Stall, ranks: Ranks) -> None:
        ranks.dump_stacks()
        why = "It may be waiting for something outside"
        if stall.missing:
            missing = listed(list(map(str, stall.missing)))
            why = f"Rank {missing} has not come to the collective in which the others wait"
        if self._me == self._start.members[0]:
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

    def _store_host_problem(self, ranks: Ranks) -> str | None:
        if ranks.store_host is None or (code := ranks.store_host.exit_code) is None:
            return None
        last_words = mask(ranks.store_host_output()).splitlines()[-1:] if code > 0 else []
        return ": ".join(
            [f"the TCPStore in pod {self._me.name} {describe_exit(code)}", *last_words]
        )

    @staticmethod
    def _reprieve(rank: Rank) -> float:
        if rank.frozen or not rank.is_running:
            return 0.0
        if rank.pulse.writing:
            return _WRITE_SECONDS
        return _EXIT_SECONDS if (error := rank.error) and not error.is_consequence else 0.0
