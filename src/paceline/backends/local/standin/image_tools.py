"""Make a command's references to its image's Python mean the pod's own."""

import re
from collections.abc import Callable

WORD_BREAK = "\x1f"
"""Joins a command's words. Patterns take it for a space, so they see a flag with its value."""

_NAME = r"(?P<tool>python|pip|torchrun|accelerate|deepspeed|conda|apt-get)(?:3(?:\.[0-9]+)?)?"
_COMMAND_START = (
    rf"(?P<before>(?:^|[;&|(\n]|-l?c{WORD_BREAK}|\b(?:exec|time|env|nohup|sudo|then|else|do)\s"
    r"|\s--\s)\s*(?:\w+=\S*\s+)*)"
)
_TOOL = re.compile(rf"{_COMMAND_START}(?P<path>(?:(?P<home>/[\w./-]*?)/?bin/)?{_NAME})(?=$|[\s;])")
_ACTIVATION = re.compile(
    rf"{_COMMAND_START}(?:source|\.) +"
    r"(?P<path>(?P<home>\S*?)/?(?:conda\.sh|(?:bin/)?activate))(?=$|[\s;])"
)


def with_our_python(text: str, is_mounted: Callable[[str], bool]) -> tuple[str, dict[str, str]]:
    """The text, and what became of each reference. The job's own environments are left alone."""
    replaced = {}

    def is_the_jobs_own(found: re.Match[str]) -> bool:
        made_here = rf"(venv|virtualenv)\s[^;&|\n]*{re.escape(found['home'] or '/')}(?![\w-])"
        return bool(found["home"] and (is_mounted(found["path"]) or re.search(made_here, text)))

    def tool(found: re.Match[str]) -> str:
        if is_the_jobs_own(found) or not re.search(
            "[/.]", found["path"]
        ):  # python3 is ours already
            return found[0]
        replaced[found["path"]] = f"this environment's {found['tool']}"
        return found["before"] + found["tool"]

    def activation(found: re.Match[str]) -> str:
        if is_the_jobs_own(found):
            return found[0]
        replaced[f"source {found['path']}"] = "skipped"
        return found["before"] + "true"

    return _ACTIVATION.sub(activation, _TOOL.sub(tool, text)), replaced
