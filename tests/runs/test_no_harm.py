"""paceline deletes, reruns and stores nothing that the user did not mean it to."""

import os
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest
from support.cli import wait_for, write
from support.runs import trainee

import paceline
from paceline.errors import UsageError


def paused(name=None):
    return paceline.submit(write("train.py", ""), name=name, paused=True)


def test_only_an_exact_name_changes_a_run(cli):
    paused("exp-10"), paused("other")
    assert "Did you mean 'exp-10'?" in cli("rm", "other", "exp-1", status=2)
    found = paceline.get_run("exp-1")
    for change in (found.remove, found.stop, found.resume, lambda: found.scale(2)):
        with pytest.raises(UsageError, match="exact name"):
            change()
    assert len(cli.json("ls")) == 2


@pytest.mark.parametrize(
    "names",
    [
        ("实验一", "实验二", "实验三"),
        ("lr_1e-3", "lr_1e+3", "lr 1e 3"),
        [f"{'a' * 50}{n}" for n in "123"],
    ],
)
def test_distinct_names_stay_distinct(names):
    *made, absent = names
    runs = [paused(name).name for name in made]
    assert [paceline.get_run(name).name for name in made] == runs == list(dict.fromkeys(runs))
    with pytest.raises(UsageError):
        paceline.get_run(absent).remove()
    paceline.get_run(made[0]).remove()
    with pytest.raises(UsageError, match="exists"):
        paused(made[1])


def test_a_number_that_is_also_a_name_is_refused():
    paused("precious"), paused("1")
    with pytest.raises(UsageError, match="the number of precious, and the name given to run-1"):
        paceline.get_run(1)


