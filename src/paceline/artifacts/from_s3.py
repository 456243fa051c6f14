"""An object of a bucket, or all below a prefix. Copies are checked against ETags."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paceline.artifacts.source import Entry, Source, hash_of
from paceline.errors import SourceChanged, UsageError
from paceline.store.s3 import ANONYMOUS, S3FileSystem, find_credentials

_OF_MD5 = re.compile(r"([0-9a-f]{32})(?:-([0-9]+))?")


class S3Source(Source):
    def __init__(self, uri: str) -> None:
        self.label = uri.rstrip("/")
        self._top = self.label.removeprefix("s3://")
        try:
            find_credentials()
            self._fs = S3FileSystem()
        except UsageError:  # the bucket may be public
            self._fs = S3FileSystem(credentials=ANONYMOUS)

    def _list(self) -> Iterator[Entry]:
        is_prefix = False
        try:
            for item in self._fs.objects(self._top):
                is_prefix = True
                yield Entry(item["name"][len(self._top) + 1 :], item["size"], item["etag"])
        except PermissionError as refusal:  # one object may be readable where listing is not
            if not (single := self._as_one_object()):
                raise refusal from None
            yield single
            return
        if not is_prefix and (single := self._as_one_object()):
            yield single

    def read(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        headers = {"if-match": f'"{entry.tag}"'} if entry.tag else {}
        if end and (start, end) != (0, entry.size):
            headers["range"] = f"bytes={start}-{end - 1}"
        try:
            yield self._fs.client.request("GET", self._key(entry), headers=headers).body
        except (FileExistsError, FileNotFoundError):
            raise SourceChanged(f"{self.label}/{entry.path}") from None

    def has_checksum(self, entry: Entry) -> bool:
        return bool(_OF_MD5.fullmatch(entry.tag))

    def is_right(self, entry: Entry, copy: Path) -> bool:
        if not (etag := _OF_MD5.fullmatch(entry.tag)):
            return True
        if etag[2] is None:
            return hash_of(copy, "md5") == entry.tag or self._is_encrypted(entry)
        count, size, first = int(etag[2]), entry.size or 0, self._part_size(entry, 1)
        if first is None or (first == size and count > 1):  # the server does not tell
            return True
        if _of_parts(copy, [first] * (count - 1) + [size - first * (count - 1)]) == etag[1]:
            return True
        sizes = [self._part_size(entry, number) or 0 for number in range(1, count + 1)]
        return self._is_encrypted(entry) or _of_parts(copy, sizes) == etag[1]

    def _as_one_object(self) -> Entry | None:
        folder, _, name = self._top.rpartition("/")
        try:
            headers = self._fs.client.request("HEAD", self._top).headers if folder else None
        except (FileNotFoundError, PermissionError):
            return None
        if headers is None:
            return None
        self._top = folder
        return Entry(name, int(headers["content-length"]), headers.get("etag", "").strip('"'))

    def _part_size(self, entry: Entry, number: int) -> int | None:
        try:
            reply = self._fs.client.request("HEAD", self._key(entry), {"partNumber": str(number)})
        except ConnectionError:
            raise
        except OSError:
            return None
        return int(reply.headers["content-length"])

    def _is_encrypted(self, entry: Entry) -> bool:
        """In a way that makes the ETag no checksum of the content."""
        headers = self._fs.client.request("HEAD", self._key(entry)).headers
        return "kms" in headers.get("x-amz-server-side-encryption", "")

    def _key(self, entry: Entry) -> str:
        return f"{self._top}/{entry.path}"


def _of_parts(copy: Path, sizes: list[int]) -> str:
    starts = itertools.accumulate(sizes, initial=0)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        parts = pool.map(lambda at, size: hash_of(copy, "md5", at, max(size, 0)), starts, sizes)
        return hashlib.md5(bytes.fromhex("".join(parts)), usedforsecurity=False).hexdigest()
