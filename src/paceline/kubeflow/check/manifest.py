"""Everything that can be said of a manifest without a cluster."""

from collections.abc import Iterator, Sequence

from paceline.errors import did_you_mean
from paceline.kubeflow.check import admission, schemas
from paceline.kubeflow.check.job_warnings import job_warnings
from paceline.kubeflow.check.pod_warnings import pod_warnings, refusals
from paceline.kubeflow.check.structure import StructureCheck
from paceline.kubeflow.documents import Finding, KubeObject


def check_objects(objects: Sequence[KubeObject]) -> list[Finding]:
    """In the order of the file. This also fills in each object's `data`."""
    findings = [finding for each in objects for finding in _admit(each)]
    for each in objects:
        if each.is_batch_job or each.kind == "PyTorchJob":
            findings += (
                finding for pod in each.templates() for finding in pod_warnings(pod, objects)
            )
        if each.kind == "PyTorchJob":
            findings += job_warnings(each, objects)
    refused = {finding.line for finding in findings if finding.severity == "error"}
    kept = [f for f in findings if f.severity == "error" or f.line not in refused or f.line == 1]
    return sorted(dict.fromkeys(kept), key=lambda finding: finding.line)


def _admit(each: KubeObject) -> Iterator[Finding]:
    root = each.root
    if not each.kind or not each.api_version:
        yield root.error("a Kubernetes object needs apiVersion and kind. Add what is missing.")
        return
    is_ours = each.kind == "PyTorchJob"
    versions = (
        {schemas.PYTORCHJOB_API: schemas.PYTORCHJOB}
        if is_ours
        else schemas.built_in_kinds().get(each.kind, {})
    )
    group = each.api_version.rpartition("/")[0]
    unchecked = (
        f"this {each.kind} is not checked, since paceline has no schema for it. "
        "`kubectl apply --dry-run=server` checks it."
    )
    if not is_ours and "." in group and not group.endswith(".k8s.io"):  # another custom resource
        if group == "kubeflow.org" and "torch" in each.kind.lower():
            yield root["kind"].error(f"there is no kind {each.kind}. Write PyTorchJob.")
        yield root["kind"].warning(unchecked)
        each.data = each.document.root.plain()
        return
    if not versions:
        if not group.endswith(".k8s.io"):
            guess = did_you_mean(each.kind, schemas.built_in_kinds()) or " Check its spelling."
            yield root["kind"].error(f"{each.api_version} has no kind {each.kind}.{guess}")
        yield root["kind"].warning(unchecked)
        return
    if each.api_version not in versions:
        yield root["apiVersion"].error(
            f"{each.kind} is not served as {each.api_version}. Write {min(versions, key=len)}."
        )
    schema = versions.get(each.api_version) or versions[min(versions, key=len)]
    structure = StructureCheck(each, is_custom=is_ours)
    each.data = structure.clean(each.document.root, schema) or {}
    yield from structure.findings
    yield from admission.metadata_errors(each)
    if is_ours:
        yield from admission.webhook_errors(each)
    elif each.kind == "PersistentVolumeClaim":
        yield from admission.claim_errors(each)
    elif each.is_batch_job:  # a built-in kind's pods are validated at once
        yield from admission.batch_job_errors(each)
        yield from (part.error(problem) for part, problem in refusals(each.templates()[0]))
