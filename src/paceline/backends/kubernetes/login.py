"""Who we are to a cluster: the user's kubeconfig, or else the account of the pod that we are in."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import InvalidValue, UsageError, did_you_mean

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Login:
    configuration: Any
    """The official client's. It runs SSO plug-ins, and renews their tokens."""
    context: str | None
    namespace: str
    kubeconfig: str | None


def log_in(context: str | None, remembered: str | None = None) -> Login:
    """`remembered` is the kubeconfig that a run was sent with. It is used while it is there."""
    try:
        from kubernetes import client, config
    except ImportError:
        raise UsageError("--on k8s needs the Kubernetes client: pip install kubernetes") from None

    wanted = os.environ.get("KUBECONFIG") or "~/.kube/config"
    configuration, files = client.Configuration(), _existing(remembered) or _existing(wanted)
    if files:
        return _from_files(files, context, configuration)
    if context is None and _OWN_NAMESPACE.exists():
        config.load_incluster_config(client_configuration=configuration)
        return Login(configuration, None, _OWN_NAMESPACE.read_text().strip(), None)
    raise UsageError(f"there is no kubeconfig at {wanted}. Set KUBECONFIG to your cluster's.")


def _existing(paths: str | None) -> str:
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
    except UsageError:
        raise
    except (ConfigException, yaml.YAMLError, OSError, AttributeError, TypeError, ValueError) as e:
        why = str(e) if isinstance(e, ConfigException | OSError) else "it is not well formed"
        raise UsageError(f"the kubeconfig {files} cannot be used: {why}. Try kubectl.") from None
    namespace = loader.current_context["context"].get("namespace") or "default"
    return Login(configuration, chosen, namespace, files)
