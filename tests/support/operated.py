"""PyTorchJobs of shell commands on the cluster, and what the operator says of them."""

import json

from support.cli import wait_for
from support.manifests import manifest, shell
from support.site import IMAGE

SLEEP = "trap 'exit 143' TERM; echo up; sleep 999 & wait"
AT_ONCE = {"paceline/wait-for-master": "false"}


def job(name, script=SLEEP, container=None, annotations=AT_ONCE, **options):
    data = manifest({**shell(script), "image": IMAGE, **(container or {})}, **options)
    return {**data, "metadata": {"name": name, "annotations": annotations}}


def apply(site, *jobs):
    return site.kubectl(
        "apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": jobs})
    )


def status_of(site, name):
    return json.loads(site.kubectl("get", "pytorchjob", name, "-o", "json")).get("status", {})


def until(condition, seconds=120):
    return wait_for(condition, seconds, pause=0.5)


def until_state(site, name, state):
    """Its status, once `kubectl get` shows that state."""

    def look():
        status = status_of(site, name)
        return [each["type"] for each in status.get("conditions", ())][-1:] == [state] and status

    return until(look)


def pods_of(site, name):
    return {pod["metadata"]["name"]: pod for pod in site.items("pods", f"job-name={name}")}


def events_of(site, name):
    about = (e for e in site.items("events") if e["involvedObject"]["kind"] == "PyTorchJob")
    return {
        (e["type"], e["reason"], e["message"]) for e in about if e["involvedObject"]["name"] == name
    }
