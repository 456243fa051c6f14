"""A `Session` serves a training API that is neither the Trainer nor a `Loop`."""

import contextlib
import subprocess
import sys

import pytest
import torch

from paceline.errors import InvalidCall
from paceline.search.objective import Objective
from paceline.store.runs import Store
from paceline.training.distributed import single_rank
from paceline.training.replica import Replica
from paceline.training.schedule import Batch, Schedule
from paceline.training.session import Session
from paceline.training.stateful import Adapter


class Counts(Adapter):
    tokens = seen_here = 0

    def shared_state(self):
        return {"tokens": self.tokens}

    def load_shared(self, saved):
        self.tokens = saved.shared["tokens"]

    def rank_state(self):
        return {"seen_here": self.seen_here}

    def load_rank(self, own, ranks):
        self.seen_here = own["seen_here"]


def schedule(objective):
    return Schedule(Batch(9), Batch(1), None, None, "best", False, False, objective, lambda: 1)


@contextlib.contextmanager
def session_with(adapter, checkpoint=None):
    replica = Replica(single_rank(), torch.device("cpu"))
    replica.add_model(torch.nn.Linear(1, 1))
    replica.logs_to_tensorboard = False
    session = Session(replica, schedule(Objective()), checkpoint, lambda: adapter)
    with contextlib.ExitStack() as cleanup:
        session.load(in_train_mode=True)
        session.open(cleanup, {})
        yield session


def test_an_adapters_shared_and_own_state_come_back_from_a_checkpoint():
    before, after = Counts(), Counts()
    with session_with(before) as session:
        session.progress.step, before.tokens, before.seen_here = 3, 700, 5
        session.finish()
    (saved,) = Store().loose_checkpoints.published()
    with session_with(after, saved.id) as session:
        assert (session.progress.step, after.tokens, after.seen_here) == (3, 700, 5)


@pytest.mark.parametrize(("smaller_is_better", "best"), [(True, 1), (False, 3.5)])
def test_the_best_value_has_the_lowest_score_in_either_direction(smaller_is_better, best):
    objective = Objective.of({"searcher": {"metric": "m", "smaller_is_better": smaller_is_better}})
    assert objective.best([2, float("nan"), 1, None, "text", 3.5]) == best
    assert schedule(objective).score({"m": best}) < schedule(objective).score({"m": 2})


def test_a_missing_metric_is_refused_where_it_decides_the_saves():
    with pytest.raises(InvalidCall, match=r"'loss', which searcher\.metric names, is missing"):
        schedule(Objective("loss")).score({"los": 1.0})


def test_the_core_api_does_not_import_torch():
    check = "import sys, paceline.core; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
