"""The objects that a script holds at one moment, and what has changed in them since.

Each object is named by the path that leads to it, which a restarted script takes too. A change is
saved for the one object that it is in, with links to the others, so aliases stay as they were.
"""

import collections
import contextlib
import functools
import re
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.common.redaction import looks_secret
from paceline.training.call_site import is_setting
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
    modules: Container[int]
    """The ids of the modules that those weights are in."""
    untouched: dict[int, object]
    """Objects that are saved in another way, or that a resume needs as they were at first."""
    is_saved: Callable[[Any], bool]
    """Tells whether the session has come to save an optimizer, a scheduler or a scaler."""
    may_be_edited: bool
    is_resized: bool
    edits: dict[Place, str] = field(default_factory=dict)
    """First values that the user has changed for this resume. They stay as they are."""


@dataclass
class _Node:
    name: str
    thing: Any
    owner: "_Node | None"
    """The nearest object or scope that holds it."""
    kind: Kind = Kind.CONSTANT
    summary: Any = None

    @property
    def is_cache(self) -> bool:
        """A dataset's lists and dicts hold its rows or its cache, and are never saved."""
        return self.kind is Kind.CONTAINER and bool(
            self.owner and isinstance(self.owner.thing, DATA)
        )

    def summarize(self) -> None:
        self.summary = (
            len(self.thing) if self.is_cache else contents.summary_of(self.thing, self.kind)
        )

    def differs(self) -> bool:
        if self.is_cache:
            return bool(self.summary != len(self.thing))
        return contents.differs(self.thing, self.kind, self.summary)

    def enter(self) -> list[tuple[str, Any, "_Node | None"]]:
        """Look into the object, and return what it leads to."""
        self.kind = contents.kind_of(self.thing)
        if self.owner and isinstance(self.owner.thing, DATA) and issubclass(type(self.thing), dict):
            self.kind = Kind.CONTAINER
        self.summarize()
        is_table = self.kind is Kind.TABLE
        parts = self.summary.items() if is_table else contents.parts_of(self.thing)
        is_scope = type(self.thing) is Variables
        return [
            (f"{self.name}.{key}", part, self if is_table else self.owner)
            for key, part in parts
            if not is_scalar(part)
            and (is_scope or not issubclass(type(part), type | types.ModuleType))
            and (not self.is_cache or contents.holds_state(type(part)))
        ]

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
        queue = collections.deque[tuple[str, Any, Any]]((k, v, None) for k, v in roots.items())
        while queue and len(self._nodes) < _MOST_OBJECTS:
            path, thing, owner = queue.popleft()
            if id(thing) in self._nodes:
                continue
            old, suffix = named.get(id(thing)), f"@{self._generation}" if earlier else ""
            node = self._nodes[id(thing)] = _Node(old.name if old else path + suffix, thing, owner)
            if id(thing) not in context.untouched and _memory_of(thing) not in weights:
                try:
                    queue.extend(node.enter())
                except Exception:  # an object of any library may refuse to be looked at
                    node.kind = Kind.CONSTANT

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
            elif node.kind is Kind.CONTAINER and not node.is_cache:
                node.summary = [MISSING if id(item) in gone else item for item in node.summary]

    def settings(self) -> list[tuple[str, object]]:
        tables = (node for node in self._nodes.values() if node.kind is Kind.TABLE)
        return [(k, v) for node in tables for k, v in node.summary.items() if is_setting(v)]

    def changes(self, since: "Baseline | None" = None) -> Changes:
        """Return what has changed since this baseline, or since an earlier one. It is no copy."""
        weights = functools.cache(lambda: _by_memory(self._context.weights()))
        values, first = self._changed_values((since or self)._nodes, weights)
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
        scopes = (node.thing for node in self._nodes.values() if type(node.thing) is Variables)
        links = pickling.Links(
            link_to,
            self._context.untouched,
            self._context.replica.optimizers,
            {name for scope in scopes for name in scope.rebound_cells},
        )
        pickled, refused = pickling.dump(fitting, links)
        saved = [place for place in fitting if place not in refused]
        return {
            **pickled,
            "iterators": [] if since else [n.name for n in self._nodes.values() if self._moves(n)],
            "saved": [(*place, first.get(place)) for place in saved],
            "unsaved": [(*place, digest(values[place])) for place in values.keys() - set(saved)],
        }

    def _moves(self, node: _Node) -> bool:
        """Return True for an iterator, whose place can be neither read nor set."""
        kind = type(node.thing)
        is_ours = kind is enumerate or kind.__module__.startswith("paceline.")
        is_iterator = node.kind is Kind.CONSTANT and issubclass(kind, Iterator)
        return is_iterator and not (is_ours or hasattr(kind, "write") or self._is_left_alone(node))

    def _changed_values(
        self, before: Mapping[int, _Node], weights: Callable[[], Container[object]]
    ) -> tuple[dict[Place, Any], dict[Place, Any]]:
        """Return the present value of each place that has changed, and its first if a setting."""
        values, first, at_work = dict[Place, Any](), dict[Place, Any](), set[str]()
        for key, node in self._nodes.items():
            old = before.get(key)
            if node.kind is Kind.CONSTANT or self._is_left_alone(node):
                continue
            if node.is_cache:
                if node.owner and old and old.differs():
                    at_work.add(node.owner.name)
            elif node.kind is not Kind.TABLE:
                if old.differs() if old and old.kind is node.kind else not _is_rows(node):
                    values[Place(node.name, None)] = contents.content_of(node.thing, node.kind)
            else:
                was = old.summary if old and old.kind is Kind.TABLE else {}
                for name, value in contents.changed_values(node.thing, was):
                    if id(node.thing) in self._context.modules and _memory_of(value) in weights():
                        continue  # the checkpoint has it under this name
                    is_linked = is_scalar(value) or value in self
                    if isinstance(node.thing, DATA) and not (
                        is_linked or pickling.is_a_value(type(value))
                    ):
                        at_work.add(node.name)
                    elif not _is_secret(name, value):
                        values[place := Place(node.name, name)] = value
                        is_plain = type(was.get(name)) in (int, float, str) and not self._generation
                        if is_plain and is_setting(was[name]):
                            first[place] = was[name]
        # A dataset's other attributes may tell what its cache holds, or which file it has open.
        unfit = (
            {
                n.name
                for n in self._nodes.values()
                if _owner_of(n) in at_work and n.kind is not Kind.GENERATOR
            }
            if at_work
            else ()
        )
        return {place: value for place, value in values.items() if place.name not in unfit}, first

    def apply(self, changes: Changes, *, lacks_hooks: bool) -> list[Place]:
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
        incomplete = {_owner_of(nodes[place.name]) for place in lost if place.name in nodes}
        incomplete |= {None} if lacks_hooks else set()
        lost += [Place(name, None) for name in changes["iterators"]]
        for place, first, value in saved:
            if value is MISSING or place in context.edits:
                continue
            node = nodes.get(place.name)
            if node and self._is_left_alone(node):
                continue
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

    def _is_left_alone(self, node: _Node) -> bool:
        is_saved = node.kind is Kind.STEPPER and self._context.is_saved(node.thing)
        return is_saved or id(node.thing) in self._context.untouched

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


def _owner_of(node: _Node) -> str | None:
    """Return the name of the object that a change of this node is a part of."""
    owner = node if node.kind is Kind.TABLE else node.owner
    return owner.name if owner else None


def _could_mislead(node: _Node, value: object, incomplete: set[str | None]) -> bool:
    """An object comes back whole or not at all. A flag could claim that what is lost is there."""
    if isinstance(node.thing, Variables):
        return bool(incomplete) and type(value) is bool
    is_variable = node.kind is not Kind.TABLE and node.owner and type(node.owner.thing) is Variables
    return (
        not is_variable
        and node.kind is not Kind.GENERATOR
        and _owner_of(node) in incomplete - {None}
    )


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
