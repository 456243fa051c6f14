"""`paceline ui`."""

import contextlib
from typing import Annotated

from typer import Option

from paceline.cli import parameters as p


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
