"""Sources on the network: an S3 bucket, a web server and Hugging Face."""

import base64
import contextlib
import hashlib
import http.client
import itertools
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from paceline.artifacts.sources import BLOCK_BYTES, Entry, FileSource, hash_of
from paceline.errors import InvalidValue, NotFound, SourceChanged, UsageError
from paceline.store.s3 import ANONYMOUS, S3FileSystem, find_credentials

_MD5_ETAG = re.compile(r"([0-9a-f]{32})(?:-([0-9]+))?")
_TIMEOUT_SECONDS = 30.0
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_HUB_URI = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model)s/)?(?P<repository>[-\w.]+/[-\w.]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.+))?"
)


class S3Source(FileSource):
    """An object of a bucket, or all below a prefix. Copies are checked against ETags."""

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
        return bool(_MD5_ETAG.fullmatch(entry.tag))

    def matches_checksum(self, entry: Entry, copy: Path) -> bool:
        if not (etag := _MD5_ETAG.fullmatch(entry.tag)):
            return True
        if etag[2] is None:
            return hash_of(copy, "md5") == entry.tag or self._is_encrypted(entry)
        count, size, first = int(etag[2]), entry.size or 0, self._part_size(entry, 1)
        if first is None or (first == size and count > 1):  # the server does not tell
            return True
        if _multipart_md5(copy, [first] * (count - 1) + [size - first * (count - 1)]) == etag[1]:
            return True
        sizes = [self._part_size(entry, number) or 0 for number in range(1, count + 1)]
        return self._is_encrypted(entry) or _multipart_md5(copy, sizes) == etag[1]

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
        """Return True if KMS encrypts the object, which makes its ETag no checksum."""
        headers = self._fs.client.request("HEAD", self._key(entry)).headers
        return "kms" in headers.get("x-amz-server-side-encryption", "")

    def _key(self, entry: Entry) -> str:
        return f"{self._top}/{entry.path}"


def _multipart_md5(copy: Path, sizes: list[int]) -> str:
    starts = itertools.accumulate(sizes, initial=0)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        parts = pool.map(lambda at, size: hash_of(copy, "md5", at, max(size, 0)), starts, sizes)
        return hashlib.md5(bytes.fromhex("".join(parts)), usedforsecurity=False).hexdigest()


