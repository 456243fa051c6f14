"""The Kubernetes objects of a YAML file, read so that a finding can name its line."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from paceline.common.yaml_file import Document, Place
from paceline.kubeflow.names import MAIN_CONTAINER


@dataclass(frozen=True)
class Finding:
    """An error or a warning of `paceline check`."""

    file: str
    line: int
    severity: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.severity}: {self.message}"


@dataclass(frozen=True)
class Field:
    """A value in an object, such as `job.root["spec"]["runPolicy"]`.

    Indexing and iterating never raise: what is absent or of the wrong type reads as empty.
    """

    owner: "KubeObject"
    place: Place
    value: Any

    def __getitem__(self, key: str) -> "Field":
        value = self.value.get(key) if isinstance(self.value, dict) else None
        return Field(self.owner, (*self.place, key), value)

    def __iter__(self) -> Iterator["Field"]:
        for index, item in enumerate(self.value if isinstance(self.value, list) else ()):
            yield Field(self.owner, (*self.place, index), item)

    def items(self) -> list[tuple[str, "Field"]]:
        return [(key, self[key]) for key in self.value] if isinstance(self.value, dict) else []

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def is_written(self) -> bool:
        """Return True if the file sets this field, even to a value that the schema rejected."""
        node, is_exact = self.owner.document.find(self.place)
        return is_exact and node.value is not None

    def error(self, message: str) -> Finding:
        return self.owner.finding(self.place, "error", message)

    def warning(self, message: str) -> Finding:
        return self.owner.finding(self.place, "warning", message)


@dataclass(eq=False)
class KubeObject:
    """One object of a manifest."""

    document: Document
    data: dict[str, Any] = field(default_factory=dict)
    """The fields that passed the schema. `check_objects` fills this in."""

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
    def root(self) -> Field:
        return Field(self, (), self.data)

    @property
    def is_batch_job(self) -> bool:
        return (self.api_version, self.kind) == ("batch/v1", "Job")

    def templates(self) -> list[Field]:
        """Return the pod templates of a batch Job or a PyTorchJob."""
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
    """Return the objects of a file, replacing each `List` by its items."""
    found = []
    for document in documents:
        whole, (items, has_items) = KubeObject(document), document.find(("items",))
        if whole.kind.endswith("List") and has_items and isinstance(items.value, list):
            found += objects_in([Document(document.name, item) for item in items.value])
        else:
            found.append(whole)
    return found


def containers_of(template: Field) -> list[Field]:
    return [*template["spec"]["initContainers"], *template["spec"]["containers"]]


def pytorch_container(template: Field) -> Field | None:
    named = (c for c in template["spec"]["containers"] if c["name"].text == MAIN_CONTAINER)
    return next(named, None)


def argv_of(container: Field) -> list[Field]:
    return [*container["command"], *container["args"]]
