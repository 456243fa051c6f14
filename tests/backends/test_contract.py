from support.backend_contract import TESTED_IN, check_contract
from support.cli import ROOT

from paceline.backends.table import BACKENDS


def test_the_local_backend_keeps_the_contract(cli):
    check_contract("local")


def test_every_backend_in_the_table_is_held_to_the_contract():
    assert TESTED_IN.keys() == BACKENDS.keys()
    assert all(f'check_contract("{on}")' in (ROOT / TESTED_IN[on]).read_text() for on in BACKENDS)
