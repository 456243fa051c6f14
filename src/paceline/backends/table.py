"""The table of backends. Each is imported when it is first used."""

import functools
import os
import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paceline.job.plan import RUN_FOLDER_VARIABLE

if TYPE_CHECKING:  # the command line reads the table without waiting for these
    from paceline.backends.base import Backend
    from paceline.backends.settings import BackendSettings
    from paceline.store.runs import Pointer, Store


@dataclass(frozen=True)
class BackendEntry:
    """Classes are named as `module:Class`, below this package."""

    backend: str
    settings: str = "settings:BackendSettings"
    manifest_backend: str | None = None
    """The backend that takes its place for a Kubernetes manifest."""
    allocation_backend: tuple[str, str] | None = None
    """A variable that shows an allocation, and the backend that is the default inside one."""
    forms: tuple[str, ...] = ()
    """What `render --to` can print for it."""
    store_schemes: tuple[str, ...] = ()
    """The URLs of stores whose runs it can reach."""


DEFAULT_BACKEND = "local"
BACKENDS = {
    "local": BackendEntry(
        "local.backend:LocalBackend", manifest_backend="emulator.backend:EmulatorBackend"
    ),
    "k8s": BackendEntry(
        "kubernetes.backend:KubernetesBackend",
        "kubernetes.settings:Settings",
        forms=("pytorchjob", "job", "trainjob", "pods"),
        store_schemes=("claim", "s3"),
    ),
    "slurm": BackendEntry(
        "slurm.backend:SlurmBackend",
        "slurm.settings:Settings",
        allocation_backend=("SLURM_JOB_NODELIST", "slurm.backend:AllocationBackend"),
        forms=("sbatch",),
    ),
}
FORMS = {form: name for name, entry in BACKENDS.items() for form in entry.forms}


def backend_class(
    name: str, *, for_manifest: bool = False, is_default: bool = False
) -> "type[Backend[Any]]":
    """With `is_default`, nobody has asked for this backend by name."""
    if is_default and name == DEFAULT_BACKEND and not for_manifest:
        for variable, inside in filter(None, (e.allocation_backend for e in BACKENDS.values())):
            if (
                variable in os.environ
                and RUN_FOLDER_VARIABLE not in os.environ
                and _load(inside).is_here()
            ):
                own: type[Backend[Any]] = _load(inside)
                return own
    entry = BACKENDS[name]
    found: type[Backend[Any]] = _load((for_manifest and entry.manifest_backend) or entry.backend)
    return found


def settings_class(name: str) -> "type[BackendSettings]":
    found: type[BackendSettings] = _load(BACKENDS[name].settings)
    return found


def name_for_store(url: str) -> str:
    """An unknown scheme goes to the first backend that has stores, which refuses it by name."""
    names = [name for name, entry in BACKENDS.items() if entry.store_schemes]
    scheme = url.partition(":")[0]
    return next((name for name in names if scheme in BACKENDS[name].store_schemes), names[0])


def backend_at(pointer: "Pointer | None", local: "Store") -> "Backend[Any]":
    """Return the backend that a pointer leads to. A run without one is on this machine."""
    return backend_class(pointer.backend if pointer else DEFAULT_BACKEND)(local, pointer)


@functools.cache
def _load(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")
