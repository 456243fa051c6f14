"""The files of a checkpoint, ours and Determined's."""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import torch

from paceline import __version__
from paceline.common.tensor_files import STATE_FILE, plain_data_allowed
from paceline.errors import Changed, CheckpointNotFound, FormatError
from paceline.store.folder import Folder

RANKS_FILE = "ranks.pth"
LOAD_DATA_FILE = "load_data.json"
_COUNTERS_FILE = "trial_state.pkl"
_OLDER_COUNTERS_FILE = "workload_sequencer.pkl"
_OLDER_STATE_FILES = ("determined/state_dict.pth", "pedl/state_dict.pth", "checkpoint.pt")
_OLDER_KEYS = {
    "model_state_dict": "models_state_dict",
    "optimizer_state_dict": "optimizers_state_dict",
    "lr_scheduler": "lr_schedulers_state_dict",
}
_DDP_PREFIX = "module."


def write_files(
    folder: Path,
    state: dict[str, Any],
    ranks: dict[str, Any],
    counters: dict[str, int],
    description: dict[str, bytes],
) -> None:
    # The file of the ranks comes first: by it, a cut-off folder is told from one of Determined's.
    for name, content in ((RANKS_FILE, ranks), (STATE_FILE, state)):
        with (folder / name).open("wb") as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch buries the error of a full disk
                raise error.__context__ or error from None
    metadata = {
        "paceline_version": __version__,
        "steps_completed": counters["batches_trained"],
        "framework": f"torch-{torch.__version__}",
        "format": "pickle",
    }
    small = {
        _COUNTERS_FILE: pickle.dumps(counters, protocol=4),
        "metadata.json": json.dumps(metadata, indent=2).encode(),
    }
    for name, data in {**description, **small}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def state_file(checkpoint: Folder) -> str:
    for name in (STATE_FILE, *_OLDER_STATE_FILES):
        if checkpoint.size(name) is not None:
            return name
    raise CheckpointNotFound(
        f"{checkpoint} has no {STATE_FILE}, so it is no checkpoint. `paceline checkpoints RUN` "
        "lists the folders of a run's checkpoints."
    )


def load_tensors(data: bytes | Path, where: str, **options: Any) -> dict[str, Any]:
    """With `weights_only`, unless told otherwise."""
    try:
        with plain_data_allowed():
            options = {"map_location": "cpu", "weights_only": True, **options}
            state: dict[str, Any] = torch.load(
                io.BytesIO(data) if isinstance(data, bytes) else data, **options
            )
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        reason = str(error).partition("WeightsUnpickler error: ")[2] or str(error)
        raise FormatError(f"{where} cannot be loaded: {reason.strip().splitlines()[0]}") from None
    for older, newer in _OLDER_KEYS.items():
        if older in state and newer not in state:
            state[newer] = [state[older]]
    return state


def load_weights(model: torch.nn.Module, weights: dict[str, Any], where: str) -> None:
    """Determined keeps DDP's prefix in the keys."""
    own_keys = model.state_dict().keys()
    if weights.keys() != own_keys and all(key.startswith(_DDP_PREFIX) for key in weights):
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(weights, _DDP_PREFIX)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise Changed(
            f"the weights in {where} do not fit the model. Restore the model's code, or start a "
            f"new run. {error}"
        ) from None


def read_counters(checkpoint: Folder) -> dict[str, Any]:
    """The counters of a checkpoint that Determined wrote."""
    for name in (_COUNTERS_FILE, _OLDER_COUNTERS_FILE):
        if (data := checkpoint.read(name)) is not None:
            try:
                counters = dict(_NumbersOnly(io.BytesIO(data)).load())
            except (pickle.UnpicklingError, EOFError, TypeError, ValueError) as error:
                raise FormatError(f"{checkpoint}/{name} cannot be loaded: {error}") from None
            counters.setdefault("batches_trained", counters.get("steps_completed", 0))
            return counters
    return {}


class _NumbersOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds a {module}.{name} where numbers are due")
