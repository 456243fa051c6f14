"""Time how long DDP's backward pass waits for other ranks, without a communication hook.

A hook would change how gradients are added. DDP waits in a callback at the end of the pass, so
callbacks of ours run just before and after that one.
"""

import contextlib
import functools
from collections.abc import Iterable

import torch
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from paceline.training.stopwatch import stopwatch


def time_waits(models: Iterable[DistributedDataParallel], cleanup: contextlib.ExitStack) -> None:
    for model in models:
        if (first := next((p for p in model.parameters() if p.requires_grad), None)) is not None:
            node = get_gradient_edge(first).node  # DDP holds it, so the hook is not lost
            cleanup.callback(node.register_prehook(functools.partial(_on_gradient, model)).remove)


def _on_gradient(model: DistributedDataParallel, _: object) -> None:
    if model.require_backward_grad_sync:
        Variable._execution_engine.queue_callback(_before_the_wait)


def _before_the_wait() -> None:
    if (gpu := stopwatch.gpu) is None:
        stopwatch.gradients.__enter__()
        Variable._execution_engine.queue_callback(stopwatch.gradients.__exit__)
    elif not torch.cuda.is_current_stream_capturing():  # the stream waits, and not the host
        before = _event_on(gpu)
        Variable._execution_engine.queue_callback(
            lambda: stopwatch.gradient_events.append((before, _event_on(gpu)))
        )


def _event_on(gpu: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event
