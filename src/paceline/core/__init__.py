"""What any training loop needs: its ranks, its run, checkpoints, metrics and preemption."""

from paceline.core.checkpoint_context import CheckpointContext
from paceline.core.context import Context, TensorboardMode, init
from paceline.core.distributed import DistributedContext
from paceline.core.preempt_context import PreemptContext, PreemptMode
from paceline.core.train_context import TrainContext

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
