"""An `s3://` store: request signing, a client with retries, and the fsspec file system."""

import contextlib
import errno
import functools
import hashlib
import hmac
import http.client
import os
import re
import shutil
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from xml.etree import ElementTree

from fsspec import AbstractFileSystem

from paceline.errors import UsageError

ENDPOINT_VARIABLE, REGION_VARIABLE = "AWS_ENDPOINT_URL", "AWS_REGION"
KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_RETRY_DELAYS = (0.0, 0.2, 1.0, 2.0, 4.0)
_TIMEOUT_SECONDS = 20.0
_WORTH_RETRYING = (409, 429, 500, 502, 503, 504)
_ERRNOS = {403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}


_PART_BYTES = 16 * 2**20
_MOST_PARTS = 10_000


@dataclass(frozen=True)
class Credentials:
    key_id: str
    secret: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


def target_of(path: str, query: Mapping[str, str]) -> str:
    """Return the request's target, in the canonical spelling that the signature covers."""
    pairs = sorted((quote(key, safe=""), quote(value, safe="")) for key, value in query.items())
    return quote(path) + ("?" + "&".join(map("=".join, pairs)) if pairs else "")


def signed_headers(
    method: str,
    host: str,
    target: str,
    body: bytes,
    credentials: Credentials,
    region: str,
    now: float,
) -> dict[str, str]:
    stamp, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now)), _sha256(body)
    headers = {"host": host, "x-amz-content-sha256": digest, "x-amz-date": stamp}
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    path, _, query = target.partition("?")
    names, listed = ";".join(headers), "".join(f"{k}:{v}\n" for k, v in headers.items())
    request = "\n".join([method, path, query, listed, names, digest])
    scope = [stamp[:8], region, "s3", "aws4_request"]
    key = f"AWS4{credentials.secret}".encode()
    text = "\n".join(["AWS4-HMAC-SHA256", stamp, "/".join(scope), _sha256(request.encode())])
    for part in (*scope, text):
        key = hmac.digest(key, part.encode(), "sha256")
    authorization = (
        f"AWS4-HMAC-SHA256 Credential={credentials.key_id}/{'/'.join(scope)}, "
        f"SignedHeaders={names}, Signature={key.hex()}"
    )
    return {**headers, "authorization": authorization}


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


ANONYMOUS = Credentials("", "")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes


def configured_endpoint() -> str | None:
    return os.environ.get(f"{ENDPOINT_VARIABLE}_S3") or os.environ.get(ENDPOINT_VARIABLE) or None


def configured_region() -> str | None:
    return os.environ.get(REGION_VARIABLE) or os.environ.get("AWS_DEFAULT_REGION") or None


def find_credentials() -> Credentials:
    """Take credentials from the environment variables or else, if installed, from botocore."""
    key_id, secret, token = map(os.environ.get, KEY_VARIABLES)
    if key_id and secret:
        return Credentials(key_id, secret, token)
    if found := _credentials_of_botocore():
        frozen = found.get_frozen_credentials()
        return Credentials(frozen.access_key, frozen.secret_key, frozen.token)
    raise UsageError(
        f"there are no credentials for S3. Set {KEY_VARIABLES[0]} and {KEY_VARIABLES[1]}, or "
        "install botocore to use a profile or a role."
    )


@functools.cache
def _credentials_of_botocore() -> Any:
    try:
        from botocore import exceptions, session
    except ImportError:
        return None
    try:
        return session.Session().get_credentials()
    except exceptions.BotoCoreError as error:
        raise UsageError(f"there are no credentials for S3: {error}") from None


class S3Client:
    def __init__(
        self, endpoint: str | None, region: str | None, credentials: Credentials | None = None
    ) -> None:
        self._credentials = credentials
        self.endpoint = endpoint or configured_endpoint()
        if self.endpoint and not self.endpoint.startswith(("http://", "https://")):
            raise UsageError(f"{ENDPOINT_VARIABLE} must start with http:// or https://. Add that.")
        self.region = region or configured_region() or "us-east-1"
        self._own = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the connections, for a loader worker that is spawned."""
        return S3Client, (self.endpoint, self.region, self._credentials)

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """`path` is the bucket and the key. Raises the OSError that a local file would."""
        credentials, trouble = self._credentials or find_credentials(), ""
        for delay in _RETRY_DELAYS:
            if delay:
                time.sleep(delay)
            try:
                reply = self._send(method, path, query or {}, body, headers or {}, credentials)
            except (OSError, http.client.HTTPException) as error:
                self._own.connections = {}
                trouble = str(error)
                continue
            region = reply.headers.get("x-amz-bucket-region", self.region)
            if reply.status < 300 or reply.status == 416:  # a range past the end
                return reply
            if region == self.region and reply.status not in _WORTH_RETRYING:
                raise _refusal(reply, path)
            self.region, trouble = region, str(_refusal(reply, path).strerror)
        where = self.endpoint or "S3"
        raise ConnectionError(errno.EIO, f"{where} does not answer ({trouble})")

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: bytes,
        headers: Mapping[str, str],
        credentials: Credentials,
    ) -> Reply:
        bucket, _, key = path.partition("/")
        url = urlsplit(self.endpoint or f"https://s3.{self.region}.amazonaws.com")
        host, place = url.netloc, f"{url.path.rstrip('/')}/{path}"
        if self.endpoint is None and "." not in bucket:  # a dot would not fit the certificate
            host, place = f"{bucket}.{host}", f"/{key}"
        target = target_of(place, query)
        signed = signed_headers(method, host, target, body, credentials, self.region, time.time())
        signed = {} if credentials == ANONYMOUS else signed
        connection = self._connection(url.scheme, host)
        connection.request(method, target, body, {**headers, **signed})
        response = connection.getresponse()
        return Reply(
            response.status, {k.lower(): v for k, v in response.getheaders()}, response.read()
        )

    def _connection(self, scheme: str, host: str) -> http.client.HTTPConnection:
        """Return this thread's connection. A fork never shares its parent's."""
        connections = vars(self._own).setdefault("connections", {})
        if (key := (os.getpid(), host)) not in connections:
            connections[key] = _connect(scheme, host)
        connection: http.client.HTTPConnection = connections[key]
        return connection


def _connect(scheme: str, host: str) -> http.client.HTTPConnection:
    if scheme == "http":
        return http.client.HTTPConnection(host, timeout=_TIMEOUT_SECONDS)
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get("https")
    first_hop = urlsplit(proxy).netloc.rpartition("@")[2] if proxy else host
    trust = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or None)
    connection = http.client.HTTPSConnection(first_hop, timeout=_TIMEOUT_SECONDS, context=trust)
    if proxy:
        connection.set_tunnel(host)
    return connection


def _refusal(reply: Reply, path: str) -> OSError:
    said = re.findall(r"<(?:Code|Message)>([^<]*)", reply.body.decode(errors="replace"))
    number = errno.EIO if "NoSuchBucket" in said else _ERRNOS.get(reply.status, errno.EIO)
    reason = ": ".join(said).rstrip(".") or f"status {reply.status}"
    return OSError(number, f"S3 refused ({reason})", f"s3://{path}")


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
        """Yield every object below `path`, page by page."""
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
