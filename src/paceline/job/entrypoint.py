"""What the `entrypoint` of an experiment config asks each rank to run."""

import re
import shlex
from dataclasses import dataclass, field

from paceline.plan import Program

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
    """Raises ValueError with the rest of a sentence that starts with the key's name."""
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
    """Python commands run inside a warm rank. Anything else runs as a command."""
    if is_shell:
        return Program("command", "sh", ["-c", text])
    try:
        first, *rest = shlex.split(text)
    except ValueError:
        raise ValueError("has a quote that is never closed. Close it.") from None
    if _PYTHON.fullmatch(first):
        words = rest[1:] if rest[:1] == ["-u"] else rest
        if len(words) > 1 and words[0] == "-m":
            return Program("module", words[1], words[2:])
        if words and not words[0].startswith("-"):
            return Program("script", words[0], words[1:])
    return Program("command", first, rest)
