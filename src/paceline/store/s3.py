"""The fsspec file system of an `s3://` store."""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fsspec import AbstractFileSystem

from paceline.store.s3_client import S3Client
from paceline.store.s3_signing import Credentials

_PART_BYTES = 16 * 2**20
_MOST_PARTS = 10_000


class S3FileSystem(AbstractFileSystem):  # type: ignore[misc]
    protocol = "s3"
    cachable = False

    def __init__(
        self,
        endpoint: str | None = None,
        region: str | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        super().__init__()
        self.client = S3Client(endpoint, region, credentials)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        entries = list(self._list(path, {"delimiter": "/"}))
        return entries if detail else [entry["name"] for entry in entries]

    def find(self, path: str, detail: bool = False, **_: Any) -> Any:
        entries = {entry["name"]: entry for entry in self.objects(path)}
        return entries if detail else list(entries)

    def objects(self, path: str) -> Iterator[dict[str, Any]]:
        """All below `path`, page by page."""
        return self._list(path, {})

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        try:
            size = self.client.request("HEAD", path).headers["content-length"]
        except PermissionError:
            self.cat_file(path, end=1)  # its refusal comes with a reason
            raise
        return {"name": path, "size": int(size), "type": "file"}

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        span = f"bytes={start or 0}-{'' if end is None else end - 1}"
        reply = self.client.request("GET", path, headers={"range": span} if start or end else {})
        return b"" if reply.status == 416 else reply.body

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: Any) -> None:
        condition = {"if-none-match": "*"} if mode == "create" else {}
        try:
            self.client.request("PUT", path, body=value, headers=condition)
        except FileExistsError:
            # A retry finds its own file, if only the answer to the first try was lost.
            if not value or self.cat_file(path) != value:
                raise

    def put_file(self, lpath: str, rpath: str, **_: Any) -> None:
        size = Path(lpath).stat().st_size
        if size <= _PART_BYTES:
            self.pipe_file(rpath, Path(lpath).read_bytes())
            return
        opened = self.client.request("POST", rpath, {"uploads": ""})
        upload = {"uploadId": _text(ElementTree.fromstring(opened.body), "UploadId")}
        try:
            self._put_parts(Path(lpath), rpath, upload, max(_PART_BYTES, size // _MOST_PARTS + 1))
        except BaseException:
            with contextlib.suppress(OSError):
                self.client.request("DELETE", rpath, upload)
            raise

    def get_file(self, rpath: str, lpath: str, **_: Any) -> None:
        with self.open(rpath, cache_type="none") as source, Path(lpath).open("wb") as target:
            shutil.copyfileobj(source, target, _PART_BYTES)

    def rm_file(self, path: str) -> None:
        self.client.request("DELETE", path)

    def rm(self, path: str, **_: Any) -> None:
        for name in self.find(path):
            self.rm_file(name)

    def _put_parts(self, source: Path, path: str, upload: dict[str, str], part_size: int) -> None:
        parts = ElementTree.Element("CompleteMultipartUpload")
        with source.open("rb") as file:
            for number, data in enumerate(iter(lambda: file.read(part_size), b""), start=1):
                sent = self.client.request("PUT", path, {**upload, "partNumber": str(number)}, data)
                part = ElementTree.SubElement(parts, "Part")
                ElementTree.SubElement(part, "PartNumber").text = str(number)
                ElementTree.SubElement(part, "ETag").text = sent.headers["etag"]
        done = self.client.request("POST", path, upload, ElementTree.tostring(parts))
        if b"<Error>" in done.body:  # this request can fail with status 200
            raise OSError(errno.EIO, "S3 could not join the parts of the upload", f"s3://{path}")

    def _list(self, path: str, query: dict[str, str]) -> Iterator[dict[str, Any]]:
        bucket, _, key = path.rstrip("/").partition("/")
        query = {**query, "list-type": "2", "prefix": f"{key}/" if key else ""}
        while True:
            page = ElementTree.fromstring(self.client.request("GET", bucket, query).body)
            for item in page.iterfind("{*}Contents"):
                if not (name := _text(item, "Key")).endswith("/"):  # a marker of a folder
                    size, etag = int(_text(item, "Size")), _text(item, "ETag").strip('"')
                    yield {"name": f"{bucket}/{name}", "size": size, "type": "file", "etag": etag}
            for item in page.iterfind("{*}CommonPrefixes"):
                name = _text(item, "Prefix").rstrip("/")
                yield {"name": f"{bucket}/{name}", "size": 0, "type": "directory"}
            if _text(page, "IsTruncated") != "true":
                return
            query["continuation-token"] = _text(page, "NextContinuationToken")


def _text(element: ElementTree.Element, tag: str) -> str:
    return element.findtext(f"{{*}}{tag}", "")
