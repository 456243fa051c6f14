"""What the launchers' agreement costs at 8, 64 and 512 nodes, and how soon it notices a death.

The launchers are the real ones, and talk through a real TCPStore on loopback. Simulated are the
nodes, which are threads; their eight ranks each, which only count steps; and the bucket, a folder
that counts requests and takes 20 ms for each.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch.distributed  # noqa: F401 - once, before the forks

from paceline.common.heartbeat import Heartbeat, Phase
from paceline.common.records import to_json
from paceline.job.plan import Plan, Program
from paceline.launch import attempt, link, watchdog
from paceline.launch.launcher import Launcher, NodeState
from paceline.launch.rank_files import RankFiles
from paceline.launch.ranks import Rank, RankOutput
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

RANKS, REQUEST_SECONDS, STEP_SECONDS = 8, 0.02, 0.3
STEADY_SECONDS, OUTAGE_SECONDS = 20, 45
NODES_A_PROCESS = 128
FORKS = multiprocessing.get_context("fork")


class World:
    """What the simulation's processes share, by node."""

    def __init__(self, nodes: int, folder: str) -> None:
        self.nodes, self.path = nodes, f"{folder}/runs/t"
        self.requests, self.training_in, self.is_dead = (FORKS.RawArray("q", nodes) for _ in "abc")
        self.killed_at, self.is_down = FORKS.RawArray("d", nodes), FORKS.RawValue("b")


world: World


class Bucket:
    def __init__(self, node: int) -> None:
        self._node, self._lock = node, threading.Lock()

    def _request(self, path: str) -> tuple[Folder, str]:
        stop_if_dead(self._node)
        with self._lock:
            world.requests[self._node] += 1
        time.sleep(REQUEST_SECONDS)
        if world.is_down.value:
            time.sleep(5)  # as the client's own retries would take
            raise ConnectionError("the bucket does not answer")
        parent, _, name = path.rpartition("/")
        return Folder.at(parent), name

    def ls(self, path: str, detail: bool) -> list[str]:
        folder, name = self._request(path)
        return os.listdir(f"{folder.path}/{name}")  # noqa: PTH208

    def size(self, path: str) -> int:
        self._request(path)
        return Path(path).stat().st_size

    def cat_file(self, path: str, start: None) -> bytes:
        self._request(path)
        return Path(path).read_bytes()

    def pipe_file(self, path: str, data: bytes, mode: str = "overwrite") -> None:
        folder, name = self._request(path)
        if mode != "create":
            folder.write(name, data, durable=False)
        elif not folder.create(name, data):
            raise FileExistsError(path)

    def unstrip_protocol(self, path: str) -> str:
        return path


def stop_if_dead(node: int) -> None:
    """A dead node's threads stand still with their connections open, as after a power cut."""
    if world.is_dead[node]:
        threading.Event().wait()


class InThread:
    """In place of `Background`, which would take two processes for each node."""

    def __init__(self, work: Callable[[Any], Any], repeats: bool = False) -> None:
        self._work, self._answer, self._asked = work, None, threading.Event()
        threading.Thread(target=self._serve, daemon=True).start()

    def __call__(self, question: Any) -> Any:
        self._question = question
        self._asked.set()
        return self._answer

    def close(self) -> None:
        self(None)

    def _serve(self) -> None:
        while self._asked.wait() and (question := self._question) is not None:
            self._asked.clear()
            self._answer = self._work(question)
        self._work = None  # which closes its TCPStore


class FakeProcess:
    pid, exit_code, exited_at = 0, None, None

    def __init__(self, node: int) -> None:
        self._node = node

    def poll(self) -> int | None:
        return self.exit_code

    def kill(self) -> None:
        if self.exit_code is None:
            self.exit_code, world.killed_at[self._node] = -9, time.monotonic()


class FakeRanks:
    def __init__(self, run, plan, source, start, me, scratch, listener, snapshots) -> None:
        self._me, self._number, files = me, start.number, RankFiles(scratch)
        self.all = [
            Rank(number, files, Heartbeat(), FakeProcess(me.index), RankOutput(None))
            for number in start.ranks_of(me)
        ]
        if listener:
            listener.close()

    def poll(self, timeout: float) -> None:
        time.sleep(STEP_SECONDS)
        stop_if_dead(self._me.index)
        world.training_in[self._me.index] = self._number
        for rank in self.all:
            rank.heartbeat.step += 1
            rank.heartbeat.beat(Phase.TRAINING)

    def finish(self) -> list:
        return [rank.report(self._me.name) for rank in self.all]

    def kill(self) -> None: ...

    def wait(self) -> None: ...

    def tcp_store_problem(self) -> None: ...


