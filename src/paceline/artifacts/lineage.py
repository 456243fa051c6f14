"""Where a model's weights came from, copied out of its run so that it outlives the run."""

import hashlib
import re
from typing import Any

from paceline.common.records import load_json, to_json
from paceline.common.redaction import split_off_secrets
from paceline.store.catalog import digest_of
from paceline.store.checkpoints import CheckpointManifest
from paceline.store.code_archive import code_archive
from paceline.store.folder import Folder
from paceline.store.metrics import COUNTERS, VALIDATION, merged, read_metrics
from paceline.store.runs import RunFolder

LINEAGE_FILE = "lineage.json"

# A server has none of the job's files, and a URL may hold a password.
_FROM_AN_INDEX = re.compile(r"\w[^/:\\]*(?<!\.whl)(?<!\.txt)")


def of_run(run: RunFolder, checkpoint: CheckpointManifest | None = None) -> dict[str, Any]:
    plan, top = run.plan(), run.search_run()
    launch, metrics = plan.launch, checkpoint.validation if checkpoint else None
    step = None
    if checkpoint:
        starts = [attempt.start for attempt in run.attempts.history()]
        launch = max(
            (s.launch for s in starts if s.time <= checkpoint.time),
            default=checkpoint.state.get("launch") or launch,
        )
    elif reports := read_metrics(run.metrics):  # only a validation of the final weights is theirs
        last = merged(r for r in reports if (r.group, r.step) == (VALIDATION, reports[-1].step))
        metrics, step = last[-1].metrics if last else None, reports[-1].step
    return {
        "run": run.name,
        **({} if step is None else {"step": step}),
        "hparams": plan.experiment.hparams if plan.experiment else {},
        "metrics": without_counters(metrics),
        "args": [] if plan.experiment else split_off_secrets(plan.program.args)[0],
        "seed": plan.seed,
        "code": _code_digest(top.code, launch),
        "data": [to_json(used) for used in top.data.up_to(launch)],
        **({"parent": to_json(plan.parent)} if plan.parent else {}),
        **_image_and_packages(top, launch),
    }


def _image_and_packages(run: RunFolder, launch: int) -> dict[str, Any]:
    """Return what a run on a cluster was given, which a server of its model then gets."""
    settings = (run.read_job().get("cluster") or {}).get("settings", {})
    lines = list(settings.get("pip", ()))
    lists = tuple(f"/{entry.removeprefix('./')}" for entry in lines if entry.endswith(".txt"))
    if lists and (archive := code_archive(run.code, launch)):
        for name in (name for name in archive.namelist() if f"/{name}".endswith(lists)):
            lines += archive.read(name).decode("utf-8-sig", "replace").splitlines()
    named = (line.partition(" #")[0].strip() for line in lines)
    found = {"image": settings.get("image"), "pip": [*filter(_FROM_AN_INDEX.fullmatch, named)]}
    return {key: value for key, value in found.items() if value}


def of_checkpoint(folder: Folder, manifest: CheckpointManifest | None) -> dict[str, Any]:
    try:
        hparams = load_json(folder.read("load_data.json") or b"{}").get("hparams")
    except ValueError:
        hparams = None
    about: dict[str, Any] = {"checkpoint": folder.name, **({"hparams": hparams} if hparams else {})}
    if manifest:
        about |= {"step": manifest.step, "metrics": without_counters(manifest.validation)}
    return about


def of_a_pulled_model(folder: Folder) -> dict[str, Any]:
    try:
        return dict(load_json(folder.read(LINEAGE_FILE) or b"{}"))
    except (ValueError, TypeError):
        return {}


def without_counters(metrics: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (metrics or {}).items() if name not in COUNTERS}


def _code_digest(code: Folder, launch: int) -> str | None:
    """Digest the code's files like a dataset's. The zip's own bytes depend on their mtimes."""
    if (archive := code_archive(code, launch)) is None:
        return None
    files = archive.namelist()
    return digest_of((name, hashlib.sha256(archive.read(name)).hexdigest()) for name in files)
