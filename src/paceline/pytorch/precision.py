"""Automatic mixed precision on CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def autocast_forward(model: torch.nn.Module) -> None:
    """Run the model's forward in float16, and hand its outputs back as float32."""
    model.forward = functools.update_wrapper(
        functools.partial(_forward_in_half, model.forward), model.forward
    )


def _forward_in_half(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cuda", dtype=torch.float16):
        outputs = forward(*args, **kwargs)
    return tree_map_only(torch.Tensor, _widen, outputs)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor
