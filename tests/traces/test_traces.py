"""Calls and numbers recorded from Determined 0.38.1 are reproduced through the import alias."""

import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("trace", sorted(HERE.glob("traces/*.json")), ids=lambda path: path.stem)
def test_the_trace_is_reproduced(trace, cli):
    output = cli("exec", "--", sys.executable, HERE / "check.py", trace)
    assert "1 of 1 traces reproduced" in output
