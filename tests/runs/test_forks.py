import math
import re
from pathlib import Path

import pytest
from support.cli import write
from support.runs import outcome, trainee

import paceline
from paceline.errors import UsageError
from paceline.store.checkpoints import CheckpointManifest, expendable

STAGES = """
    import sys, torch
    from paceline.pytorch import Epoch, Loop

    loop = Loop(checkpoint_period=Epoch(1), metric="distance")
    model = loop.wrap_model(torch.nn.Linear(3, 1))
    loader = torch.utils.data.DataLoader(torch.randn(8, 3), 4, shuffle=True)
    for stage in (0, 1):
        rate = (0.01, float(sys.argv[1]))[stage]
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.5)
        for epoch in loop.epochs(4):
            for rows in loop.batches(loader):
                optimizer.zero_grad()
                (loss := (model(rows) - 1).square().mean()).backward()
                optimizer.step()
                loop.log(loss=loss)
            loop.validate(loader, lambda rows: {"distance": float(epoch)})
"""


def history(name):
    return [(r.fit, r.group, r.step, r.metrics) for r in paceline.get_run(name).metrics()]


def test_a_fork_with_no_change_repeats_its_parents_bits_and_outlives_it(cli):
    cli(*trainee("--nproc 2 --keep-checkpoints 9", save_every=7))
    expected = outcome()
    said = cli("fork", "t", "--step", 16)
    assert "resuming at step 14" in said
    assert outcome() == expected
    cli("rm", "t")
    assert outcome("t-fork") == expected
    assert re.search("Forked from: +t at step 14", cli("describe", "t-fork"))
    assert cli.json("ls")[0]["parent"]["step"] == 14
    assert paceline.models.register("m", "t-fork").about["parent"]["run"] == "t"


def test_a_fork_of_a_later_stage_takes_other_arguments_and_another_size(cli):
    write("stages.py", STAGES)
    cli("run", "stages.py", "--keep-checkpoints", 9, "--", 0.1)
    said = cli("fork", "stages", "--step", 4, "--name", "calm", "--nproc", 2, "--", 0.001)
    assert "lr: 0.1 -> 0.001" in said and "the arguments `0.001` replace all of `0.1`" in said
    parent, fork = history("stages"), history("calm")
    shared = sum((fit, step) <= (1, 4) for fit, _, step, _ in parent)
    assert (fork[:shared], len(fork)) == (parent[:shared], len(parent))
    assert fork[shared] != parent[shared]
    kept = {(each["training"], each["step"]) for each in cli.json("checkpoints", "calm")}
    assert kept == {(1, 2), (1, 8), (2, 2), (2, 4), (2, 6), (2, 8)}

    compared = cli("metrics", "stages", "calm", "-m", "loss")
    assert re.search(r"\[1\] stages +8 .*\n\[2\] calm +8 ", compared)
    assert compared.count("[2]") == 4  # in a table and on a plot, for each training
    assert list(cli.json("metrics", "stages", "calm")) == ["stages", "calm"]

    run = paceline.get_run("stages")
    for wrong, message in (
        ({"step": 1}, "no checkpoint up to step 1, only those of 2, 4"),
        ({"checkpoint": "nothing"}, "not the id of one checkpoint"),
        ({"name": "calm"}, "a run named calm exists"),
    ):
        with pytest.raises(UsageError, match=message):
            run.fork(**wrong)
    (run.files.checkpoints.folder / run.checkpoints()[-1].id).write("state_dict.pth", b"")
    with pytest.raises(UsageError, match="is damaged"):
        run.fork()
    assert len(cli.json("ls")) == 2


LIGHTNING = """
    import sys, lightning as L, torch

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(3, 1)

        def training_step(self, rows, index):
            return self.net(rows).square().mean()

        def validation_step(self, rows, index):
            self.log("distance", -self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    best = L.pytorch.callbacks.ModelCheckpoint("ckpts", monitor="distance", save_last=True)
    loader = torch.utils.data.DataLoader(torch.randn(8, 3), 4)
    trainer = L.Trainer(max_epochs=int(sys.argv[1]) + 1, logger=False, callbacks=best)
    trainer.fit(Module(), loader, loader)
"""
TRANSFORMERS = """
    import sys, torch, transformers as T

    T.set_seed(0)
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    model = T.BertForSequenceClassification(T.BertConfig(vocab_size=20, **sizes))
    rows = [dict(input_ids=x, labels=int(x[0] > 9)) for x in torch.randint(20, (64, 5))]
    args = T.TrainingArguments(
        "out", learning_rate=float(sys.argv[1]), max_steps=24, eval_strategy="steps", eval_steps=4,
        save_steps=4, load_best_model_at_end=True, use_cpu=True, report_to=[], disable_tqdm=True,
    )
    trainer = T.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:16])
    trainer.train()
    print("is the best:", trainer.evaluate()["eval_loss"] == trainer.state.best_metric)
"""


@pytest.mark.thorough
def test_a_lightning_fork_leaves_its_parents_checkpoint_files_alone(cli):
    cli("run", write("t.py", LIGHTNING), "--", 0)
    before = {path: path.read_bytes() for path in Path("ckpts").iterdir()}
    cli("fork", "t", "--", 2)
    assert {path: path.read_bytes() for path in before} == before
    assert Path("ckpts/epoch=2-step=6.ckpt").exists()


@pytest.mark.thorough
def test_a_transformers_fork_ends_with_its_own_best_though_another_has_replaced_that_folder(cli):
    cli("run", write("t.py", TRANSFORMERS), "--keep-checkpoints", 20, "--", 0.02)
    cli("fork", "t", "--step", 12, "--", 0.5)
    assert "is the best: True" in cli("fork", "t", "--step", 20, "--", 3)


def test_the_last_checkpoint_before_a_loss_overflows_is_kept():
    losses = enumerate([1.0, 2.0, 3.0, math.inf, math.nan, math.inf])
    saved = [CheckpointManifest(str(i), i, i, validation={"loss": x}) for i, x in losses]
    assert [each.step for each in expendable(saved, 2, 0)] == [0, 1, 3]
