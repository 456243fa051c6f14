"""Determined's Core API: ranks, checkpoints, metrics and preemption, for a script to call."""

from paceline.core.checkpoint_context import CheckpointContext
from paceline.core.context import Context, PreemptContext, PreemptMode, TensorboardMode, init
from paceline.core.train_context import TrainContext
from paceline.training.distributed import DistributedContext

__all__ = [
    "CheckpointContext",
    "Context",
    "DistributedContext",
    "PreemptContext",
    "PreemptMode",
    "TensorboardMode",
    "TrainContext",
    "init",
]
