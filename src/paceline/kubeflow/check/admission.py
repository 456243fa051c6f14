"""What the API server and Kubeflow's webhook refuse, beyond the schema."""

import re
from collections.abc import Iterator

from paceline.errors import did_you_mean
from paceline.kubeflow.check.placeholders import find_placeholder
from paceline.kubeflow.documents import Finding, KubeObject, Part, main_container
from paceline.kubeflow.names import MAIN_CONTAINER, MANAGERS

DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_JOB_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", re.ASCII)
_LABEL_KEY = re.compile(rf"({_SUBDOMAIN.pattern}/)?(?=.){_LABEL_VALUE.pattern}", re.ASCII)
_ACCESS_MODES = ("ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod")
_KINDS_WITH_SUBDOMAIN_NAMES = ("ConfigMap", "Secret", "PersistentVolumeClaim", "Job", "Deployment")


def metadata_errors(owner: KubeObject) -> Iterator[Finding]:
    metadata = owner.root["metadata"]
    name, namespace = metadata["name"], metadata["namespace"]
    if not name.is_written and not metadata["generateName"].is_written:
        yield metadata.error(f"the {owner.kind} has no metadata.name. Add one.")
    if name.text and owner.kind == "PyTorchJob" and not _JOB_NAME.fullmatch(name.text):
        rule = "up to 63 lower-case letters, digits and dashes, starting with a letter"
        yield name.error(malformed("the name", name.text, rule))
    if (
        name.text
        and owner.kind in _KINDS_WITH_SUBDOMAIN_NAMES
        and not _SUBDOMAIN.fullmatch(name.text)
    ):
        yield name.error(malformed("the name", name.text, "lower-case letters, digits, - and ."))
    if namespace.text and not DNS_LABEL.fullmatch(namespace.text):
        yield namespace.error(malformed("the namespace", namespace.text))
    for label, problem in label_problems(metadata):
        yield label.error(problem)


def label_problems(metadata: Part) -> Iterator[tuple[Part, str]]:
    rule = "up to 63 letters, digits, -, _ and ., with a letter or digit at each end"
    for section in ("labels", "annotations"):
        for key, value in metadata[section].items():
            if not _LABEL_KEY.fullmatch(key.lower() if section == "annotations" else key):
                yield value, malformed("the key", key, f"an optional prefix and /, then {rule}")
            elif section == "labels" and not _LABEL_VALUE.fullmatch(value.text):
                yield value, malformed("the label's value", value.text, rule)


def malformed(
    what: str, text: str, rule: str = "up to 63 lower-case letters, digits and dashes"
) -> str:
    if placeholder := find_placeholder(text):
        return f"{what} holds the unfilled placeholder {placeholder}. Put the real value in."
    return f"{what} '{text[:80]}' is not allowed. Use {rule}."


def webhook_errors(job: KubeObject) -> Iterator[Finding]:
    spec = job.root["spec"]
    replicas, elastic = spec["pytorchReplicaSpecs"], spec["elasticPolicy"]
    for kind, replica in replicas.items():
        if kind not in ("Master", "Worker"):
            guess = did_you_mean(kind.title(), ("Master", "Worker")) or " Check its indentation."
            yield replica.error(f"the replica type '{kind}' is neither Master nor Worker.{guess}")
            continue
        yield from _replica_errors(kind, replica)
    if (
        elastic.value is not None
        and replicas.value is not None
        and not replicas["Worker"].is_written
    ):
        yield elastic.error("elasticPolicy needs a Worker. Add one, or remove the policy.")
    if elastic["nProcPerNode"].is_written and spec["nprocPerNode"].is_written:
        yield elastic["nProcPerNode"].error(
            "elasticPolicy.nProcPerNode and nprocPerNode are both set. Keep only nprocPerNode."
        )
    manager = spec["runPolicy"]["managedBy"]
    if manager.value not in (None, *MANAGERS):
        yield manager.error(f"managedBy must be {' or '.join(MANAGERS)}. Correct or remove it.")


def _replica_errors(kind: str, replica: Part) -> Iterator[Finding]:
    count, template = replica["replicas"], replica["template"]
    if kind == "Master" and (count.value not in (None, 1) or not count.is_written):
        yield count.error("the Master must have exactly `replicas: 1`, spelled out.")
    if kind == "Worker" and count.value is not None and count.value < 1:
        yield count.error("Worker replicas must be at least 1. To have none, remove the Worker.")
    containers = template["spec"]["containers"]
    is_told_by_the_schema = template["containers"].is_written or (
        template["spec"].is_written and containers.value is None
    )
    if not containers.value and not is_told_by_the_schema:
        yield containers.error(f"the {kind} has no container. Add template.spec.containers.")
    if containers.value and main_container(template) is None:
        yield next(iter(containers))["name"].error(
            f"the {kind} has no container named {MAIN_CONTAINER}. Give that name to the one that "
            "trains."
        )
    yield from _missing_images(containers)


def _missing_images(containers: Part) -> Iterator[Finding]:
    for container in containers:
        if (container.value and not container["image"].is_written) or container[
            "image"
        ].value == "":
            yield container.error(
                f"the container '{container['name'].text}' has no image. Add one."
            )


def batch_job_errors(job: KubeObject) -> Iterator[Finding]:
    pod = job.root["spec"]["template"]["spec"]
    if not job.root["spec"].is_written:
        yield job.root.error("the Job has no spec. Add one, with a template.")
    elif pod.value is not None and pod["restartPolicy"].value not in ("Never", "OnFailure"):
        yield pod["restartPolicy"].error("a Job's pod needs restartPolicy: Never or OnFailure.")
    elif (not pod["containers"].value and not pod["containers"].is_written) or pod[
        "containers"
    ].value == []:
        yield pod.error("the Job has no container. Add template.spec.containers.")
    yield from _missing_images(pod["containers"])


def claim_errors(claim: KubeObject) -> Iterator[Finding]:
    spec = claim.root["spec"]
    modes = spec["accessModes"]
    if not modes.is_written or modes.value == [] or any(m.text not in _ACCESS_MODES for m in modes):
        yield modes.error(f"the claim needs accessModes, from {', '.join(_ACCESS_MODES)}.")
    if not spec["resources"]["requests"]["storage"].is_written:
        yield spec.error("the claim has no size. Add resources.requests.storage, such as 10Gi.")
