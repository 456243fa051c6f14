"""Take the sharded tensors out of a state for a checkpoint, and put them back at any world size."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from paceline.store import shards
from paceline.store.folder import Folder
from paceline.tensor_files import is_sharded


def split(state: Any) -> tuple[Any, dict[str, Any]]:
    """The state with stand-ins, and copies of this rank's parts of what they stand for."""
    parts: dict[str, Any] = {}

    def take(value: Any, key: str) -> Any:
        if not is_sharded(value):
            return value
        if value.placements[0].is_partial():
            value = value.redistribute(placements=_placements(None))
        parts[key] = value.detach().to("cpu", copy=True)
        return shards.stand_in(key, value, getattr(value.placements[0], "dim", None))

    return _mapped(state, take), parts


def write(parts: dict[str, Any], folder: Path, group: Any) -> None:
    """A collective of `group`."""
    import torch.distributed.checkpoint as dcp

    writer = dcp.FileSystemWriter(folder / shards.SHARDS_FOLDER, sync_files=False)  # type: ignore[attr-defined]
    try:
        dcp.save(parts, storage_writer=writer, process_group=group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise OSError(str(next(iter(error.failures.values()))[0])) from None


def joined(state: Any, checkpoint: Folder, mesh: Any = None) -> Any:
    """With this rank's part in place of each stand-in or, without a mesh, the whole tensor."""
    wanted: dict[str, Any] = {}

    def make(value: Any, _: str) -> Any:
        if (key := shards.key_of(value)) is None:
            return value
        if mesh is None:
            return wanted.setdefault(key, torch.empty(value["shape"], dtype=value["dtype"]))
        from torch.distributed.tensor import empty

        place = {"device_mesh": mesh, "placements": _placements(value["dim"])}
        return wanted.setdefault(key, empty(value["shape"], dtype=value["dtype"], **place))

    state = _mapped(state, make)
    if wanted:
        shards.read_into(wanted, checkpoint)
    return state


def laid_out_as(own: Any, saved: Any) -> Any:
    """For a checkpoint from before the model was sharded."""
    is_whole = isinstance(saved, torch.Tensor) and not is_sharded(saved)
    if not (is_sharded(own) and is_whole and saved.shape == own.shape):
        return saved
    from torch.distributed.tensor import DTensor

    whole = DTensor.from_local(saved, own.device_mesh, _placements(None), run_check=False)
    return whole.redistribute(placements=own.placements)


def _placements(dim: int | None) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if dim is None else Shard(dim)]


def _mapped(value: Any, change: Callable[[Any, str], Any], key: str = "") -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change, f"{key}/{i}") for i, item in enumerate(value))
    if not isinstance(value, dict) or shards.key_of(value):
        return change(value, key)
    changed = copy.copy(value)  # with a state dict's `_metadata`
    for name, item in value.items():
        changed[name] = _mapped(item, change, f"{key}/{name}")
    return changed
