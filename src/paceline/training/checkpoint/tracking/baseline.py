"""The objects that a script holds at one moment, each with a summary of its content.

Each object is named by the path that leads to it, which a restarted script takes too.
"""

import collections
import re
import types
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.training.call_site import is_setting
from paceline.training.checkpoint.frozen import has_checksum
from paceline.training.checkpoint.tracking import contents
from paceline.training.checkpoint.tracking.contents import DATA, MISSING, Kind, is_scalar
from paceline.training.checkpoint.tracking.scopes import Variables
from paceline.training.checkpoint.tracking.texts import Files
from paceline.training.replica import Replica

_MOST_OBJECTS = 50_000


class Place(NamedTuple):
    """A value in a table or, without a key, the content of a container, tensor or generator."""

    name: str
    key: str | None

    def __str__(self) -> str:
        path = self.name if self.key is None else f"{self.name}.{self.key}"
        return re.sub(r"^<.*?>\.|@\d", "", path)


@dataclass
class Context:
    """What all the baselines of one training share."""

    replica: Replica
    weights: Callable[[], Iterable[torch.Tensor]]
    """Yields the tensors that a checkpoint has anyway."""
    modules: Container[int]
    """The ids of the modules that those are in."""
    untouched: dict[int, object]
    """Objects that are saved in another way, or that a resume needs as they were at first."""
    is_saved: Callable[[Any], bool]
    """Tells whether the session has come to save an optimizer, a scheduler or a scaler."""
    files: Files
    may_be_edited: bool
    is_resized: bool
    is_new_rank: bool
    """The save had fewer ranks, so this one starts from the chief's state."""
    spared: set[Place] = field(default_factory=set)
    """What this resume leaves as the script has set it."""
    edits: list[str] = field(default_factory=list)
    """The first values that the user has changed for this resume."""

    def weights_by_memory(self) -> dict[object, int]:
        """Return the index of each weight, under a key that a `state_dict`'s view of it has too."""
        return {memory_of(weight): index for index, weight in enumerate(self.weights())}

    def leaves_alone(self, node: "Node") -> bool:
        is_saved = node.kind is Kind.STEPPER and self.is_saved(node.thing)
        return is_saved or id(node.thing) in self.untouched


@dataclass
class Node:
    name: str
    thing: Any
    holder: "Node | None"
    """The nearest object or scope that it is in."""
    kind: Kind = Kind.CONSTANT
    summary: Any = None

    @property
    def owner(self) -> "Node | None":
        """The object that a change of this node is a part of. Variables belong to none."""
        owner = self if self.kind is Kind.TABLE else self.holder
        return None if owner is None or type(owner.thing) is Variables else owner

    @property
    def is_cache(self) -> bool:
        """A dataset's lists and dicts hold its rows or its cache, and are never saved."""
        return self.kind is Kind.CONTAINER and self._is_in_data

    @property
    def _is_in_data(self) -> bool:
        return self.holder is not None and isinstance(self.holder.thing, DATA)

    def summarize(self) -> None:
        thing = self.thing
        self.summary = len(thing) if self.is_cache else contents.summary_of(thing, self.kind)

    def differs(self) -> bool:
        if self.is_cache:
            return bool(self.summary != len(self.thing))
        return contents.differs(self.thing, self.kind, self.summary)

    def enter(self) -> list[tuple[str, Any, "Node | None"]]:
        """Look into the object, and return what it leads to."""
        is_dict = issubclass(type(self.thing), dict)
        self.kind = Kind.CONTAINER if is_dict and self._is_in_data else contents.kind_of(self.thing)
        self.summarize()
        is_table, is_scope = self.kind is Kind.TABLE, type(self.thing) is Variables
        return [
            (f"{self.name}.{key}", part, self if is_table else self.holder)
            for key, part in (self.summary.items() if is_table else contents.parts_of(self.thing))
            if not is_scalar(part)
            and (is_scope or not issubclass(type(part), type | types.ModuleType))
            and (not self.is_cache or contents.holds_state(type(part)))
        ]


class Baseline:
    def __init__(
        self, roots: Mapping[str, object], context: Context, earlier: "Baseline | None" = None
    ) -> None:
        """Objects that `earlier` knows keep their names."""
        self.context = context
        self.generation: int = earlier.generation + 1 if earlier else 0
        self.nodes: dict[int, Node] = {}
        named, weights = earlier.nodes if earlier else {}, context.weights_by_memory()
        queue = collections.deque[tuple[str, Any, Any]]((k, v, None) for k, v in roots.items())
        while queue and len(self.nodes) < _MOST_OBJECTS:
            path, thing, holder = queue.popleft()
            if id(thing) in self.nodes:
                continue
            old, suffix = named.get(id(thing)), f"@{self.generation}" if earlier else ""
            node = self.nodes[id(thing)] = Node(old.name if old else path + suffix, thing, holder)
            if id(thing) not in context.untouched and memory_of(thing) not in weights:
                try:
                    queue.extend(node.enter())
                except Exception:  # an object of any library may refuse to be looked at
                    node.kind = Kind.CONSTANT

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self.nodes

    def refresh(self) -> None:
        """Count changes from now on."""
        for node in self.nodes.values():
            node.summarize()

    def keep_only(self, later: "Baseline") -> None:
        """Let go of what the script has dropped, which may hold much memory."""
        gone = self.nodes.keys() - later.nodes.keys()
        for each in gone:
            del self.nodes[each]
        for node in self.nodes.values() if gone else ():
            if node.holder and id(node.holder.thing) in gone:
                node.holder = None
            if node.kind is Kind.TABLE:
                node.summary = {k: MISSING if id(v) in gone else v for k, v in node.summary.items()}
            elif node.kind is Kind.CONTAINER and isinstance(node.summary, list):
                node.summary = [MISSING if id(item) in gone else item for item in node.summary]

    def tables(self) -> list[tuple[str, dict[str, Any]]]:
        return [
            (each.name, each.summary) for each in self.nodes.values() if each.kind is Kind.TABLE
        ]

    def flags(self) -> dict[Place, bool]:
        places = ((Place(name, k), v) for name, table in self.tables() for k, v in table.items())
        return {place: v for place, v in places if type(v) is bool and place.key != "training"}

    def settings(self) -> list[tuple[str, object]]:
        scalars = ((k, v) for _, table in self.tables() for k, v in table.items() if is_scalar(v))
        return [(name, value) for name, value in scalars if is_setting(value)]


def memory_of(thing: Any) -> object:
    is_tensor = issubclass(type(thing), torch.Tensor) and has_checksum(thing) and thing.numel()
    return (thing.data_ptr(), thing.dtype, thing.shape, thing.stride()) if is_tensor else id(thing)
