"""The entry point. Commands import what they need when they run, so `--help` stays quick."""

import io
import os
import sys

import typer

import paceline
from paceline.cli import (
    datasets,
    determined,
    files,
    lifecycle,
    models,
    notebooks,
    operator,
    projects,
    reading,
    tensorboard,
    ui,
)
from paceline.errors import PacelineError, UsageError, store_errors

app = typer.Typer(
    help="Run a PyTorch training job, and resume it exactly after any crash.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})(
    lifecycle.run
)
for command in (reading.ls, reading.describe, reading.logs, reading.metrics, reading.checkpoints):
    app.command()(command)
for command_that_acts in (
    reading.wait,
    reading.download,
    lifecycle.stop,
    lifecycle.resume,
    lifecycle.scale,
    lifecycle.rm,
    lifecycle.shell,
):
    app.command()(command_that_acts)
app.command()(files.check)
app.command()(files.render)
app.command()(tensorboard.tensorboard)
app.command()(ui.ui)
for group, names in (
    (determined.experiment, ("e", "experiment")),
    (determined.trial, ("t", "trial")),
    (determined.checkpoint, ("checkpoint", "c")),
):
    for name in names:
        app.add_typer(group, name=name, hidden=name != names[0])
app.add_typer(datasets.app, name="data")
app.add_typer(models.app, name="models")
app.add_typer(notebooks.app, name="notebook")
app.add_typer(projects.app, name="project")
app.add_typer(operator.app, name="operator")
app.command("exec", context_settings={"allow_interspersed_args": False})(lifecycle.exec_)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"paceline {paceline.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    words, script_args = sys.argv[1:], None
    takes_words = words[:1] in (["run"], ["resume"], ["render"], ["shell"])
    if takes_words and "--" in words:  # the parser would forget where it was
        words, script_args = words[: words.index("--")], words[words.index("--") + 1 :]
    try:
        with store_errors():
            app(words, prog_name="paceline", obj=script_args)
    except PacelineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
