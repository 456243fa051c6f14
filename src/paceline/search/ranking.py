"""Rank the trials of a search, and keep the best checkpoints when an experiment ends."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError
from paceline.job.plan import STORAGE_KEY_VARIABLES, Plan
from paceline.search.objective import Objective
from paceline.search.space import varied
from paceline.store.checkpoints import CheckpointManifest, best_first
from paceline.store.folder import Folder
from paceline.store.metrics import VALIDATION, read_metrics
from paceline.store.runs import RunFolder, copy_checkpoint
from paceline.store.s3 import S3FileSystem
from paceline.store.s3_config import Credentials


@dataclass(frozen=True)
class Standing:
    run: RunFolder
    number: int
    hparams: dict[str, Any]
    """Only the hyperparameters that the search varies."""
    steps: int
    value: float | None
    """The best that a validation has given for the searcher's metric."""
    checkpoint: CheckpointManifest | None
    """The trial's best checkpoint or, if none was validated, its latest."""


def standing_of(run: RunFolder) -> Standing:
    plan, reports, saved = run.plan(), read_metrics(run.metrics), run.checkpoints.published()
    assert plan.experiment is not None
    config = plan.experiment.config
    metric = config["searcher"].get("metric", "")
    values = (r.metrics.get(metric) for r in reports if r.group == VALIDATION)
    numbers = [
        value for value in values if isinstance(value, int | float) and not math.isnan(value)
    ]
    return Standing(
        run,
        plan.number,
        varied(config["hyperparameters"], plan.experiment.hparams),
        max((report.step for report in reports), default=0),
        min(numbers, key=lambda value: _sign(plan) * value, default=None),
        next(iter([*best_first(saved), *saved[-1:]]), None),
    )


def ranking(search: RunFolder) -> list[Standing]:
    sign, standings = _sign(search.plan()), map(standing_of, search.trials())
    return sorted(standings, key=lambda s: (s.value is None, sign * (s.value or 0), s.number))


def _sign(plan: Plan) -> int:
    assert plan.experiment is not None
    return Objective.of(plan.experiment.config).sign


def finalize_checkpoints(
    plan: Plan, trials: Sequence[RunFolder], say: Callable[[str], None]
) -> None:
    """Prune the checkpoints, and copy the rest to the config's `checkpoint_storage`.

    A storage that fails costs only a notice, since the run's own folder still has them.
    """
    if plan.experiment is None or plan.final is None:
        return
    saved = {run: run.checkpoints.published() for run in trials}
    latest = plan.keep_latest if plan.limits_own_checkpoints else plan.final.latest
    to_keep = _ids_to_keep(list(saved.values()), latest, plan.final.best, plan.final.overall_best)
    everything = [(run, each) for run in trials for each in saved[run]]
    for run, manifest in everything:
        if manifest.id not in to_keep:
            run.checkpoints.remove(manifest.id)
    if plan.final.storage is None:
        return
    try:
        storage = _storage(plan.final.storage, plan.final.endpoint)
        for run, manifest in everything:
            if manifest.id in to_keep:
                copy_checkpoint(run.checkpoints.folder / manifest.id, storage / manifest.id)
        say(f"copied the checkpoints that are kept to {storage}")
    except (OSError, ImportError, ValueError, PacelineError) as error:
        say(f"the checkpoints were not copied to checkpoint_storage: {error}")


def _ids_to_keep(
    trials: list[list[CheckpointManifest]], latest: int, best: int, overall_best: int
) -> set[str]:
    """Return the ids of the checkpoints to keep. If there are any, at least one is kept."""
    everything = [manifest for trial in trials for manifest in trial]
    own = (
        each for t in trials for each in (*t[len(t) - min(latest, len(t)) :], *best_first(t)[:best])
    )
    chosen = [*own, *best_first(everything)[:overall_best]]
    return {each.id for each in chosen or best_first(everything)[:1] or everything[-1:]}


def _storage(url: str, endpoint: str | None) -> Folder:
    if url.startswith("s3://"):
        key_id, secret = map(os.environ.get, STORAGE_KEY_VARIABLES)
        keys = Credentials(key_id, secret) if key_id and secret else None
        return Folder(S3FileSystem(endpoint, credentials=keys), url.removeprefix("s3://"))
    if "://" not in url and not any(map(Path.is_dir, (Path(url), *Path(url).parents[:-1]))):
        raise FileNotFoundError(f"there is no {url} here")
    return Folder.at(url)
