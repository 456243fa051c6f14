"""The options of `run` and `resume`.

Each is declared once, as a field of `Options`. The flag, the keyword of `submit` and `Run.resume`,
the profile key and the check of its value all come from that field.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.errors import InvalidValue
from paceline.job.plan import (
    DEFAULT_CHECKPOINT_MINUTES,
    DEFAULT_HANG_TIMEOUT,
    DEFAULT_KEEP_LATEST,
    DEFAULT_MAX_RESTARTS,
)

MAX_RANKS = 1024


@dataclass(frozen=True)
class Flag:
    """How an option is written on the command line."""

    kind: type
    """str, int, float, bool for a switch, list to repeat it, or dict for NAME=VALUE pairs."""
    names: str
    """Separated by spaces. A switch that starts with --no- sets its option to False."""
    metavar: str | None
    help: str

    @property
    def name(self) -> str:
        return self.names.split()[0]


@dataclass(frozen=True)
class Declaration:
    flag: Flag | None
    plan_field: str | None = None
    """The field of `Plan` that takes the value, and so carries it to the launcher and the ranks."""
    bounds: tuple[float, float] | None = None
    on_resume: bool = True
    """`resume` may change it."""
    in_profile: bool = True
    """It is a key of a profile. That does not suit what belongs to one job alone."""
    in_config: bool = False
    """An experiment config has a key for it, which outranks a profile."""
    for_manifests: bool = False
    """Most options are for paceline's launcher, which the pods of a manifest do not run."""

    @property
    def takes_list(self) -> bool:
        return self.flag is None or self.flag.kind is list

    def check(self, value: object) -> None:
        if self.flag and self.flag.kind is bool and not isinstance(value, bool):
            raise InvalidValue(f"{self.flag.name} is {value!r}. Give true or false.")
        if self.flag and self.flag.kind is str and not self.bounds and not isinstance(value, str):
            raise InvalidValue(f"{self.flag.name} is {value!r}. Give text, in quotes.")
        if self.flag and self.bounds:
            (low, high), is_float = self.bounds, self.flag.kind is float
            if type(value) not in (int, float if is_float else int) or not low <= value <= high:  # type: ignore[operator]
                number = "number" if is_float else "whole number"
                bare = ", without quotes" if isinstance(value, str) else ""
                raise InvalidValue(
                    f"{self.flag.name} is {value!r}. Give a {number} from {low} to {high:,}{bare}."
                )


