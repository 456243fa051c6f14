"""Check a user's manifest and, for a run, split off its secrets and apply the options."""

import base64
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.common.redaction import looks_secret
from paceline.common.yaml_file import Document
from paceline.errors import InvalidValue, UsageError
from paceline.job.options import MAX_RANKS, Options
from paceline.kubeflow.check.admission import admit, pod_problems
from paceline.kubeflow.check.warnings import find_warnings
from paceline.kubeflow.documents import Finding, KubeObject, containers_of, objects_in
from paceline.kubeflow.names import LAST_APPLIED, RESTART_POLICIES

Values = dict[str, dict[str, str]]
"""Base64 values, by the name of their ConfigMap or Secret and then by key."""

INLINE_SECRETS = "paceline-inline"
_SET_BY_THE_SERVER = (
    *("creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"),
    "ownerReferences",
)


@dataclass(frozen=True)
class ReadManifest:
    """A manifest that has passed `check`."""

    objects: list[KubeObject]
    warnings: list[Finding]

    @property
    def jobs(self) -> list[KubeObject]:
        """Return the jobs in running order. Batch Jobs go first, since they fetch the data."""
        batch = [each for each in self.objects if each.is_batch_job]
        return [*batch, *(each for each in self.objects if each.kind == "PyTorchJob")]

    def companions(self) -> list[dict[str, Any]]:
        """Return the objects that are not jobs, such as PVCs and Services."""
        others = (each for each in self.objects if each not in self.jobs and each.data)
        return [as_submitted(each, Options()) for each in others]

    def values(self, kind: str) -> Values:
        """Return the contents of every ConfigMap, or of every Secret."""
        encoded, plain = ("data", "stringData") if kind == "Secret" else ("binaryData", "data")
        return {
            each.name: {
                **each.data.get(encoded, {}),
                **{key: _encode(text) for key, text in each.data.get(plain, {}).items()},
            }
            for each in self.objects
            if (each.api_version, each.kind) == ("v1", kind)
        }

    def jobs_and_secrets(self, options: Options) -> tuple[list[dict[str, Any]], Values]:
        """Return the jobs, safe to store, and the Secrets. Credentials in `env` move to one."""
        jobs: list[dict[str, Any]] = []
        inline = {}
        for job in self.jobs:
            own = KubeObject(job.document, as_submitted(job, options))
            own.data["metadata"].setdefault("name", job.name.rstrip("-"))
            for container in (c for template in own.templates() for c in containers_of(template)):
                for entry in container["env"]:
                    text = entry["value"].text
                    if looks_secret(entry["name"].text, text) and text and "$(" not in text:
                        key = ".".join(map(str, (len(jobs), *entry.place[:-1], entry["name"].text)))
                        inline[key] = _encode(entry.value.pop("value"))
                        reference = {"name": INLINE_SECRETS, "key": key}
                        entry.value["valueFrom"] = {"secretKeyRef": reference}
            jobs.append(own.data)
        return jobs, {**self.values("Secret"), **({INLINE_SECRETS: inline} if inline else {})}


def check_objects(objects: Sequence[KubeObject]) -> list[Finding]:
    """Return the findings in line order. This also fills in each object's `data`."""
    findings = [finding for each in objects for finding in admit(each)]
    findings += find_warnings(objects)
    # An error hides the warnings on its line, except on line 1, which may be a whole JSON file.
    refused = {finding.line for finding in findings if finding.severity == "error"} - {1}
    shown = [each for each in findings if each.severity == "error" or each.line not in refused]
    return sorted(dict.fromkeys(shown), key=lambda finding: finding.line)


def read_manifest(documents: list[Document], path: Path) -> ReadManifest:
    """Raise UsageError if a cluster would refuse the manifest, or could create no pod for it."""
    objects = objects_in(documents)
    findings = check_objects(objects)
    read = ReadManifest(objects, findings)
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors := errors or [error for job in read.jobs for error in _reasons_for_no_pod(job)]:
        raise UsageError("\n".join(f"{e.file}:{e.line}: {e.message}" for e in errors))
    if not read.jobs:
        raise InvalidValue(f"{path} holds no PyTorchJob and no batch/v1 Job, so nothing can run.")
    return read


def as_submitted(each: KubeObject, options: Options) -> dict[str, Any]:
    """Return a copy with the options applied, and without what `kubectl get -o yaml` adds."""
    data = copy.deepcopy({key: value for key, value in each.data.items() if key != "status"})
    metadata = data.setdefault("metadata", {})
    for key in _SET_BY_THE_SERVER:
        metadata.pop(key, None)
    metadata.get("annotations", {}).pop(LAST_APPLIED, None)
    return with_options(data, options)


def with_options(job: dict[str, Any], options: Options) -> dict[str, Any]:
    """Apply --nproc, --max-restarts and --nodes to a copy of a PyTorchJob."""
    if job.get("kind") != "PyTorchJob":
        return job
    job, changes = copy.deepcopy(job), options.plan_changes()
    spec, replicas = job["spec"], job["spec"]["pytorchReplicaSpecs"]
    if options.nproc is not None:
        spec["nprocPerNode"] = str(options.nproc)
        spec.get("elasticPolicy", {}).pop("nProcPerNode", None)
    if options.max_restarts is not None:  # Kubeflow fails a job as it reaches its limit
        spec.setdefault("runPolicy", {})["backoffLimit"] = options.max_restarts + 1
    if options.nodes is not None:
        if "elasticPolicy" in spec:
            bounds = {"minReplicas": changes["min_nodes"], "maxReplicas": changes["max_nodes"]}
            spec["elasticPolicy"].update(bounds)
        elif changes["min_nodes"] != changes["max_nodes"]:
            raise InvalidValue(
                "--nodes MIN:MAX needs an elasticPolicy in the manifest. Give one number."
            )
        if workers := changes["nodes"] - ("Master" in replicas):
            replicas["Worker"] = {
                **(replicas.get("Worker") or replicas["Master"]),
                "replicas": workers,
            }
        else:
            replicas.pop("Worker", None)
            spec.pop("elasticPolicy", None)
    return job


def _reasons_for_no_pod(job: KubeObject) -> Sequence[Finding]:
    errors = [
        field.error(problem) for pod in job.templates() for field, problem in pod_problems(pod)
    ]
    spec = job.root["spec"]
    if not job.templates():
        errors.append(spec.error("there are no replicas. Add a Master or a Worker."))
    counts = [spec["completions"], spec["parallelism"]]
    for _, replica in spec["pytorchReplicaSpecs"].items():
        counts.append(replica["replicas"])
        if replica["restartPolicy"].value not in (None, *RESTART_POLICIES):
            choices = ", ".join(RESTART_POLICIES)
            errors.append(
                replica["restartPolicy"].error(f"restartPolicy must be one of {choices}.")
            )
    too_many = (count for count in counts if (count.value or 0) > MAX_RANKS)
    return [
        *errors,
        *(count.error(f"that is over {MAX_RANKS} pods. Lower it.") for count in too_many),
    ]


def _encode(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()
