"""A PyTorchJob as an Indexed Job with a headless service, for a cluster with nothing installed."""

from paceline.job.kubeflow import MAIN_CONTAINER
from paceline.job.reconcile import FREE_PREEMPTION_ANNOTATION
from paceline.job.render.one_template import failure_rules, one_template
from paceline.job.render.rendered import Json, Rendered, headless_service, lost, metadata
from paceline.job.resource import PyTorchJob
from paceline.plan import EXIT_REPLACE_ME

_CARRIED = ("activeDeadlineSeconds", "ttlSecondsAfterFinished", "suspend")


def as_indexed_job(job: PyTorchJob) -> Rendered:
    name, notes = job.metadata.name, lost(job, "cleanPodPolicy", "schedulingPolicy", "managedBy")
    template = one_template(job, lambda index: f"{name}-{index}.{name}", (), notes)
    template["spec"]["subdomain"] = name
    spec: Json = {
        "completionMode": "Indexed",
        "completions": job.pod_count,
        "parallelism": job.pod_count,
        **failure_rules(job, MAIN_CONTAINER),
        **{key: value for key, value in job.spec.run_policy.to_json().items() if key in _CARRIED},
    }
    if FREE_PREEMPTION_ANNOTATION in job.metadata.annotations and "podFailurePolicy" in spec:
        codes = {"containerName": MAIN_CONTAINER, "operator": "In", "values": [EXIT_REPLACE_ME]}
        spec["podFailurePolicy"]["rules"].append({"action": "Ignore", "onExitCodes": codes})
    if job.pod_count > 1 and ("Master" in job.replica_specs or job.spec.elastic_policy):
        rule = {"succeededIndexes": "0"} if "Master" in job.replica_specs else {"succeededCount": 1}
        spec["successPolicy"] = {"rules": [rule]}
    notes.append(
        f"of Kubeflow's labels only job-name stays, and the pods' hosts are {name}-N.{name}."
    )
    described = metadata(job, labels=job.metadata.labels, annotations=job.metadata.annotations)
    batch = {"apiVersion": "batch/v1", "kind": "Job", "metadata": described}
    service = headless_service(job, name, {"batch.kubernetes.io/job-name": name})
    return Rendered([service, {**batch, "spec": {**spec, "template": template}}], notes)
