"""Signed requests to an S3 server, with retries.

Not s3fs or boto3: a stock PyTorch image has neither, and s3fs starts a thread that does not
survive the forks of the launcher and of loader workers.
"""

import errno
import functools
import http.client
import os
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from paceline.errors import UsageError
from paceline.store.s3_signing import Credentials, signed_headers, target_of

ENDPOINT_VARIABLE, REGION_VARIABLE = "AWS_ENDPOINT_URL", "AWS_REGION"
KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

ANONYMOUS = Credentials("", "")
_RETRY_DELAYS = (0.0, 0.2, 1.0, 2.0, 4.0)
_TIMEOUT_SECONDS = 20.0
_WORTH_RETRYING = (409, 429, 500, 502, 503, 504)
_ERRNOS = {403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}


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
    """From the usual variables or, where botocore is installed, from wherever it finds them."""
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
        """Without its connections, for a loader worker that is spawned."""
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
        """One for each thread of each process, so that a fork never shares its parent's."""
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
    words = ": ".join(said).rstrip(".") or f"status {reply.status}"
    return OSError(number, f"S3 refused ({words})", f"s3://{path}")