def host(indexes: range) -> None:
    attempt.Ranks, attempt.Background, link.Background = FakeRanks, InThread, InThread
    watchdog.process_usage = lambda _: None  # it would read all of /proc for each node
    attempt.ResourceSampler = lambda: lambda _: None  # and so would this child of the launcher
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS for the name of each client
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    with Path(os.devnull).open("w") as nowhere:  # torch reports each connection that closes
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)

    def serve(index: int) -> None:
        scratch = Path(world.path).parents[1] / f"scratch-{index}"
        node = NodeState(index, f"pod-{index}", "127.0.0.1", scratch, is_prepared=True)
        Launcher(RunFolder(Folder(Bucket(index), world.path)), index, node).serve()

    for index in indexes:
        threading.Thread(target=serve, args=[index]).start()
        time.sleep(0.01)
    signal.pause()


def wait_for(condition: Callable[[], object]) -> None:
    deadline, attempts = time.monotonic() + 90, RunFolder(Folder.at(world.path)).attempts
    while not condition():
        assert time.monotonic() < deadline, [each.end for each in attempts.history()]
        time.sleep(0.1)


def measure(nodes: int, folder: str) -> dict[str, float]:
    global world
    world, figures, hosts = World(nodes, folder), {}, []
    run, victim = RunFolder(Folder.at(world.path)), nodes - 1
    sizes = {"nodes": nodes, "min_nodes": nodes, "max_nodes": nodes}
    plan = Plan(Program("script", "t.py"), folder, RANKS, imports_trainer=True, **sizes)
    run.job.write({"plan": to_json(plan), "source": {}})

    def start(indexes: range) -> psutil.Process:
        (process := FORKS.Process(target=host, args=[indexes])).start()
        hosts.append(psutil.Process(process.pid))
        return hosts[-1]

    def cpu_seconds(*processes: psutil.Process) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    def seconds_until_noticed(dead: int) -> float:
        died_at, others = time.monotonic(), [index for index in range(nodes) if index != dead]
        wait_for(lambda: all(world.killed_at[index] > died_at for index in others))
        return max(world.killed_at[index] for index in others) - died_at

    try:
        began, first, last = time.monotonic(), start(range(1)), start(range(victim, nodes))
        for index in range(1, victim, NODES_A_PROCESS):
            start(range(index, min(index + NODES_A_PROCESS, victim)))
        wait_for(lambda: min(world.training_in) == 1)
        figures["From the first launcher to all training, s"] = time.monotonic() - began

        time.sleep(5)
        before = sum(world.requests), cpu_seconds(first), cpu_seconds(*hosts[1:])
        time.sleep(STEADY_SECONDS)
        now = sum(world.requests), cpu_seconds(first), cpu_seconds(*hosts[1:])
        requests, judge, rest = ((b - a) / STEADY_SECONDS for a, b in zip(before, now, strict=True))
        figures["Store requests a second for each node, while training"] = requests / nodes
        figures["CPU of the first node's launcher, % of a core"] = 100 * judge
        figures["CPU of each other launcher, % of a core"] = 100 * rest / (nodes - 1)

        world.is_down.value = True
        time.sleep(OUTAGE_SECONDS)
        world.is_down.value = False
        time.sleep(10)
        figures[f"Nodes stopped or lost by a {OUTAGE_SECONDS} s outage"] = sum(
            map(bool, world.killed_at)
        )

        requests, died_at = sum(world.requests), time.monotonic()
        world.is_dead[victim] = True
        figures["Until all have noticed a dead node, s"] = seconds_until_noticed(victim)
        wait_for(lambda: run.attempts.history()[0].end)
        lost = run.attempts.history()[0].end.cause.lost_pods
        figures["Live nodes recorded as lost"] = len(set(lost) - {f"pod-{victim}"})
        last.kill()
        world.is_dead[victim] = False
        start(range(victim, nodes))
        wait_for(lambda: min(world.training_in) == 2)
        rate = (sum(world.requests) - requests) / (time.monotonic() - died_at) / nodes
        figures["Store requests a second for each node, from that death to the restart"] = rate

        time.sleep(5)
        first.send_signal(signal.SIGSTOP)
        figures["Until all have noticed that the first node is dead, s"] = seconds_until_noticed(0)
        rate = sum(world.requests) / (time.monotonic() - began) / nodes
        figures["Store requests a second for each node, over all of this"] = rate
    finally:
        for process in multiprocessing.active_children():
            process.kill()
            process.join()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 64, 512])
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    columns = {}
    for nodes in parser.parse_args().nodes:
        with tempfile.TemporaryDirectory() as folder:
            columns[nodes] = figures = measure(nodes, folder)
    print(f"| Nodes | {' | '.join(map(str, columns))} |\n|{'---|' * (len(columns) + 1)}")
    for name in figures:
        print(f"| {name} | {' | '.join(f'{each[name]:.3g}' for each in columns.values())} |")


if __name__ == "__main__":
    main()
