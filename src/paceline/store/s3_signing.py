"""AWS Signature Version 4, for S3. No I/O."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote


@dataclass(frozen=True)
class Credentials:
    key_id: str
    secret: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


def target_of(path: str, query: Mapping[str, str]) -> str:
    """The request's target, in the one spelling that the signature covers."""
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
