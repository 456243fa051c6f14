"""Make the mean of the ranks' gradients equal the gradient of one process."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from paceline.core.distributed import DistributedContext
from paceline.core.notices import notice_once
from paceline.pytorch.parallel import ParallelModel, average_gradients, share_buffers
from paceline.tensor_files import is_sharded


class Gradients:
    def __init__(
        self,
        models: list[torch.nn.Module],
        optimizers: list[torch.optim.Optimizer],
        distributed: DistributedContext,
    ) -> None:
        self._models, self._optimizers = models, optimizers
        self._distributed, self._ranks = distributed, distributed.size
        self._weight = 1.0
        self._hooked: dict[torch.Tensor, tuple[Any, Any]] = {}
        self._ends_window: bool | None = None
        self._is_stepping = False
        self.sharded: list[torch.nn.Module] = []
        self._replaced: list[weakref.ref[torch.Tensor]] = []
        self._averaged: dict[torch.Tensor, tuple[int, int] | None] = {}

    def parameters(self) -> list[torch.Tensor]:
        """Those of every model and optimizer, each once, in a fixed order."""
        of_models = (p for model in self._models for p in model.parameters())
        of_optimizers = (p for optimizer in self._optimizers for p in parameters_of(optimizer))
        return list(dict.fromkeys((*of_models, *of_optimizers)))

    def loose_parameters(self) -> list[torch.Tensor]:
        """Those that an optimizer trains and no model holds, such as a learnt temperature."""
        of_models = {p for model in self._models for p in model.parameters()}
        return [parameter for parameter in self.parameters() if parameter not in of_models]

    @property
    def mesh(self) -> Any:
        """Of the sharded parameters, if there are any."""
        return next((p.device_mesh for p in self.parameters() if is_sharded(p)), None)  # type: ignore[attr-defined]

    @property
    def are_unsynced(self) -> bool:
        """Whether the last backward pass has left each rank with gradients of its own."""
        return not all(model._synced for model in self._parallel_models)

    def add_sharded(self, model: torch.nn.Module) -> None:
        """Before it is sharded."""
        self.sharded.append(model)
        self._replaced += map(weakref.ref, model.parameters())

    def is_stale(self, optimizer: torch.optim.Optimizer) -> bool:
        replaced = {id(each()) for each in self._replaced}
        return any(id(parameter) in replaced for parameter in parameters_of(optimizer))

    def before_sharded_forward(self, module: torch.nn.Module, _: Any) -> None:
        """Only now do the gathered parameters, which autograd sees, stand in the module."""
        if torch.is_grad_enabled():
            self._hook(p for p in module.parameters() if p.requires_grad)

    @contextlib.contextmanager
    def step(self, share: float, ends_window: bool) -> Iterator[None]:
        """Around `train_batch`. `share` is this rank's fraction of the step's rows."""
        for model in self._parallel_models:
            model.require_backward_grad_sync = ends_window
            model._synced = False
        self.weigh(share)
        self._ends_window, self._averaged = ends_window, {}
        try:
            yield
        finally:
            self._weight, self._ends_window = 1.0, None
            for model in self._parallel_models:
                model.require_backward_grad_sync = True
        for model in self._parallel_models:
            model.share_buffers()
        for sharded in self.sharded:
            share_buffers(sharded)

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
        if self._weight != 1.0:
            self._hook(self.parameters())

    def _hook(self, parameters: Iterable[torch.Tensor]) -> None:
        # The accumulator sees only what ends up in `.grad`: not the inner gradients of a penalty.
        for parameter in parameters:
            is_trainable = parameter.requires_grad or parameter.is_floating_point()
            if is_trainable and parameter not in self._hooked and not is_sharded(parameter):
                is_frozen = not parameter.requires_grad  # `train_batch` may be about to unfreeze it
                parameter.requires_grad_(True)
                node = get_gradient_edge(parameter).node  # held, or the hook would be lost
                parameter.requires_grad_(not is_frozen)
                self._hooked[parameter] = (node, node.register_prehook(self._weighted))

    def after_backward(self) -> None:
        if self._ends_window:
            self._average_missed(self.parameters())

    @contextlib.contextmanager
    def stepping(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Around clipping and the optimizer's step."""
        self.before_optimizer_step(optimizer)
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Also a hook, for a trial that calls the optimizer's `step` itself."""
        is_in_batch = self._ends_window is not None
        if is_in_batch and not self._is_stepping and self._average_missed(parameters_of(optimizer)):
            notice_once(
                "DDP did not see some gradients, so they are averaged only as the optimizer steps. "
                "If the trial reads or clips them before that, use context.backward."
            )

    def _average_missed(self, parameters: list[torch.Tensor]) -> bool:
        """Of parameters outside models, unfrozen late, or reached past a model's `forward`."""
        if self._ranks == 1:
            return False
        seen = {p for model in self._parallel_models if model._synced for p in model._reduced}
        missed = [p for p in parameters if p.requires_grad and p not in seen and not is_sharded(p)]
        if all(p in self._averaged and self._averaged[p] == _stamp(p) for p in missed):
            return False
        average_gradients(missed, self._distributed)
        is_new = any(p not in self._averaged and p.grad is not None for p in missed)
        self._averaged.update({p: _stamp(p) for p in missed})
        return is_new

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


def _stamp(parameter: torch.Tensor) -> tuple[int, int] | None:
    """Changes whenever the gradient does."""
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)
