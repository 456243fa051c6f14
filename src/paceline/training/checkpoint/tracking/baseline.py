"""The objects that a script holds at one moment, and what has changed in them since.

Each object is named by the path that leads to it, which a restarted script takes too. A change is
saved for the one object that it is in, with links to the others, so aliases stay as they were.
"""

import collections
import contextlib
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.common.redaction import looks_secret
from paceline.training.call_site import is_setting
from paceline.training.checkpoint import optimizers
from paceline.training.checkpoint.frozen import has_checksum
from paceline.training.checkpoint.portable import leaves
from paceline.training.checkpoint.tracking import contents, pickling
from paceline.training.checkpoint.tracking.contents import DATA, MOST_ITEMS, Kind, is_scalar
from paceline.training.checkpoint.tracking.pickling import MISSING
from paceline.training.checkpoint.tracking.scopes import Variables
from paceline.training.data.fingerprints import digest
from paceline.training.replica import Replica

Changes = dict[str, Any]

_MOST_OBJECTS = 50_000
_MOST_BYTES_BESIDE_A_MODELS = 2**26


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
    untouched: dict[int, object]
    """Objects that are saved in another way, or that a resume needs as they were at first."""
    may_be_edited: bool
    is_resized: bool
    edits: dict[Place, str] = field(default_factory=dict)
    """First values that the user has changed for this resume. They stay as they are."""


@dataclass
class _Node:
    name: str
    thing: Any
    kind: Kind
    dataset: str | None = None
    """The dataset that it is the content or the cache of. That is never saved."""
    summary: Any = None

    def summarize(self) -> None:
        is_rows = self.dataset and self.kind is Kind.CONTAINER
        self.summary = len(self.thing) if is_rows else contents.summary_of(self.thing, self.kind)

    def differs(self) -> bool:
        if self.dataset and self.kind is Kind.CONTAINER:
            return bool(self.summary != len(self.thing))
        return contents.differs(self.thing, self.kind, self.summary)

    def has_content(self, checksum: int) -> bool:
        is_whole = self.kind not in (Kind.TABLE, Kind.CONSTANT)
        return is_whole and digest(contents.content_of(self.thing, self.kind)) == checksum


