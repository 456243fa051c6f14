"""The entry point. Commands import what they need when they run, so `--help` stays quick."""

import gc
import importlib
import io
import os
import sys

import typer

import paceline
from paceline.errors import PacelineError, UsageError, store_errors

# In the order of the help: each command's module here, and its function or group there.
_COMMANDS = {
    "run": "lifecycle.run",
    **{
        name: f"reading.{name}"
        for name in ("ls", "describe", "logs", "metrics", "checkpoints", "wait", "download")
    },
    **{name: f"lifecycle.{name}" for name in ("stop", "resume", "scale", "rm", "shell")},
    "torchrun": "torchrun.torchrun",
    "check": "files.check",
    "render": "files.render",
    "tensorboard": "tensorboard.tensorboard",
    "ui": "ui.ui",
    "exec": "lifecycle.exec_",
    "e": "determined.experiment",
    "t": "determined.trial",
    "checkpoint": "determined.checkpoint",
    "data": "datasets.app",
    "models": "models.app",
    "notebook": "notebooks.app",
    "project": "projects.app",
    "operator": "operator.app",
}
_ALIASES = {"experiment": "e", "trial": "t", "c": "checkpoint"}
_PARSING = {
    "run": {"ignore_unknown_options": True, "allow_extra_args": True},
    "exec": {"allow_interspersed_args": False},
}


def _app_for(first_word: str) -> typer.Typer:
    """With only the command that is asked for, since building all takes longer than most run."""
    app = typer.Typer(
        help="Run a PyTorch training job, and resume it exactly after any crash.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    is_known = first_word in _COMMANDS or first_word in _ALIASES
    for name in [first_word] if is_known else _COMMANDS:
        module, attribute = _COMMANDS[_ALIASES.get(name, name)].split(".")
        command = getattr(importlib.import_module(f"paceline.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command if is_known else typer.Typer(help=command.info.help), name=name)
        else:
            app.command(name, context_settings=_PARSING.get(name))(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"paceline {paceline.__version__}")
        raise typer.Exit


def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    pass


def main() -> None:
    gc.set_threshold(50_000)  # a short command would spend a tenth of its time searching imports
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    words, script_args = sys.argv[1:], None
    takes_words = words[:1] in (["run"], ["resume"], ["render"], ["shell"])
    if words[:1] == ["torchrun"]:  # it has torchrun's own parser
        words, script_args = words[:1], words[1:]
    elif takes_words and "--" in words:  # the parser would forget where it was
        words, script_args = words[: words.index("--")], words[words.index("--") + 1 :]
    try:
        with store_errors():
            if words == ["ls"]:  # typer takes longer to parse that than a thousand runs to list
                importlib.import_module("paceline.cli.reading").ls()
            else:
                _app_for(words[0] if words else "")(words, prog_name="paceline", obj=script_args)
    except PacelineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
