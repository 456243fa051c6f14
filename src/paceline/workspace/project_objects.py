"""The objects of a project. No I/O with a cluster."""

import base64
import json
import re
from dataclasses import dataclass
from pathlib import Path

from paceline.common.records import Json
from paceline.common.yaml_file import read_bytes
from paceline.errors import InvalidValue
from paceline.kubeflow.quantity import parse_quantity
from paceline.workspace.roles import NOTEBOOK_ACCOUNT, binding, role_objects

PROJECT_LABEL, WORKSPACE_LABEL = "paceline/project", "paceline/workspace"
SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
QUOTA, PULL_SECRET = "paceline", "paceline-pull"
QUOTA_KEYS = {
    "cpu": "requests.cpu",
    "memory": "requests.memory",
    "gpus": "requests.nvidia.com/gpu",
    "storage": "requests.storage",
}
_LEVELS = ("baseline", "restricted", "privileged")
_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,59}[a-z0-9])?")


@dataclass(frozen=True)
class Project:
    """What is None stays as it is, or gets its default."""

    name: str
    workspace: str | None = None
    quota: dict[str, str] | None = None
    pod_security: str | None = None
    registry_login: Path | None = None

    def namespace(self, before: Json | None) -> Json:
        if self.pod_security not in (None, *_LEVELS):
            raise InvalidValue(
                f"--pod-security is '{self.pod_security}'. Give {', '.join(_LEVELS)}."
            )
        old = before["metadata"]["labels"] if before else {}
        labels = {
            PROJECT_LABEL: self.name,
            WORKSPACE_LABEL: checked_label(self.workspace or old.get(WORKSPACE_LABEL, "default")),
            SECURITY_LABEL: self.pod_security or old.get(SECURITY_LABEL, _LEVELS[0]),
        }
        metadata = {"name": namespace_of(self.name), "labels": labels}
        return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}

    def contents(self, quota_before: Json | None, has_pull_secret: bool) -> list[Json]:
        hard = quota_before["spec"].get("hard", {}) if quota_before else {}
        for name, amount in (self.quota or {}).items():
            if (parsed := parse_quantity(amount)) is None or parsed < 0:
                raise InvalidValue(f"--{name} is '{amount}'. Give a quantity such as 8 or 64Gi.")
            hard[QUOTA_KEYS[name]] = amount
        hard = {"services.loadbalancers": "0", "services.nodeports": "0", **hard}
        # A quota refuses pods that ask for nothing.
        default = {"type": "Container", "defaultRequest": {"cpu": "100m", "memory": "128Mi"}}
        secret = [_pull_secret(self.registry_login)] if self.registry_login else []
        pulling = {"imagePullSecrets": [{"name": PULL_SECRET}]} if secret or has_pull_secret else {}
        subject = {"kind": "ServiceAccount", "name": NOTEBOOK_ACCOUNT}
        return [
            _core("ResourceQuota", QUOTA, spec={"hard": hard}),
            _core("LimitRange", QUOTA, spec={"limits": [default]}),
            *secret,
            *(_core("ServiceAccount", name, **pulling) for name in ("default", NOTEBOOK_ACCOUNT)),
            *role_objects(),
            binding(NOTEBOOK_ACCOUNT, "editor", [subject], {}),
        ]


def namespace_of(project: str) -> str:
    return f"p-{checked_label(project)}"


def checked_label(name: str) -> str:
    if not _LABEL.fullmatch(name):
        raise InvalidValue(f"'{name}' is no name here. Use small letters, digits and dashes.")
    return name


def _core(kind: str, name: str, **fields: object) -> Json:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def _pull_secret(path: Path) -> Json:
    try:
        logins = json.loads(read_bytes(path))["auths"]
        usable = {
            host: each for host, each in logins.items() if each.get("auth") or each.get("password")
        }
    except json.JSONDecodeError as error:
        raise InvalidValue(
            f"{path}:{error.lineno}: this is not JSON: {error.msg}. Mend it."
        ) from None
    except (KeyError, TypeError, AttributeError, RecursionError):
        usable = {}
    if not usable:
        raise InvalidValue(
            f"{path} holds no registry's password under `auths`. `docker --config DIR login HOST` "
            "writes such a DIR/config.json, where no credential helper is set up."
        )
    encoded = base64.b64encode(json.dumps({"auths": usable}).encode()).decode()
    data = {".dockerconfigjson": encoded}
    return _core("Secret", PULL_SECRET, type="kubernetes.io/dockerconfigjson", data=data)
