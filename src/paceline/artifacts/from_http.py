"""One file on a web server. `#sha256=...` at the end of its URL is its checksum, as for pip."""

import base64
import contextlib
import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from paceline.artifacts.source import BLOCK_BYTES, Entry, Source, hash_of
from paceline.errors import InvalidValue, NotFound, SourceChanged

_TIMEOUT_SECONDS = 30.0
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class HttpSource(Source):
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
        with opened(self._url, self.label, {"Range": "bytes=0-"}, self._login) as reply:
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
        return read_url(self._url, self.label, span, self._unchanged, self._login)

    def has_checksum(self, entry: Entry) -> bool:
        return self._sha256 is not None

    def is_right(self, entry: Entry, copy: Path) -> bool:
        return self._sha256 is None or hash_of(copy, "sha256") == self._sha256


def read_url(
    url: str,
    label: str,
    span: tuple[int, int] | None,
    headers: Mapping[str, str],
    login: Mapping[str, str],
) -> Iterator[bytes]:
    wish = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
    with opened(url, label, {**headers, **wish}, login) as reply:
        skip, left = (0, float("inf")) if span is None else (span[0], span[1] - span[0])
        skip = 0 if reply.status == 206 else skip  # a server may send the whole file instead
        while left > 0 and (block := reply.read(BLOCK_BYTES)):
            block, skip = block[skip:], max(skip - len(block), 0)
            yield block if len(block) <= left else block[: int(left)]
            left -= len(block)
        if left > 0 and reply.length:
            raise ConnectionError("the connection was closed early")


@contextlib.contextmanager
def opened(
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
