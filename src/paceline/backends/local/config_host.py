"""Fit an experiment config to this machine: its lanes, its GPUs and its bind mounts."""

import dataclasses
import os
import tempfile
from pathlib import Path, PurePosixPath

from paceline.backends.host import sandbox
from paceline.backends.host.sandbox import Binding
from paceline.common.hardware import gpu_devices, usable_cores
from paceline.frontends.determined.schema import ON_A_CLUSTER_ONLY, stored_config
from paceline.job.plan import Plan
from paceline.job.spec import Job


def with_lanes(job: Job) -> Job:
    """As many trials at once as have a GPU for each rank or, without any, a core."""
    if (search := job.plan.search) is None:
        return job
    room = (len(gpu_devices()) or usable_cores()) // (job.plan.nodes * job.plan.nproc)
    search = dataclasses.replace(search, lanes=max(min(search.most_at_once, room), 1))
    return dataclasses.replace(job, plan=dataclasses.replace(job.plan, search=search))


def own_gpus(plan: Plan, pod_index: int) -> dict[str, str]:
    """Pods on one machine would otherwise all take its first GPUs."""
    devices, first = gpu_devices(), pod_index * plan.nproc
    is_shared_out = 1 < plan.pod_count <= len(devices) // plan.nproc
    return (
        {"CUDA_VISIBLE_DEVICES": ",".join(devices[first : first + plan.nproc])}
        if is_shared_out
        else {}
    )


def bindings(plan: Plan, store: str) -> tuple[list[Binding], list[str]]:
    """The bind mounts that can be made here, and the keys of those that cannot."""
    made, left = [], []
    for index, mount in enumerate(stored_config(plan).bind_mounts if plan.experiment else ()):
        target = PurePosixPath(os.path.normpath(Path(plan.workdir, mount.container_path)))
        is_there = Path(mount.host_path).exists()
        if is_there and Path(target).resolve() == Path(mount.host_path).resolve():
            continue
        needed = (tempfile.gettempdir(), store, plan.workdir)
        if is_there and sandbox.bubblewrap() and not sandbox.would_hide(target, needed):
            made.append(Binding(target, Path(mount.host_path), mount.read_only))
        else:
            why = "it would hide the run's files" if sandbox.bubblewrap() else "it needs bubblewrap"
            left.append(
                f"bind_mounts[{index}] ({why if is_there else f'there is no {mount.host_path}'})"
            )
    return made, left


def make_mount_points(made: list[Binding], workdir: str) -> None:
    """In the user's folder. Bubblewrap would else cover it with one whose new files are lost."""
    for binding in made:
        if (point := Path(binding.pod_path)).is_relative_to(workdir) and not point.exists():
            point.parent.mkdir(parents=True, exist_ok=True)
            point.mkdir(exist_ok=True) if binding.host_path.is_dir() else point.touch()


def keys_without_effect(plan: Plan, store: str) -> list[str]:
    config = stored_config(plan)
    return [*config.keys_without_effect(*ON_A_CLUSTER_ONLY), *bindings(plan, store)[1]]
