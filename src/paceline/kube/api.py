"""Log in to an API server, send it plain JSON, and explain its refusals."""

import collections
import contextlib
import copy
import email.utils
import functools
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from json import dumps, loads
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from paceline.common.addresses import is_loopback
from paceline.common.records import Json
from paceline.common.redaction import mask
from paceline.errors import ClusterError, InvalidValue, Unreachable, UsageError, did_you_mean

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_VERSIONS = {
    **dict.fromkeys(("Role", "RoleBinding"), "rbac.authorization.k8s.io/v1"),
    **dict.fromkeys(("ClusterRole", "ClusterRoleBinding"), "rbac.authorization.k8s.io/v1"),
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Deployment": "apps/v1",
    "HorizontalPodAutoscaler": "autoscaling/v2",
    "Job": "batch/v1",
    "Lease": "coordination.k8s.io/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "SelfSubjectAccessReview": "authorization.k8s.io/v1",
    "SelfSubjectReview": "authentication.k8s.io/v1",
    "StorageClass": "storage.k8s.io/v1",
}
_CONNECT_SECONDS, _READ_SECONDS = 5.0, 30.0
_THROTTLED_RETRIES = 8
_REMEDIES = {
    r"system:anonymous|^Unauthorized": "Log in again, or renew the kubeconfig, or ask for access",
    r"cannot \w+ resource": "Ask the cluster's admin for that right, or choose a namespace by -n",
    r"exceeded quota": "Free some of the quota, or ask for less",
    r"ephemeral-storage": "Give --disk, within the namespace's limits",
    r"must specify": "The namespace's quota needs --cpu and --memory",
    r"violates PodSecurity": "Give --user 1000, or fix what it names with --pod-patch",
    r"namespaces .* not found": "Check -n, or create that namespace",
    r"serviceaccount .* not found": "Check --service-account",
    r"(maximum|minimum) \w+ usage": "Choose --cpu and --memory within the namespace's limits",
}


@dataclass(frozen=True)
class Login:
    """A kubeconfig context, or a pod's own service account, ready for use."""

    configuration: Any
    """The official client's Configuration, which runs SSO plug-ins and renews their tokens."""
    context: str | None
    namespace: str
    kubeconfig: str | None


class Refused(ClusterError):
    """The API server has rejected a request. `status` is the HTTP status code."""

    def __init__(self, status: int, message: str, action: str) -> None:
        self.status, self.message = status, mask(message)
        super().__init__(f"the cluster refuses to {action}: {self.message}. {remedy_for(message)}.")

    @property
    def is_denied(self) -> bool:
        """Return True if RBAC forbids the request, whatever its content."""
        return self.status == 403 and bool(re.search(r"cannot \w+ resource", self.message))


def remedy_for(refusal: str) -> str:
    """Return advice for one of the API server's error messages."""
    matching = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, refusal))
    return next(matching, "Fix what it names, and try again")


@dataclass
class _Connection:
    """The state that every namespace's copy of a Cluster shares."""

    login: Login
    pool: Any = None
    clock_offset: float = 0.0


