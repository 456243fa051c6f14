"""What a script learns of its trial in a run made from an experiment config."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any

from paceline.common.heartbeat import own_heartbeat
from paceline.common.redaction import with_data_secrets
from paceline.job.plan import Plan
from paceline.training.current_run import current_run
from paceline.training.distributed import DistributedContext


class TrialInfo:
    def __init__(
        self, plan: Plan, hparams: dict[str, Any], config: dict[str, Any], steps: int
    ) -> None:
        self.trial_id = plan.number
        self.experiment_id = plan.trial.search_number if plan.trial else plan.number
        self.trial_seed = plan.seed
        # Determined's names for these two are private, yet its examples read them.
        self.config = self._config = config
        self.steps_completed = self._steps_completed = steps
        self.planned_hparams = hparams
        """As `hparams`, but reading it does not count as the script's use of them."""
        self.hparams_were_read = False

    @property
    def hparams(self) -> dict[str, Any]:
        self.hparams_were_read = own_heartbeat().has_read_hparams = True
        return self.planned_hparams


@dataclass(frozen=True)
class ClusterInfo:
    trial: TrialInfo
    latest_checkpoint: str | None
    user_data: dict[str, Any]
    container_addrs: list[str]
    container_rank: int
    container_slot_counts: list[int]
    slot_ids: list[int]
    task_id: str
    allocation_id: str
    agent_id: str
    task_type: str = "TRIAL"
    cluster_id: str = "paceline"
    gpu_uuids: list[str] = field(default_factory=list)
    # There is no master. These exist so that scripts which print them keep working.
    master_url: str = ""
    session_token: str = ""


@functools.cache
def get_cluster_info() -> ClusterInfo | None:
    """Return None unless this process is part of a run made from an experiment config."""
    run = current_run()
    if run is None or run.plan.experiment is None:
        return None
    experiment, place = run.plan.experiment, DistributedContext.from_torch_distributed()
    data = with_data_secrets(experiment.config.get("data") or {}, os.environ.get)
    newest = next(reversed(run.files.checkpoints.published()), None)
    slots = experiment.config["resources"]["slots_per_trial"] // run.plan.nodes
    slots = place.local_size if run.plan.nproc > 1 else max(slots, 1)  # for a script's own launcher
    return ClusterInfo(
        trial=TrialInfo(
            run.plan,
            experiment.hparams,
            {**experiment.config, "data": data},
            newest.step if newest else 0,
        ),
        latest_checkpoint=newest.id if newest else run.plan.warm_start,
        user_data=data,
        container_addrs=[os.environ.get("MASTER_ADDR", "127.0.0.1")] * place.cross_size,
        container_rank=place.cross_rank,
        container_slot_counts=[slots] * place.cross_size,
        slot_ids=list(range(slots)),
        task_id=run.files.name,
        allocation_id=f"{run.files.name}.{len(run.files.attempts.history())}",
        agent_id=f"node-{place.cross_rank}",
        gpu_uuids=_gpu_uuids(slots),
    )


def _gpu_uuids(slots: int) -> list[str]:
    import torch

    count = min(slots, torch.cuda.device_count())
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]
