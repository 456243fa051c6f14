"""Every way of starting a job, and scripts that start their own ranks."""

import os
import pty
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
from support.cli import PACELINE, wait_for, write
from support.servers import reserved_port

import paceline

PLACE = "import os, sys; print('rank', os.environ.get('RANK'), 'of', sys.argv[1:])"


def printed(*args, **options):
    run = paceline.submit(*args, **options)
    assert run.wait().state == "Succeeded", [line.text for line in run.logs()]
    return sorted(line.text for line in run.logs())


def test_a_command_is_a_rank_only_with_nproc_and_env_wins():
    command = ["python", write("t.py", PLACE), "x"]
    assert printed(command) == ["rank None of ['x']"]
    assert printed("t.py", env={"RANK": "-1"}) == ["rank -1 of []"]
    assert len(printed(command, nproc="cpu")) == len(os.sched_getaffinity(0))
    with pytest.raises(paceline.errors.UsageError, match="needs a GPU"):
        paceline.submit(command, nproc="gpu")
    with pytest.raises(paceline.errors.UsageError, match="whole number"):
        paceline.submit(command, nproc=2.5)


def test_a_module_a_command_and_a_shell_script_without_its_run_bit(cli):
    write("pkg/__init__.py", "")
    write("pkg/train.py", f"from . import __name__\n{PLACE}")
    assert "rank 0 of ['-m']" in cli("run", "-m", "pkg.train", "--", "-m")
    assert "a b" in cli("run", "--", "echo", "a", "b")
    assert "c" in cli("resume", "echo", "--", "printf", "c").splitlines()
    assert printed(write("job.sh", "[[ -n $1 ]] && echo $1"), args=["a b"]) == ["a b"]


@pytest.mark.thorough
def test_a_script_spawns_ranks_that_meet_at_a_port_of_its_own():
    script = """
        import os, sys, torch.distributed as dist, torch.multiprocessing as mp
        def main(rank, port):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            dist.init_process_group("gloo", rank=rank, world_size=2)
            os.write(1, f"joined {rank}\\n".encode())
            dist.destroy_process_group()
        if __name__ == "__main__":
            mp.spawn(main, [sys.argv[1]], nprocs=2)
    """
    with reserved_port() as port:
        assert {"joined 0", "joined 1"} <= set(printed(write("t.py", script), args=[port]))


def test_a_lone_ranks_port_is_kept_for_it():
    script = """
        import errno, os, socket, torch.distributed as dist
        try:
            socket.socket().bind(("127.0.0.1", int(os.environ["MASTER_PORT"])))
        except OSError as error:
            print(errno.errorcode[error.errno])
        dist.init_process_group("gloo")
        print("joined")
    """
    assert {"EADDRINUSE", "joined"} <= set(printed(write("t.py", script)))


def test_torchrun_on_each_node_finds_the_others_and_is_stopped_cleanly(cli):
    script = """
        import pathlib, signal, sys, time, torch.distributed as dist
        dist.init_process_group("gloo")
        def save(*_):
            time.sleep(0.5)
            pathlib.Path(f"saved-{dist.get_rank()}").touch()
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        pathlib.Path(f"ready-{dist.get_rank()}").touch()
        time.sleep(3600)
    """
    write("t.py", script)
    words = ("sh", write("job.sh", "python -m torch.distributed.run t.py\necho never"))
    command = cli.start("run", "--nodes", 2, "--", *words)
    wait_for(lambda: Path("ready-0").exists() and Path("ready-1").exists())
    assert "starts the script again from its top" in cli("stop", "job")
    assert sorted(map(str, Path().glob("saved-*"))) == ["saved-0", "saved-1"]
    assert "never" not in command.finish(status=1)


def test_a_breakpoint_gives_a_prompt_in_its_rank_and_pauses_the_watch(cli):
    script = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.optim.SGD([torch.ones(1)]).step()
        answer = 41
        if dist.get_rank() == 1:
            breakpoint()
        dist.barrier()
        print("after", answer, input() if dist.get_rank() else "")
    """
    ours, theirs = pty.openpty()
    words = [*PACELINE, "run", write("t.py", script), "--nproc", "2", "--hang-timeout", "1"]
    process, screen = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs), []

    def shows(pattern):
        while select.select([ours], [], [], 0)[0]:
            screen.append(os.read(ours, 4096))
        return re.search(pattern, b"".join(screen))

    wait_for(lambda: shows(rb"\(Pdb, rank 1\) "))
    os.write(ours, b"import time; time.sleep(3); answer += 1; print(answer * 100)\n")
    wait_for(lambda: shows(b"4200"))
    os.write(ours, b"continue\ntyped\n")
    wait_for(lambda: shows(b"after 42 typed") and process.poll() is not None)
    assert process.returncode == 0


def test_without_a_terminal_a_breakpoint_is_passed():
    lines = printed(write("t.py", "breakpoint()\nimport pdb; pdb.set_trace()\nprint('after')"))
    assert [line.split()[0] for line in lines] == ["after", "paceline:", "paceline:"]


def test_ctrl_c_saves_a_loop_and_then_reaches_its_handler(cli):
    script = """
        import itertools, pathlib, torch
        from paceline.pytorch import Loop
        loop = Loop()
        loop.wrap_model(torch.nn.Linear(1, 1))
        try:
            for _ in loop.epochs(1):
                for _ in loop.batches(itertools.count()):
                    pathlib.Path("training").touch()
        except KeyboardInterrupt:
            print("interrupted")
            raise
    """
    command = cli.start("run", write("t.py", script), "--nproc", 2)
    wait_for(Path("training").exists)
    command.process.send_signal(signal.SIGINT)
    output = command.finish(status=1)
    assert output.count("interrupted") == 2
    assert "Traceback" not in output
    run = paceline.get_run("t")
    assert (run.status().state, run.status().cause, len(run.checkpoints())) == (
        "Suspended",
        None,
        1,
    )


SEARCH = """
    entrypoint: python t.py {flags}
    hyperparameters: {{lr: {{type: categorical, vals: [0.1, 0.2, 0.3]}}}}
    searcher: {{name: grid, metric: loss}}
"""
LOOP = """
    import torch
    from paceline.pytorch import Loop
    loop = Loop()
    loop.wrap_model(torch.nn.Linear(1, 1))
    list(loop.epochs(1))
"""


def test_a_search_gives_its_values_to_the_command_line_and_its_trials_one_code():
    write("t.py", "import sys; print(*sys.argv[1:]); open(__file__, 'w').write('print(0)')")
    run = paceline.submit(write("c.yaml", SEARCH.format(flags="--lr {lr}")))
    assert run.wait().state == "Succeeded"
    said = [line.text for trial in run.trials() for line in trial.logs()]
    assert said == ["--lr 0.1", "--lr 0.2", "--lr 0.3"]


@pytest.mark.parametrize("script", ["", LOOP], ids=["plain", "loop"])
def test_a_search_whose_values_are_never_read_fails_at_its_first_trial(script):
    write("t.py", script)
    run = paceline.submit(write("c.yaml", SEARCH.format(flags="")))
    status = run.wait()
    assert (status.state, len(run.trials())) == ("Failed", 1)
    assert "Add `--lr {lr}` to the entrypoint" in status.cause.message


def test_a_config_without_a_searcher_runs_once_with_what_determined_offers(cli):
    script = """
        import json, os, subprocess, sys
        import determined as det
        info = det.get_cluster_info()
        if len(sys.argv) == 1:
            print("slots", json.loads(os.environ["DET_EXPERIMENT_CONFIG"])["resources"]["slots"])
            wrap = [sys.executable, "-m", "determined.launch.wrap_rank"]
            words = ([*wrap, str(n), "--", sys.executable, "t.py", str(n)] for n in info.slot_ids)
            sys.exit(max(worker.wait() for worker in list(map(subprocess.Popen, words))))
        rank = int(sys.argv[1])
        place = dict(rank=rank, size=2, local_rank=rank, local_size=2, cross_rank=0, cross_size=1)
        with det.core.init(distributed=det.core.DistributedContext(**place)) as core:
            core.alert(title=f"sum {sum(core.distributed.allgather(rank + 1))}")
    """
    write("t.py", script)
    config = "entrypoint: python3 t.py\nresources: {slots_per_trial: 2, slots: 0}"
    assert {"slots 0", "[rank=1] alert (info): sum 3"} <= set(printed(write("c.yaml", config)))
    assert cli.json("describe", "work")["state"] == "Succeeded"
