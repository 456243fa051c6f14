"""`paceline ui` and `paceline tensorboard`."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from paceline.cli import parameters as p
from paceline.common.console import tell

if TYPE_CHECKING:
    from paceline.store.folder import Folder


def ui(
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="[default: 8642, or a free one]")
    ] = None,
    store: p.StoreUrl = None,
) -> None:
    """Serve the dashboard, read-only and on this machine only, until Ctrl-C."""
    from paceline.ui.server import listen

    with listen(port, store) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"The dashboard is at {server.address}", flush=True)
        server.serve_forever()


@p.with_flags(p.store_flags)
def tensorboard(
    names: Annotated[
        list[str],
        Argument(metavar="RUN...", help="Runs or searches anywhere, or claim://NAME/FOLDER."),
    ],
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="[default: 6006]")
    ] = None,
    **where: Any,
) -> None:
    """Serve TensorBoard on these runs or folders, on this machine only, until Ctrl-C."""
    from paceline.client import get_run
    from paceline.client.tensorboard import serve

    wanted = names[1:] if names[0] == "start" and names[1:] else names  # as Determined has it
    shown = [
        _folder(name, where) if "/" in name else get_run(name, store=where.get("store"))
        for name in wanted
    ]
    raise typer.Exit(serve(shown, port))


def _folder(url: str, where: dict[str, Any]) -> "Folder":
    from paceline.client.stores import folder_at
    from paceline.client.tensorboard import events_in
    from paceline.job.plan import CLAIM_SCHEME
    from paceline.store.folder import Folder

    folder = folder_at(url, where) if url.startswith(CLAIM_SCHEME) else Folder.at(url)
    if not events_in(folder):
        tell(f"{folder} has no events yet. If none are to come, check its spelling.")
    return folder
