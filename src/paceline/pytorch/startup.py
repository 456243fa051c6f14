"""`init`: join the ranks, choose the device, and settle hyperparameters and seeds."""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from paceline.common.determined import reject
from paceline.common.heartbeat import HEARTBEAT_VARIABLE, own_heartbeat
from paceline.common.seeds import rank_seed, reseed_untouched, seed_all, use_deterministic_kernels
from paceline.core.cluster_info import TrialInfo, get_cluster_info
from paceline.errors import InvalidCall, InvalidHP, InvalidType, InvalidValue
from paceline.pytorch.context import PyTorchTrialContext
from paceline.training import random_state
from paceline.training.console import notice_once
from paceline.training.current_run import current_run
from paceline.training.distributed import DistributedContext
from paceline.training.process_group import gpu_for
from paceline.training.replica import Replica

# torch draws 64 random bits for a process that nobody seeds. People choose smaller numbers.
_SMALLEST_DRAWN_SEED = 2**44

_open_contexts: list[PyTorchTrialContext] = []
_is_loading = contextvars.ContextVar("is_loading", default=False)


@contextlib.contextmanager
def init(
    *,
    hparams: dict[str, Any] | None = None,
    exp_conf: dict[str, Any] | None = None,
    distributed: DistributedContext | None = None,
    aggregation_frequency: int = 1,
    enable_tensorboard_logging: bool = True,
) -> Iterator[PyTorchTrialContext]:
    """Yield the context to build a trial with. It joins the ranks named in the environment."""
    for name, value in (("hparams", hparams), ("exp_conf", exp_conf)):
        if value is not None and not isinstance(value, Mapping):
            raise InvalidType(f"pytorch.init takes a dict as {name}, not a {type(value).__name__}.")
    if not isinstance(aggregation_frequency, int) or aggregation_frequency < 1:
        raise InvalidValue(f"aggregation_frequency is {aggregation_frequency!r}. Give 1 or more.")
    replica = join_ranks(distributed)
    if info := get_cluster_info():
        exp_conf, hparams = info.trial.config, _trial_hparams(hparams, info.trial)
        own_heartbeat().has_read_hparams = True
        if aggregation_frequency == 1:
            aggregation_frequency = exp_conf["optimizations"]["aggregation_frequency"]
    replica.aggregation_frequency = aggregation_frequency
    replica.logs_to_tensorboard = enable_tensorboard_logging
    context = PyTorchTrialContext(hparams, exp_conf, replica)
    _open_contexts.append(context)
    try:
        yield context
    except InvalidHP as error:
        reject(error)
    finally:
        _open_contexts.remove(context)
        if context._tensorboard_writer is not None:
            context._tensorboard_writer.close()


def join_ranks(distributed: DistributedContext | None = None) -> Replica:
    if _is_loading.get():
        raise InvalidCall(
            "importing the checkpoint's code would start its training again. Pass trial_class=, "
            'or put the training under `if __name__ == "__main__":`.'
        )
    if (run := current_run()) and run.plan.deterministic:  # a command's launcher could not
        use_deterministic_kernels()
    if run and run.plan.nodes > 1 and not distributed and "RANK" not in os.environ:
        raise InvalidCall(
            "this command runs on several nodes, and nothing has given it a rank. Pass --nproc, or "
            "start it with torchrun."
        )
    distributed = distributed or DistributedContext.from_torch_distributed()
    replica = Replica(distributed, _select_device(distributed))
    replica.is_seeded_by_script = _is_seeded_by_script()
    _settle_seeds(distributed)
    return replica


@contextlib.contextmanager
def refusing_to_train() -> Iterator[None]:
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


def open_context() -> PyTorchTrialContext | None:
    return _open_contexts[-1] if _open_contexts else None


def _trial_hparams(passed: dict[str, Any] | None, trial: TrialInfo) -> dict[str, Any]:
    """The run's values win over those that a script read from a file by itself."""
    if passed is None:
        return trial.planned_hparams
    if trial.hparams_were_read:
        return passed
    if changed := [
        k for k, value in trial.planned_hparams.items() if k in passed and passed[k] != value
    ]:
        notice_once(f"using the run's values, not the script's, for {', '.join(changed)}.")
    return {**passed, **trial.planned_hparams}


def _select_device(distributed: DistributedContext) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = gpu_for(distributed.local_rank)
    torch.cuda.set_device(device)
    return device


def seed_ranks_alike() -> None:
    """Run on import, so that a `random_split` that comes next is the same on all ranks.

    Other scripts keep the launcher's seed for each rank, since they may sample rows by it.
    """
    if HEARTBEAT_VARIABLE not in os.environ:  # no rank: a launcher, or no run at all
        return
    run, rank = current_run(), int(os.environ.get("RANK") or 0)
    if run and run.plan.program.kind == "command" and torch.initial_seed() >= _SMALLEST_DRAWN_SEED:
        seed_all(run.plan.seed)  # the launcher could not reach into this process
    elif run and rank:
        reseed_untouched(rank_seed(run.plan.seed, rank), run.plan.seed)


def _is_seeded_by_script() -> bool:
    run, seed = current_run(), torch.initial_seed()
    return seed < _SMALLEST_DRAWN_SEED and not (run and run.plan.seed == seed)


def _settle_seeds(distributed: DistributedContext) -> None:
    """Unless the script chose seeds, all ranks draw alike from here on."""
    is_unseeded = not _is_seeded_by_script()
    if distributed.size > 1:
        seed, state = distributed.broadcast((torch.initial_seed(), random_state.capture()))
        if is_unseeded and distributed.rank != 0:
            seed_all(seed)
            random_state.restore(state)