class Cluster:
    """A connection to an API server, scoped to one namespace. Objects are plain JSON."""

    def __init__(
        self, context: str | None, namespace: str | None, kubeconfig: str | None = None
    ) -> None:
        self._connection = _Connection(_log_in(context, kubeconfig))
        self._connection.pool = self._new_pool()
        self.namespace: str | None = namespace or self.login.namespace
        self.versions = dict(_VERSIONS)
        """The apiVersion of each kind. A kind that is not listed is in the core group."""
        self.requests: collections.Counter[tuple[str, str]] = collections.Counter()
        """Counts of the requests sent, by HTTP method and resource."""
        self._resources: dict[str, dict[str, Json]] = {}

    @property
    def login(self) -> Login:
        return self._connection.login

    def within(self, namespace: str | None) -> "Cluster":
        """Return the same connection for another namespace, or for all of them with None."""
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def now(self) -> float:
        """Return the time by the server's clock, accurate to a second."""
        return time.time() + self._connection.clock_offset

    def serves(self, kind: str) -> bool:
        return kind in self._served(self.versions.get(kind, "v1"))

    def may(self, verb: str, kind: str) -> bool:
        """Ask whether RBAC allows this, as `kubectl auth can-i` does."""
        version = self.versions.get(kind, "v1")
        asked = {
            "namespace": self.namespace,
            "verb": verb,
            "group": version.rpartition("/")[0],
            "resource": self._served(version)[kind]["name"],
        }
        review = {"kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": asked}}
        return bool(self.create(review)["status"]["allowed"])

    def get(self, kind: str, name: str) -> Json | None:
        with _ignoring_404():
            return self.json("GET", self.path(kind, name), f"show the {kind} {name}")
        return None

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[Json]:
        """List the objects that match a label selector and a field selector."""
        query = {"labelSelector": labels, "fieldSelector": fields}
        items = self.json("GET", self.path(kind), f"list each {kind}", query)["items"]
        return [{"kind": kind, **item} for item in items]

    def create(self, data: Json, *, dry_run: bool = False, strict: bool = True) -> Json:
        kind = data["kind"]
        data = {"apiVersion": self.versions.get(kind, "v1"), **data}
        query = {"fieldValidation": "Strict" if strict else "", "dryRun": "All" if dry_run else ""}
        path = self.path(kind, version=data["apiVersion"])
        return self.json("POST", path, f"create a {kind}", query, data)

    def apply(self, data: Json) -> Json:
        """Create or update an object by server-side apply."""
        kind, name = data["kind"], data["metadata"].get("name")
        if not name:
            return self.create(data)
        query = {"fieldManager": "paceline", "force": "true", "fieldValidation": "Strict"}
        path = self.path(kind, name, data["apiVersion"])
        return self.json("PATCH", path, f"apply the {kind} {name}", query, data, "apply-patch+yaml")

    def patch(self, kind: str, name: str, changes: Json) -> Json:
        path, action = self.path(kind, name), f"change the {kind} {name}"
        return self.json("PATCH", path, action, {}, changes, "merge-patch+json")

    def replace(self, data: Json, subresource: str = "") -> Json:
        """Overwrite an object. Raises Refused (409) if it has changed since it was read."""
        kind, name = data["kind"], data["metadata"]["name"]
        path = f"{self.path(kind, name)}/{subresource}".rstrip("/")
        return self.json("PUT", path, f"change the {kind} {name}", {}, data)

    def watch(
        self, path: str, query: Mapping[str, Any], seconds: int
    ) -> Iterator[tuple[str, Json]]:
        """Yield the type and the object of each event, until the server ends the watch."""
        import urllib3

        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        reply = self._open(
            "GET", path, f"watch {path}", query, None, "json", seconds + _READ_SECONDS
        )
        try:
            rest = b""
            for chunk in reply.stream(2**16):
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(loads, lines):
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise self.error_for(
                            status["code"], dumps(status).encode(), f"watch {path}"
                        )
                    yield event["type"], event["object"]
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self.unreachable(error) from None
        finally:
            reply.close()

    def delete(
        self, kind: str, name: str, grace_seconds: int | None = None, uid: str | None = None
    ) -> None:
        """Delete an object if it exists. `uid` protects a later object of the same name."""
        options: Json = {"propagationPolicy": "Background", "gracePeriodSeconds": grace_seconds}
        options |= {"preconditions": {"uid": uid}} if uid else {}
        with _ignoring_404():
            self.json("DELETE", self.path(kind, name), f"delete the {kind} {name}", {}, options)

    def path(self, kind: str, name: str = "", version: str | None = None) -> str:
        version = version or self.versions.get(kind, "v1")
        if (resource := self._served(version).get(kind)) is None:
            raise Refused(404, f"it serves no {kind} of {version}", f"take a {kind}")
        scope = f"/namespaces/{self.namespace}" if resource["namespaced"] and self.namespace else ""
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
        action: str,
        query: Mapping[str, Any] | None = None,
        body: Json | None = None,
        content: str = "json",
    ) -> bytes:
        """Return the reply's body. `action` completes 'the cluster refuses to ...'."""
        return bytes(self._open(method, path, action, query or {}, body, content, None).data)

    def json(self, method: str, path: str, action: str, *rest: Any) -> Json:
        """Send a `request`, and parse the reply."""
        try:
            data: Json = loads(self.request(method, path, action, *rest))
        except ValueError:  # such as a proxy's login page
            raise self.unreachable("what it sent is not JSON") from None
        return data

    def error_for(self, status: int, body: bytes, action: str) -> ClusterError:
        try:
            message = str(loads(body)["message"]).rstrip(".")
        except (ValueError, KeyError, TypeError):
            message = f"status {status}"
        if status == 429:
            return Unreachable(
                f"the API server {self.login.configuration.host} is too busy ({message}). Try "
                "again later. A job that is running there is not affected."
            )
        if status >= 500 and "webhook" not in message:
            return self.unreachable(message)
        return Refused(status, message, action)

    def unreachable(self, why: object) -> Unreachable:
        return Unreachable(
            f"the API server {self.login.configuration.host} does not answer ({why}). Check the "
            "network or VPN, and the context. A job that is running there is not affected."
        )

    def _open(
        self,
        method: str,
        path: str,
        action: str,
        query: Mapping[str, Any],
        body: Json | None,
        content: str,
        stream_seconds: float | None,
    ) -> Any:
        resource = re.sub(r"^/apis?/(\S+?/)?v\d\w*(/namespaces/[^/]+(?=/))?/?", "", path)
        self.requests[method, resource.partition("/")[0]] += 1
        request = (method, self.url(path, query), body, content, stream_seconds)
        reply = self._send(*request)
        if reply.status == 401:  # a plug-in may give a new token
            self._connection.login = _log_in(self.login.context, self.login.kubeconfig)
            self._connection.pool = self._new_pool()
            reply = self._send(*request)
        with contextlib.suppress(TypeError, ValueError):
            moment = email.utils.parsedate_to_datetime(reply.headers.get("Date"))
            self._connection.clock_offset = moment.timestamp() - time.time()
        if reply.status >= 400:
            raise self.error_for(reply.status, reply.data, action)
        return reply

    def _send(
        self, method: str, url: str, body: Json | None, content: str, stream_seconds: float | None
    ) -> Any:
        import urllib3

        headers = {**self.credentials(), "content-type": f"application/{content}"}
        try:
            return self._connection.pool.request(
                method,
                url,
                body=None if body is None else dumps(body).encode(),
                headers={**headers, "user-agent": "paceline"},
                timeout=urllib3.Timeout(
                    connect=_CONNECT_SECONDS, read=stream_seconds or _READ_SECONDS
                ),
                preload_content=stream_seconds is None,
                retries=_retry_rules(),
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
        """Discover an apiVersion's resources, by kind. An empty answer is not cached."""
        if not self._resources.get(version):
            listed = []
            with _ignoring_404():
                listed = self.json("GET", _root(version), "say what it serves")["resources"]
            self._resources[version] = {r["kind"]: r for r in listed if "/" not in r["name"]}
        return self._resources[version]


def selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


@functools.cache
def _retry_rules() -> Any:
    import urllib3

    class Retry(urllib3.Retry):
        def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
            """A request that got 429 was not carried out, so even a create may be repeated."""
            return status_code == 429

    return Retry(
        total=None,
        connect=0,
        read=1,
        other=0,
        redirect=False,
        status=_THROTTLED_RETRIES,
        backoff_factor=0.1,  # where the server sends no Retry-After
        raise_on_status=False,
    )


def _set_proxy(configuration: Any, proxy: str | None) -> None:
    """Choose the proxy as kubectl does. Each version of the client has rules of its own."""
    import requests.utils
    import urllib3

    host = configuration.host
    if not proxy and not is_loopback(urlsplit(host).hostname or ""):
        proxy = requests.utils.get_environ_proxies(host).get(urlsplit(host).scheme)
    configuration.proxy = configuration.no_proxy = None
    if not proxy:
        return
    url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    configuration.proxy = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
    if url.scheme not in ("http", "https"):
        raise UsageError(
            f"the proxy {configuration.proxy} cannot be used for {host}. Give an HTTP proxy, or "
            "add that host to NO_PROXY."
        )
    if url.username:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}"
        configuration.proxy_headers = urllib3.make_headers(proxy_basic_auth=login)


