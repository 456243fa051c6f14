"""An experiment config on a cluster: its image, and its slots over nodes."""

import dataclasses

from paceline.backends.kubernetes.settings import Settings
from paceline.frontends.determined.entrypoint import parse_entrypoint
from paceline.frontends.determined.environment import image_of, is_determineds
from paceline.frontends.determined.schema import stored_config
from paceline.job.spec import Job
from paceline.kubeflow.quantity import parse_quantity


def with_image(job: Job, settings: Settings, notes: list[str]) -> Settings:
    image = image_of(stored_config(job.plan), bool(settings.gpus))
    if image and is_determineds(image):
        notes.append(f"{image} is too old, so the default image or the profile's is used.")
    return settings.updated(image=image) if image and not is_determineds(image) else settings


def spread(job: Job, settings: Settings, notes: list[str]) -> tuple[Job, Settings]:
    """Over as few nodes as hold them evenly. `gpus`, or else `cpu`, is what one node holds."""
    config, plan = stored_config(job.plan), job.plan
    slots = max(config.resources.slots_per_trial, 1)
    room = settings.gpus or int(parse_quantity(settings.cpu) or 0) or 1
    counts = range(1, slots + 1)
    fewest = next(count for count in counts if slots % count == 0 and slots // count <= room)
    is_per_slot = parse_entrypoint(config.entrypoint).per_slot
    nodes = 1 if config.resources.is_single_node or not (is_per_slot or settings.gpus) else fewest
    nproc = slots // nodes if is_per_slot else 1
    plan = dataclasses.replace(plan, nodes=nodes, min_nodes=nodes, max_nodes=nodes, nproc=nproc)
    plan = dataclasses.replace(plan, rank_variables=plan.rank_variables or nodes > 1)
    if settings.gpus:
        settings = settings.updated(gpus=slots // nodes if config.resources.slots_per_trial else 0)
    elif config.resources.slots_per_trial and settings.gpus is None:
        notes.append("each slot is a CPU worker. For GPUs, say how many a node has by --gpus.")
    return dataclasses.replace(job, plan=plan), settings
