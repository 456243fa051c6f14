"""Write a `PyTorchTrial`, and let the `Trainer` run it on any number of ranks."""

from paceline.pytorch import samplers
from paceline.pytorch.callback import PyTorchCallback
from paceline.pytorch.context import LRScheduler, PyTorchTrialContext
from paceline.pytorch.loading import CheckpointLoadContext, load_trial_from_checkpoint_path
from paceline.pytorch.loop import Loop
from paceline.pytorch.startup import init
from paceline.pytorch.startup import seed_ranks_alike as _seed_ranks_alike
from paceline.pytorch.trainer import Trainer
from paceline.pytorch.trial import DataLoader, PyTorchTrial
from paceline.training.batches import TorchData, data_length, to_device
from paceline.training.reducers import MetricReducer, Reducer
from paceline.training.schedule import Batch, Epoch, Minutes, TrainUnit

__all__ = [
    "Batch",
    "CheckpointLoadContext",
    "DataLoader",
    "Epoch",
    "LRScheduler",
    "Loop",
    "MetricReducer",
    "Minutes",
    "PyTorchCallback",
    "PyTorchTrial",
    "PyTorchTrialContext",
    "Reducer",
    "TorchData",
    "TrainUnit",
    "Trainer",
    "data_length",
    "init",
    "load_trial_from_checkpoint_path",
    "samplers",
    "to_device",
]

_seed_ranks_alike()
