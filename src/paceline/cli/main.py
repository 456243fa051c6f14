"""The entry point. Commands import what they need when they run, so `--help` stays quick."""

import gc
import importlib
import io
import os
import sys

import typer

import paceline
from paceline.cli.parameters import Command, expanded
from paceline.errors import PacelineError, UsageError, store_errors

# In the order of the help: each command's module here, and its function or group there.
_COMMANDS = {
    "run": "lifecycle.run",
    **{
        name: f"reading.{name}"
        for name in ("ls", "describe", "logs", "metrics", "checkpoints", "wait", "download")
    },
    **{name: f"lifecycle.{name}" for name in ("stop", "resume", "fork", "scale", "rm", "shell")},
    "torchrun": "torchrun.torchrun",
    "verify": "verify.verify",
    "check": "files.check",
    "render": "files.render",
    "tensorboard": "servers.tensorboard",
    "ui": "servers.ui",
    "exec": "lifecycle.exec_",
    "e": "determined.experiment",
    "t": "determined.trial",
    "checkpoint": "determined.checkpoint",
    "data": "datasets.app",
    "models": "models.app",
    "serve": "serving.serve",
    "deployment": "serving.app",
    "notebook": "notebooks.app",
    "project": "projects.app",
    "operator": "operator.app",
}
_ALIASES = {"experiment": "e", "trial": "t", "c": "checkpoint"}
_PARSING = {
    "run": {"ignore_unknown_options": True, "allow_extra_args": True},
    "verify": {"ignore_unknown_options": True, "allow_extra_args": True},
    "exec": {"allow_interspersed_args": False},
}


def _app_for(first_arg: str) -> typer.Typer:
    """Build only the command that is asked for, since building all takes longer than most run."""
    app = typer.Typer(
        help="Run a PyTorch training job, and resume it exactly after any crash.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    is_known = first_arg in _COMMANDS or first_arg in _ALIASES
    for name in [first_arg] if is_known else _COMMANDS:
        module, attribute = _COMMANDS[_ALIASES.get(name, name)].split(".")
        command = getattr(importlib.import_module(f"paceline.cli.{module}"), attribute)
        if not isinstance(command, typer.Typer):
            callback = expanded(command) if is_known else _named_only(command)
            app.command(name, context_settings=_PARSING.get(name))(callback)
        elif is_known:
            for each in command.registered_commands:
                each.callback = each.callback and expanded(each.callback)
            app.add_typer(command, name=name)
        else:
            app.add_typer(typer.Typer(help=command.info.help), name=name)
    return app


def _named_only(command: Command) -> Command:
    """Return a stand-in without parameters, for the list of commands in --help."""

    def listed() -> None: ...

    listed.__doc__ = command.__doc__
    return listed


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
    argv, script_args = sys.argv[1:], None
    takes_argv = argv[:1] in (["run"], ["resume"], ["fork"], ["render"], ["shell"], ["verify"])
    if argv[:1] == ["torchrun"]:  # it has torchrun's own parser
        argv, script_args = argv[:1], argv[1:]
    elif takes_argv and "--" in argv:  # the parser would forget where it was
        argv, script_args = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    try:
        with store_errors():
            if argv == ["ls"]:  # typer takes longer to parse that than 1,000 runs take to list
                importlib.import_module("paceline.cli.reading").ls()
            else:
                _app_for(argv[0] if argv else "")(argv, prog_name="paceline", obj=script_args)
    except PacelineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(141)
