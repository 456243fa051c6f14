"""Room in a pod for the datasets of `--data`."""

from pathlib import PurePosixPath

from paceline.errors import InvalidValue
from paceline.job.cluster.launch import Json
from paceline.job.cluster.pod_patch import patched
from paceline.job.kubeflow import MAIN_CONTAINER
from paceline.plan import Plan


def with_room_for_data(template: Json, plan: Plan) -> Json:
    """A path that lies in no volume, such as a claim, gets an emptyDir."""
    main = next(each for each in template["spec"]["containers"] if each["name"] == MAIN_CONTAINER)
    mounted = [mount["mountPath"] for mount in main["volumeMounts"]]
    for wish in plan.data:
        if wish.source.startswith("/"):
            raise InvalidValue(
                f"pods cannot read {wish.source}, which is on this machine. Store it by `paceline "
                f"data push NAME {wish.source}`, and write --data NAME:{wish.path}."
            )
        path, name = PurePosixPath(wish.path), f"paceline-data-{wish.index}"
        if path.is_absolute() and not any(map(path.is_relative_to, mounted)):
            container = {"volumeMounts": [{"name": name, "mountPath": wish.path}]}
            added = {"containers": [container], "volumes": [{"name": name, "emptyDir": {}}]}
            template = patched(template, {"spec": added})
    return template


def packages_for_data(plan: Plan) -> list[str]:
    return ["huggingface_hub"] if plan.reads_from("hf") else []
