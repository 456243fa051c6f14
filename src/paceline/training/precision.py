"""Automatic mixed precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def autocast_forward(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Run the model's forward in `dtype`, and hand its outputs back as float32."""
    model.forward = functools.update_wrapper(
        functools.partial(_forward_in, device.type, dtype, model.forward), model.forward
    )


def _forward_in(
    device: str, dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device, dtype=dtype):
        outputs = forward(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype == dtype else t, outputs)
