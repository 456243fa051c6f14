from support.backend_contract import TESTED_IN, check_contract
from support.cli import ROOT

import paceline
from paceline.backends import table
from paceline.backends.local.backend import LocalBackend
from paceline.backends.table import BACKENDS, BackendEntry


def test_the_local_backend_keeps_the_contract(cli):
    check_contract("local")


def test_every_backend_in_the_table_is_held_to_the_contract():
    assert TESTED_IN.keys() == BACKENDS.keys()
    assert all(f'check_contract("{on}")' in (ROOT / TESTED_IN[on]).read_text() for on in BACKENDS)


def test_a_run_stays_with_a_backend_that_shares_this_machines_store(cli, monkeypatch):
    calls = []

    class Toy(LocalBackend):
        def submit(self, *args):
            calls.append("submit")
            super().submit(*args)

        def delete(self, *args, **keywords):
            calls.append("delete")
            super().delete(*args, **keywords)

    monkeypatch.setattr(table, "Toy", Toy, raising=False)
    monkeypatch.setitem(BACKENDS, "toy", BackendEntry("table:Toy"))
    paceline.submit(["true"], on="toy", name="t").wait()
    for on, submits in ((None, 2), ("local", 2), (None, 2), ("toy", 3)):
        assert paceline.get_run("t").resume(on=on).wait().state == "Succeeded"
        assert calls == ["submit"] * submits
    paceline.get_run("t").remove()
    assert calls[-1] == "delete"
