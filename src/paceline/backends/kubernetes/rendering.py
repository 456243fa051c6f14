"""What `run --on k8s` would send, without a cluster to ask."""

import dataclasses
import time
import uuid
from pathlib import Path

from paceline.backends.kubernetes import pvc
from paceline.backends.kubernetes.describing import launch_of, placed
from paceline.backends.kubernetes.request import with_settings_applied
from paceline.backends.kubernetes.settings import Settings
from paceline.client.code import first_snapshot
from paceline.common.yaml_file import Document
from paceline.job.names import dns_safe
from paceline.job.options import Options
from paceline.job.plan import CLAIM_SCHEME
from paceline.job.spec import Placement, Submission
from paceline.kubeflow.convert import Rendered, renamed
from paceline.kubeflow.manifest import as_submitted, read_manifest
from paceline.store.runs import Pointer, Store
from paceline.store.s3 import configured_endpoint, configured_region


def objects_of_composed(
    submission: Submission, settings: Settings, local: Store, to: str
) -> Rendered:
    """They carry the run's record, so that they also run when created by hand."""
    claims = []
    if settings.store is None:
        settings = settings.updated(store=CLAIM_SCHEME + pvc.shared_claim_name(settings))
        claims.append(pvc.claim_for(settings, pvc.SHARED))
    now = time.time()
    placement = Placement(uuid.uuid4().hex, now, launched=now)
    converted = placement if to == "pytorchjob" else dataclasses.replace(placement, kind="Job")
    submission, recorded = (placed(submission, settings, each) for each in (placement, converted))
    record = local.run(submission.job.name).job
    pointer = Pointer(
        settings.store, settings.given(), None, configured_endpoint(), configured_region()
    )
    extra = {record.name: record.encode(recorded.job.to_json())}
    launch = launch_of(submission, pointer, first_snapshot(submission.job, local), extra)
    notes = list(submission.notes)
    if "code.zip" not in launch.owned[0]["binaryData"]:
        notes.append("the code is too large for a ConfigMap, so only `paceline run` can send it.")
    namespace = {"namespace": settings.namespace} if settings.namespace else {}
    objects = [
        {**o, "metadata": {**o["metadata"], **namespace}} for o in (*claims, *launch.objects)
    ]
    return Rendered(objects, notes)


def of_manifest(
    documents: list[Document], path: Path, options: Options, name: str | None, settings: Settings
) -> Rendered:
    read, objects = read_manifest(documents, path), []
    for each in (each for each in read.objects if each.data):
        data = with_settings_applied(as_submitted(each, options), settings, each is read.jobs[-1])
        if settings.namespace and each.kind != "Namespace":
            data["metadata"]["namespace"] = settings.namespace
        is_named = name is not None and each.kind == "PyTorchJob"
        objects.append(renamed(data, dns_safe(name or "")) if is_named else data)
    return Rendered(objects, [])
