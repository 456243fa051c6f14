"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from paceline.errors import InvalidValue

RunName = Annotated[
    str, Argument(metavar="RUN", help="A run's name or number. For reading, a prefix will do.")
]
Target = Annotated[
    str, Argument(metavar="TARGET", help="A script, an experiment config or a manifest.")
]
Context = Annotated[str | None, Argument(metavar="[CONTEXT]", help="The folder with the code.")]
Name = Annotated[str | None, Option("--name", metavar="NAME", help="The run's name.")]
Mounts = Annotated[
    list[str] | None,
    Option("--mount", metavar="HOST:POD", help="Supply files that a manifest's image would have."),
]
Entrypoint = Annotated[
    str | None, Option(metavar="COMMAND", help="The image's command, where a manifest has none.")
]
StoreUrl = Annotated[
    str | None,
    Option(
        "--store",
        metavar="URL",
        help="A folder [default: $PACELINE_HOME], or for a cluster claim://NAME or s3://BUCKET/FOLDER.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Nproc = Annotated[str | None, Option(metavar="N|auto|gpu|cpu", help="Ranks on each node.")]
Nodes = Annotated[
    str | None, Option(metavar="N|MIN:MAX", help="Nodes. Locally, each is a pod on this machine.")
]
MaxRestarts = Annotated[
    int | None,
    Option(
        metavar="N", help="Failures to restart after. [default: 5 if it can be resumed, else 0]"
    ),
]
HangTimeout = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        help="End ranks that stand still so long; 0 never. [default: 300, if surely hung]",
    ),
]
Overrides = Annotated[
    list[str] | None, Option("--config", metavar="a.b=VALUE", help="Override a key of the config.")
]
Variables = Annotated[list[str] | None, Option("--env", metavar="K=V", help="Set a variable.")]
Secrets = Annotated[
    list[str] | None,
    Option("--secret", metavar="NAME", help="Pass a variable on without storing its value."),
]
On = Annotated[str | None, Option(metavar="local|k8s", help="Where to run.")]
Pod = Annotated[str | None, Option("--pod", metavar="POD", help="Only this pod, such as worker-1.")]
Tail = Annotated[int | None, Option(metavar="N", min=0, help="Start N lines back.")]
Includes = Annotated[
    list[str] | None, Option("--include", "-i", metavar="PATH", help="Add it to the code.")
]
Data = Annotated[
    list[str] | None,
    Option(
        "--data", metavar="SOURCE:/PATH", help="Stage a dataset or a URL there before training."
    ),
]
CatalogName = Annotated[str | None, Argument(metavar="[NAME]", help="Only this one.")]
Reference = Annotated[
    str, Argument(metavar="NAME[:VERSION]", help="A number or an alias. [default: the latest]")
]
Every = Annotated[bool, Option("--all", help="Every version of NAME.")]
KubeContext = Annotated[
    str | None, Option("--context", metavar="C", help="The kubeconfig's context.")
]
Paused = Annotated[bool, Option("--paused", help="Make the run, but leave it Suspended.")]
Detach = Annotated[
    bool, Option("--detach", "-d", help="Return at once. The run outlives the terminal.")
]


def parse_variables(entries: list[str] | None) -> dict[str, str]:
    for entry in entries or ():
        if "=" not in entry:
            raise InvalidValue(
                f"--env {entry} has no value. Write --env NAME=value, or --secret NAME."
            )
    return dict(entry.partition("=")[::2] for entry in entries or ())
