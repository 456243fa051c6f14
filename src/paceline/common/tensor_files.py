"""Helpers for tensors and their files, shared by training and the model registry."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

STATE_FILE = "state_dict.pth"

_NUMPY_2 = int(np.__version__.partition(".")[0]) >= 2


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "to_local")  # a DTensor, whose module is slow to import


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard, or all of a tensor that is not sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def plain_data_allowed() -> AbstractContextManager[Any]:
    """Let `torch.load(weights_only=True)` read the NumPy arrays in Determined's checkpoints."""
    core = importlib.import_module(
        "numpy._core.multiarray" if _NUMPY_2 else "numpy.core.multiarray"
    )
    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLefd"}]
    for module in ("numpy._core.multiarray", "numpy.core.multiarray"):
        allowed += [
            (getattr(core, name), f"{module}.{name}") for name in ("_reconstruct", "scalar")
        ]
    return torch.serialization.safe_globals(allowed)
