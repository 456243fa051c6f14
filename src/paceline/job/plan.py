"""What the launcher and the ranks need to know of a job, resolved to plain JSON."""

import dataclasses
import random
from dataclasses import dataclass, field
from typing import Any, Literal

# Variables that a backend sets for a pod, and that its ranks inherit.
RUN_FOLDER_VARIABLE = "PACELINE_RUN_FOLDER"
POD_NAME_VARIABLE = "PACELINE_POD_NAME"
POD_INDEX_VARIABLE = "PACELINE_POD_INDEX"
POD_ADDRESS_VARIABLE = "PACELINE_POD_ADDRESS"
NODE_NAME_VARIABLE = "PACELINE_NODE_NAME"
SCRATCH_VARIABLE = "PACELINE_SCRATCH"
OUTPUT_VARIABLE = "PACELINE_OUTPUT"
DATA_VARIABLE = "PACELINE_DATA"
ECHO_VARIABLE = "PACELINE_ECHO"
MIRROR_VARIABLE = "PACELINE_MIRROR"
TERMINAL_VARIABLE = "PACELINE_TERMINAL"

# Where a pod on a cluster finds what was sent, its own files, and a store that is a claim.
PAYLOAD_FOLDER, WORK_FOLDER, CLAIM_FOLDER = "/paceline/payload", "/paceline/work", "/paceline/store"
ENTER_SCRIPT = f"{WORK_FOLDER}/enter.sh"
"""Gives a shell the environment and the folder of the ranks."""
HOOK_FILE, NO_HOOK_VARIABLE = "startup-hook.sh", "PACELINE_NO_HOOK"
STORAGE_KEY_VARIABLES = ("PACELINE_STORAGE_ACCESS_KEY", "PACELINE_STORAGE_SECRET_KEY")
NOTEBOOK_FILE, NOTEBOOK_PORT = "notebook.json", 8888
SERVER_FILE = "server.json"
CALL_MODULE = "paceline.calls"
SHELL_SUFFIXES = (".sh", ".bash")

# The exit codes of a launcher.
EXIT_DONE = 0
EXIT_FAILED = 1
EXIT_CRASHED = 134
"""The pod is replaced, and that counts against the back-off limit."""
EXIT_REPLACE_ME = 143

CLAIM_SCHEME = "claim://"

DEFAULT_MAX_RESTARTS = 5
DEFAULT_HANG_TIMEOUT = 300.0
DEFAULT_GRACE_SECONDS = 600
DEFAULT_KEEP_LATEST = 3
DEFAULT_CHECKPOINT_MINUTES = 5.0


def timeout_outside_steps(hang_timeout: float) -> float:
    """Return the watchdog's timeout outside training steps, as when a job loads or saves."""
    return max(5 * hang_timeout, 60.0)


def draw_seed() -> int:
    return random.SystemRandom().randrange(2**31)


@dataclass(frozen=True)
class Program:
    """What each rank runs: `python TARGET`, `python -m TARGET`, or any command.

    The pods of a manifest have commands of their own.
    """

    kind: Literal["script", "module", "command", "manifest"]
    target: str
    args: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Experiment:
    """The one trial of an experiment config."""

    config: dict[str, Any]
    hparams: dict[str, Any]


@dataclass(frozen=True)
class Bracket:
    trials: int
    rungs: list[int]
    """The training time of each rung. There are none where no trial is stopped early."""


@dataclass(frozen=True)
class Search:
    """A hyperparameter search. The rest of its `Plan` applies to each trial."""

    brackets: list[Bracket]
    most_at_once: int
    lanes: int = 1
    """How many trials run at once, each on its own group of nodes."""
    is_grid: bool = False
    divisor: float = 4
    time_metric: str = ""

    @property
    def trials(self) -> int:
        return sum(bracket.trials for bracket in self.brackets)


@dataclass(frozen=True)
class Trial:
    search_number: int
    place: int
    bracket: int


@dataclass(frozen=True)
class Final:
    """The checkpoints that stay when an experiment has ended, and where else they go."""

    latest: int
    best: int
    overall_best: int
    storage: str | None = None
    endpoint: str | None = None


@dataclass(frozen=True)
class CodeLayout:
    """How the code lies in a pod on a cluster."""

    code: str
    workdir: str
    target: str
    pip: list[str] = field(default_factory=list)
    python_path: list[str] = field(default_factory=list)
    """Folders of the code, such as src, that the sender could import from."""