def _option(flag: Flag | None, default: object = None, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"declaration": Declaration(flag, **rules)})


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the config, the stored job or the default."""

    args: Sequence[str] | None = _option(None, in_profile=False)
    nproc: int | None = _option(
        Flag(str, "--nproc", "N|auto|gpu|cpu", "Ranks on each node."),
        plan_field="nproc",
        bounds=(1, MAX_RANKS),
        in_config=True,
        for_manifests=True,
    )
    nodes: int | str | None = _option(
        Flag(str, "--nodes", "N|MIN:MAX", "Nodes. Locally, each is a process on this machine."),
        in_config=True,
        for_manifests=True,
    )
    max_restarts: int | None = _option(
        Flag(
            int,
            "--max-restarts",
            "N",
            "Failures to restart after. "
            f"[default: {DEFAULT_MAX_RESTARTS} if it can be resumed, else 0]",
        ),
        plan_field="max_restarts",
        bounds=(0, 10**6),
        in_config=True,
        for_manifests=True,
    )
    seed: int | None = _option(
        Flag(int, "--seed", "N", "[default: drawn and recorded]"),
        plan_field="seed",
        bounds=(0, 2**32 - 1),
        in_config=True,
        on_resume=False,
    )
    test: bool | None = _option(
        Flag(bool, "--test", None, "Train and validate on one batch only."),
        plan_field="test",
        on_resume=False,
        in_profile=False,
    )
    config: Sequence[str] = _option(
        Flag(list, "--config", "a.b=VALUE", "Override a key of the config."), (), in_profile=False
    )
    env: Mapping[str, str] | None = _option(
        Flag(dict, "--env", "K=V", "Set an environment variable."),
        in_profile=False,
        for_manifests=True,
    )
    secrets: Sequence[str] = _option(
        Flag(list, "--secret", "NAME", "Pass an environment variable on without storing it."),
        (),
        in_profile=False,  # a profile's are a backend setting, which adds to these
        for_manifests=True,
    )
    mounts: Sequence[str] = _option(
        Flag(list, "--mount", "HOST:POD", "Supply files that a manifest's image would have."),
        (),
        in_profile=False,
        for_manifests=True,
    )
    entrypoint: str | None = _option(
        Flag(str, "--entrypoint", "COMMAND", "The image's command, where a manifest has none."),
        in_profile=False,
        for_manifests=True,
    )
    hang_timeout: float | None = _option(
        Flag(
            float,
            "--hang-timeout",
            "SECONDS",
            "End ranks that stand still so long; 0 never. "
            f"[default: {DEFAULT_HANG_TIMEOUT:g}, if surely hung]",
        ),
        plan_field="hang_timeout",
        bounds=(0, 10**9),
    )
    keep_checkpoints: int | None = _option(
        Flag(
            int,
            "--keep-checkpoints",
            "N",
            f"Latest checkpoints kept beside the best. [default: {DEFAULT_KEEP_LATEST}]",
        ),
        plan_field="keep_latest",
        bounds=(2, 10**9),
        in_config=True,
    )
    spawn: bool | None = _option(
        Flag(bool, "--spawn", None, "Start each rank as a fresh Python."), plan_field="spawn"
    )
    snapshots: bool | None = _option(
        Flag(bool, "--no-snapshots", None, "Keep no copies in memory; restart from checkpoints."),
        plan_field="snapshots",
    )
    checkpoint_minutes: float | None = _option(
        Flag(
            float,
            "--checkpoint-minutes",
            "N",
            "Time between checkpoints, unless the script or config says. "
            f"[default: {DEFAULT_CHECKPOINT_MINUTES:g}]",
        ),
        plan_field="checkpoint_minutes",
        bounds=(0.001, 10**6),
    )
    adapters: bool | None = _option(
        Flag(bool, "--no-adapters", None, "Leave Lightning, Transformers and trackers alone."),
        plan_field="adapters",
    )
    capture: bool | None = _option(
        Flag(bool, "--no-capture", None, "Do not capture the model's graph for serving."),
        plan_field="capture",
    )
    deterministic: bool | None = _option(
        Flag(bool, "--deterministic", None, "Use GPU kernels that give the same bits each time."),
        plan_field="deterministic",
    )
    include: Sequence[str] = _option(
        Flag(list, "--include -i", "PATH", "Add it to the code."),
        (),
        in_profile=False,
        for_manifests=True,
    )
    data: Sequence[str] = _option(
        Flag(list, "--data", "SOURCE:/PATH", "Stage a dataset or a URL there before training."),
        (),
        in_profile=False,
        for_manifests=True,  # it is refused with advice of its own
    )
    notify: str | None = _option(
        Flag(str, "--notify", "URL", "Post to this webhook when the run ends, fails or stops."),
        in_profile=False,  # it is a secret
    )
    paused: bool | None = _option(
        Flag(bool, "--paused", None, "Make the run, but leave it Suspended."),
        on_resume=False,
        in_profile=False,
        for_manifests=True,
    )
    has_gpus: bool | None = None
    """Not an option: the backend says it of its nodes. None means this machine."""

    def given(self) -> list[str]:
        """Return the names of the options that ask for something, unlike `spawn=False`."""

        def asks(value: object, flag: Flag | None) -> bool:
            if flag and flag.kind is bool:
                return value is not flag.name.startswith("--no-")
            return bool(value) or value == 0

        return [
            name
            for name, declared in OPTIONS.items()
            if (value := getattr(self, name)) is not None and asks(value, declared.flag)
        ]

    def plan_changes(self) -> dict[str, Any]:
        """Check the values, and return the fields of `Plan` that they set."""
        changes: dict[str, Any] = {} if self.nodes is None else _node_range(str(self.nodes))
        for name, declared in OPTIONS.items():
            if declared.plan_field and (value := getattr(self, name)) is not None:
                declared.check(value)
                changes[declared.plan_field] = value
        # Giving one of these also turns off the caution that goes with its default.
        implied = {
            "rank_variables": self.nproc is not None or None,
            "restarts_were_asked": None if self.max_restarts is None else self.max_restarts > 0,
            "hang_timeout_was_given": self.hang_timeout is not None or None,
            "limits_own_checkpoints": self.keep_checkpoints is not None or None,
        }
        return changes | {name: value for name, value in implied.items() if value is not None}


OPTIONS: dict[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in dataclasses.fields(Options) if each.metadata
}


def _node_range(text: str) -> dict[str, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text.strip())
    fewest, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= fewest <= most <= MAX_RANKS:
        raise InvalidValue(
            f"--nodes is '{text}'. Give a number from 1 to {MAX_RANKS}, or MIN:MAX such as 1:4."
        )
    return {"nodes": most, "min_nodes": fewest, "max_nodes": most}