def _log_in(context: str | None, kubeconfig: str | None) -> Login:
    """Load credentials from `kubeconfig` if it still exists, else as kubectl would."""
    try:
        from kubernetes import client, config
    except ImportError:
        raise UsageError("--on k8s needs the Kubernetes client: pip install kubernetes") from None

    wanted = os.environ.get("KUBECONFIG") or "~/.kube/config"
    configuration = client.Configuration()
    if files := _existing_files(kubeconfig) or _existing_files(wanted):
        return _from_files(files, context, configuration)
    if context is None and _OWN_NAMESPACE.exists():
        config.load_incluster_config(client_configuration=configuration)
        _set_proxy(configuration, None)
        return Login(configuration, None, _OWN_NAMESPACE.read_text().strip(), None)
    raise UsageError(f"there is no kubeconfig at {wanted}. Set KUBECONFIG to your cluster's.")


def _existing_files(paths: str | None) -> str:
    files = (Path(path).expanduser().absolute() for path in (paths or "").split(os.pathsep) if path)
    return os.pathsep.join(str(file) for file in files if file.is_file())


def _from_files(files: str, context: str | None, configuration: Any) -> Login:
    import yaml
    from kubernetes.config import ConfigException, kube_config

    try:
        merged = kube_config.KubeConfigMerger(files)
        names = [each["name"] for each in merged.config["contexts"]]
        chosen = context or merged.config.safe_get("current-context")
        if chosen not in names:
            what = f"no context '{chosen}'" if chosen else "no current context"
            fix = did_you_mean(chosen or "", names) or f" Give --context: {', '.join(names)}."
            raise InvalidValue(f"{files} has {what}.{fix}")
        loader = kube_config.KubeConfigLoader(
            merged.config, chosen, config_base_path=None, config_persister=merged.save_changes
        )
        loader.load_and_set(configuration)
        cluster = merged.config["clusters"].get_with_name(
            loader.current_context["context"]["cluster"]
        )
        _set_proxy(configuration, cluster["cluster"].safe_get("proxy-url"))
    except UsageError:
        raise
    except (ConfigException, yaml.YAMLError, OSError, AttributeError, TypeError, ValueError) as e:
        why = str(e) if isinstance(e, ConfigException | OSError) else "it is not well formed"
        raise UsageError(f"the kubeconfig {files} cannot be used: {why}. Try kubectl.") from None
    namespace = loader.current_context["context"].get("namespace") or "default"
    return Login(configuration, chosen, namespace, files)


def _root(version: str) -> str:
    return f"/apis/{version}" if "/" in version else f"/api/{version}"


@contextlib.contextmanager
def _ignoring_404() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.status != 404:
            raise
