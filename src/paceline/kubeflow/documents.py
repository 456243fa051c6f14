"""The Kubernetes objects in a file, and findings about them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from paceline.common.yaml_file import Document, Place
from paceline.kubeflow.names import MAIN_CONTAINER


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    severity: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.severity}: {self.message}"


@dataclass(frozen=True)
class Part:
    """A place in an object, with its value. What is absent or of the wrong type reads as empty."""

    owner: "KubeObject"
    place: Place
    value: Any

    def __getitem__(self, key: str) -> "Part":
        value = self.value.get(key) if isinstance(self.value, dict) else None
        return Part(self.owner, (*self.place, key), value)

    def __iter__(self) -> Iterator["Part"]:
        for index, item in enumerate(self.value if isinstance(self.value, list) else ()):
            yield Part(self.owner, (*self.place, index), item)

    def items(self) -> list[tuple[str, "Part"]]:
        return [(key, self[key]) for key in self.value] if isinstance(self.value, dict) else []

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def is_written(self) -> bool:
        """Also if the schema refused the value, which then needs no second finding."""
        node, is_exact = self.owner.document.find(self.place)
        return is_exact and node.value is not None

    def error(self, message: str) -> Finding:
        return self.owner.finding(self.place, "error", message)

    def warning(self, message: str) -> Finding:
        return self.owner.finding(self.place, "warning", message)


@dataclass(eq=False)
class KubeObject:
    document: Document
    data: dict[str, Any] = field(default_factory=dict)
    """What the schema has let through."""

    @property
    def kind(self) -> str:
        return self._written("kind")

    @property
    def api_version(self) -> str:
        return self._written("apiVersion")

    @property
    def name(self) -> str:
        return self.root["metadata"]["name"].text or self.root["metadata"]["generateName"].text

    @property
    def root(self) -> Part:
        return Part(self, (), self.data)

    @property
    def is_batch_job(self) -> bool:
        return (self.api_version, self.kind) == ("batch/v1", "Job")

    def templates(self) -> list[Part]:
        if self.is_batch_job:
            return [self.root["spec"]["template"]]
        return [
            replica["template"] for _, replica in self.root["spec"]["pytorchReplicaSpecs"].items()
        ]

    def finding(self, place: Place, severity: Literal["error", "warning"], message: str) -> Finding:
        return Finding(self.document.name, self.document.find(place)[0].line, severity, message)

    def _written(self, key: str) -> str:
        node, is_exact = self.document.find((key,))
        return node.text or "" if is_exact else ""


def is_manifest(documents: list[Document]) -> bool:
    keys = ("apiVersion", "kind", "spec")
    return any(document.find((key,))[1] for document in documents for key in keys)


def objects_in(documents: list[Document]) -> list[KubeObject]:
    """With the items of any `List` in its place."""
    found = []
    for document in documents:
        whole, (items, has_items) = KubeObject(document), document.find(("items",))
        if whole.kind.endswith("List") and has_items and isinstance(items.value, list):
            found += objects_in([Document(document.name, item) for item in items.value])
        else:
            found.append(whole)
    return found


def containers_of(template: Part) -> list[Part]:
    return [*template["spec"]["initContainers"], *template["spec"]["containers"]]


def main_container(template: Part) -> Part | None:
    named = (c for c in template["spec"]["containers"] if c["name"].text == MAIN_CONTAINER)
    return next(named, None)


def words_of(container: Part) -> list[str]:
    return [word.text for word in (*container["command"], *container["args"])]