class Baseline:
    def __init__(
        self, roots: Mapping[str, object], context: Context, earlier: "Baseline | None" = None
    ) -> None:
        """Objects that `earlier` knows keep their names."""
        self._context = context
        self._generation: int = earlier._generation + 1 if earlier else 0
        self._nodes: dict[int, _Node] = {}
        named, weights = earlier._nodes if earlier else {}, _by_memory(context.weights())
        queue = collections.deque((name, thing, "") for name, thing in roots.items())
        while queue and len(self._nodes) < _MOST_OBJECTS:
            path, thing, dataset = queue.popleft()
            if id(thing) in self._nodes:
                continue
            old, suffix = named.get(id(thing)), f"@{self._generation}" if earlier else ""
            node = _Node(old.name if old else path + suffix, thing, Kind.CONSTANT)
            self._nodes[id(thing)] = node
            if id(thing) not in context.untouched and _memory_of(thing) not in weights:
                # An object of any library may be here, and may refuse to be looked at.
                with contextlib.suppress(Exception):
                    queue.extend(self._enter(node, dataset))

    def _enter(self, node: _Node, dataset: str) -> list[tuple[str, Any, str]]:
        thing, kind = node.thing, contents.kind_of(node.thing)
        if kind is Kind.TABLE and _saves_itself(thing):
            return []
        if dataset and issubclass(type(thing), dict):
            kind = Kind.CONTAINER
        probe = _Node(
            node.name, thing, kind, None if kind in (Kind.TABLE, Kind.GENERATOR) else dataset
        )
        probe.summarize()
        node.kind, node.dataset, node.summary = kind, probe.dataset, probe.summary
        parts = node.summary.items() if kind is Kind.TABLE else contents.parts_of(thing)
        inside = node.name if isinstance(thing, DATA) else node.dataset or ""
        return [
            (f"{node.name}.{key}", part, inside)
            for key, part in parts
            if not is_scalar(part)
            and (type(thing) is Variables or not issubclass(type(part), type | types.ModuleType))
            and (not node.dataset or contents.holds_state(type(part)))
        ]

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self._nodes

    def refresh(self) -> None:
        """Count changes from now on."""
        for node in self._nodes.values():
            node.summarize()

    def keep_only(self, later: "Baseline") -> None:
        """Let go of what the script has dropped, which may hold much memory."""
        gone = self._nodes.keys() - later._nodes.keys()
        for each in gone:
            del self._nodes[each]
        for node in self._nodes.values() if gone else ():
            if node.kind is Kind.TABLE:
                node.summary = {k: MISSING if id(v) in gone else v for k, v in node.summary.items()}
            elif node.kind is Kind.CONTAINER and not node.dataset:
                node.summary = [MISSING if id(item) in gone else item for item in node.summary]

    def settings(self) -> list[tuple[str, object]]:
        tables = (node for node in self._nodes.values() if node.kind is Kind.TABLE)
        return [(k, v) for node in tables for k, v in node.summary.items() if is_setting(v)]

    def changes(self, since: "Baseline | None" = None) -> Changes:
        """Return what has changed since this baseline, or since an earlier one. It is no copy."""
        values, first = self._changed_values((since or self)._nodes)
        changed = {place.name for place in values if place.key is None}
        items = {
            id(item): (node.name, index)
            for node in self._nodes.values()
            if node.name in changed
            and node.kind is Kind.CONTAINER
            and len(node.summary) > MOST_ITEMS
            for index, item in enumerate(node.summary)
        }
        free = collections.ChainMap[int, Any](self._nodes, items)
        weights = functools.cache(lambda: _by_memory(self._context.weights()))

        def link_to(thing: Any) -> object:
            if node := self._nodes.get(id(thing)):
                return node.name
            is_tensor = issubclass(type(thing), torch.Tensor)
            return items.get(id(thing)) or (weights().get(_memory_of(thing)) if is_tensor else None)

        costs = {place: contents.cost_of(value, free, set()) for place, value in values.items()}
        most = _MOST_BYTES_BESIDE_A_MODELS
        if any(cost > most for cost in costs.values()):
            most += 2 * contents.cost_of(list(self._context.weights()), (), set())
        fitting = {place: value for place, value in values.items() if costs[place] <= most}
        links = pickling.Links(link_to, self._context.untouched, self._context.replica.optimizers)
        pickled, refused = pickling.dump(fitting, links)
        saved = [place for place in fitting if place not in refused]
        return {
            **pickled,
            "saved": [(*place, first.get(place)) for place in saved],
            "unsaved": [(*place, digest(values[place])) for place in values.keys() - set(saved)],
        }

    def _changed_values(
        self, before: Mapping[int, _Node]
    ) -> tuple[dict[Place, Any], dict[Place, Any]]:
        """Return the present value of each place that has changed, and its first if a setting."""
        values, first, datasets_at_work = dict[Place, Any](), dict[Place, Any](), set[str]()
        for key, node in self._nodes.items():
            old = before.get(key)
            if node.kind is Kind.CONSTANT or key in self._context.untouched:
                continue
            if node.kind is not Kind.TABLE:
                if node.dataset and old and old.differs():
                    datasets_at_work.add(node.dataset)
                elif not node.dataset and (old.differs() if old else not _is_rows(node)):
                    values[Place(node.name, None)] = contents.content_of(node.thing, node.kind)
                continue
            table, was = contents.table_of(node.thing), old.summary if old else {}
            if not isinstance(node.thing, Variables):
                table |= dict.fromkeys(was.keys() - table.keys(), contents.DELETED)
            for name, value in table.items():
                if contents.is_same(value, was.get(name, MISSING)) or _is_secret(name, value):
                    continue
                if isinstance(node.thing, DATA) and not (
                    is_scalar(value) or callable(value) or value in self
                ):
                    datasets_at_work.add(node.name)
                    continue
                values[place := Place(node.name, name)] = value
                is_plain = type(was.get(name)) in (int, float, str) and not self._generation
                if is_plain and is_setting(was[name]):
                    first[place] = was[name]
        # A dataset's numbers may tell what its cache holds, or which file it has open.
        return {
            place: value
            for place, value in values.items()
            if place.name not in datasets_at_work or not is_scalar(value)
        }, first

    def apply(self, changes: Changes) -> list[Place]:
        """Make the changes again, and return the places where that is impossible."""
        context, nodes = self._context, {node.name: node for node in self._nodes.values()}
        weights = list(context.weights())

        def follow(link: Any) -> Any:
            with contextlib.suppress(LookupError, TypeError):
                if isinstance(link, str):
                    return nodes[link].thing
                if isinstance(link, int):
                    return weights[link].detach()
                return nodes[link[0]].summary[link[1]]
            return MISSING

        loaded = pickling.load(changes, follow, context.replica.device)
        saved = [(Place(*place), first, next(loaded)) for *place, first in changes["saved"]]
        lost = [place for place, _, value in saved if value is MISSING]
        lost += [
            Place(name, key)
            for name, key, checksum in changes["unsaved"]
            if key or name not in nodes or not nodes[name].has_content(checksum)
        ]
        incomplete = {place.name for place in lost if place.key}
        for place, first, value in saved:
            if value is MISSING or place in context.edits:
                continue
            node = nodes.get(place.name)
            if node is None or _could_mislead(node, value, incomplete):
                lost.append(place)
                continue
            try:
                if place.key is None:
                    contents.fill(node.thing, node.kind, value)
                elif self._may_not_fit(value, node.summary.get(place.key)):
                    lost.append(place)
                elif not self._stays(node, place.key, first, value):
                    contents.assign(node.thing, place.key, value)
            except (TypeError, ValueError, AttributeError):  # an edit has put something else here
                lost.append(place)
        return lost

    def _may_not_fit(self, value: object, now: object) -> bool:
        """A loader may be sharded for the old world size, and a hidden state has a batch's rows."""
        if not self._context.is_resized or value in self:
            return False
        is_carried = isinstance(value, torch.Tensor | tuple)
        has_other_shape = is_carried and _shapes(value) not in ([], _shapes(now))
        return has_other_shape or isinstance(value, (torch.utils.data.Sampler, *DATA))

    def _stays(self, node: _Node, key: str, first: object, value: object) -> bool:
        """Return True for a time, and for a first value that the user has changed."""
        now = node.summary.get(key, MISSING)
        if isinstance(node.thing, Variables) and key in node.thing.clocks and type(now) is float:
            return True
        is_other = first is not None and not any(contents.is_same(now, e) for e in (first, value))
        if is_edited := is_other and self._context.may_be_edited and is_setting(now):
            place = Place(node.name, key)
            self._context.edits[place] = f"{place}: {first} -> {now}"
        return is_edited


