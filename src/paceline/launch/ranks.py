"""The processes of one pod in one attempt: its ranks, and the agent that numbers them."""

import contextlib
import functools
import json
import os
import signal
import socket
import time
from pathlib import Path

from paceline.launch import bootstrap, warm
from paceline.launch.child import Child
from paceline.launch.gpu_faults import GpuOutput
from paceline.launch.rank_files import RankFiles
from paceline.memory import oom_kills
from paceline.plan import ECHO_VARIABLE, Plan
from paceline.pulse import Phase, Pulse
from paceline.shared_files import SNAPSHOTS_VARIABLE, SnapshotMemory
from paceline.store.attempts import Member, RankError, RankReport, Start
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder


class Rank:
    def __init__(
        self, number: int, files: RankFiles, pulse: Pulse, process: Child, output: GpuOutput
    ) -> None:
        self.number, self.files, self.pulse, self.process = number, files, pulse, process
        self.output = output
        self.signalled = False
        self.killed = False
        self.frozen = False
        self.out_of_memory = False

    @property
    def error(self) -> RankError | None:
        return self.files.read_error()

    @property
    def is_running(self) -> bool:
        if self.killed:
            return False
        if self.process.exit_code is None:
            return True
        # A shell dies of SIGTERM at once, while the Trainer that it started is still saving.
        is_saving = self.signalled and Phase(self.pulse.phase).in_fit
        return is_saving and self.process.signal_group(0)

    @property
    def has_failed(self) -> bool:
        exited_badly = self.process.exit_code not in (None, 0) and not self.killed
        return (exited_badly and not self.pulse.preempted) or self.error is not None

    def ask_to_save(self) -> None:
        if not self.signalled and self.process.poll() is None:
            self.signalled = True
            self.process.signal_group(signal.SIGTERM)

    def kill(self) -> None:
        self.killed = self.killed or self.process.poll() is None
        self.process.kill()

    def report(self, pod: str) -> RankReport:
        pulse = self.pulse
        return RankReport(
            self.number,
            pod,
            step=pulse.step if pulse.phase != Phase.STARTING else None,
            exit_code=None if self.killed else self.process.exit_code,
            exited_at=None if self.killed else self.process.exited_at,
            error=self.error,
            preempted=pulse.preempted,
            out_of_memory=self.out_of_memory,
            frozen=self.frozen,
            stack=self.files.read_stack(),
            signalled=self.signalled,
            total_steps=pulse.total_steps or None,
            train_seconds=pulse.train_seconds,
            from_snapshot=pulse.from_snapshot,
            gpu_assertion=self.output.assertion,
            nccl_timeout=self.output.timed_out,
            gpu_is_busy=pulse.gpu_is_busy,
        )


class Ranks:
    def __init__(
        self,
        run: RunFolder,
        plan: Plan,
        start: Start,
        me: Member,
        scratch: Path,
        listener: socket.socket | None,
        snapshots: SnapshotMemory | None,
    ) -> None:
        from paceline.launch.agent import run_agent  # not before `warm.up` has set the threads

        self.logs = LogPump()
        self.all: list[Rank] = []
        self._oom_kills = oom_kills()
        gates = {number: os.pipe() for number in start.ranks_of(me)}
        openers = [opener for _, opener in gates.values()]
        echo = int(os.environ[ECHO_VARIABLE]) if plan.shipped else None

        # The agent comes first, so that it meets the other nodes while the ranks are forked.
        variables = {
            "TORCHELASTIC_RUN_ID": run.name,
            "TORCHELASTIC_RESTART_COUNT": str(start.number - 1),
            "TORCHELASTIC_MAX_RESTARTS": str(plan.max_restarts),
        }
        agent = functools.partial(run_agent, start, me, listener, openers, variables)
        scratch.mkdir(parents=True)
        self._agent_output = scratch / "agent.log"
        self.agent = Child(agent, os.open(self._agent_output, os.O_WRONLY | os.O_CREAT, 0o600))
        for opener in openers:
            os.close(opener)
        if listener:
            listener.close()

        def become_rank(gate: int, files: RankFiles, memory: str) -> None:
            self.logs.forget()
            for other, _ in gates.values():
                os.close(other)
            with os.fdopen(gate) as pipe:
                line = pipe.readline()
            while not line:  # the agent has died, and the launcher will say so
                signal.pause()
            os.environ.update({**json.loads(line), SNAPSHOTS_VARIABLE: memory})
            bootstrap.become(plan, files, in_place=warm.can_fork(plan))

        while gates:
            gate, _ = gates.pop(number := min(gates))
            files = RankFiles(scratch / f"rank-{number}")
            files.folder.mkdir()
            pulse = Pulse.at(files.pulse)
            output = GpuOutput(LogWriter(run.logs, me.name, number, start.number, echo=echo))
            memory = (
                snapshots.variable_for(number, start.world_size, start.number) if snapshots else ""
            )
            body = functools.partial(become_rank, gate, files, memory)
            process = Child(body, self.logs.open(output))
            os.close(gate)
            self.all.append(Rank(number, files, pulse, process, output))

    def poll(self) -> None:
        self.agent.poll()
        for rank in self.all:
            if rank.process.exit_code is None and rank.process.poll() == -signal.SIGKILL:
                rank.out_of_memory = not rank.killed and oom_kills() > self._oom_kills

    def agent_output(self) -> str:
        return self._agent_output.read_text(errors="replace").strip()

    def dump_stacks(self) -> None:
        asked = [r for r in self.all if r.is_running and r.pulse.dumps_stacks and not r.frozen]
        for rank in asked:
            rank.pulse.asks_about_gpu = rank.pulse.uses_gpu
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.process.pid, bootstrap.DUMP_SIGNAL)
        deadline, before = time.monotonic() + 2, None
        while time.monotonic() < deadline:
            stacks = [rank.files.read_stack() for rank in asked]
            is_answered = not any(rank.pulse.asks_about_gpu for rank in asked)
            if all(stacks) and stacks == before and is_answered:
                return
            before = stacks
            time.sleep(0.05)

    def kill(self) -> None:
        for process in (self.agent, *(rank.process for rank in self.all)):
            process.kill()

    def wait(self) -> None:
        for process in (self.agent, *(rank.process for rank in self.all)):
            process.wait()
