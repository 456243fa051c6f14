"""The options of `paceline serve`, each declared once."""

import dataclasses
import sys
from dataclasses import dataclass
from typing import Any

from paceline.errors import InvalidValue, UsageError
from paceline.job.options import Flag

TOKEN_VARIABLE = "PACELINE_SERVE_TOKEN"
DEFAULT_PORT = 8000


def _option(default: Any, flag: Flag, bounds: tuple[int, int] | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"flag": flag, "bounds": bounds})


@dataclass(frozen=True)
class ServerOptions:
    handler: str | None = _option(
        None, Flag(str, "--handler", "FILE", "In place of the version's own, if it has one.")
    )
    host: str = _option(
        "127.0.0.1",
        Flag(str, "--host", "ADDRESS", f"Another than loopback needs ${TOKEN_VARIABLE}."),
    )
    port: int = _option(
        DEFAULT_PORT,
        Flag(int, "--port", "N", f"0 takes any. [default: {DEFAULT_PORT}]"),
        (0, 65535),
    )
    needs_token: bool = _option(
        True, Flag(bool, "--no-token", None, "Answer whoever can reach the address.")
    )
    device: str | None = _option(
        None, Flag(str, "--device", "DEVICE", "[default: a GPU if there is one]")
    )
    max_batch: int = _option(
        64, Flag(int, "--max-batch", "ROWS", "In one call of the model. [default: 64]"), (1, 10**6)
    )
    max_queue: int = _option(
        1024, Flag(int, "--max-queue", "N", "More requests get 503. [default: 1024]"), (1, 10**6)
    )
    max_body: int = _option(
        32, Flag(int, "--max-body", "MIB", "A larger request gets 413. [default: 32]"), (1, 2**12)
    )
    drain: int = _option(
        0,
        Flag(int, "--drain", "SECONDS", "Go on for this long after SIGTERM. [default: 0, k8s: 5]"),
        (0, 3600),
    )

    def __post_init__(self) -> None:
        if sys.version_info < (3, 11):  # as for uvicorn
            raise UsageError("the model server needs Python 3.11 or later. Use a newer one.")
        for field in dataclasses.fields(self):
            value, bounds = getattr(self, field.name), field.metadata["bounds"]
            if bounds and not (isinstance(value, int) and bounds[0] <= value <= bounds[1]):
                raise InvalidValue(
                    f"{FLAGS[field.name].name} is {value!r}. Give a whole number from {bounds[0]} "
                    f"to {bounds[1]}."
                )


FLAGS: dict[str, Flag] = {f.name: f.metadata["flag"] for f in dataclasses.fields(ServerOptions)}
