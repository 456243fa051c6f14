"""The weights in a module, a state dict or a file, under the keys of the bare model."""

import functools
import pickle
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from paceline.artifacts.safetensors_file import LazyTensor, read_header, write_safetensors
from paceline.common.console import tell
from paceline.common.pretrained import WEIGHTS_FILE, Pretrained
from paceline.common.tensor_files import is_sharded, plain_data_allowed
from paceline.errors import FormatError, InvalidType, InvalidValue
from paceline.store import shards
from paceline.store.folder import Folder

_USUAL_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")

Weights = dict[str, LazyTensor]


def write_models(folder: Path | None, models: list[Weights]) -> None:
    for index, weights in enumerate(models):
        name = f"model-{index + 1}.safetensors" if index else WEIGHTS_FILE
        write_safetensors(folder and folder / name, weights)


def write_pretrained(
    folder: Path, state: Mapping[str, Any], described: Pretrained, shards_in: Folder | None = None
) -> None:
    """Write the folder that `from_pretrained` loads."""
    for name, keys in described.keys_by_file.items():
        own = {key: state[source] for key, source in keys.items()}
        write_safetensors(folder / name, weights_of(own, "the model", shards_in))
    for name, data in described.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def weights_of(holder: Any, where: str, shards_in: Folder | None = None) -> Weights:
    """Return the weights. Tied ones come under each key, so a strict `load_state_dict` passes."""
    state = holder.state_dict() if isinstance(holder, torch.nn.Module) else holder
    if not isinstance(state, Mapping):
        raise InvalidType(f"{where} is a {type(state).__name__}. Give a module or its state_dict.")
    if inner := next((state[k] for k in _USUAL_KEYS if isinstance(state.get(k), Mapping)), None):
        state = inner
    lazy = {str(k): tensor for k, value in state.items() if (tensor := _lazy(value, shards_in))}
    if not lazy:
        raise InvalidValue(
            f"{where} has no tensors, at its top or under {', '.join(_USUAL_KEYS)}. Its keys are "
            f"{', '.join(map(str, list(state)[:8])) or 'none'}. Save model.state_dict()."
        )
    if left_out := [str(key) for key in state if str(key) not in lazy]:
        tell(f"left out, since safetensors holds only tensors: {', '.join(left_out[:8])}.")
    return with_own_keys(lazy, _is_wrapped(holder, lazy))


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def with_own_keys(weights: Weights, is_wrapped: bool = False) -> Weights:
    bare = {without_wrappers(key): value for key, value in weights.items()}
    return {k.removeprefix("module."): v for k, v in bare.items()} if is_wrapped else bare


def has_shards(holder: Any) -> bool:
    state = holder.state_dict() if isinstance(holder, torch.nn.Module) else holder
    return isinstance(state, Mapping) and any(map(is_sharded, state.values()))


def convert_file(file: Path, folder: Path, where: str, base: Path | None = None) -> None:
    """Convert a file of `torch.save`, such as a trial's, or check and copy a safetensors file.

    `base` is the file of the frozen weights that a checkpoint leaves out.
    """
    if file.suffix == ".safetensors":
        check_safetensors(file, where)
        shutil.copyfile(file, folder / WEIGHTS_FILE)
        return
    state = _load(file, where)
    of_a_trial = state.get("models_state_dict") if isinstance(state, Mapping) else None
    shards_in = Folder.at(file.parent)
    if of_a_trial and base:
        of_a_trial[0] = {**_load(base, str(base)), **of_a_trial[0]}
    if of_a_trial:
        of_a_trial[0] = {**of_a_trial[0], **_in_lightnings_checkpoint(state, of_a_trial[0])}
    described = Pretrained.of_checkpoint(file.parent) if of_a_trial else None
    if of_a_trial and described and of_a_trial[0].keys() >= set(described.keys.values()):
        write_pretrained(folder, of_a_trial[0], described, shards_in)
    else:
        write_models(folder, [weights_of(each, where, shards_in) for each in of_a_trial or [state]])


def _in_lightnings_checkpoint(state: Any, live: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights that it has in place of the live ones, as it has with WeightAveraging."""
    own = (state.get("framework") or [{}])[0].get("state", {}).get("checkpoint", {})
    return {key: value for key, value in own.get("state_dict", {}).items() if key in live}


def check_safetensors(file: Path, where: str) -> None:
    try:
        read_header(file)
    except ValueError as error:
        _refuse_pointer(file, where)
        raise FormatError(f"{where} is damaged ({error}). Save it again.") from None


def _load(file: Path, where: str) -> Any:
    with file.open("rb") as content:
        is_zip = content.read(2) == b"PK"
    try:
        with plain_data_allowed():
            return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        _refuse_pointer(file, where)
        has_code = re.search("Unsupported global|TorchScript", str(error))
        what = "holds code, such as a whole module" if has_code else "is cut off, or is no weights"
        raise FormatError(
            f"{where} {what}. Save model.state_dict() with torch.save or safetensors."
        ) from None


def _refuse_pointer(file: Path, where: str) -> None:
    with file.open("rb") as content:
        if content.read(64).startswith(b"version https://git-lfs"):
            raise FormatError(f"{where} is only a pointer of Git LFS. Run `git lfs pull`.")


def _is_wrapped(holder: Any, weights: Weights) -> bool:
    """Return True if the model is wrapped in DDP. For a state dict, only the keys can tell."""
    if isinstance(holder, torch.nn.Module):
        wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
        return isinstance(getattr(holder, "_orig_mod", holder), wrappers)
    return all(without_wrappers(key).startswith("module.") for key in weights)


def _lazy(value: Any, shards_in: Folder | None) -> LazyTensor | None:
    if isinstance(value, torch.Tensor) and value.is_meta:
        raise InvalidValue("the model is on the meta device. Register it once it has weights.")
    if isinstance(value, torch.Tensor):
        return LazyTensor(value.dtype, tuple(value.shape), functools.partial(_whole, value))
    if shards_in and shards.key_of(value):
        read = functools.partial(shards.read_whole, value, shards_in)
        return LazyTensor(value["dtype"], value["shape"], read)
    return None


def _whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole
