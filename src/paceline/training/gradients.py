"""Make the mean of the ranks' gradients equal the gradient of one process."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.common.tensor_files import is_sharded
from paceline.training.console import notice_once
from paceline.training.distributed import DistributedContext
from paceline.training.parallel import ParallelModel, average_gradients, share_buffers

_MARK = "_paceline_spent_at"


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
        self._unreduced: list[torch.Tensor] = []
        self._watched: dict[torch.Tensor, Any] = {}
        self._is_queued = False
        self._bypassed: set[ParallelModel] = set()
        self._may_bypass = True
        """The first step shows whether the script calls past DDP, as by `model.module.loss`."""

    def parameters(self) -> list[torch.Tensor]:
        """Return the parameters of every model and optimizer, each once, in a fixed order."""
        of_models = (p for model in self._models for p in model.parameters())
        of_optimizers = (p for optimizer in self._optimizers for p in parameters_of(optimizer))
        return list(dict.fromkeys((*of_models, *of_optimizers)))

    def loose_parameters(self) -> list[torch.Tensor]:
        """Return those that an optimizer trains and no model holds, such as a temperature."""
        of_models = {p for model in self._models for p in model.parameters()}
        return [parameter for parameter in self.parameters() if parameter not in of_models]

    @property
    def mesh(self) -> Any:
        """The device mesh of the sharded parameters, if there are any."""
        return next((p.device_mesh for p in self.parameters() if is_sharded(p)), None)  # type: ignore[attr-defined]

    @property
    def are_unsynced(self) -> bool:
        """Whether the last backward pass has left each rank with gradients of its own."""
        return not all(model._synced for model in self.parallel_models)

    def add_sharded(self, model: torch.nn.Module) -> None:
        """Register a model that is about to be sharded."""
        self.sharded.append(model)
        self._replaced += map(weakref.ref, model.parameters())

    def is_stale(self, optimizer: torch.optim.Optimizer) -> bool:
        replaced = {id(each()) for each in self._replaced}
        return any(id(parameter) in replaced for parameter in parameters_of(optimizer))

    def before_sharded_forward(self, module: torch.nn.Module, _: Any) -> None:
        """Hook the gathered parameters, which autograd sees and the module holds only now."""
        if torch.is_grad_enabled():
            self._hook(p for p in module.parameters() if p.requires_grad)

    @contextlib.contextmanager
    def step(self, share: float, ends_window: bool) -> Iterator[None]:
        """Enclose one training step. `share` is this rank's fraction of the step's rows."""
        for model in self.parallel_models:
            # A static graph learns itself from a first backward pass, which must be reduced.
            model.require_backward_grad_sync = ends_window or model.static_graph
            model._synced = model._was_called = False
        self.weigh(share)
        self._ends_window, self._averaged, self._is_queued = ends_window, {}, False
        if self._ranks > 1 and ends_window:
            self._watch_unreduced()
        try:
            yield
        finally:
            self._weight, self._ends_window = 1.0, None
            for model in self.parallel_models:
                model.require_backward_grad_sync = True
        if self._may_bypass and ends_window and not self._bypassed:
            self._may_bypass = False
            self._stop_watching()
        for model in self.parallel_models:
            model.share_buffers()
        for sharded in self.sharded:
            share_buffers(sharded)

    @contextlib.contextmanager
    def unsynchronized(self) -> Iterator[None]:
        """In the block, a forward pass involves no other rank."""
        for model in self.parallel_models:
            model._in_step = False
        try:
            yield
        finally:
            for model in self.parallel_models:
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

    def _watch_unreduced(self) -> None:
        """Average what DDP does not within `backward`, so that a script may clip right after it."""
        reduced = [model._reduced for model in self.parallel_models]
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self._unreduced = [
            p for p in trained if not any(p in each for each in reduced) and not is_sharded(p)
        ]
        # Every parameter, since a rank whose pass skips an unreduced one must still take part.
        for parameter in trained if self._unreduced or self._may_bypass else ():
            if parameter not in self._watched and not is_sharded(parameter):
                node = get_gradient_edge(parameter).node
                owners = [model for model in self.parallel_models if parameter in model._reduced]
                hook = functools.partial(self._queue_averaging, owners)
                self._watched[parameter] = node, node.register_prehook(hook)

    def _queue_averaging(self, owners: list[ParallelModel], _: object) -> None:
        bypassed = [model for model in owners if not model._was_called] if self._ends_window else []
        self._bypassed.update(bypassed)
        if self._ends_window and (self._unreduced or bypassed) and not self._is_queued:
            self._is_queued = True
            Variable._execution_engine.queue_callback(self._average_unreduced)

    def _average_unreduced(self) -> None:
        self._is_queued = False
        past_ddp = {p for model in self._bypassed if not model._was_called for p in model._reduced}
        missed = [*self._unreduced, *(p for p in self.parameters() if p in past_ddp)]
        self._average_missed(missed, is_due=True)

    def after_backward(self) -> None:
        if self._ends_window:
            self._average_missed(self.parameters())

    @contextlib.contextmanager
    def stepping(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Enclose clipping and the optimizer's step."""
        self.before_optimizer_step(optimizer)
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def as_optimizer_hook(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        """Average before a script's own `step`. A closure, as of LBFGS, gets all ranks' loss."""
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure) or self._ends_window is None:
            self.before_optimizer_step(optimizer)
            return None
        whole = functools.partial(self._loss_of_all_ranks, optimizer, closure)
        return (args, {**kwargs, "closure": whole}) if len(args) < 2 else ((args[0], whole), kwargs)

    def _loss_of_all_ranks(self, optimizer: torch.optim.Optimizer, closure: Any) -> Any:
        loss = closure()
        self.before_optimizer_step(optimizer)
        if not isinstance(loss, torch.Tensor | float):
            return loss
        own = float(torch.as_tensor(loss, dtype=torch.float64).detach()) if self._weight else 0.0
        total = sum(part for (part,) in self._distributed.allgather_numbers([own * self._weight]))
        mean = total / self._ranks
        return torch.full_like(loss, mean) if isinstance(loss, torch.Tensor) else mean

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        is_in_batch = self._ends_window is not None
        if is_in_batch and not self._is_stepping and self._average_missed(parameters_of(optimizer)):
            self._may_bypass = True
            notice_once(
                "DDP did not see some of this step's gradients, so they were averaged only as the "
                "optimizer stepped, after any clipping."
            )

    def _average_missed(self, parameters: list[torch.Tensor], is_due: bool = False) -> bool:
        """Average what DDP missed: parameters outside models, unfrozen late, or used past it."""
        if self._ranks == 1:
            return False
        seen = {p for model in self.parallel_models if model._synced for p in model._reduced}
        seen.update(p for model in self.parallel_models for p in model._ignored)
        missed = [p for p in parameters if p.requires_grad and p not in seen and not is_sharded(p)]
        is_done = all(p in self._averaged and self._averaged[p] == _stamp(p) for p in missed)
        if not missed or (is_done and not is_due):
            return False
        average_gradients(missed, self._distributed)
        is_new = any(p not in self._averaged and p.grad is not None for p in missed)
        self._averaged.update({p: _stamp(p) for p in missed})
        return is_new

    def release(self) -> None:
        for _, handle in self._hooked.values():
            handle.remove()
        self._hooked.clear()
        self._stop_watching()
        self._may_bypass = True

    def _stop_watching(self) -> None:
        for _, handle in self._watched.values():
            handle.remove()
        self._watched.clear()

    @property
    def parallel_models(self) -> list[ParallelModel]:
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
    """Return a value that changes whenever the gradient does."""
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)


class SpentGradients:
    """Tracks the gradients that an optimizer has used, which a checkpoint need not hold.

    It watches one parameter of each optimizer, to see whether the script discards them.
    """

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
        """Restore dropped gradients as zeros, which an optimizer treats unlike missing ones."""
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
        """Note whether a backward pass is about to add to a spent gradient."""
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
