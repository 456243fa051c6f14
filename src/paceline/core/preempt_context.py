"""`context.preempt` of the Core API."""

import contextlib
import enum

from paceline.core.train_context import TrainContext
from paceline.errors import InvalidCall
from paceline.training.distributed import DistributedContext
from paceline.training.preemption import Preemption


class PreemptMode(enum.Enum):
    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"
    WorkersAskMaster = "WORKERS_ASK_MASTER"


class PreemptContext:
    def __init__(
        self,
        distributed: DistributedContext,
        mode: PreemptMode,
        train: TrainContext,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._distributed, self._mode, self._train = distributed, mode, train
        self._cleanup, self._preemption, self._is_listening = cleanup, Preemption(), False
        self._agreed_signal = 0

    def should_preempt(self, auto_ack: bool = True) -> bool:
        """Whether to save and leave: for SIGTERM or Ctrl-C, or because a search stops the trial."""
        if self._mode is PreemptMode.ChiefOnly and self._distributed.rank:
            raise InvalidCall("with PreemptMode.ChiefOnly, only the chief calls should_preempt.")
        self._listen()
        own = [self._preemption.signal, self._train._is_stopped]
        is_collective = self._mode is PreemptMode.WorkersAskChief
        answers = self._distributed._exchange([*own]) if is_collective else [own]
        signal, is_stopped = map(max, zip(*answers, strict=True))
        self._agreed_signal = int(signal)
        return bool(signal or is_stopped)

    def acknowledge_preemption_signal(self) -> None:
        """Leaving `core.init` does that."""

    def _listen(self) -> None:
        """Not before the first question: a script that never asks must still end on a signal."""
        if not self._is_listening:
            self._is_listening = True
            self._cleanup.enter_context(self._preemption)

    def _leave_if_preempted(self) -> None:
        if self._agreed_signal:
            self._preemption.leave(self._agreed_signal)
