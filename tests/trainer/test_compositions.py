"""Scripts composed at random equal a plain one-process loop, and themselves after a resume.

`COMPOSITIONS` says how many.
"""

import os

import pytest
from support import compositions
from support.ranks import results_on_ranks

SEEDS = range(int(os.environ.get("COMPOSITIONS", 3 * len(compositions.LOADERS))))
AT_A_TIME = 6
GROUPS = [
    SEEDS[ranks - 1 :: 3][first : first + AT_A_TIME]
    for ranks in (1, 2, 3)
    for first in range(0, len(SEEDS[ranks - 1 :: 3]), AT_A_TIME)
]


@pytest.mark.parametrize("seeds", GROUPS, ids=str)
def test_a_composed_script_equals_its_oracles(seeds):
    ranks = compositions.compose(seeds[0]).ranks
    faults = results_on_ranks(ranks, compositions.check_all, seeds)
    assert not any(faults), "\n".join({str(each) for rank in faults for each in rank.items()})
