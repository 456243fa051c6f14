"""DistributedDataParallel, made repeatable and usable in place of the model it wraps."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paceline.errors import InvalidCall
from paceline.training import cpu_allreduce
from paceline.training.distributed import DistributedContext

_BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")


class ParallelModel(DistributedDataParallel):
    def __init__(
        self,
        module: torch.nn.Module,
        device: torch.device,
        distributed: DistributedContext,
        /,
        **options: Any,
    ) -> None:
        # DDP's own broadcast of buffers depends on the previous forward, which a resume forgets.
        shares_buffers = all([options.pop(name, True) for name in _BUFFER_OPTIONS])  # noqa: C419
        known = inspect.signature(DistributedDataParallel.__init__).parameters
        options[next(name for name in _BUFFER_OPTIONS if name in known)] = False
        super().__init__(module, device_ids=[device] if device.type == "cuda" else None, **options)
        if self._has_fixed_buckets:
            self.reducer._push_all_rebuilt_params()
            self.reducer._rebuild_buckets()
        self._shares_buffers = shares_buffers
        is_ours_to_average = device.type == "cpu" and self.process_group is dist.group.WORLD
        self._own_hook = cpu_allreduce.hook_for(distributed) if is_ours_to_average else None
        self._has_our_hook = self._own_hook is not None
        self._in_step = True
        self._synced = self._was_called = False
        # DDP never learns of a parameter that is unfrozen later.
        self._reduced = {p for p in module.parameters() if p.requires_grad}
        ignored = self.parameters_to_ignore
        self._ignored = {p for name, p in module.named_parameters() if name in ignored}
        self.share_buffers()
        self._is_built = True

    @property
    def _has_fixed_buckets(self) -> bool:
        """A ring adds three or more ranks in an order that depends on a value's place in a bucket.

        DDP lays its buckets out anew after the first step of each process, so that step would
        differ after a resume. Here they get their last layout at once.
        """
        would_move = self.static_graph or not self.find_unused_parameters
        return would_move and _uses_a_ring(self.device_type) and self.process_group.size() > 2

    def _build_parameters_for_reducer(self) -> Any:
        parameters, are_sparse = super()._build_parameters_for_reducer()  # type: ignore[misc]
        order = -1 if self._has_fixed_buckets else 1  # gradients come last layer first
        return parameters[::order], are_sparse[::order]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set what `__getattr__` reads, so that `model.temperature = 2` works as on one rank."""
        is_inner = "_is_built" in vars(self) and name not in vars(self) and name[0] != "_"
        if is_inner and name in vars(self.module):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the communication hooks, which cannot be pickled."""
        return {**super().__getstate__(), "_own_hook": None, "_comm_hooks": []}  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._in_step:  # ranks validate on different numbers of batches
            return self.module(*args, **kwargs)
        if self._own_hook:  # only now, so that the script may register a hook of its own
            self.register_comm_hook(None, self._own_hook)
        self._was_called |= torch.is_grad_enabled()
        self._synced |= self.require_backward_grad_sync and torch.is_grad_enabled()
        try:
            return super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            if "Expected to have finished reduction" not in str(error):
                raise
            raise InvalidCall(
                "some of the model's parameters got no gradient in the last backward pass, and the "
                "ranks would wait for them. Write wrap_model(model, find_unused_parameters=True)."
            ) from None

    def register_comm_hook(self, state: object, hook: Any) -> None:
        self._has_our_hook, self._own_hook = hook is self._own_hook, None
        super().register_comm_hook(state, hook)

    def share_buffers(self) -> None:
        if self._shares_buffers:
            share_buffers(self.module, self.parameters_to_ignore)

    def unshared(self) -> dict[str, torch.Tensor]:
        """Return the tensors that each rank has its own values of."""
        named = dict(self.module.named_buffers()) if not self._shares_buffers else {}
        for name in sorted(self.parameters_to_ignore):
            with contextlib.suppress(AttributeError):
                named[name] = operator.attrgetter(name)(self.module)
        return named


def _uses_a_ring(device_type: str) -> bool:
    return device_type != "cpu"  # where `cpu.allreduce` adds in rank order


def share_buffers(module: torch.nn.Module, ignored: Container[str] = ()) -> None:
    """Give every rank the chief's buffers, such as BatchNorm's statistics."""
    for buffers in _by_type(b.data for name, b in module.named_buffers() if name not in ignored):
        flat = _flatten(buffers)
        dist.broadcast(flat.view(torch.uint8), src=0)
        if dist.get_rank() != 0:
            _unflatten(flat, buffers)


def as_if_parallel(model: torch.nn.Module) -> torch.nn.Module:
    """Return the model with the `module` and `no_sync` that DDP would give it, for one rank."""
    if hasattr(model, "module") or isinstance(model, torch.jit.ScriptModule | torch.fx.GraphModule):
        return model
    kind: Any = type(model)
    twin = _sharing_state(_alone(kind), model)
    object.__setattr__(twin, "module", model)
    return twin


def _sharing_state(kind: type[torch.nn.Module], model: torch.nn.Module) -> torch.nn.Module:
    other = object.__new__(kind)
    object.__setattr__(other, "__dict__", vars(model))
    return other


@functools.cache
def _alone(kind: type) -> type:
    """Subclass `kind` with `module` as a slot, so that the inner model does not get one too."""

    def copied_as_plain(self: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        # A slice of a Sequential is of this class too, and has no `module`.
        plain = self.module if hasattr(self, "module") else _sharing_state(kind, self)
        return operator.getitem, ([plain], 0)

    members = {
        "__slots__": ("module",),
        "__module__": kind.__module__,
        "__reduce_ex__": copied_as_plain,
        "no_sync": getattr(kind, "no_sync", lambda self: contextlib.nullcontext()),
    }
    return type(kind)(kind.__name__, (kind,), members)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    return model.module if isinstance(model, ParallelModel) else model


def average_gradients(parameters: list[torch.Tensor], distributed: DistributedContext) -> None:
    """Average gradients that DDP has not seen. A rank that lacks one counts as zero."""
    has_gradient = [parameter.grad is not None for parameter in parameters]
    present = torch.tensor(has_gradient, dtype=torch.int32, device="cpu")
    dist.all_reduce(present, group=distributed.group_for(present))
    gradients = []
    for parameter, count in zip(parameters, present.tolist(), strict=True):
        if count and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad is not None:
            gradients.append(parameter.grad)
    for gradient in gradients:
        if gradient.is_sparse:
            dist.all_reduce(gradient.div_(distributed.size), group=distributed.group_for(gradient))
    for dense in _by_type(gradient for gradient in gradients if not gradient.is_sparse):
        flat = _flatten(dense).div_(distributed.size)
        dist.all_reduce(flat, group=distributed.group_for(flat))
        _unflatten(flat, dense)


def _by_type(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return list(groups.values())


def _flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


@torch.no_grad()
def _unflatten(flat: torch.Tensor, tensors: list[torch.Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
