"""Requests to the API server, in plain JSON, and its refusals in words that help."""

import contextlib
import email.utils
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from paceline.backends.kubernetes.login import log_in
from paceline.errors import ClusterError, Unreachable
from paceline.masking import mask

Json = dict[str, Any]

_VERSIONS = {
    "Job": "batch/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "SelfSubjectAccessReview": "authorization.k8s.io/v1",
    "StorageClass": "storage.k8s.io/v1",
}
_CONNECT_SECONDS, _READ_SECONDS = 5.0, 30.0
_REMEDIES = {
    r"system:anonymous|^Unauthorized": "Log in again, or renew the kubeconfig",
    r"cannot \w+ resource": "Ask the cluster's admin for that right, or choose a namespace by -n",
    r"exceeded quota": "Free some of the quota, or ask for less",
    r"must specify": "The namespace's quota needs --cpu and --memory",
    r"violates PodSecurity": "Give --user 1000, or mend what it names with --pod-patch",
    r"namespaces .* not found": "Check -n, or create that namespace",
    r"serviceaccount .* not found": "Check --service-account",
    r"(maximum|minimum) \w+ usage": "Choose --cpu and --memory within the namespace's limits",
}


class Refused(ClusterError):
    def __init__(self, status: int, message: str, doing: str) -> None:
        self.status, self.message = status, mask(message)
        super().__init__(f"the cluster refuses to {doing}: {self.message}. {remedy_for(message)}.")

    @property
    def is_denied(self) -> bool:
        """For want of a right, and not because of what was sent."""
        return self.status == 403 and bool(re.search(r"cannot \w+ resource", self.message))


def remedy_for(refusal: str) -> str:
    fitting = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, refusal))
    return next(fitting, "Mend what it names, and try again")


