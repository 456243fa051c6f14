"""Events on jobs. Each is sent once, in the background, so that it never holds up a pod."""

import contextlib
import hashlib
import logging
import queue

from paceline.common.records import Json
from paceline.errors import ClusterError
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow import api_objects
from paceline.kubeflow.names import CONTROLLER_NAME
from paceline.operator.informer import Key

_MOST_WAITING = 5000
_MOST_REMEMBERED = 4096
"""For each job."""
_LONGEST_MESSAGE = 1024

log = logging.getLogger(__name__)


class Events:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waiting: queue.Queue[Json] = queue.Queue(_MOST_WAITING)
        self._sent: dict[Key, dict[str, None]] = {}

    def record(self, job: Json, kind: str, reason: str, message: str, occasion: str = "") -> None:
        """`occasion` tells apart two events that have the same words."""
        metadata = job["metadata"]
        digest = hashlib.sha256(f"{metadata['uid']} {reason} {message} {occasion}".encode())
        sent = self._sent.setdefault((metadata["namespace"], metadata["name"]), {})
        if (mark := digest.hexdigest()[:16]) in sent:
            return
        sent[mark] = None
        if len(sent) > _MOST_REMEMBERED:
            del sent[next(iter(sent))]
        subject = {key: metadata[key] for key in ("name", "namespace", "uid")}
        event = {
            "kind": "Event",
            # By its name, the API server refuses one that an earlier leader has sent.
            "metadata": {"name": f"{metadata['name']}.{mark}", "namespace": metadata["namespace"]},
            "involvedObject": {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", **subject},
            "source": {"component": CONTROLLER_NAME},
            "type": kind,
            "reason": reason,
            "message": message[:_LONGEST_MESSAGE],
            "count": 1,
            **dict.fromkeys(
                ("firstTimestamp", "lastTimestamp"), api_objects.stamp(self._cluster.now())
            ),
        }
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(event)

    def forget(self, key: Key) -> None:
        self._sent.pop(key, None)

    def run(self) -> None:
        while True:
            event = self._waiting.get()
            try:
                self._cluster.within(event["metadata"]["namespace"]).create(event)
            except ClusterError as error:
                if not (isinstance(error, Refused) and error.status in (403, 409)):
                    log.warning("an event was lost: %s", error)
