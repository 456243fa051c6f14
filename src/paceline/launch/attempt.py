"""One pod's part in one attempt: run the ranks, halt them when the job must, and report."""

import contextlib
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path

from paceline.launch.peers import Peers
from paceline.launch.ranks import Rank, Ranks
from paceline.launch.referee import Referee
from paceline.launch.vitals import VitalsMeter, hung_for
from paceline.masking import mask
from paceline.plan import Plan
from paceline.shared_files import SnapshotMemory
from paceline.signals import describe_exit
from paceline.store.attempts import KillRequest, Member, Outcome, PodReport, SaveRequest, Start
from paceline.store.presence import PodState, Vitals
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
        meter = VitalsMeter(ranks)
        try:
            while any(rank.is_running for rank in ranks.all):
                if ranks.logs.pump(_TICK_SECONDS):
                    meter.note_output()
                ranks.poll()
                self._watch(ranks, meter, must_leave())
            for rank in ranks.all:
                rank.kill()  # whatever it has left behind
            ranks.logs.drain()
            reports = [rank.report(self._me.name) for rank in ranks.all]
            self._files.report(self._me).create(PodReport(reports, self._problem))
            # The agent stays, since other nodes may still use its store.
            while not self._referee.try_to_conclude():
                time.sleep(_TICK_SECONDS * self._run.folder.slowness)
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
        pause = (_TICK_SECONDS if has_news else _CALM_LOOK_SECONDS) * self._run.folder.slowness
        if now - self._looked_at >= pause:
            self._looked_at = now
            vitals = meter.measure()
            pids = {str(rank.number): rank.process.pid for rank in ranks.all if rank.is_running}
            self._peers.publish(PodState.RUNNING, self._start.number, vitals, pids)
            if self._killing_since is None:
                with contextlib.suppress(ConnectionError):  # training may outlast an outage of S3
                    self._look_for_requests_to_save(ranks, must_leave, now)
                    self._look_for_reasons_to_kill(ranks, vitals, now)
        if self._killing_since is not None:
            for rank in ranks.all:
                if now - self._killing_since >= self._reprieve(rank):
                    rank.kill()

    def _look_for_requests_to_save(self, ranks: Ranks, must_leave: bool, now: float) -> None:
        if self._saving_since is not None:
            return
        if must_leave or any(rank.pulse.preempted for rank in ranks.all):
            self._files.save_request.create(SaveRequest(self._why_leaving()))
        if self._files.save_request.read():
            self._saving_since = now
            for rank in ranks.all:
                if not rank.pulse.preempted and not rank.has_failed:
                    rank.ask_to_save()

    def _why_leaving(self) -> Outcome:
        plan = self._run.plan()
        if plan.suspended or self._run.search_run().plan().suspended:
            return Outcome.STOPPED
        return Outcome.RESIZED if self._me.index >= plan.nodes else Outcome.PREEMPTED

    def _look_for_reasons_to_kill(self, ranks: Ranks, vitals: Vitals, now: float) -> None:
        request = self._files.kill_request.read()
        if request is None and (wish := self._own_wish_to_kill(ranks, vitals, now)):
            self._files.kill_request.create(wish)
            request = self._files.kill_request.read()
        if request is not None or self._files.end.read():
            if request and request.hung_seconds is not None:
                ranks.dump_stacks()
            self._killing_since = now

    def _own_wish_to_kill(self, ranks: Ranks, vitals: Vitals, now: float) -> KillRequest | None:
        if self._referee.has_lost_a_pod():
            return KillRequest()
        if seconds := hung_for(
            [vitals, *self._referee.vitals_of_others(self._me)], self._plan.hang_timeout
        ):
            return KillRequest(seconds)
        if seconds := max(rank.output.waited_seconds for rank in ranks.all):
            return KillRequest(seconds)  # NCCL has timed out, and the stacks may show on whom
        if self._saving_since is not None:  # a rank may well exit while another is still saving
            if now - self._saving_since > self._plan.grace_seconds:
                self._problem = f"the ranks did not save within {self._plan.grace_seconds} s"
                return KillRequest()
            return None
        failed = [rank for rank in ranks.all if rank.has_failed]
        if any(not (error := rank.error) or not error.is_consequence for rank in failed):
            return KillRequest()
        if failed or ranks.agent.exit_code is not None:
            self._troubled_since = self._troubled_since or now
            if now - self._troubled_since > _SETTLE_SECONDS:
                self._problem = self._agent_problem(ranks)
                return KillRequest()
        return None

    def _agent_problem(self, ranks: Ranks) -> str | None:
        if ranks.agent.exit_code is None:
            return None
        last_words = (
            mask(ranks.agent_output()).splitlines()[-1:] if ranks.agent.exit_code > 0 else []
        )
        how = describe_exit(ranks.agent.exit_code)
        return ": ".join([f"torch's elastic agent in pod {self._me.name} {how}", *last_words])

    @staticmethod
    def _reprieve(rank: Rank) -> float:
        if rank.frozen or not rank.is_running:
            return 0.0
        if rank.pulse.writing:
            return _WRITE_SECONDS
        return _EXIT_SECONDS if (error := rank.error) and not error.is_consequence else 0.0
