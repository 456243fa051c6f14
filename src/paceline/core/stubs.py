"""Parts of Determined's API that exist only so that its scripts keep running."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from paceline.core.train_context import TrainContext
from paceline.errors import InvalidCall
from paceline.training.console import notice_once

if TYPE_CHECKING:
    from paceline.training.replica import Replica


class ContextStubs:
    def alert(
        self, title: str | None = None, description: str | None = None, level: str = "info"
    ) -> None:
        """Determined sends this to a webhook. Here it is a line of the log."""
        print(f"alert ({level}): {': '.join(filter(None, (title, description)))}", flush=True)


class PreemptStubs:
    def acknowledge_preemption_signal(self) -> None:
        """Do nothing: leaving `core.init` acknowledges the signal."""


class TrainerStubs:
    def configure_profiler(self, *args: Any, **kwargs: Any) -> None:
        notice_once("system metrics are not collected. context.set_profiler runs torch's profiler.")


class TrialContextStubs:
    _replica: "Replica"

    def configure_apex_amp(
        self,
        models: Any,
        optimizers: Any,
        enabled: bool = True,
        opt_level: str = "O1",
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Stands in for Apex with torch's own mixed precision."""
        notice_once("Apex is not used: on CUDA, configure_apex_amp acts as experimental.use_amp.")
        if enabled and opt_level != "O0":
            self._replica.use_float16(models if isinstance(models, list | tuple) else [models])
        return models, optimizers


class Profiler:
    def on(self, *args: Any, **kwargs: Any) -> None:
        notice_once("system metrics are not collected.")

    def off(self) -> None:
        """Do nothing, as `on` has started nothing."""


class Operation:
    """Determined's older way to tell a trial its length."""

    def __init__(self, length: int, train: TrainContext) -> None:
        self.length, self._train = length, train

    def report_progress(self, length: float) -> None:
        self._train.report_progress(min(length / max(self.length, 1), 1))

    def report_completed(self, searcher_metric: Any) -> None:
        """Do nothing: searches read the validation metrics instead."""


class Searcher:
    def __init__(self, train: TrainContext) -> None:
        self._train = train

    def operations(self, *args: Any, **kwargs: Any) -> Iterator[Operation]:
        searcher = self._train._searcher
        length = searcher.get("max_length") or searcher.get("max_time") or (not searcher and 1)
        if not length:
            raise InvalidCall(
                "searcher.operations needs searcher.max_length in the config. Add it."
            )
        yield Operation(sum(length.values()) if isinstance(length, dict) else length, self._train)
