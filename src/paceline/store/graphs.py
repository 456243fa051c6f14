"""A captured graph: what `torch.export` made of a model, and the answers to check it against."""

import contextlib
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.store.folder import DamagedFile, Folder, Format, JsonFile

SERVING = "serving"
"""The folder of a model's version that has its graph, its handler and its signature."""
PROGRAM_FILE, _RECORD_FILE = "graph.pt2", "graph.json"


@dataclass(frozen=True)
class InputSpec:
    """All that is kept of a real input: none of its rows."""

    name: str
    dtype: str
    shape: list[int]
    low: int
    high: int


@dataclass(frozen=True)
class Answer:
    shape: list[int]
    values: list[float]
    """An even sample of an output's elements."""


@dataclass(frozen=True)
class Probe:
    """What the model has answered to made-up inputs of these shapes."""

    shapes: list[list[int]]
    answers: list[Answer]


@dataclass(frozen=True)
class Graph:
    torch: str
    launch: int = 0
    attributes: dict[str, str] = field(default_factory=dict)
    """Digests of the model's attributes that the graph has built in."""
    inputs: list[InputSpec] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    """The call's arguments that were no tensors, and are built in too."""
    probes: list[Probe] = field(default_factory=list)
    """With made-up weights. The first has the shapes of `inputs`."""
    failure: str | None = None

    def fits(self, launch: int, attributes: Mapping[str, str]) -> bool:
        """Another launch may have other code."""
        return launch == self.launch and self.attributes.items() <= attributes.items()


def record_in(folder: Folder) -> JsonFile[Graph]:
    return JsonFile(folder, _RECORD_FILE, Format("paceline.graph"), Graph)


def copy_graph(source: Folder, target: Folder) -> None:
    """The record goes last, since a graph counts once that is there."""
    for name in (PROGRAM_FILE, _RECORD_FILE):
        if (data := source.read(name)) is not None:
            target.write(name, data)


class Graphs:
    """The graphs of a run."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def add(self, source: Folder, launch: int) -> None:
        copy_graph(source, self.folder / f"{launch:06d}-{uuid.uuid4().hex[:8]}")

    def find(self, launch: int, attributes: Mapping[str, str]) -> Folder | None:
        """Return a graph of the model with these attributes, or else a record of why it failed."""
        failed = None
        for name in (name for name in self.folder.names() if name.startswith(f"{launch:06d}")):
            with contextlib.suppress(DamagedFile):
                graph = record_in(self.folder / name).read()
                if graph and graph.fits(launch, attributes):
                    if not graph.failure:
                        return self.folder / name
                    failed = self.folder / name
        return failed
