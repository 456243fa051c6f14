"""The processes of one pod in one attempt: its ranks, and the host of their TCPStore."""

import contextlib
import functools
import os
import signal
import socket
import time
from pathlib import Path

from paceline.common.hardware import oom_kills
from paceline.common.heartbeat import PULSE_VARIABLE, Heartbeat, Phase
from paceline.common.shared_files import SNAPSHOTS_VARIABLE, SnapshotMemory
from paceline.job.plan import ECHO_VARIABLE, Plan
from paceline.launch import bootstrap, warm
from paceline.launch.child import Child
from paceline.launch.environment import variables_of_rank
from paceline.launch.gpu_faults import GpuOutput
from paceline.launch.launched_code import edited_files
from paceline.launch.processes import kill_all_with
from paceline.launch.rank_files import RankFiles
from paceline.store.attempts import Member, RankError, RankReport, Start
from paceline.store.log_pump import LogPump
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder

CLEAN_UP_SECONDS = 30.0
"""As under torchrun, for what a shell has started to end after the shell."""


class Rank:
    def __init__(
        self, number: int, files: RankFiles, pulse: Heartbeat, process: Child, output: GpuOutput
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
        # A shell dies of the signal at once, while the script that it started is still saving.
        has_time = time.time() < (self.process.exited_at or 0) + CLEAN_UP_SECONDS
        is_saving = self.signalled and (has_time or Phase(self.pulse.phase).in_fit)
        return is_saving and self.process.signal_group(0)

    @property
    def has_failed(self) -> bool:
        exited_badly = self.process.exit_code not in (None, 0) and not self.killed
        return (exited_badly and not self.pulse.preempted) or self.error is not None

    def ask_to_save(self, number: int) -> None:
        if not self.signalled and self.process.poll() is None:
            self.signalled = self.pulse.was_asked_to_stop = True
            self.process.signal_group(number)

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
            collectives=pulse.collectives,
            has_own_loop=pulse.phase == Phase.OWN_LOOP,
            has_read_hparams=pulse.has_read_hparams,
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
        self.logs = LogPump()
        self.all: list[Rank] = []
        self._oom_kills, self._scratch = oom_kills(), scratch
        echo = int(os.environ[ECHO_VARIABLE]) if plan.shipped else None
        scratch.mkdir(parents=True)
        self._host_output = scratch / "store-host.log"
        self.store_host: Child | None = None
        # A lone rank, or a launcher of the user's, hosts its own store on the port that is freed.
        if listener and plan.rank_variables and start.world_size > 1:
            from paceline.launch.store_host import host_store  # after `warm.up` has set the threads

            output_file = os.open(self._host_output, os.O_WRONLY | os.O_CREAT, 0o600)
            self.store_host = Child(functools.partial(host_store, start, listener), output_file)
        if listener:
            listener.close()
        source = run.read_job()["source"]
        is_first = start.number == 1 and not plan.trial
        edited = (
            {} if plan.shipped or is_first else edited_files(run, plan, source["code"], scratch)
        )

        def become_rank(number: int, files: RankFiles, memory: str) -> None:
            self.logs.forget()
            variables = variables_of_rank(run.name, plan, start, me, number)
            os.environ.update({k: v for k, v in variables.items() if k not in source["env"]})
            os.environ[SNAPSHOTS_VARIABLE] = memory
            bootstrap.become(plan, number, files, edited, in_place=warm.can_fork(plan))

        for number in start.ranks_of(me):
            files = RankFiles(scratch / f"rank-{number}")
            files.folder.mkdir()
            pulse = Heartbeat.at(files.pulse)
            output = GpuOutput(LogWriter(run.logs, me.name, number, start.number, echo=echo))
            memory = (
                snapshots.variable_for(number, start.world_size, start.number) if snapshots else ""
            )
            body = functools.partial(become_rank, number, files, memory)
            process = Child(body, self.logs.open(output))
            self.all.append(Rank(number, files, pulse, process, output))

    def poll(self) -> None:
        if self.store_host:
            self.store_host.poll()
        for rank in self.all:
            if rank.process.exit_code is None and rank.process.poll() == -signal.SIGKILL:
                rank.out_of_memory = not rank.killed and oom_kills() > self._oom_kills

    def store_host_output(self) -> str:
        return self._host_output.read_text(errors="replace").strip()

    def dump_stacks(self) -> None:
        asked = [r for r in self.all if r.is_running and r.pulse.dumps_stacks and not r.frozen]
        for rank in asked:
            rank.files.stack.write_bytes(b"")
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.process.pid, bootstrap.DUMP_SIGNAL)
        deadline, before = time.monotonic() + 2, None
        while time.monotonic() < deadline:
            stacks = [rank.files.read_stack() for rank in asked]
            if all(stacks) and stacks == before:
                return
            before = stacks
            time.sleep(0.05)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        kill_all_with(PULSE_VARIABLE, f"{self._scratch}/")

    def wait(self) -> None:
        for process in self._processes:
            process.wait()

    @property
    def _processes(self) -> list[Child]:
        return [*filter(None, [self.store_host]), *(rank.process for rank in self.all)]
