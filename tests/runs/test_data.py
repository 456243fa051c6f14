"""`--data` on this machine."""

import hashlib
from pathlib import Path

import pytest
from support.cli import write
from support.servers import web_server
from support.trees import make_tree

import paceline
from paceline.backends.host.sandbox import bubblewrap

SHOW = """
    #!/bin/sh
    echo "has $(cat "${1:-$PACELINE_DATA}"/a)"
"""


def script():
    Path(write("show", SHOW)).chmod(0o755)
    return "show"


@pytest.mark.skipif(not bubblewrap(), reason="it needs bubblewrap")
def test_a_run_keeps_the_version_that_it_began_with(cli):
    first = paceline.data.push("d", make_tree("../src", {"a": b"one"}))
    assert "has one" in cli("run", script(), "--data", "d:/absent-data", "--", "/absent-data")
    assert not Path("/absent-data").exists()
    paceline.data.push("d", make_tree("../src", {"a": b"two"}))
    assert "has one" in cli("resume", "show")
    (used,) = cli.json("describe", "show")["data"]
    assert (used["source"], used["digest"]) == ("d:1", first.digest)
    assert "Did you mean 'd'" in cli("run", "show", "--data", "dd:/absent-data", status=2)


@pytest.mark.thorough
def test_a_source_that_has_changed_stops_a_resume_until_it_is_accepted(cli):
    with web_server({"/a": b"one"}) as site:
        wish = ["--data", f"{site.url}/a:./in"]
        assert "has one" in cli("run", script(), *wish)
        site.files["/a"] = b"two"
        Path("in/a").unlink()
        assert "has changed since the run first used it" in cli("resume", "show", status=1)
        assert "has two" in cli("resume", "show", *wish)
    digest = hashlib.sha256(f'3:"{hash(b"two")}"  a\n'.encode()).hexdigest()
    assert cli.json("describe", "show")["data"][0]["digest"] == digest
