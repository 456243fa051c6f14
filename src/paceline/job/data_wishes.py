"""The values of `--data`, checked."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from paceline.errors import InvalidValue
from paceline.masking import looks_secret
from paceline.plan import DataWish

_WISH = re.compile(r"(?P<source>.+):(?P<path>(?:/(?!/)|\./)[^:]*)")
_SIGNED = re.compile(
    r"[?&][-\w]*(sig|signature|token|key|credential|password|auth)=", re.IGNORECASE
)
_TAKEN = ("/", "/bin", "/dev", "/etc", "/lib", "/opt", "/paceline", "/tmp", "/usr")


def data_wishes(texts: Sequence[str], launch: int) -> list[DataWish]:
    if isinstance(texts, str):
        raise InvalidValue("data is one string. Give a list, such as data=['NAME:/data'].")
    wishes: list[DataWish] = []
    for index, text in enumerate(texts):
        if looks_secret("", text) or _SIGNED.search(text):
            raise InvalidValue(
                "a URL of --data holds a password or a signature, which would be stored with the "
                "run. Store its files by `paceline data push NAME URL`, and give NAME."
            )
        if not (parts := _WISH.fullmatch(text)):
            raise InvalidValue(
                f"--data {text} does not say where the files go. Write SOURCE:/PATH, or "
                "SOURCE:./PATH for a place in the working folder."
            )
        path = os.path.normpath(parts["path"])
        if path in (*_TAKEN, ".") or path.startswith(("..", "/paceline/")):
            raise InvalidValue(f"--data cannot go to {parts['path']}. Give a folder of its own.")
        if other := next((each for each in wishes if _overlap(each.path, path)), None):
            raise InvalidValue(
                f"two --data go to {min(other.path, path)}. Give each its own folder."
            )
        source = parts["source"].removeprefix("file://")
        is_path = "://" not in source and ("/" in source or source.startswith((".", "~")))
        source = str(Path(source).expanduser().absolute()) if is_path else source
        wishes.append(DataWish(source, path, launch, index))
    return wishes


def _overlap(one: str, other: str) -> bool:
    return PurePosixPath(one).is_relative_to(other) or PurePosixPath(other).is_relative_to(one)
