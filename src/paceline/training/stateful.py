"""The two interfaces that plug into a `Session`: a kind of state, and a training API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from paceline.errors import Changed
from paceline.store.folder import Folder
from paceline.training.console import notice
from paceline.training.metrics import TrainingWindow
from paceline.training.parallel import unwrapped
from paceline.training.replica import Replica
from paceline.training.schedule import Progress

State = dict[str, Any]


@dataclass(frozen=True)
class Saved:
    """A checkpoint or a snapshot that is being loaded."""

    where: str
    shared: State
    ranks: list[State]
    """Each rank's own state at the save. Empty for Determined's checkpoints and warm starts."""
    mismatch_hint: str
    base: Callable[[str], Folder]
    """Locates the frozen weights that it leaves out, by their id."""

    @property
    def chief(self) -> State:
        return self.ranks[0] if self.ranks else {}

    def paired(self, live: list[Any], kind: str) -> list[tuple[Any, Any]]:
        """Pair objects with their saved states. If a hook has removed those, they start anew."""
        states = self.shared.get(f"{kind}_state_dict")
        if states is None:
            return []
        if len(states) != len(live):
            raise Changed(
                f"{self.where} holds {len(states)} {kind}, and the script wraps {len(live)}. "
                f"Restore the script's code{self.mismatch_hint}."
            )
        return list(zip(live, states, strict=True))


class Stateful:
    """One kind of training state. `checkpoint.registry.Registry` lists them all.

    The keys that it returns are stored beside those of all others, so they must be its own. Older
    checkpoints and Determined's lack a new key, and must still load. Its tensors are copied for it.
    """

    def prepare(self) -> None:
        """Run before the first step, and before anything is loaded."""

    def shared_state(self) -> State:
        """Return what is the same on all ranks. The chief's is saved, with any shards."""
        return {}

    def load_shared(self, saved: Saved) -> None:
        """Run on every rank."""

    def rank_state(self) -> State:
        """Return what this rank has of its own."""
        return {}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        """Run after `Adapter.before_training`. `own` is None on a rank that the save lacked."""


class Adapter(Stateful):
    """A training API's own state and hooks. Hooks run on every rank, unless they say otherwise."""

    snapshot_share = 0.01
    """The share of training's time that snapshots may take."""

    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []
        """Modules that it saves itself, beside the wrapped models."""
        self.rank_copies: dict[str, tuple[str, ...]] = {}
        """Keys of `rank_state` that hold a rank's version of a list in `shared_state`, with the
        path to that list. A rank loads its own version in place of the chief's."""
        self.runs_user_code = False
        """Taking its state may draw random numbers, which must not change training's."""
        self.keeps_script_seeds = False
        """Python's and NumPy's generators stay alike on all ranks if the script has seeded them."""
        self.edits_checkpoints = False
        """`before_save` expects a checkpoint, so no snapshots are taken."""
        self.needs_files = False
        """`after_write` or `after_save` does something, so training waits for each save."""
        self.is_framework = False
        """A framework runs the loop. Its seeds, its gradients and its console are left to it."""
        self.mismatch_hint = ""
        """Ends the message for a checkpoint with another number of models or optimizers."""

    def helpers(self) -> list[Any]:
        """Return the schedulers and loss scalers that it saves itself."""
        return []

    def tunable(self) -> list[Any]:
        """Return the optimizers and schedulers that it may come to save."""
        return []

    def before_load(self, checkpoint: State) -> None:
        """May edit the checkpoint."""

    def before_training(self) -> None:
        """Run after the shared state is loaded, if there is any."""

    def after_report(self, means: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        """Receive the training metrics since the last report."""

    def before_save(self, checkpoint: State) -> None:
        """Chief only. May edit the checkpoint."""

    def after_write(self, folder: str) -> None:
        """Chief only. May add files."""

    def after_save(self, checkpoint_id: str) -> None:
        """Run once the checkpoint is published."""


@dataclass(frozen=True)
class Scope:
    """The objects of one session that hold state."""

    replica: Replica
    adapter: Adapter
    window: TrainingWindow
    progress: Progress
    is_automatic: bool
    """The start is a restart by the launcher, not a user's `resume`."""
    is_resized: bool
    is_of_another_run: bool
    """The start is from the checkpoint of another run, as for a fork."""

    def modules(self) -> list[torch.nn.Module]:
        return [*map(unwrapped, self.replica.models), *self.adapter.modules]

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for module in self.modules() for parameter in module.parameters()]

    def accept_change(self, what: str, effect: str) -> None:
        if self.is_automatic and not self.is_resized:
            raise Changed(
                f"the restarted script is not what it was ({what}). Undo that, or take it with "
                "`paceline resume`."
            )
        notice(f"changed since the checkpoint: {what}. {effect}")
