"""`core.init`, and the context that it gives."""

import contextlib
import enum
import os
from collections.abc import Mapping
from typing import Any

from paceline.common.determined import reject, storage_escape
from paceline.core.checkpoint_context import CheckpointContext
from paceline.core.cluster_info import get_cluster_info
from paceline.core.stubs import ContextStubs, PreemptStubs, Profiler, Searcher
from paceline.core.train_context import TrainContext
from paceline.errors import InvalidCall, InvalidHP, InvalidValue
from paceline.store.folder import Folder
from paceline.training.current_run import finish_training, note_resumable, register_training
from paceline.training.distributed import DistributedContext
from paceline.training.vote import Preemption

Storage = str | os.PathLike[str] | Mapping[str, Any] | None


class TensorboardMode(enum.Enum):
    AUTO = "AUTO"
    MANUAL = "MANUAL"


class PreemptMode(enum.Enum):
    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"
    WorkersAskMaster = "WORKERS_ASK_MASTER"


class PreemptContext(PreemptStubs):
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
        """Return True on SIGTERM or Ctrl-C, or if a search stops the trial. Then save and exit."""
        if self._mode is PreemptMode.ChiefOnly and self._distributed.rank:
            raise InvalidCall("with PreemptMode.ChiefOnly, only the chief calls should_preempt.")
        self._listen()
        own = [self._preemption.signal, self._train._is_stopped]
        is_collective = self._mode is PreemptMode.WorkersAskChief
        answers = self._distributed.allgather_numbers([*own]) if is_collective else [own]
        signal, is_stopped = map(max, zip(*answers, strict=True))
        self._agreed_signal = int(signal)
        return bool(signal or is_stopped)

    def _listen(self) -> None:
        """Catch signals only from now on: a script that never asks must still end on one."""
        if not self._is_listening:
            self._is_listening = True
            self._cleanup.enter_context(self._preemption)

    def _leave_if_preempted(self) -> None:
        if self._agreed_signal:
            self._preemption.leave(self._agreed_signal)


class Context(ContextStubs):
    """Get one from `core.init`, and use it in a `with` statement."""

    def __init__(
        self,
        distributed: DistributedContext,
        storage: Folder | None,
        preempt_mode: PreemptMode,
        has_events: bool,
    ) -> None:
        fit = self._fit = register_training() if distributed.rank == 0 else 0
        self._cleanup = contextlib.ExitStack()
        self.distributed, self.info = distributed, get_cluster_info()
        self.train = TrainContext(distributed, fit, has_events)
        self.checkpoint = CheckpointContext(distributed, fit, self.train, storage)
        self.preempt = PreemptContext(distributed, preempt_mode, self.train, self._cleanup)
        self.profiler, self.searcher = Profiler(), Searcher(self.train)
        if self.info and distributed.rank == 0:  # whose latest_checkpoint a restart goes on from
            note_resumable()

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        """After a preemption it exits with status 143, so that the job does not count as done."""
        with self._cleanup:
            if self.train._recorder:
                self.train._recorder.close()
            if isinstance(error, InvalidHP):
                reject(error)
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self.preempt._leave_if_preempted()
                if self.distributed.rank == 0:
                    finish_training(self._fit)


def init(
    *,
    distributed: DistributedContext | None = None,
    checkpoint_storage: Storage = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> Context:
    """Give any loop metrics, checkpoints and preemption. In a run, checkpoints go to the run."""
    return Context(
        distributed or DistributedContext.from_torch_distributed(),
        _folder_of(checkpoint_storage),
        PreemptMode(preempt_mode),
        TensorboardMode(tensorboard_mode) is TensorboardMode.AUTO,
    )


def _folder_of(storage: Storage) -> Folder | None:
    if not isinstance(storage, Mapping):
        return None if storage is None else Folder.at(storage)
    place = storage.get("host_path") or storage.get("container_path")
    if escape := storage_escape(place, storage.get("storage_path"), storage.get("prefix")):
        raise InvalidValue(f"checkpoint_storage {escape}")
    if place:
        return Folder.at(os.path.join(place, storage.get("storage_path") or ""))  # noqa: PTH118
    if storage.get("type") == "s3" and storage.get("bucket"):
        return Folder.at(f"s3://{storage['bucket']}/{storage.get('prefix') or ''}")
    raise InvalidValue("checkpoint_storage is of no type known here. Give a path or a URL.")
