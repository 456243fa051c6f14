"""The faults. Each hits a run that is training, and returns once it has struck."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
from victim import Victim

from paceline.store.attempts import PodState, Presence


def kill_rank(victim: Victim, dice: random.Random) -> None:
    os.kill(any_rank(victim, dice), signal.SIGKILL)


def kill_launcher(victim: Victim, dice: random.Random) -> None:
    os.kill(any_pod(victim, dice).pid, signal.SIGKILL)


def kill_node(victim: Victim, dice: random.Random) -> None:
    signal_tree(any_pod(victim, dice).pid, signal.SIGKILL)


def kill_command(victim: Victim, dice: random.Random) -> None:
    any_pod(victim, dice)
    victim.command.kill()
    victim.resume()


def terminate_pod(victim: Victim, dice: random.Random) -> None:
    os.kill(any_pod(victim, dice).pid, signal.SIGTERM)


def terminate_every_process_of_a_node(victim: Victim, dice: random.Random) -> None:
    signal_tree(any_pod(victim, dice).pid, signal.SIGTERM)


def terminate_rank_and_its_workers(victim: Victim, dice: random.Random) -> None:
    os.killpg(any_rank(victim, dice), signal.SIGTERM)


def ctrl_c(victim: Victim, dice: random.Random) -> None:
    any_pod(victim, dice)
    victim.command.send_signal(signal.SIGINT)
    victim.resume()


def freeze_rank(victim: Victim, dice: random.Random) -> None:
    os.kill(any_rank(victim, dice), signal.SIGSTOP)


def freeze_node(victim: Victim, dice: random.Random) -> None:
    signal_tree(any_pod(victim, dice).pid, signal.SIGSTOP)


def kill_chief_during_a_save(victim: Victim, dice: random.Random) -> None:
    (chief,) = victim.wait_for(
        lambda: [pod.rank_pids["0"] for pod in victim.training_pods() if "0" in pod.rank_pids]
    )
    checkpoints = Path(victim.files.checkpoints.folder.path)
    before = set(checkpoints.glob("*"))

    def is_saving() -> bool:
        new = set(checkpoints.glob("*")) - before
        return any(not (folder / "manifest.json").exists() for folder in new)

    victim.wait_for(is_saving, interval=0.001)
    time.sleep(dice.uniform(0, 0.005))
    os.kill(chief, signal.SIGKILL)


def kill_rank_during_start_up(victim: Victim, dice: random.Random) -> None:
    attempts = len(victim.files.attempts.history())
    terminate_rank_and_its_workers(victim, dice)
    pods = victim.wait_for(
        lambda: [p for p in victim.pods(PodState.RUNNING) if p.attempt > attempts and p.rank_pids],
        interval=0.002,
    )
    time.sleep(dice.uniform(0, 0.1))
    os.kill(dice.choice(list(dice.choice(pods).rank_pids.values())), signal.SIGKILL)


def kill_launcher_during_start_up(victim: Victim, dice: random.Random) -> None:
    terminate_pod(victim, dice)
    pods = victim.wait_for(lambda: victim.pods(PodState.WARMING))
    time.sleep(dice.uniform(0, 1))
    os.kill(dice.choice(pods).pid, signal.SIGKILL)


FAULTS = (
    *[kill_rank] * 3,
    *[kill_chief_during_a_save] * 2,
    *[terminate_rank_and_its_workers] * 2,
    kill_launcher,
    kill_node,
    kill_command,
    terminate_pod,
    terminate_every_process_of_a_node,
    ctrl_c,
    freeze_rank,
    freeze_node,
    kill_rank_during_start_up,
    kill_launcher_during_start_up,
)


def any_pod(victim: Victim, dice: random.Random) -> Presence:
    """After a random while, so that the fault falls anywhere in a step."""
    victim.wait_for(victim.training_pods)
    time.sleep(dice.uniform(0, 0.8))
    return dice.choice(victim.wait_for(victim.training_pods))


def any_rank(victim: Victim, dice: random.Random) -> int:
    return dice.choice(list(any_pod(victim, dice).rank_pids.values()))


def signal_tree(pid: int, number: int) -> None:
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