DIES_ONCE = """
    import os, pathlib, signal
    with open("starts", "a") as file:
        file.write("x")
    if pathlib.Path("starts").read_text() == "x":
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_plain_script_is_started_again_only_when_asked(cli):
    output = cli("run", write("t.py", DIES_ONCE), status=1)
    assert "restarts it only with --max-restarts" in output
    assert Path("starts").read_text() == "x"
    assert "starts again from its top" in cli("resume", "t")
    Path("starts").unlink()
    cli("run", write("c.yaml", "entrypoint: python t.py\nmax_restarts: 1"))
    assert Path("starts").read_text() == "xx"


EDITS = """
    import os, pathlib, signal, helper
    print("main 1, helper", helper.VALUE, "settings", open("settings.yaml").read(), flush=True)
    if not os.path.exists("edited"):
        for path in map(pathlib.Path, ("t.py", "helper.py", "settings.yaml", "job.sh")):
            path.write_text(path.read_text().replace(str(2 - 2 // 2), "22"))
        open("edited", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    "words",
    [["t.py"], pytest.param(["t.py", "--spawn"], marks=pytest.mark.thorough), ["job.sh"]],
    ids=" ".join,
)
def test_a_restart_runs_the_launched_code_and_resume_takes_the_edits(words, cli):
    write("t.py", EDITS), write("helper.py", "VALUE = 1"), write("settings.yaml", "1")
    write("job.sh", "echo shell 1\npython t.py")
    output = cli("run", *words, "--name", "t", "--max-restarts", 2)
    assert output.count("main 1, helper 1 settings 1") == 2
    assert "shell 22" not in output
    assert "main 22, helper 22 settings 22" in cli("resume", "t")


def test_what_a_job_writes_itself_is_not_taken_for_an_edit(cli):
    script = """
        import pathlib, subprocess
        progress = pathlib.Path("progress.yaml")
        progress.write_text(count := str(int(progress.read_text()) + 1))
        subprocess.run(f"echo {count} | tee config.yaml unused.*", shell=True)
        print("try", count, "reads", open("config.yaml").read())
        raise SystemExit(count != "3")
    """
    for name in ("progress.yaml", "config.yaml", "unused.sh"):
        write(name, "0")
    output = cli("run", "--max-restarts", 5, "--", "python", write("t.py", script))
    assert "try 3 reads 3" in output


def test_resume_names_changed_code_and_variables_of_the_whole_project(cli, monkeypatch):
    write("src/model.py", "")
    write("scripts/train.py", "import os; os.getenv('DATA'), os.getenv('MODE')")
    monkeypatch.setenv("DATA", "/real/place"), monkeypatch.setenv("MODE", "a")
    path = Path(paceline.submit("scripts/train.py", paused=True).path)
    assert "/real/place" not in (path / "job.json").read_text()
    write("src/model.py", "WIDTH = 2")
    monkeypatch.delenv("DATA"), monkeypatch.setenv("MODE", "b"), monkeypatch.setenv("OTHER", "c")
    output = cli("resume", "train")
    assert "the code has changed since the last launch: src/model.py." in output
    assert "last launch: DATA (no longer set), MODE (changed)." in output


def test_no_secret_reaches_the_store_and_a_restart_registers_no_second_version(cli, monkeypatch):
    script = """
        import os, sys, torch, paceline, keys
        from paceline.pytorch import Loop
        print(os.environ["HF_TOKEN"], sys.argv[1:], "loss 0.2048", len("".join(sys.argv[1:])))
        loop = Loop()
        loop.wrap_model(torch.nn.Linear(1, 1))
        for _ in loop.epochs(1):
            list(loop.batches(range(2)))
        paceline.models.register("m")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(9)
    """
    write("keys.py", "KEY = 'HUSH_1'"), write(".gitignore", "keys.py"), write("id_rsa", "HUSH_2")
    monkeypatch.setenv("HF_TOKEN", "HUSH_3")
    args = ["--wandb-key", "HUSH_4", "api_key=HUSH_5"]
    output = cli("run", write("t.py", script), "--env", "MAX_TOKEN=2048", "--", *args)
    assert f"loss 0.2048 {len(''.join(args))}" in output
    assert [version.number for version in paceline.models.ls("m")] == [1]
    store = Path(os.environ["PACELINE_HOME"])
    with zipfile.ZipFile(store / "runs/t/code/000001.zip") as code:
        assert sorted(code.namelist()) == [".gitignore", "t.py"]
    assert not [
        path for path in store.rglob("*") if path.is_file() and b"HUSH" in path.read_bytes()
    ]
    for path in (store, store / "runs/t", store / "runs/t/job.json"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    assert "Give them again after --" in cli("resume", "t", status=2)


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]):
        pytest.skip("needs the right to mount")
    monkeypatch.setenv("PACELINE_HOME", str(disk))
    yield disk
    subprocess.call(["umount", "--lazy", disk])


def fill(disk):
    """Again and again, since a running job frees the room of a draft now and then."""
    for _ in range(20):
        subprocess.call(f"cat /dev/zero >> {disk}/fill", shell=True, stderr=subprocess.DEVNULL)


WAITS = """
    import os, time
    open("ready", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
"""


def test_on_a_full_disk_a_run_can_be_stopped_and_removed(small_disk, cli):
    command = cli.start("run", "--name", "t", "--", "python", write("t.py", WAITS))
    wait_for(Path("ready").exists)
    fill(small_disk)
    assert "t is Suspended" in cli("stop", "t")
    assert "Traceback" not in command.finish(status=1)
    fill(small_disk)
    assert "is full" in cli("resume", "t", status=1)
    cli("rm", "t")


def test_a_disk_that_fills_up_or_is_read_only_is_named(small_disk, cli):
    script = write("t.py", WAITS + "    raise SystemExit(1)")
    command = cli.start("run", "--name", "t", "--", "python", script)
    wait_for(Path("ready").exists)
    fill(small_disk)
    Path("go").touch()
    assert f"the disk of {small_disk}/runs/t is full" in command.finish(status=1)
    cli.wait_until_no_process_is_left()
    subprocess.check_call(["mount", "-o", "remount,ro", small_disk])
    assert "Failed" in cli("ls")
    for words in (("rm", "t"), ("resume", "t")):
        assert "is read-only" in cli(*words, status=1)


def test_one_damaged_file_costs_only_that_file(cli):
    cli(*trainee("--nproc 1", mishaps=[("kill", 0, 9)]))
    run = paceline.get_run("t")
    files = [p for p in Path(run.path).rglob("*") if p.is_file() and p.name != "job.json"]
    lines, reports = len(list(run.logs())), len(run.metrics())
    for path in files:
        whole = path.read_bytes()
        for damaged in (b"", whole[:20], b"\0" * 9 + b"\n" + whole):
            path.write_bytes(damaged)
            again = paceline.get_run("t")
            assert lines >= len(list(again.logs())) >= (1 if path.parent.name == "logs" else lines)
            assert len(again.metrics()) >= (1 if path.parent.name == "metrics" else reports)
            assert again.checkpoints()
        path.write_bytes(whole)
    for path in files:
        if not {"checkpoints", "output"} & set(path.parts):
            path.write_bytes(b"")
    cli("describe", "t")
    assert "resuming at step 30" in cli("resume", "t")
    Path(run.path, "job.json").write_bytes(b"")
    cli("rm", "t")


@pytest.mark.thorough
def test_a_ranks_first_threaded_call_gives_the_bits_of_its_second(cli):
    """Plain PyTorch with MKL fails about one fork in 50."""
    script = """
        import os, torch
        odd = 0
        for _ in range(400):
            if not (pid := os.fork()):
                torch.set_num_threads(2)
                x = torch.rand(256, 256)
                x @ x
                os._exit(not torch.equal(x.tanh(), x.tanh()))
            odd += os.waitpid(pid, 0)[1] != 0
        print(odd, "differ")
    """
    assert "0 differ" in cli("run", write("t.py", script)).splitlines()