@dataclass(frozen=True)
class DataMount:
    """One `--data`."""

    source: str
    path: str
    launch: int
    """The launch in which it was given."""
    index: int
    digest: str | None = None
    """Identifies a named dataset, whose version number may differ between stores."""

    @property
    def is_named(self) -> bool:
        return "/" not in self.source


@dataclass(frozen=True)
class Parent:
    """The run that a fork has started from. It may have been removed since."""

    run: str
    number: int
    step: int
    checkpoint: str


@dataclass(frozen=True)
class Tracing:
    """What the ranks do in one run of `paceline verify`."""

    steps: int
    """A process is cut short after so many."""
    seconds: float = 0.0
    """It trains on for up to this long, to get into its second epoch."""
    last: list[int] | None = None
    """The key of a step after which it is cut short in any case."""
    kills: list[list[int]] = field(default_factory=list)
    """For each attempt, the training and step at which to save. A rank dies one step later."""


@dataclass(frozen=True)
class Plan:
    program: Program
    workdir: str
    seed: int
    nproc: int = 1
    nodes: int = 1
    min_nodes: int = 1
    max_nodes: int = 1
    max_restarts: int = DEFAULT_MAX_RESTARTS
    restarts_were_asked: bool = False
    """Then even a script that paceline cannot resume is started again."""
    imports_trainer: bool = False
    """True if its source imports a trainer or Loop, so that it is expected to be resumable."""
    rank_variables: bool = True
    """False for a program that runs once on each node, and may start its own ranks."""
    hang_timeout: float = DEFAULT_HANG_TIMEOUT
    hang_timeout_was_given: bool = False
    """Then a job that stands still is ended, also where it might only be waiting."""
    grace_seconds: int = DEFAULT_GRACE_SECONDS
    keep_latest: int = DEFAULT_KEEP_LATEST
    keep_best: int = 1
    limits_own_checkpoints: bool = False
    """Whether `keep_latest` was asked for, and so holds for what a script stores itself."""
    spawn: bool = False
    snapshots: bool = True
    checkpoint_minutes: float = DEFAULT_CHECKPOINT_MINUTES
    adapters: bool = True
    """False runs a script of Lightning or Transformers as a plain one."""
    capture: bool = True
    """Whether the chief captures the model's graph, for serving."""
    deterministic: bool = False
    test: bool = False
    tracing: Tracing | None = None
    experiment: Experiment | None = None
    number: int = 0
    """The run's number in its store; trials see it as their trial id."""
    launch: int = 1
    """Counts `run` and each `resume`. Each launch has a restart budget of its own."""
    suspended: bool = False
    interrupted: bool = False
    """It was suspended by Ctrl-C, so its ranks get SIGINT."""
    shipped: CodeLayout | None = None
    search: Search | None = None
    trial: Trial | None = None
    final: Final | None = None
    has_hook: bool = False
    warm_start: str | None = None
    """The id of the checkpoint that the first step starts from."""
    parent: Parent | None = None
    data: list[DataMount] = field(default_factory=list)

    def reads_from(self, scheme: str) -> bool:
        return any(mount.source.startswith(f"{scheme}://") for mount in self.data)

    @property
    def may_restart_any_script(self) -> bool:
        """An elastic job changes its size by restarting."""
        return self.restarts_were_asked or self.min_nodes < self.max_nodes

    @property
    def pod_count(self) -> int:
        return self.nodes * (self.search.lanes if self.search else 1)

    @property
    def most_pods(self) -> int:
        return max(self.pod_count, self.max_nodes)

    @property
    def crashes_per_node(self) -> int:
        return self.max_restarts + 5

    @property
    def node_failure_limit(self) -> int:
        """A backend's limit for crashed launchers. The restart budget should end a job first."""
        return self.most_pods * self.crashes_per_node

    @property
    def node_grace_seconds(self) -> int:
        """The time from SIGTERM to SIGKILL for a launcher, which has to outlive its ranks."""
        return self.grace_seconds + 10

    def as_run_here(self) -> "Plan":
        """Return the plan with the pod's paths in place of those of the machine that sent it."""
        if self.shipped is None:
            return self
        program = dataclasses.replace(self.program, target=self.shipped.target)
        return dataclasses.replace(self, program=program, workdir=self.shipped.workdir)