class Cluster:
    def __init__(
        self, context: str | None, namespace: str | None, kubeconfig: str | None = None
    ) -> None:
        self.login = log_in(context, kubeconfig)
        self.namespace = namespace or self.login.namespace
        self._resources: dict[str, dict[str, Json]] = {}
        self._clock_offset = 0.0
        self._pool = self._new_pool()

    def now(self) -> float:
        """By the server's clock, to the second."""
        return time.time() + self._clock_offset

    def serves(self, kind: str) -> bool:
        return kind in self._served(_VERSIONS.get(kind, "v1"))

    def may(self, verb: str, kind: str) -> bool:
        version = _VERSIONS.get(kind, "v1")
        asked = {
            "namespace": self.namespace,
            "verb": verb,
            "group": version.rpartition("/")[0],
            "resource": self._served(version)[kind]["name"],
        }
        review = {"kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": asked}}
        return bool(self.create(review)["status"]["allowed"])

    def get(self, kind: str, name: str) -> Json | None:
        with _unless_absent():
            return self._json("GET", self.path(kind, name), f"show the {kind} {name}")
        return None

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[Json]:
        query = {"labelSelector": labels, "fieldSelector": fields}
        items = self._json("GET", self.path(kind), f"list each {kind}", query)["items"]
        return [{"kind": kind, **item} for item in items]

    def create(self, data: Json, *, dry_run: bool = False) -> Json:
        kind = data["kind"]
        data = {"apiVersion": _VERSIONS.get(kind, "v1"), **data}
        query = {"fieldValidation": "Strict", "dryRun": "All" if dry_run else ""}
        path = self.path(kind, version=data["apiVersion"])
        return self._json("POST", path, f"create a {kind}", query, data)

    def apply(self, data: Json) -> Json:
        """Create it, or bring it up to date."""
        kind, name = data["kind"], data["metadata"].get("name")
        if not name:
            return self.create(data)
        query = {"fieldManager": "paceline", "force": "true", "fieldValidation": "Strict"}
        path = self.path(kind, name, data["apiVersion"])
        return self._json(
            "PATCH", path, f"apply the {kind} {name}", query, data, "apply-patch+yaml"
        )

    def patch(self, kind: str, name: str, changes: Json) -> Json:
        path, doing = self.path(kind, name), f"change the {kind} {name}"
        return self._json("PATCH", path, doing, {}, changes, "merge-patch+json")

    def delete(self, kind: str, name: str, grace_seconds: int | None = None) -> None:
        options = {"propagationPolicy": "Background", "gracePeriodSeconds": grace_seconds}
        with _unless_absent():
            self._json("DELETE", self.path(kind, name), f"delete the {kind} {name}", {}, options)

    def path(self, kind: str, name: str = "", version: str | None = None) -> str:
        version = version or _VERSIONS.get(kind, "v1")
        if (resource := self._served(version).get(kind)) is None:
            raise Refused(404, f"it serves no {kind} of {version}", f"take a {kind}")
        scope = f"/namespaces/{self.namespace}" if resource["namespaced"] else ""
        return f"{_root(version)}{scope}/{resource['name']}/{quote(name, safe='')}".rstrip("/")

    def url(self, path: str, query: Mapping[str, Any]) -> str:
        given = urlencode({key: value for key, value in query.items() if value}, doseq=True)
        return f"{self.login.configuration.host.rstrip('/')}{path}?{given}"

    def credentials(self) -> dict[str, str]:
        settings = self.login.configuration.auth_settings().values()
        return {each["key"]: each["value"] for each in settings if each["value"]}

    def request(
        self,
        method: str,
        path: str,
        doing: str,
        query: Mapping[str, Any] | None = None,
        body: Json | None = None,
        content: str = "json",
    ) -> bytes:
        """`doing` finishes the sentence 'the cluster refuses to ...'."""
        reply = self._send(method, self.url(path, query or {}), body, content)
        if reply.status == 401:  # a plug-in may give a new token
            self.login = log_in(self.login.context, self.login.kubeconfig)
            self._pool = self._new_pool()
            reply = self._send(method, self.url(path, query or {}), body, content)
        with contextlib.suppress(TypeError, ValueError):
            moment = email.utils.parsedate_to_datetime(reply.headers.get("Date"))
            self._clock_offset = moment.timestamp() - time.time()
        if reply.status >= 400:
            raise self.error_for(reply.status, reply.data, doing)
        return bytes(reply.data)

    def error_for(self, status: int, body: bytes, doing: str) -> ClusterError:
        try:
            message = str(json.loads(body)["message"]).rstrip(".")
        except (ValueError, KeyError, TypeError):
            message = f"status {status}"
        if status == 429 or (status >= 500 and "webhook" not in message):
            return self.unreachable(message)
        return Refused(status, message, doing)

    def unreachable(self, why: object) -> Unreachable:
        return Unreachable(
            f"the API server {self.login.configuration.host} does not answer ({why}). Check the "
            "network or VPN, and the context. A job that is running there is not affected."
        )

    def _json(self, method: str, path: str, doing: str, *rest: Any) -> Json:
        try:
            data: Json = json.loads(self.request(method, path, doing, *rest))
        except ValueError:  # such as a proxy's login page
            raise self.unreachable("what it sent is not JSON") from None
        return data

    def _send(self, method: str, url: str, body: Json | None, content: str) -> Any:
        import urllib3

        headers = {**self.credentials(), "content-type": f"application/{content}"}
        try:
            return self._pool.request(
                method,
                url,
                body=None if body is None else json.dumps(body).encode(),
                headers={**headers, "user-agent": "paceline"},
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=_READ_SECONDS),
                retries=urllib3.Retry(connect=0, read=1, other=0, redirect=False),
            )
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            timed_out = type(cause).__name__.endswith("TimeoutError")
            why = "timed out" if timed_out else str(cause).rpartition(": ")[2]
            raise self.unreachable(why) from None

    def _new_pool(self) -> Any:
        from kubernetes.client.rest import RESTClientObject

        self.login.configuration.connection_pool_maxsize = 16
        return RESTClientObject(self.login.configuration).pool_manager

    def _served(self, version: str) -> dict[str, Json]:
        if version not in self._resources:
            listed = []
            with _unless_absent():
                listed = self._json("GET", _root(version), "say what it serves")["resources"]
            self._resources[version] = {r["kind"]: r for r in listed if "/" not in r["name"]}
        return self._resources[version]


def selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _root(version: str) -> str:
    return f"/apis/{version}" if "/" in version else f"/api/{version}"


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.status != 404:
            raise
