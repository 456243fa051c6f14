"""Named, immutable, numbered versions of a set of files: the store's datasets, and its models.

The files are written first. A version exists once its record has been created, exclusively, so
writers need no lock. A removed version leaves its record, so its number is never used again.
"""

import contextlib
import dataclasses
import hashlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from paceline.errors import FormatError, InvalidValue, NotFound, did_you_mean
from paceline.job.plan import DataMount, Plan
from paceline.store.checkpoints import FileDigest
from paceline.store.folder import Folder, Format, JsonFile

LATEST = "latest"
_NAME = re.compile(r"[a-z0-9][-a-z0-9_.]{0,99}")
_NUMBER = re.compile(r"v?([0-9]{1,9})")
_VERSION, _FILES, _ALIAS = (Format(f"paceline.{each}") for each in ("version", "files", "alias"))
RECEIPT = ".paceline-data.json"
"""Marks a folder that holds a whole copy of a dataset."""
INCOMPLETE = "INCOMPLETE.paceline"
"""Marks a folder whose copy is not yet whole."""


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    folder: str
    """A folder beside `versions`. It holds `files.json`, and the files themselves under `files`."""
    digest: str
    """What `sha256sum` gives for the output of `sha256sum` on the files, sorted by path."""
    files: int
    size: int
    time: float
    about: dict[str, Any] = field(default_factory=dict)
    is_removed: bool = False

    def __str__(self) -> str:
        return f"{self.name}:{self.number}"


@dataclass(frozen=True)
class _Files:
    files: list[FileDigest]


@dataclass(frozen=True)
class _Alias:
    number: int


def digest_of(checksums: Iterable[tuple[str, str]]) -> str:
    """Return the digest of a set of files, given as (path, checksum) pairs."""
    lines = (f"{checksum}  {path}\n" for path, checksum in sorted(checksums))
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()


def is_reference(text: str) -> bool:
    """Return True if the text has the shape of NAME, NAME:VERSION or NAME:ALIAS."""
    return all(map(_NAME.fullmatch, text.split(":", 1)))


