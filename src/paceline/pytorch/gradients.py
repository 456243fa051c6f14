"""Make the mean of the ranks' gradients equal the gradient of one process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from paceline.pytorch.parallel import ParallelModel, average_gradients


class Gradients:
    def __init__(
        self, models: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer], ranks: int
    ) -> None:
        self._models, self._optimizers, self._ranks = models, optimizers, ranks
        self._weight = 1.0
        self._hooked: dict[torch.Tensor, tuple[Any, Any]] = {}

    def parameters(self) -> list[torch.Tensor]:
        """Those of every model and optimizer, each once, in a fixed order."""
        of_models = (p for model in self._models for p in model.parameters())
        of_optimizers = (p for optimizer in self._optimizers for p in parameters_of(optimizer))
        return list(dict.fromkeys((*of_models, *of_optimizers)))

    @contextlib.contextmanager
    def step(self, share: float, ends_window: bool) -> Iterator[None]:
        """Around `train_batch`. `share` is this rank's fraction of the step's rows."""
        for model in self._parallel_models:
            model.require_backward_grad_sync = ends_window
            model._synced = False
        self.weigh(share)
        try:
            yield
        finally:
            self._weight = 1.0
            for model in self._parallel_models:
                model.require_backward_grad_sync = True
        for model in self._parallel_models:
            model.share_buffers()

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """In the block, a forward pass involves no other rank."""
        for model in self._parallel_models:
            model._in_step = False
        try:
            yield
        finally:
            for model in self._parallel_models:
                model._in_step = True

    def weigh(self, share: float) -> None:
        self._weight = 1.0 if share == 1 / self._ranks else share * self._ranks
        if self._weight == 1.0:
            return
        # The accumulator sees only what ends up in `.grad`: not the inner gradients of a penalty.
        for parameter in self.parameters():
            if parameter.requires_grad and parameter not in self._hooked:
                node = get_gradient_edge(parameter).node  # held, or the hook would be lost
                self._hooked[parameter] = (node, node.register_prehook(self._weighted))

    def finish_sync(self, optimizer: torch.optim.Optimizer) -> None:
        """Average what DDP missed: parameters outside models, or models used past `forward`."""
        if self._ranks == 1:
            return
        parameters = parameters_of(optimizer)
        synced = {p for m in self._parallel_models if m._synced for p in m.parameters()}
        if missed := [p for p in parameters if p.requires_grad and p not in synced]:
            average_gradients(missed)

    def release(self) -> None:
        for _, handle in self._hooked.values():
            handle.remove()
        self._hooked.clear()

    @property
    def _parallel_models(self) -> list[ParallelModel]:
        return [model for model in self._models if isinstance(model, ParallelModel)]

    def _weighted(self, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._weight == 1.0 or gradients[0] is None:
            return None
        if self._weight == 0.0:  # not a product, which would keep a NaN
            return (torch.zeros_like(gradients[0]),)
        return (gradients[0] * self._weight,)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
