"""Copy a run as it was at one of its checkpoints into a new run, which then needs nothing of it."""

import dataclasses
import itertools
import tempfile

from paceline.errors import CheckpointNotFound
from paceline.store.checkpoints import (
    CheckpointManifest,
    best_first,
    find_damage,
    manifest_of,
)
from paceline.store.folder import Folder
from paceline.store.metrics import MetricsWriter, Report, read_metrics
from paceline.store.runs import RunFolder, copy_folder


def copy_up_to(parent: RunFolder, chosen: CheckpointManifest, fork: RunFolder) -> None:
    """Its output, its logs and its trackers' ids stay behind, since they go beyond that step."""
    for manifest in _needed(parent.checkpoints.published(), chosen):
        _copy_checkpoint(parent, manifest, fork)
    _copy_metrics(parent, chosen, fork)
    parent.trainings.copy_up_to(chosen.fit, fork.trainings)
    top = parent.search_run()
    for part in (top.code, top.call, top.warm_start, top.data.folder, parent.graphs.folder):
        copy_folder(part, fork.folder / part.name)
    fork.resumable.write({})


def _needed(
    published: list[CheckpointManifest], chosen: CheckpointManifest
) -> list[CheckpointManifest]:
    """Return the latest and the best that each training had by then."""
    earlier = [each for each in published if each.number < chosen.number and each.fit <= chosen.fit]
    kept: dict[str, CheckpointManifest] = {}
    for fit in {chosen.fit, *(each.fit for each in earlier)}:
        own = [each for each in (*earlier, chosen) if each.fit == fit]
        kept |= {each.id: each for each in (own[-1], *best_first(own)[:1])}
    return list(kept.values())


def _copy_checkpoint(parent: RunFolder, manifest: CheckpointManifest, fork: RunFolder) -> None:
    pairs = [(parent.checkpoints, fork.checkpoints, manifest.id)]
    pairs += [(parent.frozen, fork.frozen, manifest.base)] if manifest.base else []
    for source, target, name in pairs:
        copy_folder(source.folder / name, target.folder / name)
        if damage := find_damage(target.folder / name):  # or the fork would start from step 0
            raise CheckpointNotFound(
                f"the checkpoint of step {manifest.step} of {parent.name} is damaged, or has just "
                f"been pruned: {damage}. Use another."
            )
    # The fork has its own goodput, and writes TensorBoard's events anew from the metrics.
    state = dict(manifest.state)
    if "record" in state:
        state["record"] = {**state["record"], "events": None}
    own = dataclasses.replace(manifest, train_seconds=0.0, state=state, is_inherited=True)
    manifest_of(fork.checkpoints.folder / manifest.id).write(own)


def _copy_metrics(parent: RunFolder, chosen: CheckpointManifest, fork: RunFolder) -> None:
    with tempfile.TemporaryDirectory(prefix="paceline-") as between:  # a bucket cannot append
        for fit, reports in itertools.groupby(read_metrics(parent.metrics), lambda each: each.fit):
            if fit <= chosen.fit:
                writer = MetricsWriter(Folder.at(between), fit, 0)
                for report in _seen_by(chosen, [*reports]) if fit == chosen.fit else reports:
                    writer.write(report)
        copy_folder(Folder.at(between), fork.metrics)


def _seen_by(checkpoint: CheckpointManifest, reports: list[Report]) -> list[Report]:
    if record := checkpoint.state.get("record"):
        return reports[: record["reports"]]
    return [each for each in reports if each.step <= checkpoint.step]  # of the Core API
