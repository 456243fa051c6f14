"""`paceline verify` on real runs: sound scripts pass, and each planted fault is named."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
from support.cli import ROOT, wait_for, write
from support.servers import webhook

import paceline
from paceline.errors import RunFailed, UsageError

PLANTED = ROOT / "tests/support/planted_faults.py"
EXAMPLES = ROOT / "examples"
thorough = pytest.mark.thorough

TRIAL = """
    import torch
    from paceline import pytorch

    def counter(calls=0):
        def count():
            nonlocal calls
            return (calls := calls + 1)
        return count

    class Line(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.context, self.count = context, counter()
            self.model = context.wrap_model(torch.nn.Linear(1, 1))
            rate = context.get_hparam("rate")
            self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), rate))

        def build_training_data_loader(self):
            return pytorch.DataLoader(torch.linspace(0, 1, 20)[:, None], 4, shuffle=True)

        build_validation_data_loader = build_training_data_loader

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.context.backward(loss := (self.model(batch) - 1).square().mean() / self.count())
            self.context.step_optimizer(self.optimizer)
            return loss

        def evaluate_batch(self, batch):
            return {"loss": self.model(batch).mean()}
"""


TIDY = """
    import os, pathlib, shutil, torch
    from safetensors.torch import save_file
    from paceline.pytorch import Loop

    shutil.rmtree("plots", ignore_errors=True)
    if os.path.exists("results"):
        os.rename("results", f"results-{os.getpid()}")
    pathlib.Path("downloaded").touch()
    log = open("log.csv", "w")
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    torch.jit.script(model).save("scripted.pt")
    torch.export.save(torch.export.export(model, (torch.ones(1),)), "exported.pt2")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = Loop()
    model = loop.wrap_model(model)
    for epoch in loop.epochs(9, keep=[optimizer]):
        for batch in loop.batches(torch.utils.data.DataLoader(torch.ones(2, 1))):
            model(batch).sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), "best.pt")
        save_file(model.state_dict(), "out/model.safetensors")
        os.makedirs(f"out/epoch-{epoch}", exist_ok=True)
        torch.save(model.state_dict(), f=f"out/epoch-{epoch}/draft")
        os.replace(f"out/epoch-{epoch}/draft", "out/last.pt")
        pathlib.Path("latest").unlink()
        os.symlink(f"out/epoch-{epoch}", "latest")
