"""The TensorBoard writer that older trials import."""

from typing import Any

from paceline.pytorch.loading import CheckpointLoadContext
from paceline.pytorch.startup import open_context


class TorchWriter:
    def __init__(self) -> None:
        self.writer = (open_context() or CheckpointLoadContext()).get_tensorboard_writer()

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        self.writer.add_scalar(name, value, step)

    def reset(self) -> None:
        self.writer.flush()
