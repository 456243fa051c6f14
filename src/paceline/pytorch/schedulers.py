"""When learning-rate schedulers step."""

import enum
from typing import Any

from paceline.errors import InvalidExperimentException


class LRScheduler:
    class StepMode(enum.Enum):
        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        if not isinstance(step_mode, LRScheduler.StepMode):
            modes = ", ".join(LRScheduler.StepMode.__members__)
            raise InvalidExperimentException(
                f"step_mode is {step_mode!r}. Give a member of LRScheduler.StepMode: {modes}."
            )
        if not isinstance(frequency, int) or frequency < 1:
            raise InvalidExperimentException(f"frequency is {frequency!r}. Give 1 or more.")
        self._scheduler, self._step_mode, self._frequency = scheduler, step_mode, frequency

    def step(self, *args: Any, **kwargs: Any) -> None:
        self._scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> Any:
        return self._scheduler.get_last_lr()

    def state_dict(self) -> Any:
        return self._scheduler.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._scheduler.load_state_dict(state_dict)

    def _advance(self, batches: range, epochs: range) -> None:
        """After the optimizer step that ends the window of `batches`.

        `epochs` are those that end before the next optimizer step.
        """
        counted = {
            LRScheduler.StepMode.STEP_EVERY_EPOCH: epochs,
            LRScheduler.StepMode.STEP_EVERY_BATCH: batches,
            LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP: [batches[-1] // len(batches)],
        }
        for index in counted.get(self._step_mode, ()):
            if (index + 1) % self._frequency == 0:
                self._scheduler.step()
