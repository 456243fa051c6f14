"""The processes of one pod in one attempt: its ranks, and the host of their TCPStore."""

import contextlib
import fcntl
import functools
import os
import re
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from paceline.common.hardware import oom_kills
from paceline.common.heartbeat import HEARTBEAT_VARIABLE, Heartbeat, Phase
from paceline.common.process import describe_exit
from paceline.common.records import Json
from paceline.common.redaction import mask
from paceline.common.shared_files import SnapshotMemory
from paceline.job.plan import ECHO_VARIABLE, Plan
from paceline.launch import bootstrap
from paceline.launch.launched_code import edited_files
from paceline.launch.processes import Child, kill_all_with
from paceline.launch.rank_files import DUMP_SIGNAL, RankFiles
from paceline.launch.tcp_store import BACKLOG, open_tcp_store
from paceline.store.attempts import PodId, RankError, RankReport, Start
from paceline.store.log_pump import LineSink, LogPump
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder
from paceline.store.spool import Spool, patient

CLEAN_UP_SECONDS = 30.0
"""How long a shell's children may outlive it after a signal, as under torchrun."""

_ASSERTION = re.compile(
    r"([^/\s]{1,99}:\d+): .{0,2000}block: \[[\d,]+\], thread: \[[\d,]+\] (Assertion .{1,300})"
)
_NCCL_TIMEOUT = re.compile(r"OpType=(\w+).*Timeout\(ms\)=(\d+)")


class RankOutput:
    """Passes a rank's output on to its log, and notes the first CUDA assert or NCCL timeout."""

    def __init__(self, log: LineSink) -> None:
        self._log = log
        self.assertion: str | None = None
        self.timed_out: str | None = None
        """The collective that timed out, such as ALLREDUCE."""
        self.waited_seconds = self.written_at = 0.0

    def write(self, texts: Sequence[str]) -> None:
        self.written_at = time.monotonic()
        for text in texts:
            if not self.assertion and "] Assertion " in text and (found := _ASSERTION.search(text)):
                self.assertion = mask(f"{found[2].rstrip('.')} ({found[1]})")
            is_timeout = not self.timed_out and "Watchdog caught collective operation" in text
            if is_timeout and (found := _NCCL_TIMEOUT.search(text)):
                self.timed_out, self.waited_seconds = found[1], int(found[2]) / 1000
        self._log.write(texts)

    def show(self, texts: Sequence[str]) -> None:
        self.written_at = time.monotonic()
        self._log.show(texts)

    def flush(self, *, at_once: bool) -> None:
        self._log.flush(at_once=at_once)


class Rank:
    def __init__(
        self,
        number: int,
        files: RankFiles,
        heartbeat: Heartbeat,
        process: Child,
        output: RankOutput,
    ) -> None:
        self.number, self.files, self.heartbeat, self.process = number, files, heartbeat, process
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
        is_saving = self.signalled and (has_time or Phase(self.heartbeat.phase).in_fit)
        return is_saving and self.process.signal_group(0)

    @property
    def has_failed(self) -> bool:
        exited_badly = self.process.exit_code not in (None, 0) and not self.killed
        return (exited_badly and not self.heartbeat.preempted) or self.error is not None

    def ask_to_save(self, number: int) -> None:
        if not self.signalled and self.process.poll() is None:
            self.signalled = self.heartbeat.was_asked_to_stop = True
            self.process.signal_group(number)

    def kill(self) -> None:
        self.killed = self.killed or self.process.poll() is None
        self.process.kill()

    def report(self, pod: str) -> RankReport:
        heartbeat = self.heartbeat
        return RankReport(
            self.number,
            pod,
            step=heartbeat.step if heartbeat.phase != Phase.STARTING else None,
            exit_code=None if self.killed else self.process.exit_code,
            exited_at=None if self.killed else self.process.exited_at,
            error=self.error,
            preempted=heartbeat.preempted,
            out_of_memory=self.out_of_memory,
            frozen=self.frozen,
            stack=self.files.read_stack(),
            signalled=self.signalled,
            total_steps=heartbeat.total_steps or None,
            train_seconds=heartbeat.train_seconds,
            from_snapshot=heartbeat.from_snapshot,
            gpu_assertion=self.output.assertion,
            nccl_timeout=self.output.timed_out,
            gpu_is_busy=heartbeat.gpu_is_busy,
            collectives=heartbeat.collectives,
            has_own_loop=heartbeat.phase == Phase.OWN_LOOP,
            has_read_hparams=heartbeat.has_read_hparams,
            was_alone=heartbeat.is_alone,
            is_in_step=heartbeat.begun_step == heartbeat.step + 1,
        )


