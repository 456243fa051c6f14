"""A zip of the user's code for each launch that has changed it: the record of what was run."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from paceline.job.plan import SHELL_SUFFIXES
from paceline.store.folder import Folder

_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".jsonnet")


def is_code(name: str) -> bool:
    """Return True for programs and their settings. Other files may be data, or a run's output."""
    is_json_config = name.endswith(".json") and "config" in name
    return is_json_config or name.endswith((".py", *SHELL_SUFFIXES, *_SETTINGS))


def pack(files: Mapping[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(
        buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, path in files.items():
            # Another process may remove a file meanwhile, and zip has no way to spell some names.
            with contextlib.suppress(FileNotFoundError, UnicodeEncodeError):
                archive.write(path, name)
    return buffer.getvalue()


def save(code: Folder, launch: int, archive: bytes) -> None:
    code.write(f"{launch:06d}.zip", archive)


def code_archive(code: Folder, launch: int = 999_999) -> zipfile.ZipFile | None:
    """Open the archive in force at a launch, by default the last. None if absent or damaged."""
    with contextlib.suppress(IndexError, zipfile.BadZipFile):
        name = [name for name in code.names() if name <= f"{launch:06d}.zip"][-1]
        content = Path(code.path, name) if code.is_local else io.BytesIO(code.read(name) or b"")
        return zipfile.ZipFile(content)
    return None


def changes(archive: zipfile.ZipFile, present: Mapping[str, Path], any_new: bool) -> list[str]:
    """Return the files that differ. New ones count if they are code, or with `any_new`."""
    saved = {entry.filename: entry.CRC for entry in archive.infolist()}
    changed = [
        name
        for name, checksum in saved.items()
        if name not in present or zlib.crc32(present[name].read_bytes()) != checksum
    ]
    return sorted(changed + [n for n in present if n not in saved and (any_new or is_code(n))])
