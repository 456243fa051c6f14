"""Text in a script's state that is not simply saved: secrets, and the names of files."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from paceline.common.redaction import holds_a_credential, looks_secret, mask_all
from paceline.job.plan import OUTPUT_VARIABLE

ENVIRONMENT = "$"
"""Stands in a link for the table of environment variables."""

_SHORTEST_NEW_SECRET = 16
_MOST_FILES = 256
_LIKE_A_PATH = re.compile(r"\w[./]\w")
_CLOCK_SLACK = 1.0  # a file's time comes from a coarser clock


def secrets_in(tables: Iterable[tuple[str, Mapping[str, object]]]) -> dict[str, tuple[str, str]]:
    """Return where a restarted script has each secret, so that a copy is saved as a link."""
    found = {
        value: (name, key)
        for name, table in tables
        for key, value in table.items()
        if type(value) is str and value and looks_secret(key, value)
    }
    masked = zip(os.environ.items(), mask_all(os.environ.values()), strict=True)
    return found | {value: (ENVIRONMENT, key) for (key, value), shown in masked if shown != value}


def is_a_new_secret(name: str, value: object) -> bool:
    """Such as a token that has been refreshed, and unlike a token of a text."""
    return type(value) is str and len(value) >= _SHORTEST_NEW_SECRET and looks_secret(name, value)


def hold_a_secret(texts: Sequence[str]) -> bool:
    joined = "\n".join(texts)
    return holds_a_credential(joined) or mask_all([joined]) != [joined]


class Files:
    """The files that training has written. A resume does not rewind them, and a fork has none."""

    def __init__(self, since: float, is_of_another_run: bool) -> None:
        self._since, self._is_of_another_run = since - _CLOCK_SLACK, is_of_another_run
        self._from_earlier_attempts: set[str] = set()

    def among(self, texts: Sequence[str]) -> dict[str, bool]:
        """Return those that the texts name, each with whether it exists."""
        output, found = os.environ.get(OUTPUT_VARIABLE), {}
        for text in filter(_LIKE_A_PATH.search, texts if len(texts) <= _MOST_FILES else ()):
            if output and text.startswith(output):
                found[text] = False
            with contextlib.suppress(OSError, ValueError):
                is_new = Path(text).stat().st_mtime >= self._since
                if is_new or text in found or text in self._from_earlier_attempts:
                    found[text] = True
        return found

    def are_as_they_were(self, files: Mapping[str, bool]) -> bool:
        """If not, a script with their names would fail on them, or delete another run's."""
        if files and self._is_of_another_run:
            return False
        self._from_earlier_attempts.update(files)
        return all(Path(name).exists() for name, existed in files.items() if existed)
