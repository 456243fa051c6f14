"""Keep what the pods of a manifest print. They have no launcher that would write it to a store."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any

from paceline.backends import lock
from paceline.common.records import Json
from paceline.common.redaction import keep_secret, mask
from paceline.kube.api import Cluster, Refused
from paceline.kubeflow import api_objects
from paceline.store.folder import Format, JsonFile
from paceline.store.logs import LogWriter
from paceline.store.runs import RunFolder

_FINISHED = "finished"


class PodLogs:
    def __init__(self, cluster: Cluster, run: RunFolder) -> None:
        self._cluster, self._run = cluster, run
        self._places: JsonFile[dict[str, Any]] = JsonFile(
            run.folder, ".pod-logs.json", Format("paceline.pod-logs"), dict
        )
        self._writers: dict[tuple[str, str], LogWriter] = {}
        self._masked: set[str] = set()

    def collect(self, pods: list[Json]) -> None:
        """Append the output that no command has collected yet to the run's logs."""
        with lock.editing_job(self._run):
            before = self._places.read() or {}
            places = dict(before)
            try:
                for pod in pods:
                    for status in api_objects.container_statuses(pod):
                        self._collect_container(pod, status, places)
            finally:
                if places != before:
                    self._places.write(places, durable=False)

    def _collect_container(self, pod: Json, status: Json, places: Json) -> None:
        is_waiting = "waiting" in status.get("state", {})
        for state in ("lastState", "state"):
            facts = status.get(state, {})
            key = facts.get("terminated", status if "running" in facts else {}).get("containerID")
            if key and places.get(key) != _FINISHED:
                previous = state == "lastState" and not is_waiting
                with contextlib.suppress(Refused):  # the pod, or its log, has just gone
                    last = self._fetch(pod, status["name"], previous, places.get(key, ""))
                    places[key] = _FINISHED if "terminated" in facts else last

    def _fetch(self, pod: Json, container: str, previous: bool, after: str) -> str:
        """Store the lines after a timestamp, and return the last one's. The server repeats some."""
        name = api_objects.name_of(pod)
        since = after and api_objects.stamp(api_objects.seconds(after))
        query = {"container": container, "timestamps": "true", "sinceTime": since}
        path, query["previous"] = f"{self._cluster.path('Pod', name)}/log", "true" * previous
        data = self._cluster.request("GET", path, f"show the log of {name}", query)
        lines = [
            (stamp, text.rstrip("\r").rpartition("\r")[2])
            for line in data.decode(errors="replace").split("\n")
            for stamp, _, text in [line.partition(" ")]
            if stamp[:4].isdigit() and stamp > after
        ]
        if lines:
            self._mask_secrets_of(pod)
            log = self._writers.setdefault(
                (name, container), LogWriter(self._run.logs, name, container=container)
            )
            log.write_timed([(api_objects.seconds(stamp), mask(text)) for stamp, text in lines])
        return max((stamp for stamp, _ in lines), default=after)

    def _mask_secrets_of(self, pod: Json) -> None:
        for name in set(_secret_names(pod["spec"])) - self._masked:
            with contextlib.suppress(Refused):
                values = (self._cluster.get("Secret", name) or {}).get("data", {}).values()
                keep_secret(base64.b64decode(value).decode(errors="replace") for value in values)
            self._masked.add(name)


def _secret_names(part: object) -> Iterator[str]:
    for key, value in part.items() if isinstance(part, dict) else ():
        if key in ("secretKeyRef", "secretRef", "secret"):
            yield value.get("secretName") or value["name"]
        for each in value if isinstance(value, list) else [value]:
            yield from _secret_names(each)
