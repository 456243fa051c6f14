"""The arithmetic of searches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.job.plan import Bracket
from paceline.search import halving, space


def test_the_brackets_of_a_usual_config():
    counts = halving.rung_counts(937, 16, 4, 5, "standard")
    assert halving.brackets(counts, 937, 16, 4) == [
        Bracket(12, [58, 234, 937]),
        Bracket(4, [234, 937]),
    ]


@pytest.mark.parametrize(
    ("mode", "counts"),
    [("aggressive", [4]), ("standard", [4, 3, 2]), ("conservative", [4, 3, 2, 1])],
)
def test_modes_at_an_exact_power(mode, counts):
    assert halving.rung_counts(125, 1000, 5, 9, mode) == counts


@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=8),
    st.integers(1, 10**6),
    st.integers(1, 99),
    st.floats(1.1, 9),
)
def test_every_trial_has_a_bracket_whose_rungs_rise_to_the_full_time(counts, time, trials, divisor):
    brackets = halving.brackets(counts, time, trials, divisor)
    order = halving.bracket_order(brackets)
    assert len(order) == trials
    for index, bracket in enumerate(brackets):
        assert order.count(index) == bracket.trials > 0
        assert bracket.rungs == sorted(bracket.rungs)
        assert bracket.rungs[-1] == time


@pytest.mark.parametrize(
    ("own", "others", "goes_on"),
    [
        (5, [], True),
        (5, [4], False),
        (5, [5, 6], True),
        (2, [1, *range(3, 9)], True),
        (None, [9], False),
        (9, [None], True),
    ],
)
def test_a_trial_goes_on_among_the_best_quarter(own, others, goes_on):
    assert halving.goes_on(own, [own, *others], 4) == goes_on


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ({"type": "int", "minval": 0, "maxval": 5, "count": 3}, [0, 3, 5]),
        ({"type": "int", "minval": -5, "maxval": 0, "count": 3}, [-5, -3, 0]),
        ({"type": "int", "minval": 1, "maxval": 3, "count": 99}, [1, 2, 3]),
        ({"type": "double", "minval": 1, "maxval": 2, "count": 1}, [1.5]),
        ({"type": "log", "base": 10, "minval": -2, "maxval": 0, "count": 3}, [0.01, 0.1, 1]),
        ({"type": "const", "val": {"type": "x"}}, [{"type": "x"}]),
    ],
)
def test_the_axes_of_a_grid(spec, values):
    group = {"fixed": [1], "nested": {"x": spec, "c": {"type": "categorical", "vals": ["a", "b"]}}}
    points = [space.grid_point(group, index) for index in range(space.grid_size(group))]
    assert points == [{"fixed": [1], "nested": {"x": x, "c": c}} for x in values for c in "ab"]
