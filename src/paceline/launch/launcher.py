"""One pod's launcher: it joins attempt after attempt, until the job ends or the pod must leave.

Between attempts, launchers agree through the create-once files of `store/attempts.py`.
"""

import os
import signal
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from paceline.common.addresses import reserve_port
from paceline.common.console import tell
from paceline.common.hardware import oom_kills
from paceline.common.process import OUT_OF_MEMORY, when_parent_dies
from paceline.common.retry import Clock, retry_during_outage
from paceline.common.shared_files import SnapshotMemory
from paceline.job import plan as variables
from paceline.job.plan import EXIT_DONE, EXIT_FAILED, EXIT_REPLACE_ME, Plan
from paceline.launch.attempt import Listeners, PodAttempt
from paceline.launch.attempt_records import try_to_end
from paceline.launch.bootstrap import preload
from paceline.launch.membership import Membership
from paceline.launch.tcp_store import BACKLOG
from paceline.search.ranking import finalize_checkpoints
from paceline.store.attempts import (
    Attempt,
    End,
    KillRequest,
    Outcome,
    PodId,
    PodState,
    SaveRequest,
    Start,
)
from paceline.store.runs import RunFolder
from paceline.store.spool import impatient

_LAST_CALL_SECONDS = 5.0
"""How long an elastic job that has its minimum of nodes waits for the rest."""
_MARKING_SECONDS = 6.0
"""A command that follows the run gets this long to mark a bad node, before its pod is replaced."""


@dataclass
class NodeState:
    """The state of the launcher's process, which in a search serves one run after another."""

    index: int
    name: str
    address: str
    scratch: Path
    clock: Clock = time
    is_prepared: bool = False
    machine: str | None = None
    must_leave: bool = field(default=False, init=False)
    attempt: PodAttempt | None = field(default=None, init=False)

    @classmethod
    def from_environment(cls) -> "NodeState":
        node = cls(
            int(os.environ[variables.POD_INDEX_VARIABLE]),
            os.environ[variables.POD_NAME_VARIABLE],
            os.environ[variables.POD_ADDRESS_VARIABLE],
            Path(os.environ[variables.SCRATCH_VARIABLE]),
            machine=os.environ.get(variables.NODE_NAME_VARIABLE),
        )
        when_parent_dies(node._die)
        return node

    def prepare(self, plan: Plan) -> None:
        """Preload torch, then handle SIGTERM. Before that, there is nothing to save."""
        if not self.is_prepared:
            preload(plan)
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: setattr(self, "must_leave", True))
            self.is_prepared = True

    def _die(self) -> None:
        if self.attempt:
            self.attempt.kill()
        os.kill(os.getpid(), signal.SIGKILL)


