"""The plan of each trial of a search. It follows from the seed, whichever pod works it out."""

import dataclasses
import random

from paceline.job.plan import Experiment, Plan, Trial
from paceline.search import space
from paceline.search.halving import bracket_order

MOST_DRAWS = 100
"""For one place, if InvalidHP turns down one after another."""


def trial_name(search_name: str, place: int, draw: int = 1) -> str:
    return f"{search_name}.{place}" + (f".{draw}" if draw > 1 else "")


def trial_plan(plan: Plan, place: int, draw: int) -> Plan:
    """`place` and `draw` count from 1."""
    search, experiment = plan.search, plan.experiment
    assert search is not None and experiment is not None
    seed = random.Random(f"{plan.seed} trial {place} {draw}").randrange(2**31)
    declared = experiment.config["hyperparameters"]
    hparams = (
        space.grid_point(declared, place - 1) if search.is_grid else space.draw(declared, seed)
    )
    bracket = bracket_order(search.brackets)[place - 1]
    return dataclasses.replace(
        plan,
        seed=seed,
        number=plan.number + place,
        experiment=Experiment(experiment.config, hparams),
        search=None,
        trial=Trial(plan.number, place, bracket),
        suspended=False,
    )
