"""The Trainer."""

import os
from typing import Any

from paceline.errors import InvalidExperimentException, InvalidType
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.fit import Fit
from paceline.pytorch.schedule import (
    DEFAULT_REPORTING_PERIOD,
    checkpoint_to_start_from,
    make_schedule,
)
from paceline.pytorch.trial import PyTorchTrial, check_trial
from paceline.training.notices import notice_once
from paceline.training.units import TrainUnit


class Trainer:
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext) -> None:
        self._trial, self._context = trial, context

    def fit(
        self,
        checkpoint_period: TrainUnit | None = None,
        validation_period: TrainUnit | None = None,
        max_length: TrainUnit | None = None,
        reporting_period: TrainUnit | None = DEFAULT_REPORTING_PERIOD,
        checkpoint_policy: str = "best",
        latest_checkpoint: str | os.PathLike[str] | None = None,
        step_zero_validation: bool = False,
        test_mode: bool = False,
        profiling_enabled: bool = False,
    ) -> None:
        """Train until `max_length`, counting resumed steps, then validate and save.

        Under `paceline run` it continues from the run's newest whole checkpoint. Elsewhere, pass
        a checkpoint's id or folder as `latest_checkpoint`. On SIGTERM it saves and exits with
        status 143. On Ctrl-C it saves and raises KeyboardInterrupt.
        """
        self._check_parts()
        if profiling_enabled:
            self.configure_profiler()
        schedule = make_schedule(
            self._context,
            max_length,
            checkpoint_period,
            validation_period,
            reporting_period,
            checkpoint_policy,
            step_zero_validation,
            test_mode,
        )
        told = checkpoint_to_start_from(latest_checkpoint)
        Fit(self._trial, self._context, schedule, told).run()

    def configure_profiler(self, *args: Any, **kwargs: Any) -> None:
        notice_once("system metrics are not collected. context.set_profiler runs torch's profiler.")

    def _check_parts(self) -> None:
        check_trial(self._trial)
        if not isinstance(self._context, PyTorchTrialContext):
            raise InvalidType("Trainer's second argument is the context that pytorch.init yields.")
        for part, wrapped in (
            ("model", self._context.models),
            ("optimizer", self._context.optimizers),
        ):
            if not wrapped:
                raise InvalidExperimentException(
                    f"the trial {type(self._trial).__name__} has wrapped no {part}. In __init__, "
                    f"write self.{part} = context.wrap_{part}(...)."
                )
