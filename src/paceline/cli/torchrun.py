"""`paceline torchrun`: torchrun's command line and its PET_ variables, for a local run."""

import argparse
import os
import sys

import typer

from paceline.common.console import tell
from paceline.errors import InvalidValue

_USED = (
    *("nnodes", "nproc-per-node", "max-restarts", "node-rank"),
    *("role", "rdzv-id", "local-ranks-filter"),
)
# How torchrun's own processes meet and watch. On one node, the script cannot tell.
_NEEDLESS = (
    *("rdzv-backend", "rdzv-endpoint", "rdzv-conf", "master-addr", "master-port", "local-addr"),
    *("monitor-interval", "start-method"),
)
_WITHOUT_EFFECT = (
    *("log-dir", "redirects", "tee", "logs-specs", "event-log-handler", "numa-binding"),
    *("duplicate-stdout-filters", "duplicate-stderr-filters", "signals-to-handle"),
    "shutdown-timeout",
)
_SWITCHES = ("standalone", "module", "no-python", "run-path", "virtual-local-rank")
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}


def torchrun(call: typer.Context) -> None:
    """Take torchrun's own command line, so that `alias torchrun='paceline torchrun'` works."""
    from paceline.cli.follow import Follower
    from paceline.client import submit

    given = _parse(call.obj)
    _check_it_is_one_node(given)
    if given.virtual_local_rank:
        raise InvalidValue("--virtual-local-rank is not supported. Use LOCAL_RANK in the script.")
    if unused := [f"--{name}" for name in _WITHOUT_EFFECT if vars(given)[name.replace("-", "_")]]:
        tell(f"{', '.join(unused)}: no effect here. `paceline logs RUN --rank N` has all output.")
    target: str | list[str] = given.training_script
    is_module = bool(given.module)
    if given.no_python:
        target, is_module = [given.training_script], False
    elif (python := os.environ.get("PYTHON_EXEC", sys.executable)) != sys.executable:
        target, is_module = [python, "-u", *["-m"] * is_module, given.training_script], False
    variables = {"ROLE_NAME": given.role, "TORCHELASTIC_RUN_ID": given.rdzv_id}
    shown = [_number("--local-ranks-filter", each) for each in _split(given.local_ranks_filter)]
    with Follower(detach=False) as follower:
        run = submit(
            target,
            args=given.training_script_args,
            module=is_module,
            nproc=given.nproc_per_node or 1,
            max_restarts=given.max_restarts and _number("--max-restarts", given.max_restarts),
            env={name: value for name, value in variables.items() if value},
            nodes=1,
            on="local",
            detach=False,
        )
        raise typer.Exit(follower.follow(run, ranks=shown))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="paceline torchrun", description=torchrun.__doc__)
    for name in (*_USED, *_NEEDLESS, *_WITHOUT_EFFECT, *_SWITCHES):
        spellings = (_SHORT.get(name), f"--{name}", f"--{name.replace('-', '_')}")
        flags = dict.fromkeys(filter(None, spellings))
        variable = os.environ.get(f"PET_{name.replace('-', '_').upper()}")
        if name in _SWITCHES:
            parser.add_argument(*flags, action="store_true", default=variable not in (None, "0"))
        else:
            parser.add_argument(*flags, default=variable or None, metavar="VALUE")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser.parse_args(argv)


def _check_it_is_one_node(given: argparse.Namespace) -> None:
    nodes = given.nnodes or "1"
    most = _number("--nnodes", nodes.rpartition(":")[2])
    if most != 1 or _number("--node-rank", given.node_rank or "0"):
        target = f"{'-m ' * given.module}{given.training_script}"
        raise InvalidValue(
            "hosts are not joined by hand here: one command starts them all. Use `paceline run "
            f"{target} --on k8s --nodes {nodes} --nproc {given.nproc_per_node or 1} -- ARGS`."
        )


def _split(text: str | None) -> list[str]:
    return text.split(",") if text else []


def _number(flag: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise InvalidValue(f"{flag} is '{text}'. Give a whole number.")
    return int(text)
