"""`paceline.submit` with a function, on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import notebooks
from support.cli import write

import paceline
from paceline.errors import RunFailed


def test_what_a_notebook_defines_runs_and_raises(cli):
    notebooks.check_cells("local")


@pytest.mark.thorough
def test_the_example_notebook_runs(cli):
    notebooks.check_example()


@pytest.mark.thorough
def test_a_script_in_another_folder_submits_a_function_with_its_imports(cli):
    write("project/helper.py", "ANSWER = 42")
    script = """
        import paceline, torch
        def answer():
            import helper
            return torch.tensor([helper.ANSWER])
        print(paceline.submit(answer).result())
    """
    printed = subprocess.check_output([sys.executable, write("project/main.py", script)], text=True)
    assert printed == "tensor([42])\n"
    assert paceline.get_run("answer").result().item() == 42  # in any process, at any later time


@pytest.mark.thorough
def test_a_failure_without_an_exception_to_send_is_a_runfailed(cli, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "very-secret")
    leak = paceline.submit(
        lambda: {}[os.environ["API_TOKEN"]], secrets=["API_TOKEN"], max_restarts=0
    )
    killed = paceline.submit(lambda: os.kill(os.getpid(), 9), max_restarts=0, name="<b>killed")
    with pytest.raises(RunFailed, match=r"KeyError: '\*+'"):
        leak.result()
    assert not [
        p for p in Path(leak.path).rglob("*") if p.is_file() and b"very-secret" in p.read_bytes()
    ]
    with pytest.raises(RunFailed, match="SIGKILL"):
        killed.result()


def test_the_html_view_keeps_output_as_text(cli):
    run = paceline.submit(print, args=["<script>alert(1)</script>"])
    assert run.result() is None
    assert "&lt;script&gt;" in run._repr_html_()
    assert "<script>" not in run._repr_html_()


def test_a_local_shell_has_the_runs_folder_and_variables(cli):
    cli("run", write("t.py", ""), "--env", "COLOUR=blue")
    output = cli(
        "shell", "t", "--", "sh", "-c", 'ls; echo "$COLOUR $PACELINE_OUTPUT"; exit 3', status=3
    )
    assert output == f"t.py\nblue {paceline.get_run('t').path}/output\n"
