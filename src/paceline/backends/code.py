"""Which of the user's files belong to a job, and their snapshot in its run."""

from pathlib import Path

from paceline.errors import InvalidValue
from paceline.job.cluster.of_composed import script_of
from paceline.job.job import Composed, Job
from paceline.store import snapshot
from paceline.store.copying import copy_folder
from paceline.store.runs import RunFolder, Store


def code_files(job: Job, local: Store) -> dict[str, Path]:
    """By their names in the snapshot."""
    if not job.source.code:
        return {}
    leave_out = [Path(path).resolve() for path in (local.folder.path, *job.source.withheld)]
    files = snapshot.select_files(Path(job.source.code), leave_out)
    if job.plan.shipped and (script := script_of(job)) and script not in files:
        raise InvalidValue(
            f"{script} would not be sent: an ignore file lists it. Take it out there."
        )
    named = {path.relative_to(job.source.code).as_posix(): path for path in files}
    for extra in map(Path, job.source.includes):
        paths = snapshot.select_files(extra, leave_out) if extra.is_dir() else [extra]
        named |= {path.relative_to(extra.parent).as_posix(): path for path in paths}
    return named


def first_snapshot(job: Job, local: Store) -> bytes | None:
    return snapshot.pack(code_files(job, local)) if job.source.code else None


def save_code(run: RunFolder, composed: Composed, code: bytes | None) -> None:
    if code is not None:
        snapshot.save(run.code, composed.job.plan.launch, code)
    for name, data in composed.call.items():
        run.call.write(name, data)
    if composed.warm_start:
        copy_folder(composed.warm_start, run.warm_start / composed.warm_start.name)


def snapshot_if_changed(run: RunFolder, job: Job, files: dict[str, Path]) -> list[str]:
    """For a resume. Returns a note for the user if anything has."""
    # Locally a new file is more likely output than code. A pod needs it either way.
    changed = snapshot.changes_since_saved(run.code, files, "" if job.plan.shipped else ".py")
    if not changed:
        return []
    snapshot.save(run.code, job.plan.launch, snapshot.pack(files))
    listed = ", ".join(changed[:5]) + (", ..." if len(changed) > 5 else "")
    return [f"the code has changed since the last launch: {listed}."]
