"""A run as HTML, for Jupyter. Whatever a run says stays text."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from html import escape

from paceline.job.status import RunStatus, State, describe_size, describe_step

LINES_SHOWN = 12

_COLOURS = {State.SUCCEEDED: "#2e8540", State.FAILED: "#d1342f", State.RUNNING: "#1f6feb"}


def as_html(status: RunStatus, metrics: str | None = None, lines: Iterable[str] = ()) -> str:
    facts = {
        "Step": describe_step(status),
        "Size": describe_size(status),
        "Cluster": status.cluster,
        "Restarts": status.restarts,
        "Metrics": metrics,
        "Held up": "\n".join(map(str, status.problems)),
        "Cause" if status.state is State.FAILED else "Latest failure": status.cause
        and status.cause.message,
    }
    cell = 'style="text-align:left;white-space:pre-wrap"'
    rows = "".join(
        f"<tr><th {cell}>{label}</th><td {cell}>{escape(str(value))}</td></tr>"
        for label, value in facts.items()
        if value
    )
    badge = f"background:{_COLOURS.get(status.state, '#6e7781')};color:white;padding:1px 8px"
    bar = f' <progress value="{status.step or 0}" max="{status.total_steps}"></progress>'
    tail = escape("\n".join(collections.deque(lines, LINES_SHOWN)))
    return (
        f'<div><b>{escape(status.name)}</b> <span style="{badge};border-radius:8px">'
        f"{status.state}</span>{bar if status.total_steps else ''}<table>{rows}</table>"
        f"{f'<pre>{tail}</pre>' if tail else ''}</div>"
    )


@contextlib.contextmanager
def live_view() -> Iterator[Callable[[RunStatus], None]]:
    """Yield a function that redraws a status in place. Outside a notebook it does nothing."""
    ipython = sys.modules.get("IPython")
    if not hasattr(ipython and ipython.get_ipython(), "kernel"):
        yield lambda _: None
        return
    display, shown = sys.modules["IPython.display"], [""]
    handle = display.display({"text/plain": ""}, raw=True, display_id=True)

    def show(status: RunStatus) -> None:
        if (html := as_html(status)) != shown[0]:
            shown[0] = html
            handle.update(
                {"text/html": html, "text/plain": f"{status.name} {status.state}"}, raw=True
            )

    yield show