def _could_mislead(node: _Node, value: object, incomplete: set[str]) -> bool:
    """A flag, or any number in the same object, could claim that a lost object is there."""
    if isinstance(node.thing, Variables):
        return bool(incomplete) and type(value) is bool
    return node.name in incomplete and is_scalar(value)


def _saves_itself(thing: object) -> bool:
    is_ours = type(thing).__module__.startswith("paceline.") and type(thing) is not Variables
    return is_ours or optimizers.is_scheduler(thing) or isinstance(thing, torch.amp.GradScaler)


def _is_rows(node: _Node) -> bool:
    is_long = node.kind is Kind.CONTAINER and len(node.summary) > MOST_ITEMS
    return is_long and not is_scalar(node.summary[-1])


def _is_secret(name: str, value: object) -> bool:
    return type(value) is str and looks_secret(name, value)


def _memory_of(thing: Any) -> object:
    is_tensor = issubclass(type(thing), torch.Tensor) and has_checksum(thing) and thing.numel()
    return (thing.data_ptr(), thing.dtype, thing.shape, thing.stride()) if is_tensor else id(thing)


def _by_memory(weights: Iterable[torch.Tensor]) -> dict[object, int]:
    """Return the index of each weight, under a key that a `state_dict`'s view of it has too."""
    return {_memory_of(weight): index for index, weight in enumerate(weights)}


def _shapes(value: object) -> list[torch.Size]:
    tensors: Iterator[Any] = iter(leaves(value).values())
    return [each.shape for each in tensors if isinstance(each, torch.Tensor) and each.dim()]
