"""One pod's launcher. It takes part in attempt after attempt, until the job ends or it must go."""

import contextlib
import os
import signal
import socket
import time
import uuid
from pathlib import Path

from paceline.common.console import tell
from paceline.common.hardware import oom_kills
from paceline.common.process import when_parent_dies
from paceline.common.shared_files import SnapshotMemory
from paceline.job import plan as variables
from paceline.job.plan import EXIT_DONE, EXIT_FAILED, EXIT_REPLACE_ME, Plan
from paceline.launch import warm
from paceline.launch.attempt import PodAttempt
from paceline.launch.peers import Peers
from paceline.launch.referee import Referee
from paceline.search.ranking import settle_checkpoints
from paceline.store.attempts import Attempt, End, Member, Outcome, PodState, SaveRequest, Start
from paceline.store.runs import RunFolder

_POLL_SECONDS = 0.01
_LAST_CALL_SECONDS = 5.0
"""How long an elastic job that has enough nodes waits for the rest."""


class Pod:
    """This process, which in a search serves one run after another."""

    def __init__(self) -> None:
        env = os.environ
        self.index, self.name = (
            int(env[variables.POD_INDEX_VARIABLE]),
            env[variables.POD_NAME_VARIABLE],
        )
        self.address = env[variables.POD_ADDRESS_VARIABLE]
        self.scratch = Path(env[variables.SCRATCH_VARIABLE])
        self.must_leave = self._is_warm = False
        self.current: PodAttempt | None = None
        when_parent_dies(self._die)

    def warm_up(self, plan: Plan) -> None:
        """Until this is done there is nothing to save, so SIGTERM just ends the process."""
        if not self._is_warm:
            warm.up(plan)
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: setattr(self, "must_leave", True))
            self._is_warm = True

    def _die(self) -> None:
        if self.current:
            self.current.kill()
        os.kill(os.getpid(), signal.SIGKILL)


class Launcher:
    def __init__(self, run: RunFolder, index: int, pod: Pod) -> None:
        self._run, self._me, self._pod = run, Member(index, pod.name, uuid.uuid4().hex), pod
        self._launch = run.plan().launch
        self._peers = Peers(run.presences, self._me, self._launch, run.folder.poll_factor)
        self._listener: socket.socket | None = None
        self._enough_since: float | None = None
        self._snapshots = SnapshotMemory()
        self._is_short_of_memory = False

    def serve(self) -> int:
        """The pod's exit status."""
        self._peers.publish(PodState.WARMING)
        self._pod.warm_up(self._run.plan())
        status = None
        while status is None:
            status = self._advance()
        self._snapshots.release()
        with contextlib.suppress(OSError):
            self._peers.publish(PodState.GONE)
        return status

    def _advance(self) -> int | None:
        history, plan = self._run.attempts.history(), self._run.plan()
        last = history[-1] if history else None
        if last and last.end is None and self._me in last.start.members:
            self._keep_or_drop_snapshots(history)
            self._take_part(last.start, plan)
            return None
        if last and last.end and last.end.is_final and last.start.launch == self._launch:
            if last.end.outcome is not Outcome.SUCCEEDED:
                return EXIT_FAILED
            if plan.trial is None and self._me.index == last.start.members[0].index:
                settle_checkpoints(plan, [self._run], lambda text: print(f"paceline: {text}"))
            return EXIT_DONE
        if self._pod.must_leave or plan.launch != self._launch:
            return EXIT_REPLACE_ME
        self._peers.publish(PodState.READY, len(history) + 1)
        has_started = False
        if last and last.end is None:
            self._wait_outside(last.start, plan)
        elif plan.suspended and plan.trial:
            return EXIT_DONE  # its lane goes on to the next
        elif not plan.suspended and not self._is_backing_off(last):
            has_started = self._try_to_start(len(history) + 1, plan)
        if not has_started:
            time.sleep(_POLL_SECONDS * self._run.folder.poll_factor)
        return None

    def _keep_or_drop_snapshots(self, history: list[Attempt]) -> None:
        """They serve only the very ranks of the attempt before."""
        *earlier, new = history
        for last in earlier[-1:]:
            if last.start.members != new.start.members or (last.end and last.end.drops_snapshots):
                self._snapshots.release()

    def _take_part(self, start: Start, plan: Plan) -> None:
        listener, self._listener, self._enough_since = self._listener, None, None
        referee = Referee(self._run, start, self._peers)
        self._pod.current = PodAttempt(self._run, plan, start, self._me, self._peers, referee)
        kills = oom_kills()
        snapshots = self._snapshots if plan.snapshots and not self._is_short_of_memory else None
        self._pod.current.run(self._pod.scratch, listener, snapshots, lambda: self._pod.must_leave)
        self._pod.current = None
        if snapshots and snapshots.is_used and oom_kills() > kills:
            tell("memory ran out, so this node takes no more snapshots.")
            self._is_short_of_memory = True
            self._snapshots.release()

    def _wait_outside(self, start: Start, plan: Plan) -> None:
        """An attempt is open that this pod is no part of."""
        files = self._run.attempts.files(start.number)
        if start.launch < self._launch:
            files.end.create(End(time.time(), Outcome.ABANDONED))
            return
        is_new = all(member.index != self._me.index for member in start.members)
        is_ending = files.save_request.read() or files.kill_request.read()
        if is_new and self._me.index < plan.nodes and not is_ending:
            files.save_request.create(SaveRequest(Outcome.RESIZED))
        Referee(self._run, start, self._peers).try_to_conclude()

    def _is_backing_off(self, last: Attempt | None) -> bool:
        if last is None or last.end is None or last.start.launch != self._launch:
            return False
        return time.time() < last.end.time + last.end.delay

    def _try_to_start(self, number: int, plan: Plan) -> bool:
        """The ready pod with the lowest index opens the attempt, and hosts its store."""
        ready = [member for member in self._peers.ready_for(number) if member.index < plan.nodes]
        if len(ready) < plan.min_nodes:
            self._enough_since = None
            return False
        self._enough_since = self._enough_since or time.monotonic()
        is_last_call = time.monotonic() - self._enough_since < _LAST_CALL_SECONDS
        if ready[0] != self._me or (len(ready) < plan.nodes and is_last_call):
            return False
        # The port is held from here on, so no other job can take it.
        family = socket.AF_INET6 if ":" in self._pod.address else socket.AF_INET
        listener = socket.create_server((self._pod.address, 0), family=family, backlog=4096)
        port = listener.getsockname()[1]
        start = Start(number, self._launch, time.time(), ready, plan.nproc, self._pod.address, port)
        if self._run.attempts.files(number).start.create(start):
            self._listener = listener
            return True
        listener.close()
        return False
