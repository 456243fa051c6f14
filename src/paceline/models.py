"""The model registry: immutable versions of safetensors weights, with their lineage.

`where` takes `store`, `on`, `profile`, `kube_context` and `namespace`, as `submit` does.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.artifacts import pulling
from paceline.artifacts.pushing import push_model
from paceline.artifacts.sources import StoredSource
from paceline.common.records import dump_json, jsonable
from paceline.data import own_run, source_in, store_at
from paceline.errors import ClusterError, InvalidValue, NotFound, UsageError, store_errors
from paceline.serving.files import handler_files
from paceline.serving.options import FLAGS, ServerOptions
from paceline.store.catalog import Catalog, Version
from paceline.store.runs import RunFolder, Store

if TYPE_CHECKING:
    import torch

    from paceline.serving.model import Model
    from paceline.workspace.deployments import Deployment

__all__ = [
    "Version",
    "alias",
    "describe",
    "export",
    "load",
    "ls",
    "pull",
    "register",
    "rm",
    "serve",
]


_WHERE = {"store", "on", "profile", "kube_context", "namespace", "image"}


def register(
    name: str,
    source: Any = None,
    *,
    metrics: Mapping[str, Any] | None = None,
    hparams: Mapping[str, Any] | None = None,
    files: Sequence[str | os.PathLike[str]] = (),
    alias: str | None = None,
    allow_nan: bool = False,
    handler: str | os.PathLike[str] | None = None,
    example: Any = None,
    **where: Any,
) -> Version | None:
    """Store the next version of `name`, unless one has the same files and lineage.

    `source` is a module, a state dict, a Run, or the name of a run, a checkpoint's id, a path or a
    URL. Inside a job it defaults to the job's own run, every rank makes the call, and only rank 0
    gets the version. `files`, such as a config.json, are stored beside the weights. Weights
    with a NaN are refused, unless `allow_nan`. `handler` is stored for `serve`. `example` is a
    batch to capture a module's graph with: a tensor, a tuple of arguments or a dict of keywords.
    """
    from paceline.artifacts import weights
    from paceline.artifacts.lineage import LINEAGE_FILE
    from paceline.artifacts.safetensors_file import first_with_nan
    from paceline.serving import registration

    if isinstance(getattr(source, "files", None), RunFolder):  # a Run, whose class pods lack
        source = source.files
    is_named = source is None or isinstance(source, str | os.PathLike | RunFolder)
    if os.environ.get("RANK", "0") != "0":
        if not is_named and weights.has_shards(source):
            weights.write_models(None, [weights.weights_of(source, "the source")])
        return None
    with store_errors(), tempfile.TemporaryDirectory(prefix="paceline-") as between:
        models, folder = store_at(where, to_write=True).models, Path(between)
        models.checked(name)
        if alias is not None:
            Catalog.checked_alias(alias)
        code = handler_files(handler)
        about = _from_named(source, folder, where) if is_named else _from_memory(source, folder)
        registration.add_graph_of(source, example, own_run(), folder)
        for file in () if allow_nan else sorted(folder.glob("*.safetensors")):
            if tensor := first_with_nan(file):
                raise InvalidValue(
                    f"'{tensor}' holds NaN, so nothing is registered. Use an earlier checkpoint, "
                    "or pass --allow-nan (allow_nan=True) if that is meant."
                )
        for key, given in (("metrics", metrics), ("hparams", hparams)):
            about[key] = {**about.get(key, {}), **jsonable(given or {})}
        (folder / LINEAGE_FILE).write_text(dump_json(about, indent=1) + "\n")
        _add_files(files, folder)
        about |= registration.add_signature(folder, code)
        version = push_model(models, name, folder, about)
        if alias is not None:
            models.set_alias(version, alias)
        return version


def ls(name: str | None = None, **where: Any) -> list[Version]:
    with store_errors():
        models = store_at(where).models
        return models.versions(name and models.find(name).name)


def describe(reference: str, **where: Any) -> Version:
    """Find NAME, NAME:VERSION or NAME:ALIAS. Its `about` has the metrics and the lineage."""
    with store_errors():
        return store_at(where).models.find(reference)


def alias(reference: str, alias: str, *, remove: bool = False, **where: Any) -> Version:
    """Point NAME:ALIAS to a version, or with `remove`, to none."""
    with store_errors():
        version = (models := store_at(where).models).find(reference)
        models.drop_alias(version.name, alias) if remove else models.set_alias(version, alias)
        return version


def pull(reference: str, folder: str | os.PathLike[str], **where: Any) -> Version:
    """Copy a version's files, verified. The weights are `model.safetensors`."""
    with store_errors():
        version = (models := store_at(where).models).find(reference)
        pulling.pull(StoredSource(models, version), folder)
        return version


def load(
    reference: str,
    *,
    handler: str | os.PathLike[str] | None = None,
    device: "str | torch.device | None" = None,
    **where: Any,
) -> "Model":
    """Return the model that `serve` would serve, as a callable, on a GPU if there is one."""
    from paceline.serving.model import Model, chosen_device

    with store_errors():
        version = (models := store_at(where).models).find(reference)
        code, rows = handler_files(handler), ServerOptions.max_batch
        return Model(models, version, chosen_device(device), code, rows)


