"""Try a launch on the cluster, and send its objects."""

import time

from paceline.backends.kubernetes.api import Cluster, Json, Refused, selector
from paceline.backends.kubernetes.objects import name_of
from paceline.backends.kubernetes.problems import OPERATOR_SECONDS
from paceline.backends.kubernetes.sighting import look
from paceline.errors import InvalidValue, Unreachable
from paceline.job.cluster.launch import Launch, templates_of
from paceline.job.cluster.settings import Settings
from paceline.job.conditions import holds, is_finished
from paceline.states import State
from paceline.words import tell

_POLL_SECONDS = 0.5


def choose_kind(cluster: Cluster, settings: Settings) -> str:
    is_served = settings.form != "job" and cluster.serves("PyTorchJob")
    if settings.form == "pytorchjob" and not is_served:
        raise InvalidValue("the cluster serves no PyTorchJob. Leave out --form.")
    is_wanted = is_served and (settings.form == "pytorchjob" or cluster.may("create", "PyTorchJob"))
    return "PyTorchJob" if is_wanted else "Job"


def refusal_of_pods(cluster: Cluster, launch: Launch) -> Refused | None:
    """From a dry run. A job whose pods are refused would only wait, with an event to say why."""
    for template in (each for job in launch.jobs for each in templates_of(job)):
        metadata = {**template.get("metadata", {}), "name": "", "generateName": "paceline-trial-"}
        metadata.pop("namespace", None)
        spec = {**template["spec"], "restartPolicy": "Never"}
        try:
            cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec}, dry_run=True)
        except Refused as refusal:
            may_pass = "exceeded quota" in refusal.message or (
                launch.lasting and "not found" in refusal.message
            )
            if not may_pass and not refusal.is_denied:
                return refusal
    return None


def is_name_free(cluster: Cluster, name: str, kind: str) -> bool:
    kinds = ("Job", "Service") if kind == "Job" else (kind,)
    return all(cluster.get(each, name) is None for each in kinds)


def send(cluster: Cluster, launch: Launch, settings: Settings) -> bool:
    """Returns once the last job is there, or an earlier one has failed.

    False if the form was ours to choose, and no operator takes up a PyTorchJob.
    """
    for each in launch.lasting:
        if each["kind"] != "PersistentVolumeClaim" or not cluster.get(each["kind"], name_of(each)):
            cluster.apply(each)
    for each in launch.owned:
        cluster.create(each)
    for described in launch.jobs:
        job = cluster.create(described)
        own_by(cluster, job, launch.owned)
        if settings.form == "auto" and not _is_taken_up(cluster, job):
            return False
        if described is not launch.jobs[-1] and not _wait_for_success(cluster, job):
            break
    return True


def own_by(cluster: Cluster, job: Json, owned: list[Json]) -> None:
    """So that they go when it does."""
    owner = {**{key: job[key] for key in ("apiVersion", "kind")}, "name": name_of(job)}
    references = {"ownerReferences": [{**owner, "uid": job["metadata"]["uid"]}]}
    for each in owned:
        cluster.patch(each["kind"], name_of(each), {"metadata": references})


def _is_taken_up(cluster: Cluster, job: Json) -> bool:
    if job["kind"] != "PyTorchJob" or job["spec"].get("runPolicy", {}).get("managedBy"):
        return True
    deadline = time.monotonic() + OPERATOR_SECONDS
    while not (cluster.get("PyTorchJob", name_of(job)) or job).get("status"):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _wait_for_success(cluster: Cluster, job: Json) -> bool:
    tell(f"waiting for the {job['kind']} {name_of(job)}, which comes first. Keep this running.")
    labels = {k: v for k, v in job["metadata"]["labels"].items() if k.startswith("paceline/")}
    told = set[str]()
    while True:
        try:
            seen = look(cluster, selector(labels), (job["kind"],))
        except Unreachable as error:
            if (note := f"{error} Trying again.") not in told:
                tell(note)
            told.add(note)
            time.sleep(_POLL_SECONDS)
            continue
        if seen.job is None or is_finished(seen.conditions):
            return holds(seen.conditions, State.SUCCEEDED)
        tell(*(str(problem) for problem in seen.problems if problem.remedy not in told))
        told |= {problem.remedy for problem in seen.problems}
        time.sleep(_POLL_SECONDS)
