"""What a framework's DistributedDataParallel remembers from step to step."""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from paceline.training.console import notice


class DdpState:
    """A ring adds three or more ranks in an order that depends on a value's place in a bucket.

    DDP lays its buckets out anew after the first step of each process, in the order in which the
    gradients came. A resume replays that order with zeros, so that its first step rounds alike.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        found = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
        self._ddp: Any = next(found, None)
        self._order: list[int] | None = None

    @property
    def models(self) -> list[DistributedDataParallel]:
        return [] if self._ddp is None else [self._ddp]

    def state(self, *, is_mid_step: bool) -> dict[str, Any]:
        """A collective, between two batches."""
        if (ddp := self._ddp) is None:
            return {}
        if self._order is None and ddp.process_group.size() > 2:
            ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()  # as the next forward would
            if ddp._has_rebuilt_buckets:
                places = {parameter: index for index, parameter in enumerate(self._parameters)}
                buckets = ddp.reducer._get_zeros_like_grad_buckets()
                self._order = [places[p] for bucket in buckets for p in bucket.parameters()]
        tracks_use = is_mid_step and ddp.find_unused_parameters
        used = [
            i for i, each in enumerate(self._parameters) if tracks_use and each.grad is not None
        ]
        shares_buffers = ddp.require_forward_param_sync
        return {"order": self._order, "shares_buffers": shares_buffers, "used": used}

    def load(self, state: dict[str, Any]) -> None:
        """A collective, before any gradient is restored."""
        if (ddp := self._ddp) is None or not state:
            return
        ddp.require_forward_param_sync = state["shares_buffers"]
        for index in state.get("used", ()):  # DDP adds up only those that the step has used
            (parameter := self._parameters[index]).backward(torch.zeros_like(parameter))
            parameter.grad = None
        if not state["order"] or ddp._has_rebuilt_buckets:
            return
        if ddp.static_graph:
            notice("with static_graph, the first step after a resume may round differently.")
            return
        parameters = [self._parameters[index] for index in state["order"]]
        wanted = [parameter.requires_grad for parameter in parameters]
        ddp.reducer.prepare_for_backward([])
        for parameter in parameters:
            parameter.requires_grad_(True).backward(torch.zeros_like(parameter))
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
        for parameter, is_trained in zip(parameters, wanted, strict=True):
            parameter.requires_grad_(is_trained).grad = None

    @functools.cached_property
    def _parameters(self) -> list[torch.nn.Parameter]:
        return list(self._ddp.parameters())
