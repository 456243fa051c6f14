"""What stays behind in a store when a run's home is elsewhere."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Pointer:
    store: str | None
    """None for a manifest on a cluster, whose files stay in the folder that points."""
    settings: dict[str, Any] = field(default_factory=dict)
    """How to reach the cluster and its store. Empty in a home that a run has left."""
    kubeconfig: str | None = None
    endpoint: str | None = None
    region: str | None = None


@dataclass(frozen=True)
class FormerHomes:
    """Where on clusters a run has been, so that `rm` finds its copies. The latest is last."""

    homes: list[Pointer] = field(default_factory=list)