def serve(
    reference: str,
    *,
    replicas: int | None = None,
    name: str | None = None,
    render: str | None = None,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> "Deployment | list[dict[str, Any]] | None":
    """Serve here until a signal. With on="k8s", return the deployment, or what `render` asks for.

    The keywords are the flags of `paceline serve`. --no-token is `needs_token=False`.
    """
    from paceline.client.configure import settings_for

    own = {key: options.pop(key) for key in options.keys() & FLAGS}
    with store_errors():
        if render or settings_for(options).on == "k8s":
            return _deploy(reference, own, options, replicas, name, render, env or {})
        given = {"replicas": replicas, "name": name, "env": env, **options}
        if unused := [key for key, value in given.items() if value and key not in _WHERE]:
            raise InvalidValue(f"'{unused[0]}' is for a server on a cluster. Add --on k8s.")
        models, settings = store_at(options).models, ServerOptions(**own)
        models.find(reference)  # before torch is imported
        from paceline.serving import server

        server.serve(models, reference, settings, handler_files(settings.handler))
        return None


def rm(reference: str, *, every: bool = False, **where: Any) -> list[Version]:
    """Remove NAME:VERSION and its aliases. With `every`, all of NAME."""
    with store_errors():
        return store_at(where).models.remove(reference, every=every)


def export(reference: str, to: str | None = None, *, name: str | None = None, **where: Any) -> str:
    """Send a version to the MLflow server `to`, and return its URI there."""
    from paceline.artifacts.mlflow import export as to_mlflow

    with store_errors():
        version = (models := store_at(where).models).find(reference)
        return to_mlflow(models, version, to, name or version.name)


def _deploy(
    reference: str,
    options: dict[str, Any],
    where: dict[str, Any],
    replicas: int | None,
    name: str | None,
    render: str | None,
    env: Mapping[str, str],
) -> "Deployment | list[dict[str, Any]]":
    from paceline.client.configure import settings_for
    from paceline.client.locations import is_remote
    from paceline.workspace import deployments

    if render not in (None, *deployments.FORMS):
        raise InvalidValue(f"--render is '{render}'. Give {' or '.join(deployments.FORMS)}.")
    settings = settings_for(where := {**where, "on": "k8s"})
    if where.get("store") and not is_remote(where["store"]):
        raise InvalidValue(f"pods cannot read {where['store']}. Give claim://NAME or s3://BUCKET.")
    try:
        version = store_at(where).models.find(reference)
    except (NotFound, ClusterError) as error:
        if isinstance(error, ClusterError) and "has no claim" not in str(error):
            raise
        raise NotFound(
            f"{error} A cluster serves from its own store, which `paceline models register "
            f"{reference.partition(':')[0]} --from RUN --on k8s` fills."
        ) from None
    served = deployments.described(
        version, reference, settings, where, options, name=name, replicas=replicas, env=env
    )
    return deployments.rendered(served, render) if render else deployments.deploy(served)


def _from_memory(source: Any, folder: Path) -> dict[str, Any]:
    from paceline.artifacts import lineage, weights
    from paceline.common.pretrained import as_pretrained

    model = getattr(source, "module", source)  # inside DDP
    if hasattr(model, "save_pretrained") and (described := as_pretrained(model)):
        weights.write_pretrained(folder, model.state_dict(), described)
    else:
        weights.write_models(folder, [weights.weights_of(source, "the source")])
    return lineage.of_run(run) if (run := own_run()) else {}


def _from_named(source: Any, folder: Path, where: Mapping[str, Any]) -> dict[str, Any]:
    from paceline.artifacts import origins

    job, text = own_run(), source if isinstance(source, str) else None
    if isinstance(given := job if source is None else source, RunFolder):
        return origins.from_run(given, folder)
    if source is None:
        raise InvalidValue("say what to register: a run, a checkpoint's id, a file or a module.")
    if text is None or "/" in text or os.path.isfile(text):  # noqa: PTH113
        return origins.from_source(
            source_in(source if text is None else _as_uri(text), where), folder
        )
    try:
        if job:
            run, checkpoint = Store.holding(job.search_run()).find(text), None
        else:
            from paceline.client.checkpoints import run_or_checkpoint

            run, checkpoint = run_or_checkpoint(text, lambda: store_at(where), where.get("store"))
    except UsageError:
        if not os.path.isdir(text) and not re.search(r"\.[a-z]{2,}$", text):  # noqa: PTH112
            raise
        return origins.from_source(source_in(Path(text), where), folder)
    if run.name != text and checkpoint is None and Path(text).is_dir():  # a mere prefix yields
        return origins.from_source(source_in(Path(text), where), folder)
    return origins.from_run(run, folder, checkpoint)


def _as_uri(text: str) -> str:
    return text if "/" in text else f"./{text}"


def _add_files(files: Sequence[str | os.PathLike[str]], folder: Path) -> None:
    """A given config or tokenizer replaces the one that came with the weights."""
    from paceline.artifacts.lineage import LINEAGE_FILE

    taken = {LINEAGE_FILE, *(path.name for path in folder.glob("*.safetensors"))}
    for path in map(Path, [files] if isinstance(files, str) else files):
        if not path.exists():
            raise InvalidValue(f"there is no {path} to add. Check the path.")
        for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
            if file.name in taken:
                raise InvalidValue(f"the model already has a {file.name}. Leave out {file}.")
            shutil.copyfile(file, folder / file.name)
            taken.add(file.name)
