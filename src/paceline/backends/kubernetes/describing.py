"""The objects of a launch. Building them is apart from sending them, so `render` shows the same."""

import contextlib
import dataclasses
import ipaddress
import os
from urllib.parse import urlsplit

from paceline.backends.kubernetes.launcher_job import launch_of_composed, shipped
from paceline.backends.kubernetes.payload import payload
from paceline.backends.kubernetes.request import Launch, launch_of_manifest
from paceline.backends.kubernetes.settings import Settings
from paceline.common.redaction import keep_secret
from paceline.errors import InvalidValue, UsageError
from paceline.job.spec import Placement, Submission
from paceline.store import s3
from paceline.store.runs import Pointer


def placed(submission: Submission, settings: Settings, placement: Placement) -> Submission:
    job = submission.job if submission.job.manifest else shipped(submission.job, settings)
    cluster = dataclasses.replace(placement, settings=settings.given())
    return submission.with_job(plan=job.plan, cluster=cluster)


def launch_of(
    submission: Submission,
    pointer: Pointer,
    code: bytes | None,
    extra: dict[str, bytes] | None = None,
) -> Launch:
    settings, job = Settings.model_validate(pointer.settings), submission.job
    keep_secret(submission.secret_texts())
    if job.manifest:
        launch = launch_of_manifest(submission, settings)
    else:
        variables, secrets = _for_the_store(submission, settings, pointer)
        files = payload(code, extra, for_determined=job.plan.experiment is not None)
        launch = launch_of_composed(job, settings, files, variables, secrets)
    if job.cluster is None or job.cluster.kind == "PyTorchJob":
        return launch
    plain = launch.without_operator()
    return plain if job.manifest else dataclasses.replace(plain, notes=[])


def _for_the_store(
    submission: Submission, settings: Settings, pointer: Pointer
) -> tuple[dict[str, str], dict[str, str]]:
    """The pods' variables for the store and the data, and their secret ones."""
    variables, secrets = {}, dict(submission.secret_variables)
    plan, is_bucket = submission.job.plan, (settings.store or "").startswith("s3://")
    if plan.reads_from("hf"):
        variables = {name: os.environ[name] for name in os.environ.keys() & {"HF_ENDPOINT"}}
        if settings.forward_credentials and os.environ.get("HF_TOKEN"):
            secrets.setdefault("HF_TOKEN", os.environ["HF_TOKEN"])
    if is_bucket or plan.reads_from("s3"):
        named = {
            s3.ENDPOINT_VARIABLE: pointer.endpoint if is_bucket else s3.configured_endpoint(),
            s3.REGION_VARIABLE: pointer.region if is_bucket else s3.configured_region(),
        }
        variables |= {name: value for name, value in named.items() if value}
        _check_endpoint({**variables, **submission.job.source.env}.get(s3.ENDPOINT_VARIABLE))
        if settings.forward_credentials and s3.KEY_VARIABLES[0] not in secrets:
            with contextlib.suppress(*[] if is_bucket else [UsageError]):  # data may be public
                secrets |= _store_credentials()
    return variables, secrets


def _store_credentials() -> dict[str, str]:
    found = s3.find_credentials()
    values = zip(s3.KEY_VARIABLES, (found.key_id, found.secret, found.token), strict=True)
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
            f"in the cluster by --env {s3.ENDPOINT_VARIABLE}=URL."
        )
