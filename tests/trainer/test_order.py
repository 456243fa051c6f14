"""Properties of the data order."""

from hypothesis import given
from hypothesis import strategies as st

from paceline.training.data.order import BatchDealing, RowDealing

rows, step_rows, ranks = st.integers(1, 300), st.integers(1, 40), st.integers(1, 9)


def steps_of(dealing, ranks, start=0):
    return list(zip(*(dealing.shares_from(start, rank) for rank in range(ranks)), strict=True))


def own_places(step):
    return [place for share in step if not share.is_filler for place in share.places]


@given(rows, step_rows, ranks, st.integers(1, 2))
def test_each_step_holds_the_same_rows_at_any_size(rows, step_rows, ranks, fewest):
    dealing = RowDealing(rows, step_rows, ranks, fewest_rows=fewest)
    expected = [list(range(rows))[i : i + step_rows] for i in range(0, rows, step_rows)]
    assert [own_places(step) for step in steps_of(dealing, ranks)] == expected
    assert dealing.steps_from(0) == len(expected)


@given(rows, step_rows, ranks)
def test_shares_differ_by_at_most_one_row_and_no_batch_is_empty(rows, step_rows, ranks):
    for step in steps_of(RowDealing(rows, step_rows, ranks), ranks):
        counts = [share.rows for share in step]
        assert max(counts) - min(counts) <= 1
        assert all(share.places and set(share.places) <= set(share.step) for share in step)


@given(rows, st.lists(st.tuples(step_rows, ranks), min_size=1))
def test_an_epoch_counts_every_row_once_however_the_size_changes(rows, sizes):
    trained = []
    while len(trained) < rows:
        step_rows, ranks = sizes[len(trained) % len(sizes)]
        dealing = RowDealing(rows, step_rows, ranks)
        trained += own_places([next(dealing.shares_from(len(trained), r)) for r in range(ranks)])
    assert trained == list(range(rows))


@given(rows, step_rows, ranks)
def test_drop_last_leaves_only_full_steps(rows, step_rows, ranks):
    steps = steps_of(RowDealing(rows, step_rows, ranks, drop_last=True), ranks)
    assert [len(own_places(step)) for step in steps] == [step_rows] * (rows // step_rows)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), ranks, st.data())
def test_whole_batches_are_dealt_in_turn_from_any_step(sizes, ranks, data):
    dealing = BatchDealing(sizes, ranks)
    steps = steps_of(dealing, ranks)
    assert [share.rows for step in steps for share in step if share.rows] == sizes
    assert [place for step in steps for place in own_places(step)] == list(range(sum(sizes)))
    done = data.draw(st.integers(0, len(steps) - 1))
    assert steps_of(dealing, ranks, steps[done][0].step.stop) == steps[done + 1 :]
