"""The trials of a search as runs, and checkpoints by their ids."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.backends import lock
from paceline.backends.host.backend import LocalBackend
from paceline.backends.trial import TrialBackend
from paceline.client import lookup
from paceline.common.console import tell
from paceline.common.records import to_json
from paceline.errors import (
    CheckpointNotFound,
    InvalidValue,
    PacelineError,
    UsageError,
    store_errors,
)
from paceline.job.names import dns_safe
from paceline.job.spec import Job, Submission
from paceline.store.checkpoints import MANIFEST, find_damage, manifest_of
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder, Store, copy_folder


def find_checkpoint(wanted: str, store: str | None) -> Folder:
    """By its id: in `store`, on this machine, and then in the stores of runs on clusters."""
    local = _store_here(store)
    with store_errors():
        named = [lookup.remote_store(str(store))] if lookup.is_remote(store) else []
        for home in (*named, local):
            if found := home.find_checkpoint(wanted):
                return found
    for run in _runs_on_clusters(local):
        with contextlib.suppress(PacelineError, OSError):
            if found := run.find_checkpoint(wanted):
                return found
    raise CheckpointNotFound(
        f"no run has a checkpoint '{wanted}'. `paceline checkpoints RUN` lists those of one."
    )


def download_checkpoint(source: Folder, target: Path) -> None:
    """`target` appears once it is whole. One of Determined's has no manifest to check it by."""
    manifest = source.read(MANIFEST)
    if manifest and Folder.at(target).read(MANIFEST) == manifest:
        return
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InvalidValue(f"{target} exists and is not an empty folder. Give a new one by -o.")
    draft = target.absolute().with_name(f".{target.absolute().name}.draft")
    try:
        copy_folder(source, Folder.at(draft))
        if manifest and (damage := find_damage(Folder.at(draft))):
            raise CheckpointNotFound(f"{source} is not whole: {damage}. Use another.")
        draft.replace(target.absolute())
    except (PermissionError, NotADirectoryError) as error:
        raise InvalidValue(f"{target} cannot be written: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def run_or_checkpoint(
    wanted: str, other: Callable[[], Store], store: str | None
) -> tuple[RunFolder, str | None]:
    """A run and, if `wanted` is the id of a checkpoint, that. `other` may hold a teammate's run."""
    local = _store_here(store)
    if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", wanted):
        folder = find_checkpoint(wanted, store)
        return RunFolder(Folder(folder.fs, folder.path.rsplit("/", 2)[0])), wanted
    for home in dict.fromkeys((local.folder.path, Store.location(None))):
        try:
            return lookup.get_run(wanted, store=home)._files, None
        except UsageError as error:
            unknown = error
    if (registry := other()).folder.is_local or not registry.run(wanted).exists():
        raise unknown
    return registry.run(wanted), None


def with_warm_start(submission: Submission, local: Store) -> Submission:
    """The source is copied into the new run, so that it may be removed, and reaches a cluster."""
    plan = submission.job.plan
    searcher = plan.experiment.config["searcher"] if plan.experiment else {}
    if wanted := searcher.get("source_checkpoint_uuid"):
        places = [plan.workdir, *filter(None, [plan.final.storage if plan.final else None])]
        paths = (Path(place, wanted) for place in places if "://" not in place)
        own = next((path for path in paths if path.is_dir()), None)
        source = Folder.at(own) if own else find_checkpoint(wanted, local.folder.path)
    elif (trial := searcher.get("source_trial_id")) is not None:
        run = lookup.get_run(str(trial), store=local.folder.path)
        if not (saved := run.checkpoints()):
            raise CheckpointNotFound(
                f"source_trial_id is {run.name}, which has no checkpoint. Name a run that has one."
            )
        source = run._files.checkpoints.folder / saved[-1].id
    else:
        return submission
    if manifest_of(source).read() and (damage := find_damage(source)):
        raise CheckpointNotFound(f"the checkpoint {source} is not whole: {damage}. Use another.")
    submission = submission.with_job(plan=dataclasses.replace(plan, warm_start=source.name))
    return dataclasses.replace(submission, warm_start=source)


def as_own_run(trial: TrialBackend, check: Callable[[Job], object]) -> LocalBackend:
    """A copy on this machine, which can train on while its search keeps the original."""
    lock.check_at_rest(status := trial.status(), lock.TO_RESUME)
    job, search = Job.from_json(trial.files.read_job()), trial.search.files
    is_here = search.folder.is_local
    local = Store.holding(search) if is_here else lookup.local_store(None)
    with lock.new_run(local, dns_safe(job.name), None) as (run, _):
        copy_folder(trial.files.folder, run.folder, leave_alone=(".", run.job.name))
        for part in (search.code, search.warm_start, search.data.folder):
            copy_folder(part, run.folder / part.name)
        assert job.plan.experiment is not None
        config = job.plan.experiment.config
        single = {**config, "searcher": {**config["searcher"], "name": "single"}}
        single["hyperparameters"] = {
            name: {"type": "const", "val": value} if isinstance(value, dict) else value
            for name, value in job.plan.experiment.hparams.items()
        }
        experiment = dataclasses.replace(job.plan.experiment, config=single)
        plan = dataclasses.replace(
            job.plan,
            experiment=experiment,
            trial=None,
            shipped=None,
            number=local.claim_run_number(job.plan),
        )
        check(
            own := dataclasses.replace(job, name=run.name, plan=plan, cluster=None, given_name=None)
        )
        run.status.write(to_json(dataclasses.replace(status, name=run.name, cluster=None)))
        run.job.write(own.to_json())
    tell(f"{trial.files.name} goes on as a run of its own, {run.name}.")
    return LocalBackend(run)


def _store_here(store: str | None) -> Store:
    return lookup.local_store(None if lookup.is_remote(store) else store)


def _runs_on_clusters(local: Store) -> Iterator[RunFolder]:
    for entry in reversed(local.runs()):
        if entry.pointer.read():
            yield lookup.get_run(entry.name, store=local.folder.path)._files
