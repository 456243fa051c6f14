"""`paceline data`."""

from typing import Annotated, Any

import typer
from typer import Argument

from paceline.cli import parameters as p
from paceline.cli import text
from paceline.common.console import byte_size, counted

app = typer.Typer(
    help="Datasets: versions in the store, and verified copies.", no_args_is_help=True
)

_Source = Annotated[
    str,
    Argument(metavar="SOURCE", help="A path, NAME[:VERSION], s3://, hf://, https:// or claim://."),
]


@app.command()
@p.with_flags(p.store_flags)
def push(name: Annotated[str, Argument(metavar="NAME")], source: _Source, **where: Any) -> None:
    """Store files as the next version of NAME."""
    from paceline import data

    version = data.push(name, source, **where)
    print(f"{version}: {counted(version.files, 'file')}, {byte_size(version.size)}")


@app.command()
@p.with_flags(lambda: p.job_flags("env") | p.store_flags())
def pull(
    source: _Source,
    folder: Annotated[str, Argument(metavar="DEST", help="A folder, or claim://NAME/FOLDER.")],
    **where: Any,
) -> None:
    """Copy files, verified. A pull that was cut off goes on where it was.

    A copy into a claim is made by a pod, which gets the variables of --env.
    """
    from paceline import data

    data.pull(source, folder, **where)


@app.command()
@p.with_flags(p.store_flags)
def ls(name: p.CatalogName = None, as_json: p.AsJson = False, **where: Any) -> None:
    """List the versions of the datasets."""
    from paceline import data
    from paceline.common.records import to_json

    versions = data.ls(name, **where)
    if as_json:
        text.print_json([to_json(version) for version in versions])
        return
    rows = [
        (v.name, v.number, f"{v.files:,}", byte_size(v.size), v.digest[:12], text.age(v.time))
        for v in versions
    ]
    print(text.table([("NAME", "VERSION", "FILES", "SIZE", "DIGEST", "AGE"), *rows]))


@app.command()
@p.with_flags(p.store_flags)
def rm(reference: p.Reference, every: p.Every = False, **where: Any) -> None:
    """Delete a version. Its number is never used again."""
    from paceline import data

    for version in data.rm(reference, every=every, **where):
        print(f"removed {version}")
