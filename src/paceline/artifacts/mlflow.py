"""Send a version of a model to MLflow: a run that holds its files, and a registered version."""

import contextlib
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from paceline.artifacts.pulling import pull
from paceline.artifacts.sources import StoredSource
from paceline.errors import InvalidValue, PacelineError, UsageError
from paceline.store.catalog import RECEIPT, Catalog, Version

_EXPERIMENT, _FOLDER_TAG = "paceline", "paceline.folder"
_LONGEST_KEY, _LONGEST_VALUE = 250, 500


def export(catalog: Catalog, version: Version, server: str | None, name: str) -> str:
    """Return the version's URI in MLflow. One that has been sent before is not sent again."""
    if not (server := server or os.environ.get("MLFLOW_TRACKING_URI")):
        raise InvalidValue("no MLflow server is named. Give --to URL, or set MLFLOW_TRACKING_URI.")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own 7 take minutes
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    try:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
    except ImportError:
        raise UsageError("export needs MLflow's client: pip install mlflow-skinny") from None
    try:
        client = MlflowClient(server, os.environ.get("MLFLOW_REGISTRY_URI") or server)
        with _unless_there():
            client.create_registered_model(name)
        query = f"tag.`{_FOLDER_TAG}` = '{version.folder}'"
        sent = [each for each in client.search_model_versions(query) if each.name == name]
        there = sent[0] if sent else _send(client, catalog, version, name)
        for alias, number in catalog.aliases(version.name).items():
            if number == version.number:
                client.set_registered_model_alias(name, alias.replace(".", "_"), there.version)
    except MlflowException as error:
        said = re.sub(r"//[^/\s]*@", "//", error.message)[:400]
        raise PacelineError(f"MLflow: {said}\nCheck the server's URL, and your login.") from None
    return f"models:/{name}/{there.version}"


def _send(client: Any, catalog: Catalog, version: Version, name: str) -> Any:
    about = version.about
    facts = {key: about.get(key) for key in ("run", "checkpoint", "step", "code")}
    facts["data"] = ", ".join(
        f"{each['source']}@{each['digest']}" for each in about.get("data", ())
    )
    tags = {f"paceline.{key}": str(value) for key, value in facts.items() if value}
    tags |= {"paceline.model": str(version), "paceline.digest": version.digest}
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        pull(StoredSource(catalog, version), folder)
        os.remove(f"{folder}/{RECEIPT}")  # noqa: PTH107
        with _unless_there():
            client.create_experiment(_EXPERIMENT)
        experiment = client.get_experiment_by_name(_EXPERIMENT).experiment_id
        run = client.create_run(experiment, tags=tags, run_name=str(version)).info
        for key, value in _flat(about.get("hparams") or {}):
            client.log_param(run.run_id, key, str(value)[:_LONGEST_VALUE])
        for key, value in _flat(about.get("metrics") or {}):
            if isinstance(value, int | float) and math.isfinite(value):
                client.log_metric(run.run_id, key, value, step=about.get("step") or 0)
        client.log_artifacts(run.run_id, folder, "model")
        client.set_terminated(run.run_id)
    tags[_FOLDER_TAG] = version.folder
    return client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, tags)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield re.sub(r"[^-\w. /]", "_", f"{prefix}{key}")[:_LONGEST_KEY], value


@contextlib.contextmanager
def _unless_there() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