"""


def test_the_files_of_a_real_run_come_through_unchanged(cli):
    def contents():
        paths = (path for path in Path().rglob("*") if "__pycache__" not in path.parts)
        return {str(path): path.is_file() and path.read_bytes() for path in paths}

    write("t.py", TIDY)
    for name in ("best.pt", "log.csv", "plots/a/loss.png", "out/model.safetensors", "out/last.pt"):
        write(name, f"the real {name}")
    for name in ("results/a/table.csv", "scripted.pt", "exported.pt2"):
        write(name, "real")
    Path("latest").symlink_to("out/last.pt")
    before = contents()
    assert "identical: " in cli("verify", "t.py", "--steps", 6, "--no-adapters")
    assert contents() == {**before, "downloaded": b""} and Path("latest").is_symlink()


def test_a_folder_in_which_a_real_run_is_active_is_left_alone(cli):
    run = paceline.submit(["sleep", "600"], name="real", detach=True)
    try:
        with pytest.raises(UsageError, match=r"the run real is active in .* Verify a copy"):
            paceline.verify(write("t.py", "open('touched', 'w')"))
    finally:
        run.stop(kill=True)
    assert not Path("touched").exists()
    assert paceline.verify("t.py").outcome == "cannot be resumed"


def test_a_sound_script_is_identical_and_leaves_nothing_behind(cli, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with webhook() as hook:
        output = cli("verify", PLANTED, PLANTED.parent, "--notify", hook.url, "--", "none")
    assert "identical: " in output
    assert "12 steps on 1 rank, across an epoch's end" in output
    assert "resumed from steps 3, 5 and 9" in output
    assert "differ in them too: `began`, `seconds`." in output
    assert not hook.messages and not Path(os.environ["PACELINE_HOME"]).exists()
    assert not Path("published").exists() and not list(scratch.glob("paceline*"))


@pytest.mark.parametrize(
    ("fault", "outcome", "step", "kind", "named"),
    [
        (
            "step-counter",
            "does not resume",
            4,
            "learning rate",
            "`next_step.value` (0, not 3)",
        ),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ("unseeded-rng", "not repeatable", 1, "batch", "Give `loader.dataset.rng` a fixed"),
                ("urandom", "not repeatable", 1, "batch", "os.urandom"),
                ("set-order", "not repeatable", 1, "batch", "the order of a set"),
                ("now-and-then", "not repeatable", 1, "batch", "IS_SECOND_START"),
                ("clock", "not repeatable", 1, "learning rate", "not from the clock"),
                ("torch-generator", "does not resume", 4, "weight", "generator `noise.held`"),
                ("python-random", "does not resume", 4, "weight", "generator `coin.held`"),
                ("second-loader", "does not resume", 4, "weight", "the iterator `extra`"),
                ("stateful-dataset", "does not resume", 4, "batch", "`loader.dataset.reads`"),
                ("stateful-collate", "does not resume", 4, "batch", "`loader.collate_fn.last`"),
                ("scaler", "does not resume", 4, "weight", "the number `next_scale.value`"),
                ("epoch-counter", "does not resume", 11, "weight", "the number `next_epoch.value`"),
                ("ema", "loses state", 4, "tensor", "the tensor `average.held`"),
                ("late-milestone", "loses state", 4, "number", "pass --ignore step"),
            ]
        ),
    ],
)
def test_a_planted_fault_is_named(cli, fault, outcome, step, kind, named):
    verdict = paceline.verify(PLANTED, PLANTED.parent, args=[fault])
    print(verdict)
    assert not verdict and verdict.outcome == outcome
    assert (verdict.difference.step, verdict.difference.kind) == (step, kind)
    assert named in str(verdict)


@thorough
def test_a_fault_on_one_rank_is_put_down_to_it(cli):
    output = cli("verify", PLANTED, PLANTED.parent, "--nproc", 2, "--", "rank-1", status=1)
    assert "does not resume: " in output and "on 2 ranks" in output
    assert "Not restored: the random generator `noise.held` on rank 1." in output


@thorough
def test_a_restart_that_crashes_does_not_resume(cli):
    verdict = paceline.verify(PLANTED, PLANTED.parent, args=["first-step-only"])
    assert verdict.outcome == "does not resume"
    assert "the restarted script has failed" in verdict.summary and "offset" in verdict.summary


@thorough
def test_a_search_is_verified_by_one_trial_whose_counter_is_named(cli):
    config = """
        entrypoint: line:Line
        hyperparameters: {global_batch_size: 4, rate: {type: double, minval: 0.01, maxval: 0.1}}
        searcher: {name: random, metric: loss, max_trials: 50, max_length: {epochs: 2}}
    """
    write("line.py", TRIAL)
    found = cli.json("verify", write("search.yaml", config), ".", status=1)
    assert (found["outcome"], found["steps"]) == ("does not resume", 10)
    assert [each["name"] for each in found["suspects"]] == ["trial.count.calls"]
    assert "callback's state_dict" in found["fix"]


@thorough
def test_a_global_counter_under_lightning_is_named(cli):
    script = (EXAMPLES / "frameworks/with_lightning.py").read_text()
    script = script.replace("devices=2", "devices=1, accumulate_grad_batches=2").replace(
        "        return loss\n", "        SEEN.append(1)\n        return loss / len(SEEN)\n"
    )
    verdict = paceline.verify(write("t.py", f"SEEN = []\n{script}"), steps=4)
    assert verdict.outcome == "does not resume" and verdict.difference.step == 3
    assert [each.name for each in verdict.suspects] == ["SEEN"]


@thorough
def test_a_script_can_read_the_users_datasets_but_not_add_to_them(cli):
    paceline.data.push("rows", Path(write("rows/x.txt", "1 2 3 4")).parent)

    def train():
        import torch

        import paceline.pytorch

        text = paceline.data.files("rows:1")[0].open().read()
        assert text == Path(os.environ["PACELINE_DATA"], "x.txt").read_bytes()
        paceline.data.push("rows", Path(__file__))
        loop = paceline.pytorch.Loop()
        model = loop.wrap_model(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in loop.epochs(1):
            for row in loop.batches([torch.tensor([[float(word)]]) for word in text.split()]):
                model(row).sum().backward()
                optimizer.step()

    verdict = paceline.verify(train, ".", data=["rows:./staged"])
    assert verdict, str(verdict)
    assert [str(each) for each in paceline.data.ls()] == ["rows:1"]


def test_an_endless_plain_script_is_told_that_it_cannot_be_resumed(cli):
    script = """
        import torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        while True:
            optimizer.step()
    """
    output = cli("verify", write("plain.py", script), status=1)
    assert "cannot be resumed: paceline keeps no state" in output and "Loop" in output


def test_a_command_that_fails_or_stands_still_raises_and_is_cleaned_up(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(RunFailed, match=r"without any kill: (.|\n)*no such data"):
        paceline.verify(["sh", "-c", "echo no such data; exit 3"])
    with pytest.raises(RunFailed, match="raise --timeout"):
        paceline.verify(["tail", "-f", os.devnull], timeout=0.5)
    assert not list(tmp_path.glob("paceline-verify-*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_run_and_removes_the_scratch_store(cli, tmp_path, monkeypatch, number):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    running = cli.start("verify", "--", "sh", "-c", f"touch began; tail -f {os.devnull}")
    wait_for(Path("began").exists)
    running.process.send_signal(number)
    running.finish(128 + number)
    assert not [*tmp_path.glob("paceline-verify-*"), *tmp_path.glob("paceline-undo-*")]


def test_a_manifest_cannot_be_resumed():
    assert paceline.verify(EXAMPLES / "pytorchjob/elastic.yaml").outcome == "cannot be resumed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1}, "Give 2 or more"),
        ({"timeout": 0}, "above 0"),
        ({"ignore": "step"}, "Give a list"),
        ({"test": True}, "takes no --test"),
        ({"nprocs": 2}, "Did you mean 'nproc'"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        paceline.verify(PLANTED, **options)


@thorough
@pytest.mark.parametrize(
    "words",
    [
        "own_loop/train.py --nproc 2",
        "fashion_mnist/train.py",
        "fashion_mnist/const.yaml",
        "fashion_mnist/adaptive.yaml",
        "frameworks/with_lightning.py",
        "frameworks/with_transformers.py",
    ],
)
def test_the_examples_are_identical(cli, words):
    target, *flags = words.split()
    print(output := cli("verify", EXAMPLES / target, *flags))
    assert "identical: " in output