class HttpSource(FileSource):
    """One file on a web server. `#sha256=...` at the end of its URL is its checksum, as for pip."""

    def __init__(self, uri: str) -> None:
        parts = urlsplit(uri)
        login, _, host = parts.netloc.rpartition("@")
        self.label = f"{parts.scheme}://{host}{parts.path}"
        self._url = quote(f"{self.label}?{parts.query}".rstrip("?"), safe="%/:?&=+,;@[]~!$'()*")
        self._name = unquote(parts.path).rpartition("/")[2]
        basic = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        self._login = {"Authorization": basic} if login else {}
        checksum = re.fullmatch(r"sha256=([0-9a-f]{64})", parts.fragment.lower())
        self._sha256 = checksum[1] if checksum else None
        self._unchanged: dict[str, str] = {}
        if parts.fragment and not checksum:
            raise InvalidValue(f"{self.label} ends in no checksum. Write #sha256= and 64 digits.")
        if not self._name:
            raise InvalidValue(f"{self.label} names no file. Over HTTP, give the URL of one file.")

    def _list(self) -> Iterator[Entry]:
        # Not HEAD, which a signed URL refuses.
        with _opened(self._url, self.label, {"Range": "bytes=0-"}, self._login) as reply:
            headers, self.has_ranges = reply.headers, reply.status == 206
        told = headers.get("Content-Range", "").rpartition("/")[2] or headers["Content-Length"]
        size = int(told) if told and told.isdecimal() else None
        self.has_ranges &= size is not None
        etag, changed = headers.get("ETag", ""), headers.get("Last-Modified", "")
        if etag.startswith('"'):
            self._unchanged = {"If-Match": etag}
        elif changed:
            self._unchanged = {"If-Unmodified-Since": changed}
        yield Entry(self._name, size, self._sha256 or f"{size}:{etag or changed}")

    def read(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        span = (start, end) if end else None
        return _read_url(self._url, self.label, span, self._unchanged, self._login)

    def has_checksum(self, entry: Entry) -> bool:
        return self._sha256 is not None

    def matches_checksum(self, entry: Entry, copy: Path) -> bool:
        return self._sha256 is None or hash_of(copy, "sha256") == self._sha256


def _read_url(
    url: str,
    label: str,
    span: tuple[int, int] | None,
    headers: Mapping[str, str],
    login: Mapping[str, str],
) -> Iterator[bytes]:
    wanted = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
    with _opened(url, label, {**headers, **wanted}, login) as reply:
        skip, left = (0, float("inf")) if span is None else (span[0], span[1] - span[0])
        skip = 0 if reply.status == 206 else skip  # a server may send the whole file instead
        while left > 0 and (block := reply.read(BLOCK_BYTES)):
            block, skip = block[skip:], max(skip - len(block), 0)
            yield block if len(block) <= left else block[: int(left)]
            left -= len(block)
        if left > 0 and reply.length:
            raise ConnectionError("the connection was closed early")


@contextlib.contextmanager
def _opened(
    url: str, label: str, headers: Mapping[str, str], login: Mapping[str, str]
) -> Iterator[Any]:
    request = urllib.request.Request(url, headers={"User-Agent": "paceline", **headers})
    for name, value in login.items():  # a redirect may lead to another host
        request.add_unredirected_header(name, value)
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
            yield reply
    except urllib.error.HTTPError as error:
        said = f"{label} answers {error.code} {error.reason}"
        if error.code == 412:
            raise SourceChanged(label) from None
        if error.code in _WORTH_RETRYING:
            raise ConnectionError(said) from None
        fix = "your right to read it" if error.code in (401, 403) else "the URL"
        raise NotFound(f"{said}. Check {fix}.") from None
    except http.client.InvalidURL:
        raise InvalidValue(f"{label} is no valid URL. Check its host and port.") from None
    except (OSError, http.client.HTTPException) as error:
        why = getattr(error, "reason", None) or error
        raise ConnectionError(f"{label} does not answer ({why})") from None


class HubSource(FileSource):
    """Files of a repository on Hugging Face: `hf://datasets/OWNER/NAME[@REVISION][/PATH]`.

    Their client lists the files and knows the user's token and endpoint. The bytes come by HTTP, so
    that they resume like any others.
    """

    def __init__(self, uri: str) -> None:
        self.label = uri.rstrip("/")
        if not (parts := _HUB_URI.fullmatch(self.label)):
            raise InvalidValue(f"{uri} names no repository. Write hf://datasets/OWNER/NAME/PATH.")
        try:
            import huggingface_hub
        except ImportError:
            raise UsageError("hf:// needs its client: pip install huggingface_hub") from None
        self._hub, self._top = huggingface_hub, parts["path"] or ""
        self._repository, self._kind = parts["repository"], parts["kind"] or "model"
        self._revision = unquote(parts["revision"] or "main")

    def _list(self) -> Iterator[Entry]:
        from huggingface_hub.errors import HfHubHTTPError

        api, where = self._hub.HfApi(), {"repo_type": self._kind}
        try:
            commit = api.repo_info(self._repository, revision=self._revision, **where).sha  # type: ignore[arg-type]
            self._revision = commit or self._revision  # a branch may move meanwhile
            tree = api.list_repo_tree(
                self._repository,
                recursive=True,
                revision=self._revision,
                **where,  # type: ignore[arg-type]
            )
            files = {each.path: each for each in tree if isinstance(each, self._hub.RepoFile)}
        except HfHubHTTPError as error:
            raise NotFound(
                f"Hugging Face answers {error.response.status_code} for {self.label}. Check its "
                "name, that a dataset's starts with hf://datasets/, and HF_TOKEN."
            ) from None
        except Exception as error:  # whatever the client's own HTTP library raises
            raise ConnectionError(f"Hugging Face does not answer ({error})") from None
        if self._top in files:
            files, self._top = {self._top: files[self._top]}, self._top.rpartition("/")[0]
        prefix = f"{self._top}/".lstrip("/")
        for path, file in files.items():
            if path.startswith(prefix):
                tag = file.lfs.sha256 if file.lfs else file.blob_id
                yield Entry(path.removeprefix(prefix), file.size, tag)

    def read(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        path = f"{self._top}/{entry.path}".lstrip("/")
        url = self._hub.hf_hub_url(
            self._repository, path, repo_type=self._kind, revision=self._revision
        )
        token = self._hub.get_token()
        login = {"Authorization": f"Bearer {token}"} if token else {}
        span = (start, end) if end and (start, end) != (0, entry.size) else None
        return _read_url(url, f"{self.label} ({entry.path})", span, {}, login)

    def matches_checksum(self, entry: Entry, copy: Path) -> bool:
        if len(entry.tag) == 64:
            return hash_of(copy, "sha256") == entry.tag
        return hash_of(copy, "sha1", prefix=b"blob %d\0" % (entry.size or 0)) == entry.tag
