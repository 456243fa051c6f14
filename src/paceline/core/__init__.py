"""What any training loop needs: its ranks, its run, checkpoints, metrics and preemption."""

from paceline.core.distributed import DistributedContext

__all__ = ["DistributedContext"]
