"""`paceline models`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from paceline.cli import parameters as p
from paceline.cli import text
from paceline.common.console import byte_size
from paceline.common.records import from_json, to_json
from paceline.errors import InvalidValue

if TYPE_CHECKING:
    from paceline.store.catalog import Catalog, Version

app = typer.Typer(help="The model registry.", no_args_is_help=True)


@app.command()
@p.with_flags(p.store_flags)
def register(
    name: Annotated[str, Argument(metavar="NAME")],
    source: Annotated[
        str,
        Option("--from", metavar="RUN_OR_FILE", help="Also a checkpoint's id, a folder or a URL."),
    ],
    alias: Annotated[str | None, Option(metavar="NAME", help="Point this alias to it.")] = None,
    metric: Annotated[list[str] | None, Option(metavar="K=V", help="Record a metric.")] = None,
    file: Annotated[
        list[str] | None, Option(metavar="PATH", help="Add a file, or those of a folder.")
    ] = None,
    allow_nan: Annotated[bool, Option("--allow-nan", help="Take weights with a NaN.")] = False,
    handler: Annotated[
        str | None, Option(metavar="FILE", help="Python that loads it or prepares its inputs.")
    ] = None,
    **where: Any,
) -> None:
    """Store weights as the next version of NAME: of a run, its best checkpoint, else its latest."""
    from paceline import models

    metrics = dict(map(_metric, metric or ()))
    version = models.register(
        name,
        source,
        metrics=metrics,
        files=file or (),
        alias=alias,
        allow_nan=allow_nan,
        handler=handler,
        **where,
    )
    if version is None:
        raise InvalidValue("RANK is set and is not 0, so nothing is registered. Unset it.")
    print(f"registered {version} from {_origin(version)}")
    if (inputs := _tensors(version, "inputs")) and (outputs := _tensors(version, "outputs")):
        print(f"it takes {inputs}, and gives {outputs}")


@app.command()
@p.with_flags(p.store_flags)
def ls(name: p.CatalogName = None, as_json: p.AsJson = False, **where: Any) -> None:
    """List the versions of the models."""
    from paceline.client.views import models_json
    from paceline.data import store_at
    from paceline.store.metrics import describe as in_words

    listed = models_json(store_at(where), name)
    if as_json:
        text.print_json(listed)
        return
    rows = [
        (
            *(v["name"], v["number"], ",".join(v["aliases"]) or None, v["about"].get("run")),
            *(byte_size(v["size"]), text.age(v["time"])),
            in_words(v["about"].get("metrics", {})) or None,
        )
        for v in listed
    ]
    print(text.table([("NAME", "VERSION", "ALIASES", "RUN", "SIZE", "AGE", "METRICS"), *rows]))


@app.command()
@p.with_flags(p.store_flags)
def describe(reference: p.Reference, as_json: p.AsJson = False, **where: Any) -> None:
    """Show a version's metrics, hyperparameters, code, data and files."""
    from paceline.data import store_at
    from paceline.store.metrics import describe as in_words

    version = (models := store_at(where).models).find(reference)
    facts, about = _facts(models, version), version.about
    if as_json:
        text.print_json(facts)
        return
    rows = {
        "Model": str(version),
        "Aliases": ", ".join(facts["aliases"]),
        "From": _origin(version),
        "Metrics": in_words(about.get("metrics", {})),
        "Hyperparameters": ", ".join(f"{k}={v}" for k, v in about.get("hparams", {}).items()),
        "Code": about.get("code"),
        "Data": "; ".join(f"{each['source']} ({each['digest']})" for each in about.get("data", ())),
        "Image": about.get("image"),
        "Inputs": _tensors(version, "inputs"),
        "Outputs": _tensors(version, "outputs"),
        "Serving": " ".join(about.get("signature", {}).get("notes", ())),
        "Registered": text.moment(version.time),
        "Files": ", ".join(f"{f['path']} ({byte_size(f['size'])})" for f in facts["contents"][:8]),
        "Folder": facts["path"],
    }
    print(text.table([(f"{label}:", value) for label, value in rows.items() if value]))


@app.command()
@p.with_flags(p.store_flags)
def alias(
    reference: p.Reference,
    name: Annotated[str, Argument(metavar="ALIAS", help="Such as production.")],
    remove: Annotated[bool, Option("--remove", help="Drop the alias instead.")] = False,
    **where: Any,
) -> None:
    """Point NAME:ALIAS to a version."""
    from paceline import models

    version = models.alias(reference, name, remove=remove, **where)
    print(f"{version.name}:{name} is {'gone' if remove else version}")


@app.command()
@p.with_flags(p.store_flags)
def pull(
    reference: p.Reference, folder: Annotated[str, Argument(metavar="DIR")], **where: Any
) -> None:
    """Copy a version's files, verified."""
    from paceline import models

    print(f"{folder} holds {models.pull(reference, folder, **where)}")


@app.command()
@p.with_flags(p.store_flags)
def rm(reference: p.Reference, every: p.Every = False, **where: Any) -> None:
    """Delete a version, with its aliases. Its number is never used again."""
    from paceline import models

    for version in models.rm(reference, every=every, **where):
        print(f"removed {version}")


@app.command()
@p.with_flags(p.store_flags)
def export(
    reference: p.Reference,
    to: Annotated[str | None, Option(metavar="URL", help="[default: $MLFLOW_TRACKING_URI]")] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Its name there.")] = None,
    **where: Any,
) -> None:
    """Send a version to an MLflow server, with its metrics and aliases."""
    from paceline import models

    print(models.export(reference, to, name=name, **where))


def _facts(models: "Catalog", version: "Version") -> dict[str, Any]:
    return {
        **to_json(version),
        "aliases": [a for a, n in models.aliases(version.name).items() if n == version.number],
        "path": str(models.content(version.name, version.folder)),
        "contents": [to_json(file) for file in models.files(version)],
    }


def _tensors(version: "Version", side: str) -> str:
    from paceline.serving.signature import TensorSpec

    specs = version.about.get("signature", {}).get(side, ())
    return ", ".join(str(from_json(TensorSpec, spec)) for spec in specs)


def _origin(version: "Version") -> str:
    about = version.about
    place = [f"{key} {about[key]}" for key in ("training", "step") if key in about]
    return ", ".join(filter(None, (about.get("run"), about.get("source"), *place))) or "memory"


def _metric(entry: str) -> tuple[str, float]:
    try:
        name, value = entry.rsplit("=", 1)
        return name, float(value)
    except ValueError:
        raise InvalidValue(f"--metric {entry} is no NAME=NUMBER, as accuracy=0.9 is.") from None
