"""The objects of a launch. Building them is apart from sending them, so `render` shows the same."""

import contextlib
import dataclasses
import ipaddress
import os
from urllib.parse import urlsplit

from paceline.backends.kubernetes.payload import payload
from paceline.errors import InvalidValue, UsageError
from paceline.job.cluster.launch import Launch
from paceline.job.cluster.of_composed import launch_of_composed, shipped
from paceline.job.cluster.of_manifest import launch_of_manifest
from paceline.job.cluster.settings import Settings
from paceline.job.job import Composed, Placement
from paceline.masking import keep_secret
from paceline.store import s3_client
from paceline.store.pointer import Pointer


def placed(composed: Composed, settings: Settings, placement: Placement) -> Composed:
    job = composed.job if composed.job.manifest else shipped(composed.job, settings)
    cluster = dataclasses.replace(placement, settings=settings.given())
    return composed.with_job(plan=job.plan, cluster=cluster)


def launch_of(
    composed: Composed, pointer: Pointer, code: bytes | None, extra: dict[str, bytes] | None = None
) -> Launch:
    settings, job = Settings.model_validate(pointer.settings), composed.job
    keep_secret(composed.secret_texts())
    if job.manifest:
        launch = launch_of_manifest(composed, settings)
    else:
        variables, secrets = _for_the_store(composed, settings, pointer)
        files = payload(code, extra, for_determined=job.plan.experiment is not None)
        launch = launch_of_composed(job, settings, files, variables, secrets)
    if job.cluster is None or job.cluster.kind == "PyTorchJob":
        return launch
    plain = launch.without_operator()
    return plain if job.manifest else dataclasses.replace(plain, notes=[])


def _for_the_store(
    composed: Composed, settings: Settings, pointer: Pointer
) -> tuple[dict[str, str], dict[str, str]]:
    """The pods' variables for the store and the data, and their secret ones."""
    variables, secrets = {}, dict(composed.secret_variables)
    plan, is_bucket = composed.job.plan, (settings.store or "").startswith("s3://")
    if plan.reads_from("hf"):
        variables = {name: os.environ[name] for name in os.environ.keys() & {"HF_ENDPOINT"}}
        if settings.forward_credentials and os.environ.get("HF_TOKEN"):
            secrets.setdefault("HF_TOKEN", os.environ["HF_TOKEN"])
    if is_bucket or plan.reads_from("s3"):
        named = {
            s3_client.ENDPOINT_VARIABLE: pointer.endpoint
            if is_bucket
            else s3_client.configured_endpoint(),
            s3_client.REGION_VARIABLE: pointer.region
            if is_bucket
            else s3_client.configured_region(),
        }
        variables |= {name: value for name, value in named.items() if value}
        _check_endpoint({**variables, **composed.job.source.env}.get(s3_client.ENDPOINT_VARIABLE))
        if settings.forward_credentials and s3_client.KEY_VARIABLES[0] not in secrets:
            with contextlib.suppress(*[] if is_bucket else [UsageError]):  # data may be public
                secrets |= _store_credentials()
    return variables, secrets


def _store_credentials() -> dict[str, str]:
    found = s3_client.find_credentials()
    values = zip(s3_client.KEY_VARIABLES, (found.key_id, found.secret, found.token), strict=True)
    return {name: value for name, value in values if value}


def _check_endpoint(endpoint: str | None) -> None:
    host = urlsplit(endpoint or "").hostname or ""
    try:
        is_this_machine = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_this_machine = host == "localhost"
    if is_this_machine:
        raise InvalidValue(
            f"pods cannot reach S3 at {endpoint}, which is this machine. Give its address "
            f"in the cluster by --env {s3_client.ENDPOINT_VARIABLE}=URL."
        )