class Catalog:
    def __init__(self, folder: Folder, noun: str, command: str) -> None:
        self.folder, self.noun, self._command = folder, noun, command

    def versions(self, name: str | None = None) -> list[Version]:
        """Return the versions of one name or of all, oldest first."""
        names = [self.checked(name)] if name else filter(_NAME.fullmatch, self.folder.names())
        records = (self._record(each, n).read() for each in names for n in self._numbers(each))
        return [version for version in records if version and not version.is_removed]

    def find(self, reference: str) -> Version:
        name, _, wanted = reference.partition(":")
        if not (versions := {each.number: each for each in self.versions(self.checked(name))}):
            known = {each.name for each in self.versions()}
            raise NotFound(
                f"no {self.noun} is named '{name}' in {self.folder}.{did_you_mean(name, known)} "
                f"`paceline {self._command} ls` lists them."
            )
        labels = {**self.aliases(name), LATEST: max(versions)}
        given = _NUMBER.fullmatch(wanted)
        if (number := int(given[1]) if given else labels.get(wanted or LATEST)) not in versions:
            known_labels = ", ".join([*map(str, list(versions)[-8:]), *labels])
            raise NotFound(f"{name} has no version '{wanted}'. Give one of {known_labels}.")
        return versions[number or 0]

    def number_of(self, reference: str) -> int | None:
        """Return the number that `find` is likely to give, for one request to the store."""
        name, _, wanted = reference.partition(":")
        if given := _NUMBER.fullmatch(wanted):
            return int(given[1])
        if wanted in ("", LATEST):
            return self.next_number(name) - 1
        return stored.number if (stored := self._alias(name, wanted).read()) else None

    def with_digest(self, name: str, digest: str) -> Version | None:
        return next((each for each in self.versions(name)[::-1] if each.digest == digest), None)

    def next_number(self, name: str) -> int:
        return max(self._numbers(self.checked(name)), default=0) + 1

    def content(self, name: str, folder: str) -> Folder:
        if not _NAME.fullmatch(folder):
            raise FormatError(f"a version of {name} in {self.folder} names the folder '{folder}'.")
        return self.folder / name / folder / "files"

    def files(self, version: Version) -> list[FileDigest]:
        listed = self._listing(version.name, version.folder).read()
        if not listed or digest_of((f.path, f.sha256) for f in listed.files) != version.digest:
            raise FormatError(
                f"the list of the files of {version} in {self.folder} is damaged. Use another "
                "version, or store these files again."
            )
        return listed.files

    def list_files(self, name: str, folder: str, files: list[FileDigest]) -> None:
        self._listing(name, folder).write(_Files(files))

    def publish(
        self, name: str, folder: str, files: list[FileDigest], about: dict[str, Any], first: int
    ) -> Version:
        """Publish a complete `content`. Writers that share a folder all get the same version."""
        self.list_files(name, folder, files)
        digest, size = digest_of((f.path, f.sha256) for f in files), sum(f.size for f in files)
        version = Version(name, first, folder, digest, len(files), size, time.time(), about)
        while not (record := self._record(name, version.number)).create(version):
            if (other := record.read()) and other.folder == folder:
                return other
            version = dataclasses.replace(version, number=version.number + 1)
        return version

    def aliases(self, name: str) -> dict[str, int]:
        names = (each.removesuffix(".json") for each in (self.folder / name / "aliases").names())
        found = {alias: self._alias(name, alias).read() for alias in names}
        return {alias: stored.number for alias, stored in found.items() if stored}

    def set_alias(self, version: Version, alias: str) -> None:
        self._alias(version.name, self.checked_alias(alias)).write(_Alias(version.number))

    def drop_alias(self, name: str, alias: str) -> None:
        if alias not in self.aliases(self.checked(name)):
            raise NotFound(f"{name} has no alias '{alias}'. `paceline {self._command} ls` has all.")
        (document := self._alias(name, alias)).folder.delete(document.name)

    def remove(self, reference: str, *, every: bool) -> list[Version]:
        """Remove one version or, with `every`, all versions and what cut-off pushes have left."""
        name, _, wanted = reference.partition(":")
        if wanted or not every or not self._folders(self.checked(name)):
            found = self.find(reference)
            if not wanted:
                raise InvalidValue(f"name the version to remove, as in {found}, or add --all.")
        versions = [found] if wanted else self.versions(name)
        for version in versions:
            self._record(name, version.number).write(
                dataclasses.replace(version, about={}, is_removed=True)
            )
            for alias, number in self.aliases(name).items():
                if number == version.number:
                    self.drop_alias(name, alias)
        for folder in [found.folder] if wanted else self._folders(name):
            self.discard(name, folder)
        return versions

    def discard(self, name: str, folder: str) -> None:
        self.content(name, folder)
        with contextlib.suppress(FileNotFoundError):
            (self.folder / name / folder).remove()

    def checked(self, name: str) -> str:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidValue(
                f"{name!r} cannot name a {self.noun}. Use up to 100 small letters, digits, dots, "
                "dashes and underscores."
            )
        return name

    @staticmethod
    def checked_alias(alias: str) -> str:
        if not _NAME.fullmatch(alias) or _NUMBER.fullmatch(alias) or alias == LATEST:
            raise InvalidValue(
                f"'{alias}' cannot be an alias. Use a word in small letters, such as production, "
                f"that is neither a number nor '{LATEST}'."
            )
        return alias

    def _folders(self, name: str) -> list[str]:
        return [
            each for each in (self.folder / name).names() if each not in ("versions", "aliases")
        ]

    def _numbers(self, name: str) -> list[int]:
        stems = (each.removesuffix(".json") for each in (self.folder / name / "versions").names())
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _record(self, name: str, number: int) -> JsonFile[Version]:
        return JsonFile(self.folder / name / "versions", f"{number:06d}.json", _VERSION, Version)

    def _listing(self, name: str, folder: str) -> JsonFile[_Files]:
        return JsonFile(self.folder / name / folder, "files.json", _FILES, _Files)

    def _alias(self, name: str, alias: str) -> JsonFile[_Alias]:
        return JsonFile(self.folder / name / "aliases", f"{alias}.json", _ALIAS, _Alias)


@dataclass(frozen=True)
class UsedData:
    source: str
    path: str
    digest: str
    files: int
    size: int


class UsedDatasets:
    """Which version of each dataset a run has used."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def record(self, mount: DataMount) -> JsonFile[UsedData]:
        """Return the mount's record. The first pod to create it decides the version for all."""
        name = f"{mount.launch:06d}.{mount.index}.json"
        return JsonFile(self.folder, name, Format("paceline.used-data"), UsedData)

    def of(self, plan: Plan) -> list[UsedData]:
        return list(filter(None, (self.record(mount).read() for mount in plan.data)))

    def up_to(self, launch: int) -> list[UsedData]:
        """Return the datasets used in that launch and the earlier ones."""
        places = (name.split(".")[:2] for name in self.folder.names())
        mounts = (DataMount("", "", int(number), int(index)) for number, index in places)
        used = (self.record(mount).read() for mount in mounts if mount.launch <= launch)
        return list(dict.fromkeys(filter(None, used)))
