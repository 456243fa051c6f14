"""`paceline tensorboard`."""

from typing import Annotated

import typer
from typer import Argument, Option

from paceline.cli import parameters as p


def tensorboard(
    names: Annotated[list[str], Argument(metavar="RUN...", help="Runs or searches, anywhere.")],
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="[default: 6006]")
    ] = None,
    store: p.StoreUrl = None,
) -> None:
    """Serve TensorBoard on these runs, on this machine only, until Ctrl-C."""
    from paceline.client import get_run
    from paceline.client.tensorboard import serve

    wanted = names[1:] if names[0] == "start" and names[1:] else names  # as Determined has it
    raise typer.Exit(serve([get_run(name, store=store) for name in wanted], port))
