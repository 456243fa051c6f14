"""What `run --on k8s` would send, without a cluster to ask."""

import dataclasses
import time
import uuid

from paceline.backends.code import first_snapshot
from paceline.backends.kubernetes import default_claim
from paceline.backends.kubernetes.describing import launch_of, placed
from paceline.job.cluster.settings import Settings
from paceline.job.job import Composed, Placement
from paceline.job.render.rendered import Rendered
from paceline.plan import CLAIM_SCHEME
from paceline.store.pointer import Pointer
from paceline.store.runs import Store
from paceline.store.s3_client import configured_endpoint, configured_region


def objects_of_composed(composed: Composed, settings: Settings, local: Store, to: str) -> Rendered:
    """They carry the run's record, so that they also run when created by hand."""
    claims = []
    if settings.store is None:
        settings = settings.updated(store=CLAIM_SCHEME + default_claim.shared_claim_name(settings))
        claims.append(default_claim.claim_for(settings, default_claim.SHARED))
    now = time.time()
    placement = Placement(uuid.uuid4().hex, now, launched=now)
    converted = placement if to == "pytorchjob" else dataclasses.replace(placement, kind="Job")
    composed, recorded = (placed(composed, settings, each) for each in (placement, converted))
    record = local.run(composed.job.name).job
    pointer = Pointer(
        settings.store, settings.given(), None, configured_endpoint(), configured_region()
    )
    extra = {record.name: record.encode(recorded.job.to_json())}
    launch = launch_of(composed, pointer, first_snapshot(composed.job, local), extra)
    notes = list(composed.notes)
    if "code.zip" not in launch.owned[0]["binaryData"]:
        notes.append("the code is too large for a ConfigMap, so only `paceline run` can send it.")
    namespace = {"namespace": settings.namespace} if settings.namespace else {}
    objects = [
        {**o, "metadata": {**o["metadata"], **namespace}} for o in (*claims, *launch.objects)
    ]
    return Rendered(objects, notes)
