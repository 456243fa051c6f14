"""Parse a config's `entrypoint`, and check the trial class that it names."""

import ast
import importlib.util
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from paceline.common import determined
from paceline.common.python_code import parse_source
from paceline.errors import UsageError, did_you_mean
from paceline.job.plan import Program

TRIAL_RUNNER = "paceline.pytorch.entrypoint"

_CLASS = re.compile(r"[a-zA-Z0-9_.]+:[a-zA-Z0-9_]+")
_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_LAUNCHER = re.compile(r"python[\d.]*\s+-m\s+determined\.launch\.(\w+)")
_SHELL_SYNTAX = re.compile(r"[$`|&;<>*?~\n]|^\s*\w+=")


@dataclass(frozen=True)
class Entrypoint:
    program: Program
    per_slot: bool
    """Whether it asks for a rank in each slot, and not one process on each node."""
    notes: list[str] = field(default_factory=list)

    @property
    def trial_class(self) -> str | None:
        return self.program.args[0] if self.program.target == TRIAL_RUNNER else None


def parse_entrypoint(entrypoint: str | list[str]) -> Entrypoint:
    """Parse it, or raise ValueError with the rest of a sentence that starts "entrypoint"."""
    text = shlex.join(entrypoint) if isinstance(entrypoint, list) else entrypoint
    text = text.replace("\\\n", " ").strip()
    if _CLASS.fullmatch(text):
        if ".py:" in text:
            raise ValueError(f"names a module, not a file. Write {text.replace('.py:', ':')}.")
        return Entrypoint(_trial(text), per_slot=True)
    is_shell = isinstance(entrypoint, str) and bool(_SHELL_SYNTAX.search(text))
    launcher = _LAUNCHER.search(text)
    if launcher is None:
        return Entrypoint(_program(text, is_shell), per_slot=False)
    if launcher[1] not in ("torch_distributed", "horovod"):
        raise ValueError(
            f"names the launcher {launcher[1]}, which paceline lacks. Use torch_distributed."
        )
    notes = []
    if launcher[1] == "horovod":
        notes.append("the entrypoint names Horovod's launcher; the trial runs on DDP instead.")
    before, command = text[: launcher.start()], text[launcher.end() :].strip()
    if options := re.match(r"(?!--trial)(-.*?\s|)--\s", command, re.DOTALL):
        command = command[options.end() :].strip()
        if options[1]:
            notes.append(f"the launcher's own options have no effect here: {options[1].strip()}")
    if trial := re.fullmatch(rf"--trial[\s=]+['\"]?({_CLASS.pattern})['\"]?", command):
        if not before:
            return Entrypoint(_trial(trial[1]), True, notes)
        command = f"python -m {TRIAL_RUNNER} {trial[1]}"
    if not command or command.startswith("-"):
        raise ValueError(
            "gives the launcher nothing to run. Add a command, or --trial module:Class."
        )
    return Entrypoint(_program(before + command, is_shell), True, notes)


def _trial(spec: str) -> Program:
    return Program("module", TRIAL_RUNNER, [spec])


def _program(text: str, is_shell: bool) -> Program:
    """A Python command runs inside a forked rank. Anything else runs as a command."""
    if is_shell:
        return Program("command", "sh", ["-c", text])
    try:
        first, *rest = shlex.split(text)
    except ValueError:
        raise ValueError("has a quote that is never closed. Close it.") from None
    if _PYTHON.fullmatch(first):
        argv = rest[1:] if rest[:1] == ["-u"] else rest
        if len(argv) > 1 and argv[0] == "-m":
            return Program("module", argv[1], argv[2:])
        if argv and not argv[0].startswith("-"):
            return Program("script", argv[0], argv[1:])
    return Program("command", first, rest)


def check_trial_class(spec: str, context: Path, where: str) -> None:
    """Check what is certain from the source. The rest is checked when the class is built."""
    module, _, name = spec.partition(":")
    base = context.joinpath(*module.split("."))
    path = next((p for p in (Path(f"{base}.py"), base / "__init__.py") if p.is_file()), None)
    if path is None:
        top = module.partition(".")[0]
        if not top or not importlib.util.find_spec(top):
            guess = did_you_mean(module, (file.stem for file in context.glob("*.py")))
            raise UsageError(
                f"{where}: the entrypoint needs {base}.py, which is not there.{guess} Check the "
                "module's name, and that CONTEXT is the folder with the code."
            )
        return
    tree = parse_source(path)
    if tree is None:
        return
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    trial = next((node for node in reversed(classes) if node.name == name), None)
    if trial is None:
        text = ast.unparse(tree)
        if name not in text.replace(".", " ").replace(",", " ").replace("(", " ").split() and (
            "import *" not in text
        ):
            guess = did_you_mean(name, (node.name for node in classes))
            raise UsageError(f"{where}: {path} has no class {name}.{guess}")
    elif _is_self_contained(trial):
        defined = {node.name for node in trial.body if isinstance(node, ast.FunctionDef)}
        problem = determined.missing_methods(name, defined)
        if problem := problem or determined.evaluation_problem(name, defined):
            raise UsageError(f"{path}:{trial.lineno}: {problem}")


def _is_self_contained(trial: ast.ClassDef) -> bool:
    """Return True if no base class, decorator or assignment could add a method."""
    has_plain_body = all(isinstance(n, ast.FunctionDef | ast.Expr | ast.Pass) for n in trial.body)
    bases = [ast.unparse(base).rpartition(".")[2] for base in trial.bases]
    assigns_method = any(
        isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in determined.EVALUATE_METHODS
        for node in ast.walk(trial)
    )
    is_plain = has_plain_body and not trial.decorator_list and not assigns_method
    return is_plain and bases == ["PyTorchTrial"]
