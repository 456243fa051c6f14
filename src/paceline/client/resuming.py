"""Start a run at rest again: where it is, or somewhere else."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from paceline.backends import lock
from paceline.backends.base import Backend
from paceline.backends.host.backend import LocalBackend
from paceline.backends.kubernetes.settings import Settings
from paceline.backends.trial import TrialBackend
from paceline.client.lookup import local_store
from paceline.client.placing import (
    note_unused,
    notes_on_gpus,
    ranks_on_a_node,
    settings_for,
    with_wishes_of,
)
from paceline.client.trials import as_own_run
from paceline.common.console import tell
from paceline.common.process import interruptible
from paceline.errors import InvalidValue, store_errors
from paceline.frontends.compose import revise
from paceline.job.options import Options
from paceline.job.spec import Job
from paceline.store.runs import RunFolder


def resume(
    old: Backend,
    options: Options,
    nproc: int | str | None,
    on: str | None,
    store: str | None,
    profile: str | None,
    cluster: Mapping[str, Any],
    detach: bool,
) -> Backend:
    """A run stays where it is, unless `on`, or a profile given by name, says otherwise."""
    trial = old if isinstance(old, TrialBackend) else None
    before = _earlier_settings(trial.search if trial else old)
    on = on or (None if profile else "k8s" if old.is_remote else "local")
    settings = settings_for(on, store, profile, cluster, before)
    has_gpus = bool(settings.gpus) if settings.on == "k8s" else None
    options = dataclasses.replace(
        options, nproc=ranks_on_a_node(nproc, settings), has_gpus=has_gpus
    )
    if trial:
        with store_errors():
            old = as_own_run(trial, lambda job: revise(job, options))
    if settings.on == "k8s":
        if before is None:
            settings = _for_first_move(old, options, settings, cluster)
        return _on_cluster(old, options, _without_stale_store(settings, before, store))
    if store is not None:
        raise InvalidValue(f"a local run cannot have the store {store}. Add --on k8s.")
    note_unused(cluster)
    backend = old if isinstance(old, LocalBackend) else _moved_here(old, options)
    backend.relaunch(lambda job: revise(job, options), detach=detach)
    return backend


def _earlier_settings(old: Backend) -> Settings | None:
    if old.is_remote:
        from paceline.backends.kubernetes.backend import ClusterBackend

        assert isinstance(old, ClusterBackend)
        return old.home.settings
    former = old.files.former_homes.read()
    settings = former.homes[-1].settings if former and former.homes else None
    return None if settings is None else Settings.model_validate({**settings, "on": "local"})


def _for_first_move(
    old: Backend, options: Options, settings: Settings, cluster: Mapping[str, Any]
) -> Settings:
    job, notes = revise(Job.from_json(old.files.read_job()), options).job, list[str]()
    settings = with_wishes_of(job, settings, cluster, notes)
    tell(*notes, *([] if job.manifest else notes_on_gpus(job, settings)))
    return settings


def _without_stale_store(
    settings: Settings, before: Settings | None, store: str | None
) -> Settings:
    """A claim does not follow a run to another namespace."""
    if before is None or store or not settings.claim or settings.store != before.store:
        return settings
    is_same = (settings.context, settings.namespace) == (before.context, before.namespace)
    return settings if is_same else settings.updated(store=None)


def _on_cluster(old: Backend, options: Options, settings: Settings) -> Backend:
    from paceline.backends.kubernetes import submission

    options = dataclasses.replace(options, secrets=[*options.secrets, *settings.secrets])
    with interruptible(), store_errors():
        return submission.relaunch(old, _entry_of(old), lambda j: revise(j, options), settings)


def _moved_here(old: Backend, options: Options) -> LocalBackend:
    from paceline.backends.kubernetes.backend import ClusterBackend
    from paceline.client.moving import move_here

    assert isinstance(old, ClusterBackend)
    with interruptible(), store_errors():
        lock.check_at_rest(status := old.status(), lock.TO_RESUME)
        revise(Job.from_json(old.files.read_job()), options)  # a wrong call must move nothing
        move_here(old, entry := _entry_of(old), status)
    return LocalBackend(entry)


def _entry_of(backend: Backend) -> RunFolder:
    """The run's folder on this machine. One that was found by its store gets one now."""
    from paceline.backends.kubernetes.backend import ClusterBackend

    if not isinstance(backend, ClusterBackend):
        return backend.files
    if backend.entry is None:
        entry = local_store(None).run(backend.name)
        if entry.exists():
            raise InvalidValue(
                f"another run here is named {entry.name}. Use another PACELINE_HOME."
            )
        local_store(None).make_folder_of(entry)
        entry.pointer.write(backend.home.pointer)
        entry.job.write(backend.files.read_job())
        backend.entry = entry
    return backend.entry
