"""The store that `data` and `models` act on, chosen as `run` chooses a run's."""

import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.backends.kubernetes.settings import Settings
from paceline.client.lookup import is_remote, local_store
from paceline.client.placing import settings_for
from paceline.errors import InvalidValue, PacelineError
from paceline.job.plan import CLAIM_SCHEME
from paceline.job.status import State
from paceline.store.folder import Folder
from paceline.store.runs import Pointer, Store

_IN_THE_POD = "/claim"


def chosen_store(where: Mapping[str, Any], *, to_write: bool) -> Store:
    """A `store` that is named wins. Else it is this machine's or, on k8s, the profile's."""
    given, settings = where.get("store"), _settings(where)
    if not is_remote(given) and (given or settings.on == "local"):
        if given and not to_write and not Path(local_store(given).folder.path).is_dir():
            raise InvalidValue(f"there is no store at {given}. Check the path.")
        return local_store(given)
    if settings.store and not settings.claim:
        return Store(settings.store)
    from paceline.backends.kubernetes import pvc
    from paceline.backends.kubernetes.pvc import Home

    if settings.store is None:
        cluster = Home(Pointer(None, settings.given())).cluster
        if to_write and (obstacle := pvc.obstacle_to_sharing(cluster, settings)):
            raise InvalidValue(
                f"no store can be made there: {obstacle}. Give --store claim://NAME or s3://BUCKET."
            )
        settings = pvc.with_shared_store(settings)
    return Home(Pointer(settings.store, settings.given())).store


def claim_folder(url: str, where: Mapping[str, Any]) -> Folder:
    from paceline.backends.kubernetes.pvc import Home

    settings = _settings({**where, "store": url})
    return Home(Pointer(url, settings.given())).store.folder


def pull_into_claim(source: str, url: str, where: Mapping[str, Any]) -> None:
    """By a short run, so that the bytes do not pass through this machine."""
    from paceline.client.submission import submit

    claim = _settings({**where, "store": url}).claim
    if claim is None or not claim[1]:
        raise InvalidValue(f"{url} names no folder. Write {CLAIM_SCHEME}NAME/FOLDER.")
    own = {"on": "k8s", "claims": [f"{claim[0]}:{_IN_THE_POD}"], "gpus": 0, "nproc": 1}
    with tempfile.TemporaryDirectory(prefix="paceline-") as code:
        (script := Path(code, "pull.py")).touch()  # staging is all that it does
        wish, name = f"{source}:{_IN_THE_POD}/{claim[1]}", f"pull-{uuid.uuid4().hex[:6]}"
        run = submit(script, name=name, data=[wish], **{**where, **own})
    try:
        status = run.wait(logs=True)
    finally:
        run.remove(force=True)
    if status.state is not State.SUCCEEDED:
        raise PacelineError(status.cause.message if status.cause else "the copy was stopped.")


def _settings(where: Mapping[str, Any]) -> Settings:
    cluster = {k: v for k, v in where.items() if k not in ("on", "store", "profile", "env")}
    return settings_for(where.get("on"), where.get("store"), where.get("profile"), cluster)
