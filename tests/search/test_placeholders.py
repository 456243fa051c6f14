"""`{NAME}` in an entrypoint."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.frontends.determined.entrypoint import parse_entrypoint
from paceline.job.plan import Experiment, Plan
from paceline.search.space import program_args, unused_values


def trial(entrypoint, **hparams):
    declared = {name: {"type": "categorical", "vals": [value]} for name, value in hparams.items()}
    experiment = Experiment({"hyperparameters": declared}, hparams)
    return Plan(parse_entrypoint(entrypoint).program, ".", 0, experiment=experiment)


def test_each_value_is_one_word_and_other_braces_stay():
    plan = trial("python t.py --lr={lr} {name} {on} {opt.eps} {x}", lr=1e-5, name="a b", on=True)
    plan.experiment.hparams["opt"] = {"eps": [1, 2]}
    assert program_args(plan) == ["--lr=1e-05", "a b", "true", "[1, 2]", "{x}"]


@settings(max_examples=30)
@pytest.mark.parametrize("written", ["{v}", "'{v}'", '"{v}"', '"${v}"{v}'])
@given(value=st.text("a '\"$`;\\*\n"))
def test_in_a_shell_a_value_stays_text(written, value):
    words = program_args(trial(f"true && printf '<%s>' {written}", v=value))
    assert subprocess.check_output(["sh", *words], text=True) == f"<{value}>"


def test_values_that_the_entrypoint_lacks_are_named():
    assert unused_values(trial("python t.py {lr}", lr=1)) is None
    assert "varies decay," in unused_values(trial("python t.py {lr}", lr=1, decay=2))
