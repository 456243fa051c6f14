"""Ordinary scripts end the same way, with the same files, under torchrun and under paceline."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import PACELINE, wait_for, write

ENDING = """
    import os, pathlib, signal, time

    def reach():
        # The last rank meets its end here, once all have come.
        rank, size, how = (os.environ[name] for name in ("RANK", "WORLD_SIZE", "ENDING"))
        pathlib.Path(f"reached-{rank}").touch()
        while len(list(pathlib.Path().glob("reached-*"))) < int(size):
            time.sleep(0.01)
        is_last = int(rank) == int(size) - 1
        if how == "exception" and is_last:
            raise ValueError("as planned")
        if how == "kill" and is_last:
            os.kill(os.getpid(), signal.SIGKILL)
        if how != "end":
            pathlib.Path(f"waiting-{rank}").touch()
            time.sleep(3600)
"""
DDP = """
    import torch, torch.distributed as dist
    from ending import reach
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(4):
        model(torch.ones(2) * dist.get_rank()).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            with open("history.txt", "a") as file:
                print(epoch, model.module.weight.tolist(), file=file)
        if epoch == 2:
            reach()
    dist.destroy_process_group()
"""
BEST = """
    import pathlib
    from ending import reach
    for epoch in range(5):
        with open("epochs.txt", "a") as file:
            print(epoch, file=file)
        pathlib.Path("best.txt").write_text(str(epoch))
        if epoch == 3:
            reach()
"""
CAUGHT = """
    from ending import reach
    try:
        reach()
    except KeyboardInterrupt:
        open("interrupted.txt", "w").write("weights")
"""
CLEAN_UP = """
    import atexit, pathlib
    from ending import reach
    atexit.register(pathlib.Path("at-exit.txt").touch)
    never_closed = open("buffered.txt", "w")
    never_closed.write("text")
    try:
        reach()
    finally:
        pathlib.Path("finally.txt").touch()
"""
HANDLER = """
    import pathlib, signal, sys
    from ending import reach
    def save(number, _):
        pathlib.Path(f"signal-{number}.txt").touch()
        sys.exit(0)
    signal.signal(signal.SIGINT, save)
    signal.signal(signal.SIGTERM, save)
    reach()
"""
FACTS = """
    import os, sys
    from ending import reach
    names = [n for n in sorted(os.environ) if n.endswith(("RANK", "_SIZE", "_NAME", "_RESTARTS"))]
    with open(f"facts-{os.environ['RANK']}.txt", "w") as file:
        print(sys.argv[1:], __name__, __package__, file=file)
        print({n: os.environ[n] for n in names if not n.startswith("PACELINE")}, file=file)
    reach()
"""
WORKERS = """
    import torch
    from ending import reach
    if __name__ == "__main__":
        rows = list(torch.utils.data.DataLoader(range(6), 2, num_workers=1))
        with open("rows.txt", "w") as file:
            print(rows, file=file)
        reach()
"""
SHELL = """
    #!/bin/sh
    echo "$1" > "shell-$RANK.txt"
    exec python -c 'import ending; ending.reach()'
"""
# The file, its text, torchrun's words, and the variables that it also reads.
SCRIPTS = {
    "ddp": ("t.py", DDP, "--standalone --nproc_per_node 2 t.py", {}),
    "best": ("t.py", BEST, "--standalone t.py", {}),
    "caught": ("t.py", CAUGHT, "--standalone --nnodes=1:1 t.py", {}),
    "clean-up": ("t.py", CLEAN_UP, "--standalone --monitor-interval 0.05 t.py", {}),
    "handler": ("t.py", HANDLER, "--standalone t.py", {}),
    "arguments": ("t.py", FACTS, "--standalone --role trainer t.py --epochs 9 -m -- x", {}),
    "variables": ("t.py", FACTS, "t.py", {"PET_NPROC_PER_NODE": "2", "PET_STANDALONE": "1"}),
    "module": ("pkg/t.py", FACTS, "--standalone --nproc-per-node=2 -m pkg.t --lr 1", {}),
    "workers": ("t.py", WORKERS, "--standalone t.py", {}),
    "shell": ("t.sh", SHELL, "--standalone --nproc-per-node 2 --no-python sh t.sh word", {}),
}
ENDINGS = ("end", "exception", "kill", "ctrl-c")


def outcome(launcher, folder, script, ending):
    name, text, words, variables = SCRIPTS[script]
    write(folder / name, text)
    write(folder / "ending.py", ENDING)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, **variables, "ENDING": ending, "PET_LOCAL_ADDR": "127.0.0.1", "PATH": path}
    process = subprocess.Popen([*launcher, *words.split()], cwd=folder, env=env)
    if ending == "ctrl-c":
        wait_for(lambda: 0 < len([*folder.glob("waiting-*")]) == len([*folder.glob("reached-*")]))
        process.send_signal(signal.SIGINT)
    return process.wait() == 0, {file.name: file.read_text() for file in folder.glob("*.txt")}


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        pytest.param(script, ending, marks=[pytest.mark.thorough] * (row != 2 * column))
        for row, script in enumerate(SCRIPTS)
        for column, ending in enumerate(ENDINGS)
    ],
)
def test_the_same_files_and_the_same_success_as_under_torchrun(script, ending, cli):
    theirs = outcome([sys.executable, "-m", "torch.distributed.run"], Path("a"), script, ending)
    assert theirs[0] == (ending == "end")
    assert outcome([*PACELINE, "torchrun"], Path("b"), script, ending) == theirs


def test_flags_that_join_hosts_by_hand_show_the_way(cli):
    words = ("--nnodes", 2, "--node_rank", 1, "--master_addr", "a", write("t.py", ""))
    assert "paceline run t.py --on k8s --nodes 2" in cli("torchrun", *words, status=2)
