"""A script's own variables and objects come back from a resume without being listed."""

import pytest
from support.habits import HABITS
from support.toy import Points, bits, network, weights_of
from torch.utils.data import DataLoader

from paceline.pytorch import Batch, Loop
from paceline.store.runs import Store


def train(habit, checkpoint=None):
    loop = Loop(checkpoint_period=Batch(1), latest_checkpoint=checkpoint)
    model = loop.wrap_model(network())
    result = habit(loop, model, DataLoader(Points(8), 2))
    return result, bits(weights_of(model))


def checkpoints():
    return {each.step: each.id for each in Store().loose_checkpoints.published()}


@pytest.mark.parametrize(
    "steps", [(6, 8), pytest.param(range(1, 13), marks=pytest.mark.thorough)], ids=["two", "all"]
)
@pytest.mark.parametrize("name", HABITS)
def test_a_resume_ends_as_an_unbroken_run(name, steps, capsys):
    expected, saved = train(HABITS[name]), checkpoints()
    assert [step for step in steps if train(HABITS[name], saved[step]) != expected] == []
    assert ("not exact" in capsys.readouterr().err) == ("is_lost" in name)
