"""What `torch.load(weights_only=True)` may accept beside tensors."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

_NUMPY_2 = int(np.__version__.partition(".")[0]) >= 2


def plain_data_allowed() -> AbstractContextManager[Any]:
    """Determined's checkpoints hold NumPy arrays."""
    core = importlib.import_module(
        "numpy._core.multiarray" if _NUMPY_2 else "numpy.core.multiarray"
    )
    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLefd"}]
    for module in ("numpy._core.multiarray", "numpy.core.multiarray"):
        allowed += [
            (getattr(core, name), f"{module}.{name}") for name in ("_reconstruct", "scalar")
        ]
    return torch.serialization.safe_globals(allowed)
