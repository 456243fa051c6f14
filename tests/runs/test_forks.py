import re

import pytest
from support.cli import write
from support.runs import outcome, trainee

import paceline
from paceline.errors import UsageError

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
    assert "lr: 0.1 -> 0.001" in said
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