class Ranks:
    def __init__(
        self,
        run: RunFolder,
        plan: Plan,
        source: Json,
        start: Start,
        me: PodId,
        scratch: Path,
        listener: socket.socket | None,
        snapshots: SnapshotMemory | None,
    ) -> None:
        self._logs = LogPump()
        self.all: list[Rank] = []
        self._oom_kills, self._scratch, self._pod_name = oom_kills(), scratch, me.name
        echo = int(os.environ[ECHO_VARIABLE]) if plan.shipped else None
        scratch.mkdir(parents=True)
        self._tcp_store_output = scratch / "store-host.log"
        self._tcp_store: Child | None = None
        self._reserved = listener
        if listener and plan.rank_variables and start.world_size > 1:
            listener.listen(BACKLOG)
            output_file = os.open(self._tcp_store_output, os.O_WRONLY | os.O_CREAT, 0o600)
            self._tcp_store = Child(
                functools.partial(_host_tcp_store, start, listener), output_file
            )
        # A lone rank hosts its own store on the port that stays reserved. A launcher of the user's
        # gets it free, since it may bind it without SO_REUSEADDR.
        if listener and (self._tcp_store or not plan.rank_variables):
            listener.close()
        # A first attempt follows its launch at once, unless the job has waited in a queue.
        is_first = start.number == 1 and not (plan.trial or plan.shipped or run.pointer.read())
        edited = (
            {} if plan.shipped or is_first else edited_files(run, plan, source["code"], scratch)
        )

        def become_rank(number: int, files: RankFiles, memory: str) -> None:
            self._logs.forget()
            _fetch_output(run, scratch)
            bootstrap.set_rank_environment(
                run.name, plan, start, number, files, memory, source["env"]
            )
            bootstrap.run_rank(plan, number, files, edited)

        for number in start.ranks_of(me):
            files = RankFiles(scratch / f"rank-{number}")
            files.folder.mkdir()
            heartbeat = Heartbeat.at(files.heartbeat)
            output = RankOutput(LogWriter(run.logs, me.name, number, start.number, echo=echo))
            memory = (
                snapshots.variable_for(number, start.world_size, start.number) if snapshots else ""
            )
            body = functools.partial(become_rank, number, files, memory)
            process = Child(body, self._logs.open(output))
            self.all.append(Rank(number, files, heartbeat, process, output))

    def poll(self, timeout: float) -> None:
        """Wait up to `timeout` for output and store it, then reap the processes that have ended."""
        self._logs.pump(timeout)
        if self._tcp_store:
            self._tcp_store.poll()
        for rank in self.all:
            if rank.process.exit_code is None and rank.process.poll() == -signal.SIGKILL:
                rank.out_of_memory = not rank.killed and oom_kills() > self._oom_kills

    def finish(self) -> list[RankReport]:
        """Once no rank runs, kill what they have left behind, store their output and report."""
        for rank in self.all:
            rank.kill()
        self._logs.drain()
        return [rank.report(self._pod_name) for rank in self.all]

    def tcp_store_problem(self) -> str | None:
        """Describe how this pod's TCPStore has died, if it has."""
        if self._tcp_store is None or (code := self._tcp_store.exit_code) is None:
            return None
        output = self._tcp_store_output.read_text(errors="replace").strip() if code > 0 else ""
        ending = f"the TCPStore in pod {self._pod_name} {describe_exit(code)}"
        return ": ".join([ending, *mask(output).splitlines()[-1:]])

    def dump_stacks(self) -> None:
        asked = [r for r in self.all if r.is_running and r.heartbeat.dumps_stacks and not r.frozen]
        for rank in asked:
            rank.files.stack.write_bytes(b"")
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.process.pid, DUMP_SIGNAL)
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
        kill_all_with(HEARTBEAT_VARIABLE, f"{self._scratch}/")

    def wait(self) -> None:
        for process in self._processes:
            process.wait()
        if self._reserved:
            self._reserved.close()

    @property
    def _processes(self) -> list[Child]:
        return [*filter(None, [self._tcp_store]), *(rank.process for rank in self.all)]


def _fetch_output(run: RunFolder, scratch: Path) -> None:
    """Bring in what other pods wrote in earlier attempts. One rank does it for the pod."""
    if spool := Spool.of(patient(run)):
        with (scratch / "fetched").open("a") as done:
            fcntl.lockf(done, fcntl.LOCK_EX)
            if not os.fstat(done.fileno()).st_size:
                spool.files.fetch(patient(run).output)
                done.write("yes")


def _host_tcp_store(start: Start, listener: socket.socket) -> None:
    """Host the store at which the ranks meet, as torchrun's agent does, until killed.

    It has threads, so it runs in a child: the launcher must stay safe to fork.
    """
    _store = open_tcp_store(start.address, start.port, listener)
    while True:
        signal.pause()
