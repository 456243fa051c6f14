"""How pods reach a bucket and Hugging Face: their variables, and keys that can be rotated."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from paceline.backends.kubernetes.settings import Settings
from paceline.common.addresses import is_loopback
from paceline.common.records import Json
from paceline.errors import InvalidValue, UsageError
from paceline.job.spec import Submission
from paceline.kubeflow.names import MAIN_CONTAINER
from paceline.kubeflow.patch import patched
from paceline.store import s3_config
from paceline.store.runs import Pointer
from paceline.store.s3 import S3FileSystem
from paceline.store.s3_config import ENDPOINT_VARIABLE, KEY_VARIABLES

_KEYS_FOLDER, _KEYS_VOLUME = "/paceline/keys", "paceline-keys"


def access_for(
    submission: Submission, settings: Settings, pointer: Pointer
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the plain and the secret variables by which pods reach the store and the data."""
    variables, secrets = {}, dict(submission.secret_variables)
    plan, may_forward = submission.job.plan, settings.forward_credentials is not False
    if plan.reads_from("hf"):
        variables = {name: os.environ[name] for name in os.environ.keys() & {"HF_ENDPOINT"}}
        if may_forward and os.environ.get("HF_TOKEN"):
            secrets.setdefault("HF_TOKEN", os.environ["HF_TOKEN"])
    if _is_bucket(settings) or plan.reads_from("s3"):
        for_s3, secrets = bucket_access(settings, pointer, submission.job.source.env, secrets)
        variables |= for_s3
    return variables, secrets


def bucket_access(
    settings: Settings, pointer: Pointer, env: Mapping[str, str], secrets: dict[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables for S3, and `secrets` with its keys. `env` is what the user has set."""
    is_bucket = _is_bucket(settings)
    endpoint = pointer.endpoint if is_bucket else s3_config.configured_endpoint()
    in_pods = env.get(ENDPOINT_VARIABLE, endpoint)
    _check_endpoint(in_pods)
    region = pointer.region if is_bucket else s3_config.configured_region()
    named = {
        ENDPOINT_VARIABLE: endpoint,
        s3_config.REGION_VARIABLE: region,
        # Another address, such as a Service's, may not have a name for each bucket.
        s3_config.STYLE_VARIABLE: s3_config.configured_style() if in_pods == endpoint else None,
    }
    if settings.forward_credentials is not False and KEY_VARIABLES[0] not in secrets:
        secrets = secrets | _keys_to_forward(S3FileSystem(endpoint, region), settings, is_bucket)
    return {name: value for name, value in named.items() if value}, secrets


def _is_bucket(settings: Settings) -> bool:
    return (settings.store or "").startswith("s3://")


def _keys_to_forward(bucket: S3FileSystem, settings: Settings, are_needed: bool) -> dict[str, str]:
    if (found := bucket.client.credentials()) is None:
        if are_needed:  # whereas data may be public
            raise UsageError(s3_config.NO_CREDENTIALS)
        return {}
    if found.token and not settings.forward_credentials:
        if settings.service_account or settings.cluster_secrets:
            return {}
        raise InvalidValue(
            "your keys for S3 are temporary, and the job could not save once they expire. Give "
            "the pods a role by --service-account, or lasting keys by --cluster-secret. If the job "
            "is short or you will rotate them, add --forward-credentials."
        )
    keys = zip(KEY_VARIABLES, (found.key_id, found.secret, found.token), strict=True)
    return {name: value for name, value in keys if value}


def _check_endpoint(endpoint: str | None) -> None:
    if is_loopback(urlsplit(endpoint or "").hostname or ""):
        raise InvalidValue(
            f"pods cannot reach S3 at {endpoint}, which is this machine. Give its address "
            f"in the cluster by --env {ENDPOINT_VARIABLE}=URL."
        )


def with_mounted_keys(template: Json, own_secret: str | None, others: Sequence[str]) -> Json:
    """Mount the keys for S3 that these Secrets may hold. Unlike variables, files follow a change.

    They count in the order in which Kubernetes lets them set a variable.
    """
    if not (secrets := [*filter(None, [own_secret]), *reversed(others)]):
        return template
    sources = [
        {
            "secret": {
                "name": name,
                "optional": True,
                "items": [{"key": key, "path": f"{index}/{key}"} for key in KEY_VARIABLES],
            }
        }
        for index, name in enumerate(secrets)
    ]
    folders = (posixpath.join(_KEYS_FOLDER, str(index)) for index in range(len(secrets)))
    container = {
        "name": MAIN_CONTAINER,
        "env": [{"name": s3_config.MOUNT_VARIABLE, "value": ":".join(folders)}],
        "volumeMounts": [{"name": _KEYS_VOLUME, "mountPath": _KEYS_FOLDER, "readOnly": True}],
    }
    volume = {"name": _KEYS_VOLUME, "projected": {"sources": sources}}
    mounted: Json = patched(template, {"spec": {"containers": [container], "volumes": [volume]}})
    return mounted
