"""Leave out of a checkpoint the gradients that an optimizer has used and the script will discard.

A loop that calls `zero_grad` at the top of a step holds them between steps, where saves fall.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.common.tensor_files import is_sharded
from paceline.training.gradients import parameters_of
from paceline.training.notices import notice_once

_MARK = "_paceline_spent_at"


class SpentGradients:
    """It watches one parameter of each optimizer, to see what the script does with them."""

    def __init__(self) -> None:
        self._discards: bool | None = None
        self._has_stand_ins = False
        self._sentinels: dict[torch.Tensor, tuple[Any, Any]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hook = register_optimizer_step_post_hook(self._after_step)
        try:
            yield
        finally:
            for handle in (hook, *(handle for _, handle in self._sentinels.values())):
                handle.remove()

    def is_droppable(self, parameter: torch.Tensor) -> bool:
        return bool(self._discards) and _is_spent(parameter)

    @staticmethod
    def is_pending(parameter: torch.Tensor) -> bool:
        return parameter.grad is not None and not _is_spent(parameter)

    def stand_in_for(self, parameters: list[torch.Tensor]) -> None:
        """Zeros, since an optimizer treats a zeroed gradient and a missing one differently."""
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        self._has_stand_ins = bool(parameters)
        self._mark(parameters)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._has_stand_ins = False
        self._mark(parameters_of(optimizer))

    def _mark(self, parameters: list[torch.Tensor]) -> None:
        sentinel = None
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is not None and not gradient.is_sparse and not is_sharded(gradient):
                setattr(gradient, _MARK, gradient._version)
                sentinel = parameter if parameter.requires_grad else sentinel
        if sentinel is not None and sentinel not in self._sentinels and len(self._sentinels) < 16:
            node = get_gradient_edge(sentinel).node  # held, or the hook would be lost
            self._sentinels[sentinel] = node, node.register_prehook(lambda _: self._look(sentinel))

    def _look(self, sentinel: torch.Tensor) -> None:
        """Just before a backward pass adds to its gradient."""
        is_reused = _is_spent(sentinel)
        self._discards = not is_reused and self._discards is not False
        if is_reused and self._has_stand_ins:
            notice_once(
                "this step adds to gradients that the optimizer has already used. The checkpoint "
                "does not hold those, so the resume is not exact. Call zero_grad after each step."
            )


def _is_spent(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and getattr(gradient, _MARK, None) == gradient._version
