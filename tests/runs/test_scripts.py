"""Scripts that know nothing of paceline, and the commands that read a run."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.cli import write

import paceline

ENVIRONMENT = """
    import atexit, json, os, sys
    import helper, torch, torch.distributed as dist

    dist.init_process_group("gloo", init_method="env://")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    names = [n for n in os.environ if n.endswith(("RANK", "WORLD_SIZE", "ROLE_NAME", "_THREADS"))]
    facts = {
        "env": {name: os.environ[name] for name in sorted(names)},
        "argv": sys.argv, "cwd": os.getcwd(), "path": sys.path[0], "name": __name__,
        "file": __file__, "total": total.item(), "threads": torch.get_num_threads(),
        "elastic": dist.is_torchelastic_launched(),
    }
    never_closed = open(f"{os.environ['OUT']}-{dist.get_rank()}.json", "w")
    json.dump(facts, never_closed)
    atexit.register(print, "exit handler of", dist.get_rank())
    dist.destroy_process_group()
"""


@pytest.mark.thorough
def test_a_plain_script_sees_what_it_sees_under_torchrun(cli, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    write("code/helper.py", "")
    script, arguments = write("code/env.py", ENVIRONMENT), ["--name", "a b", "$HOME", "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    variables = {**os.environ, "OUT": "torchrun", "PET_LOCAL_ADDR": "127.0.0.1"}
    subprocess.run([*torchrun, script, *arguments], env=variables, check=True)
    output = cli("run", script, "--nproc", 2, "--env", "OUT=ours", "--", *arguments)
    for rank in (0, 1):
        ours, theirs = (
            json.loads(Path(f"{n}-{rank}.json").read_text()) for n in ("ours", "torchrun")
        )
        assert ours == theirs
        assert f"[rank {rank}] exit handler of {rank}" in output


@pytest.mark.thorough
def test_two_runs_that_start_together_share_no_port_or_folder(cli):
    script = """
        import glob, os, pathlib, time, torch.distributed as dist
        dist.init_process_group("gloo")
        pathlib.Path(f"port-{os.environ['MASTER_PORT']}").touch()
        while len(glob.glob("port-*")) < 2:
            time.sleep(0.01)
        dist.barrier()
    """
    write("twin.py", script)
    for command in [cli.start("run", "twin.py", "--nproc", 2) for _ in range(2)]:
        command.finish()
    assert sorted(run["name"] for run in cli.json("ls")) == ["twin", "twin-2"]
    assert "fits several runs" in cli("describe", "tw", status=2)


@pytest.mark.thorough
def test_fixed_code_resumes_with_a_notice(cli):
    write("job.py", "import missing_module")
    assert "No module named 'missing_module'" in cli("run", "job.py", status=1)
    write("job.py", "print('fixed')")
    output = cli("resume", "job")
    assert "the code has changed since the last launch: job.py" in output
    assert "fixed" in output
    assert "missing_module" not in output


def test_secrets_stay_out_of_the_run_folder(cli, monkeypatch):
    monkeypatch.setenv("DB_PASS", "first-hush")
    script = """
        import os
        print(os.environ["DB_PASS"], os.environ["PLAIN"])
        raise ValueError(os.environ["HF_TOKEN"])
    """
    flags = ("--secret", "DB_PASS", "--env", "HF_TOKEN=second-hush", "--env", "PLAIN=$(HOME) $$")
    output = cli("run", write("leaky.py", script), *flags, "--max-restarts", 0, status=1)
    assert "******** $(HOME) $$" in output
    files = [path for path in Path(os.environ["PACELINE_HOME"]).rglob("*") if path.is_file()]
    assert not [path for path in files if b"-hush" in path.read_bytes()]
    assert "export HF_TOKEN" in cli("resume", "leaky", status=2)


@pytest.mark.usefixtures("finished_run")
def test_the_reading_commands(cli):
    assert cli("ls").split()[8:15] == ["t", "1", "Succeeded", "30/30", "3", "ranks", "0"]
    assert "[rank 0] step 4/30: loss" in cli("logs", "t", "-f")
    assert cli("logs", "t", "--rank", 1) == ""
    assert cli("logs", "t", "--tail", 1).startswith("[rank 0] checkpoint of step 30")
    shown = cli("metrics", "t")
    assert "accuracy" in shown
    assert any("\u2801" <= character <= "\u28ff" for character in shown)
    assert [r["step"] for r in cli.json("metrics", "t", "-m", "accuracy")] == [20, 30]
    assert "Did you mean 'loss'" in cli("metrics", "t", "-m", "los", status=2)
    assert "latest" in cli("checkpoints", "t")
    assert cli.json("wait", "t")["state"] == "Succeeded"

    cli("download", "t", "copy")
    assert Path("copy/output/bits").exists()
    assert "trainee.py" in zipfile.ZipFile("copy/code/000001.zip").namelist()
    assert "not an empty folder" in cli("download", "t", "copy", status=2)
    cli("rm", "t")
    assert cli.json("ls") == []


def test_a_model_is_never_the_last_to_hold_its_process_group(cli):
    """Freeing the group with the model can deadlock, as the next test shows by a race."""
    program = """
        import gc, weakref, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = weakref.ref(dist.group.WORLD)
        torch.optim.SGD([torch.ones(1)]).step()
        dist.destroy_process_group()
        gc.collect()
        print("is held:", group() is not None)
    """
    assert "is held: True" in cli("run", write("t.py", program))


@pytest.mark.thorough
def test_a_model_that_outlives_its_process_group_is_freed_without_a_deadlock(cli):
    program = """
        import os, torch, torch.distributed as dist

        def train(place):
            dist.init_process_group("gloo", place, rank=int(os.environ["RANK"]), world_size=3)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
            dist.destroy_process_group()

        for number in range(40):
            train(f"file://{os.environ['PACELINE_OUTPUT']}/{number}")
    """
    cli("run", write("t.py", program), "--nproc", 3, "--max-restarts", 0, "--hang-timeout", 30)


def test_a_paused_run_is_no_failure(cli):
    assert "paceline resume t" in cli("run", write("t.py", ""), "--paused")
    assert cli.json("describe", "t")["state"] == "Suspended"


def test_a_paused_run_is_at_rest_when_submit_returns():
    run = paceline.submit(["true"], paused=True)
    assert run.status().state == "Suspended"
    run.resume()
    assert run.wait().state == "Succeeded"


def test_only_exec_and_run_know_determined(cli):
    assert subprocess.run([sys.executable, "-c", "import determined"], check=False).returncode == 1
    program = """
        import determined as det, paceline
        from determined import InvalidHP, core, pytorch
        from determined.pytorch import samplers
        from determined.tensorboard.metric_writers.pytorch import TorchWriter
        assert det.pytorch is pytorch is paceline.pytorch and det.errors is paceline.errors
        assert pytorch.__spec__.name == "paceline.pytorch" and det.get_cluster_info() is None
        raise SystemExit(7)
    """
    cli("exec", "--", "python", write("check.py", program), status=7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "trian.py"], "there is no file trian.py. Did you mean 'train.py'?"),
        (["run", "broken.py"], "broken.py:2: this is not valid Python"),
        (["run", "broken.yaml"], "broken.yaml:2: this is not valid YAML"),
        (["run", "train.py", "extra"], "arguments go after --"),
        (["run", "train.py", "--epochs", "5"], "A script's own arguments go after --.\n"),
        (["run", "train.py", "--nprocs", "5"], "Did you mean '--nproc'?"),
        (["run", "train.py", "--nproc", "0"], "--nproc is 0"),
        (["run", "train.py", "--nodes", "3:1"], "--nodes is '3:1'"),
        (["run", "train.py", "--secret", "NOT_SET"], "the secret NOT_SET is not set"),
        (["run", "train.py", "--store", "train.py"], "the run cannot be made"),
        (["logs", "nothing"], "no run is named 'nothing'"),
        (["exec", "--", "no-such-program"], "'no-such-program' cannot be run"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(words, message, cli):
    write("train.py", "")
    write("broken.py", "x = 1\ndef f(:\n")
    write("broken.yaml", "a: 1\n\tb: 2\n")
    output = cli(*words, status=2)
    assert message in output
    assert output.count("\n") == 1
    assert not Path(os.environ["PACELINE_HOME"]).exists()


def test_a_name_in_use_is_refused_and_that_run_is_untouched(cli):
    run = paceline.submit(["echo", "hello"], name="My Run")
    assert run.wait().state == "Succeeded"
    assert "a run named my-run exists" in cli("run", "--name", "my-run", "--", "true", status=2)
    assert [line.text for line in paceline.get_run("My Run").logs()] == ["hello"]


@pytest.mark.parametrize(("word", "unneeded"), [("--help", {"fsspec"}), ("ls", set())])
def test_the_command_line_starts_without_heavy_imports(word, unneeded):
    command = [sys.executable, "-X", "importtime", "-m", "paceline", word]
    modules = set(subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).split())
    assert "paceline.cli.main" in modules
    assert not {"torch", "pydantic", "numpy", *unneeded} & modules