class Launcher:
    def __init__(self, run: RunFolder, index: int, node: NodeState) -> None:
        """`index` is the pod's index in this run. In a trial it may differ from `node.index`."""
        run = impatient(run)  # leases must not run on while a request waits
        self._run, self._node, self._clock = run, node, node.clock
        self._first_plan = retry_during_outage(run.plan, node.clock)
        self._me = PodId(index, node.name, uuid.uuid4().hex, node.machine)
        self._launch = self._first_plan.launch
        self._membership = Membership(
            run, self._me, self._launch, self._first_plan.nodes, node.clock
        )
        self._listeners = Listeners()
        self._has_asked_to_join = 0
        self._enough_since: float | None = None
        self._snapshots = SnapshotMemory()
        self._is_short_of_memory = False

    def serve(self) -> int:
        """Take part in the job, and return the pod's exit status."""
        self._membership.publish(PodState.WARMING)
        self._node.prepare(self._first_plan)
        while not isinstance(result := retry_during_outage(self._poll, self._clock), int):
            if result:
                self._take_part(result)
        self._snapshots.release()
        self._membership.publish(PodState.GONE)
        return result

    def _poll(self) -> PodAttempt | int | None:
        """Return an attempt to take part in, the pod's exit status, or None to poll again."""
        history, plan = self._run.attempts.history(), self._run.plan()
        last = history[-1] if history else None
        if last and last.end is None and self._me in last.start.members:
            self._drop_stale_snapshots(history)
            if plan.snapshots and any(map(self._has_killed_predecessor, history)):
                self._give_up_snapshots()
            return PodAttempt(self._run, plan, last.start, self._membership)
        if last and last.end and last.end.is_final and last.start.launch == self._launch:
            if last.end.outcome is not Outcome.SUCCEEDED:
                return EXIT_FAILED
            if plan.trial is None and self._me.index == last.start.members[0].index:
                finalize_checkpoints(plan, [self._run], lambda text: print(f"paceline: {text}"))
            return EXIT_DONE
        if self._node.must_leave or plan.launch != self._launch:
            return EXIT_REPLACE_ME
        is_sent_away = last and last.end and last.end.leaves_node and last.end.node == self._me.node
        if last and is_sent_away and self._me in last.start.members:
            self._membership.publish(PodState.GONE)
            self._clock.sleep(_MARKING_SECONDS)
            return EXIT_REPLACE_ME
        self._membership.publish(PodState.READY, len(history) + 1)
        has_started = False
        if last and last.end is None:
            self._wait_as_outsider(last.start, plan)
        elif plan.suspended and plan.trial:
            return EXIT_DONE  # the trial worker goes on to the next trial
        elif not plan.suspended and not self._is_backing_off(last):
            has_started = self._try_to_start(len(history) + 1, plan)
        if not has_started:
            self._membership.pause()
        return None

    def _drop_stale_snapshots(self, history: list[Attempt]) -> None:
        """Free the snapshots, unless the previous attempt had the same members and trusts them."""
        *earlier, new = history
        for last in earlier[-1:]:
            if last.start.members != new.start.members or (last.end and last.end.drops_snapshots):
                self._snapshots.release()

    def _take_part(self, attempt: PodAttempt) -> None:
        listeners = self._listeners if attempt.start.members[0] == self._me else Listeners()
        self._listeners, self._enough_since = Listeners(), None
        takes_snapshots = attempt.plan.snapshots and not self._is_short_of_memory
        snapshots, kills = self._snapshots if takes_snapshots else None, oom_kills()
        self._node.attempt = attempt
        attempt.run(self._node.scratch, listeners, snapshots, lambda: self._node.must_leave)
        self._node.attempt = None
        if snapshots and snapshots.is_used and oom_kills() > kills:
            self._give_up_snapshots()

    def _has_killed_predecessor(self, attempt: Attempt) -> bool:
        """Return True if memory ran out under an earlier launcher of this pod, which is gone."""
        cause = attempt.end.cause if attempt.end and attempt.start.launch == self._launch else None
        if cause is None or self._me in attempt.start.members or OUT_OF_MEMORY not in cause.message:
            return False
        return cause.pod == self._me.name or cause.message.startswith(f"pod {self._me.name} ")

    def _give_up_snapshots(self) -> None:
        if not self._is_short_of_memory:
            tell("memory ran out, so this node takes no more snapshots.")
        self._is_short_of_memory = True
        self._snapshots.release()

    def _wait_as_outsider(self, start: Start, plan: Plan) -> None:
        """Help to end an open attempt of which this pod is no member, so that it can join."""
        files = self._run.attempts.files(start.number)
        if start.launch < self._launch:
            files.end.create(End(self._clock.time(), Outcome.ABANDONED))
            return
        if self._has_asked_to_join != start.number:
            if replaced := [member for member in start.members if member.index == self._me.index]:
                if not files.report(replaced[0]).read():
                    files.kill_request.create(KillRequest())
                self._has_asked_to_join = start.number
            elif self._me.index < plan.nodes:
                if not files.kill_request.read():
                    files.save_request.create(SaveRequest(Outcome.RESIZED))
                self._has_asked_to_join = start.number
        if self._membership.leads():
            try_to_end(self._run, start, self._membership)

    def _is_backing_off(self, last: Attempt | None) -> bool:
        if last is None or last.end is None or last.start.launch != self._launch:
            return False
        return self._clock.time() < last.end.time + last.end.delay

    def _try_to_start(self, number: int, plan: Plan) -> bool:
        """Open the attempt if enough pods are ready and this one has the lowest index of them."""
        membership, now = self._membership, self._clock.monotonic()
        ready = membership.leads() and membership.ready_for(number, plan.nodes, plan.min_nodes)
        if not ready:
            self._enough_since = None
            return False
        self._enough_since = self._enough_since or now
        is_last_call = now - self._enough_since < _LAST_CALL_SECONDS + 2 * membership.longest_pause
        if ready[0] != self._me or (len(ready) < plan.nodes and is_last_call):
            return False
        # Hold the ports from here on, so that no other job can take them. They are kept if `create`
        # raises, since the file may have been written all the same.
        address = self._node.address
        sockets = [reserve_port(address) for _ in ready[:2]]
        for for_link in sockets[1:]:
            for_link.listen(BACKLOG)
        self._listeners, ports = Listeners(*sockets), [each.getsockname()[1] for each in sockets]
        start = Start(number, self._launch, self._clock.time(), ready, plan.nproc, address, *ports)
        if self._run.attempts.files(number).start.create(start):
            return True
        for each in sockets:
            each.close()
        self._listeners = Listeners()
        return False
