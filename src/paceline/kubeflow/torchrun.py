"""Find torchrun and its flags in a container's command, which may be a shell script."""

import re
from collections.abc import Sequence

_TORCHRUN = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)\b")
_OTHER_LAUNCHERS = re.compile(
    r"\b(accelerate|deepspeed|mpirun|fabric|lightning|tune|torchx|composer)\b"
)
_PYTHON = re.compile(r"(^|[\s/])python[\d.]*\s")


def flag_pattern(name: str) -> str:
    """Return a regex for a flag up to its value. torchrun treats dashes and underscores alike."""
    return rf"--{name.replace('_', '[-_]')}(?:=|\s+)"


class TorchrunCommand:
    def __init__(self, argv: Sequence[str]) -> None:
        self.text = " ".join(argv)
        self.uses_torchrun = bool(_TORCHRUN.search(self.text))

    @property
    def is_plain_python(self) -> bool:
        """Return True if the command runs python with no launcher that could start more ranks."""
        is_launched = self.uses_torchrun or _OTHER_LAUNCHERS.search(self.text)
        return bool(_PYTHON.search(self.text)) and not is_launched and ".sh" not in self.text

    def flag(self, name: str) -> str | None:
        found = re.search(rf"{flag_pattern(name)}(\S+)", self.text)
        return found[1].strip("\"'") if found else None

    def has_switch(self, name: str) -> bool:
        return bool(re.search(rf"--{name}\b", self.text))
