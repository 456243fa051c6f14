"""The options of `run` and `resume`, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paceline.errors import InvalidValue

MAX_RANKS = 1024


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the config, the stored job or the default."""

    args: Sequence[str] | None = None
    nproc: int | None = None
    nodes: int | str | None = None
    max_restarts: int | None = None
    seed: int | None = None
    test: bool | None = None
    hang_timeout: float | None = None
    keep_checkpoints: int | None = None
    spawn: bool | None = None
    snapshots: bool | None = None
    deterministic: bool | None = None
    config: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Sequence[str] = ()
    mounts: Sequence[str] = ()
    entrypoint: str | None = None
    includes: Sequence[str] = ()
    data: Sequence[str] = ()
    paused: bool = False
    has_gpus: bool | None = None
    """Where it will run. None is this machine."""

    def plan_changes(self) -> dict[str, Any]:
        limits = {
            "--nproc": (self.nproc, 1, MAX_RANKS),
            "--max-restarts": (self.max_restarts, 0, 10**6),
            "--seed": (self.seed, 0, 2**32 - 1),
            "--hang-timeout": (self.hang_timeout, 0, 10**9),
            "--keep-checkpoints": (self.keep_checkpoints, 2, 10**9),
        }
        for flag, (value, lowest, highest) in limits.items():
            kinds = (int, float) if flag == "--hang-timeout" else (int,)
            if value is not None and not (type(value) in kinds and lowest <= value <= highest):
                number = "number" if float in kinds else "whole number"
                raise InvalidValue(
                    f"{flag} is {value!r}. Give a {number} from {lowest} to {highest:,}."
                )
        changes = {
            "nproc": self.nproc,
            "rank_variables": self.nproc is not None or None,
            "max_restarts": self.max_restarts,
            "restarts_were_asked": None if self.max_restarts is None else self.max_restarts > 0,
            "hang_timeout_was_given": self.hang_timeout is not None or None,
            "seed": self.seed,
            "test": self.test,
            "hang_timeout": self.hang_timeout,
            "keep_latest": self.keep_checkpoints,
            "limits_own_checkpoints": self.keep_checkpoints is not None or None,
            "spawn": self.spawn,
            "snapshots": self.snapshots,
            "deterministic": self.deterministic,
            **({} if self.nodes is None else _node_range(str(self.nodes))),
        }
        return {name: value for name, value in changes.items() if value is not None}


def _node_range(text: str) -> dict[str, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text.strip())
    fewest, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= fewest <= most <= MAX_RANKS:
        raise InvalidValue(
            f"--nodes is '{text}'. Give a number from 1 to {MAX_RANKS}, or MIN:MAX such as 1:4."
        )
    return {"nodes": most, "min_nodes": fewest, "max_nodes": most}
