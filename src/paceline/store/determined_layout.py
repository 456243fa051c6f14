"""What a checkpoint's folder holds so that Determined and paceline can read each other's."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

from paceline.errors import FormatError
from paceline.job.plan import Plan
from paceline.store.folder import Folder

LOAD_DATA_FILE = "load_data.json"
METADATA_FILE = "metadata.json"
COUNTERS_FILE = "trial_state.pkl"
_OLDER_COUNTERS_FILE = "workload_sequencer.pkl"
OLDER_STATE_FILES = ("determined/state_dict.pth", "pedl/state_dict.pth", "checkpoint.pt")
_OLDER_KEYS = {
    "model_state_dict": "models_state_dict",
    "optimizer_state_dict": "optimizers_state_dict",
    "lr_scheduler": "lr_schedulers_state_dict",
}


@dataclass(frozen=True)
class Counters:
    step: int
    epoch: int
    validated_at: int | None


def dump_counters(counters: Counters, plan: Plan | None) -> bytes:
    stored = {
        "trial_id": _trial_id(plan),
        "batches_trained": counters.step,
        "epochs_trained": counters.epoch,
        "last_ckpt": counters.step,
        "last_val": counters.validated_at or 0,
        "step_id": 0,
    }
    return pickle.dumps(stored, protocol=4)


def read_counters(checkpoint: Folder, plan: Plan | None) -> Counters | None:
    """Return None if the checkpoint has no counters, or is of another trial than `plan`'s."""
    for name in (COUNTERS_FILE, _OLDER_COUNTERS_FILE):
        if (data := checkpoint.read(name)) is None:
            continue
        try:
            stored = dict(_NumbersOnly(io.BytesIO(data)).load())
        except (pickle.UnpicklingError, EOFError, TypeError, ValueError) as error:
            raise FormatError(f"{checkpoint}/{name} cannot be loaded: {error}") from None
        if stored.get("trial_id") != _trial_id(plan):
            return None
        step = stored.get("batches_trained", stored.get("steps_completed", 0))
        return Counters(step, stored.get("epochs_trained", 0), stored.get("last_val") or None)
    return None


def add_current_keys(state: dict[str, Any]) -> None:
    """Older checkpoints hold one model, optimizer and scheduler in place of lists."""
    for older, newer in _OLDER_KEYS.items():
        if older in state and newer not in state:
            state[newer] = [state[older]]


def prunes_script_checkpoints(plan: Plan) -> bool:
    """Return True if retention covers Core API saves too, as it does under Determined."""
    return plan.limits_own_checkpoints or plan.experiment is not None


def _trial_id(plan: Plan | None) -> int:
    return plan.number if plan and plan.experiment else 0


class _NumbersOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds a {module}.{name} where numbers are due")
