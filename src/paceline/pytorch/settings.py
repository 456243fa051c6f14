"""The part of a trial's context that answers questions about its config and its run."""

from pathlib import Path
from typing import Any

from paceline.common.determined import batch_size_problem
from paceline.core.cluster_info import TrialInfo, get_cluster_info
from paceline.errors import InvalidCall, InvalidValue, did_you_mean
from paceline.training.current_run import current_run
from paceline.training.distributed import DistributedContext


class TrialSettings:
    def __init__(
        self,
        hparams: dict[str, Any] | None,
        exp_conf: dict[str, Any] | None,
        distributed: DistributedContext,
    ) -> None:
        self.distributed = distributed
        self._hparams, self._exp_conf = hparams, exp_conf
        self._global_batch_size: int | None = (hparams or {}).get("global_batch_size")
        if problem := batch_size_problem(self._global_batch_size, distributed.size):
            raise InvalidValue(problem)

    def get_hparams(self) -> dict[str, Any]:
        if self._hparams is None:
            raise InvalidValue("there are no hyperparameters. Pass hparams= to pytorch.init.")
        return self._hparams

    def get_hparam(self, name: str) -> Any:
        hparams = self.get_hparams()
        if name not in hparams:
            raise InvalidValue(
                f"there is no hyperparameter '{name}'.{did_you_mean(name, map(str, hparams))} "
                "Add it under `hyperparameters` in the config, or to hparams= of pytorch.init."
            )
        return hparams[name]

    def get_experiment_config(self) -> dict[str, Any]:
        if self._exp_conf is None:
            raise InvalidValue("there is no experiment config. Pass exp_conf= to pytorch.init.")
        return self._exp_conf

    def get_data_config(self) -> dict[str, Any]:
        data: dict[str, Any] | None = self.get_experiment_config().get("data")
        return {} if data is None else data

    def get_global_batch_size(self) -> int:
        """The rows in a step, also where the ranks do not divide them."""
        if self._global_batch_size is None:
            raise InvalidValue(
                "the batch size comes from the hyperparameter global_batch_size, which is not set. "
                "Add it under `hyperparameters` in the config, or to hparams= of pytorch.init."
            )
        return self._global_batch_size

    def get_per_slot_batch_size(self) -> int:
        """A loader with this `batch_size` takes `global_batch_size` rows in each step."""
        return self.get_global_batch_size() // self.distributed.size

    def get_trial_seed(self) -> int:
        return _trial("get_trial_seed").trial_seed

    def get_trial_id(self) -> int:
        return _trial("get_trial_id").trial_id

    def get_experiment_id(self) -> int:
        return _trial("get_experiment_id").experiment_id

    def get_tensorboard_path(self) -> Path | None:
        """This rank's folder for events of its own. None outside a run."""
        run = current_run()
        return run.tensorboard_path(self.distributed.rank) if run else None


def _trial(method: str) -> TrialInfo:
    info = get_cluster_info()
    if info is None:
        raise InvalidCall(
            f"{method} needs a run made from an experiment config: `paceline run CONFIG CONTEXT`."
        )
    return info.trial
