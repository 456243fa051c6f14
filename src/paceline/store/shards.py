"""Tensors that ranks hold in parts, in the format of torch.distributed.checkpoint.

In the rest of a checkpoint's state, a small stand-in takes the place of each.
"""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import torch

from paceline.store.folder import Folder

SHARDS_FOLDER = "shards"
_KEY = "__paceline_sharded__"


def stand_in(key: str, tensor: torch.Tensor, dim: int | None) -> dict[str, Any]:
    """Return a tensor's placeholder. It is split along `dim`, or replicated if that is None."""
    return {_KEY: key, "shape": tuple(tensor.shape), "dtype": tensor.dtype, "dim": dim}


def key_of(value: Any) -> str | None:
    return value.get(_KEY) if isinstance(value, dict) else None


def read_into(tensors: dict[str, Any], checkpoint: Folder) -> None:
    """Fill each tensor with its part, however the writers split it. This is not a collective."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    reader = FileSystemReader(SHARDS_FOLDER)
    reader.fs = _Through(checkpoint)  # type: ignore[assignment]
    _load_state_dict(tensors, reader, no_dist=True)  # `load` takes no_dist only from torch 2.7 on


def read_whole(stand_in: dict[str, Any], checkpoint: Folder) -> torch.Tensor:
    tensor = torch.empty(stand_in["shape"], dtype=stand_in["dtype"])
    read_into({stand_in[_KEY]: tensor}, checkpoint)
    return tensor


class _Through:
    """The part of torch's file system interface that its reader uses, over a `Folder`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def concat_path(self, path: object, suffix: str) -> str:
        return f"{path}/{suffix}"

    def exists(self, path: str) -> bool:
        return self._folder.size(path) is not None

    @contextlib.contextmanager
    def create_stream(self, path: str, mode: str) -> Iterator[IO[bytes]]:
        with self._folder.fs.open(f"{self._folder.path}/{path}", mode) as file:
            yield file
