"""Collect what has changed since a baseline, and make the same changes in a restarted script.

A change is saved for the one object that it is in, with links to the others, so aliases stay.
"""

import collections
import contextlib
import functools
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from paceline.training.call_site import is_setting
from paceline.training.checkpoint.portable import leaves
from paceline.training.checkpoint.tracking import contents, pickling, texts
from paceline.training.checkpoint.tracking.baseline import Baseline, Context, Node, Place, memory_of
from paceline.training.checkpoint.tracking.contents import (
    DATA,
    MISSING,
    Kind,
    is_same,
    is_scalar,
)
from paceline.training.checkpoint.tracking.scopes import Variables
from paceline.training.data.fingerprints import digest

Changes = dict[str, Any]

_MOST_BYTES_BESIDE_MODELS = 2**26


def collect(baseline: Baseline, since: Baseline | None = None) -> Changes:
    """Return what has changed since the baseline, or since an earlier one. It is no copy."""
    return _Collector(baseline).collect(since)


class _Collector:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._context = baseline, baseline.context
        self._nodes = [n for n in baseline.nodes.values() if not self._context.leaves_alone(n)]
        self._values: dict[Place, Any] = {}
        self._first: dict[Place, Any] = {}
        """The value that the script began with, where that may be a setting."""
        self._items: dict[int, tuple[str, int]] = {}
        """A link for each row of the long containers that have changed, as by a shuffle."""
        self._datasets_at_work: set[str] = set()
        """Their other attributes may tell what a cache holds, or which file is open."""

    def collect(self, since: Baseline | None) -> Changes:
        before, unsaved = (since or self._baseline).nodes, dict[Place, int | None]()
        for node in self._nodes:
            old = before.get(id(node.thing))
            try:
                self._compare(node, old if old and old.kind is node.kind else None)
            except Exception:  # the script's objects must never make a save fail
                unsaved[Place(node.name, None)] = None
        unfit = {each.name for each in self._nodes if _goes_with(each, self._datasets_at_work)}
        values = {place: value for place, value in self._values.items() if place.name not in unfit}
        fitting = {place: value for place, value in values.items() if self._fits(value)}
        scopes = (each.thing for each in self._nodes if type(each.thing) is Variables)
        cells = {name for scope in scopes for name in scope.rebound_cells}
        context = self._context
        links = pickling.Links(self._link_to, context.untouched, context.replica.optimizers, cells)
        pickled, saved = pickling.dump(fitting, links)
        unsaved |= {place: None for place in fitting if place not in saved}
        unsaved |= {place: _checksum(values[place]) for place in values if place not in fitting}
        return {
            **pickled,
            "saved": [
                (*place, self._first.get(place), context.files.among(found))
                for place, found in saved.items()
            ],
            "unsaved": [(*place, checksum) for place, checksum in unsaved.items()],
            "iterators": [] if since else [each.name for each in self._nodes if _moves(each)],
        }

    def _compare(self, node: Node, old: Node | None) -> None:
        if node.kind is Kind.TABLE:
            self._compare_table(node, old.summary if old else {})
        elif node.is_cache:
            if node.holder and old and old.differs():
                self._datasets_at_work.add(node.holder.name)
        elif node.kind is not Kind.CONSTANT:
            is_long = (
                node.kind is Kind.CONTAINER and node.summary and contents.holds_rows(node.thing)
            )
            has_rows = bool(is_long) and not is_scalar(node.summary[-1])
            if old.differs() if old else not has_rows:
                place = Place(node.name, None)
                self._values[place] = contents.content_of(node.thing, node.kind)
                rows = enumerate(node.summary if has_rows else ())
                self._items |= {id(row): (node.name, index) for index, row in rows}
                if node.kind is Kind.GENERATOR and not self._baseline.generation:
                    self._first[place] = zlib.crc32(node.summary)

    def _compare_table(self, node: Node, was: dict[str, Any]) -> None:
        for key, value in contents.changed_values(node.thing, was):
            is_weight = (
                id(node.thing) in self._context.modules and memory_of(value) in self._weights
            )
            first = was.get(key)
            is_bar = type(value).__module__.startswith("tqdm")  # which no result depends on
            if is_weight or is_bar or texts.is_a_new_secret(key, value):
                continue
            is_savable = value in self._baseline or pickling.is_a_value(type(value))
            if isinstance(node.thing, DATA) and not (is_savable or type(value) is torch.Tensor):
                self._datasets_at_work.add(node.name)
                continue
            self._values[place := Place(node.name, key)] = value
            is_first = not self._baseline.generation and type(first) in (int, float, str)
            if is_first and is_setting(first) and first not in self._secrets:
                self._first[place] = first

    def _fits(self, value: object) -> bool:
        if is_scalar(value) and type(value) not in (str, bytes):
            return True
        try:
            linked = collections.ChainMap[int, Any](self._baseline.nodes, self._items)
            beyond = contents.cost_of(value, linked, set()) - _MOST_BYTES_BESIDE_MODELS
        except Exception:  # such as a chain too deep to follow
            return False
        return beyond <= 0 or beyond <= 2 * self._cost_of_models

    def _link_to(self, thing: Any) -> object:
        if type(thing) is str:
            return self._secrets.get(thing)
        if node := self._baseline.nodes.get(id(thing)):
            return node.name
        if id(thing) in self._items or not issubclass(type(thing), torch.Tensor):
            return self._items.get(id(thing))
        return self._weights.get(memory_of(thing))

    @functools.cached_property
    def _secrets(self) -> dict[Any, tuple[str, str]]:
        return texts.secrets_in(self._baseline.tables())

    @functools.cached_property
    def _weights(self) -> dict[object, int]:
        return self._context.weights_by_memory()

    @functools.cached_property
    def _cost_of_models(self) -> int:
        return sum(contents.cost_of(each, (), set()) for each in self._context.weights())


class Outcome(NamedTuple):
    made: list[Place]
    """Where an object has been put that training had made."""
    lost: list[Place]


def apply(baseline: Baseline, changes: Changes, *, lacks_hooks: bool) -> Outcome:
    """Make the changes again, where that is possible."""
    context, nodes = baseline.context, {node.name: node for node in baseline.nodes.values()}
    find = functools.partial(_follow, nodes, list(context.weights()))
    loaded = pickling.load(changes, find, context.replica.device)
    lost, stale, incomplete, pending = list[Place](), list[Place](), set[str](), []

    def lose(place: Place, *, with_its_owner: bool) -> None:
        lost.append(place)
        if with_its_owner and place.name in nodes and (owner := nodes[place.name].owner):
            incomplete.add(owner.name)  # as a buffer's count would lead to rows of zeros

    for name, key, checksum in changes["unsaved"]:
        if key or name not in nodes or not _has_content(nodes[name], checksum):
            lose(Place(name, key), with_its_owner=checksum is not None)
    for (name, key, first, files), value in zip(changes["saved"], loaded, strict=False):
        place, node = Place(name, key), nodes.get(name)
        if place in context.spared or (node and context.leaves_alone(node)):
            continue
        if not context.files.are_as_they_were(files):
            stale.append(place)
        elif node is None or value is MISSING:
            lose(place, with_its_owner=False)
        elif node.kind is Kind.TABLE if key else contents.takes(node.thing, node.kind, value):
            pending.append((node, place, first, value))
        else:
            lose(place, with_its_owner=True)
    made, spares_flags = [], bool(lost or lacks_hooks)
    for node, place, first, value in pending:
        # A flag could claim that what is lost is there.
        is_flag = type(value) is bool and place.key != "training"
        if is_flag and spares_flags and value is not node.summary.get(place.key):
            lost.append(place)
        elif _is_the_scripts_to_say(context, node, place, first, value):
            context.spared.add(place)
        elif _goes_with(node, incomplete) or not _put(baseline, node, place, value):
            lost.append(place)
        elif place.key and not is_scalar(value) and value not in baseline:
            made.append(place)
    return Outcome(made, lost + stale + [Place(name, None) for name in changes["iterators"]])


def _follow(nodes: dict[str, Node], weights: list[torch.Tensor], link: Any) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        if isinstance(link, str):
            return nodes[link].thing
        if isinstance(link, int):
            return weights[link].detach()
        name, key = link
        return (os.environ if name == texts.ENVIRONMENT else nodes[name].summary)[key]
    return MISSING


def _is_the_scripts_to_say(
    context: Context, node: Node, place: Place, first: object, value: object
) -> bool:
    """Return True for a time, an edited first value, and a generator that is seeded by rank."""
    if node.kind is Kind.GENERATOR:
        return context.is_new_rank and first not in (None, zlib.crc32(node.summary))
    now = node.summary.get(place.key, MISSING) if place.key else MISSING
    if type(node.thing) is Variables and place.key in node.thing.clocks and type(now) is float:
        return True
    is_other = first is not None and is_scalar(now) and not is_same(now, first)
    if is_other and context.may_be_edited and is_setting(now) and not is_same(now, value):
        context.edits.append(f"{place}: {first} -> {now}")
        return True
    return False


def _put(baseline: Baseline, node: Node, place: Place, value: Any) -> bool:
    try:
        if place.key is None:
            contents.fill(node.thing, node.kind, value)
            return True
        is_new = baseline.context.is_resized and value not in baseline
        if is_new and _is_for_one_size(value, node.summary.get(place.key)):
            return False
        contents.assign(node.thing, place.key, value)
    except Exception:  # the script's own classes may refuse anything
        return False
    return True


def _goes_with(node: Node, owners: set[str]) -> bool:
    """A generator's place in its stream says nothing about the rest of its owner."""
    owner = node.owner if owners and node.kind is not Kind.GENERATOR else None
    return owner is not None and owner.name in owners


def _is_for_one_size(value: object, now: object) -> bool:
    """A loader may be sharded for the old world size, and a hidden state has a batch's rows."""
    if isinstance(value, torch.Tensor | tuple):
        return _shapes(value) not in ([], _shapes(now))
    return isinstance(value, (torch.utils.data.Sampler, *DATA))


def _shapes(value: object) -> list[torch.Size]:
    tensors = (each for each in leaves(value).values() if isinstance(each, torch.Tensor))
    return [each.shape for each in tensors if each.dim()]


def _moves(node: Node) -> bool:
    """Return True for an iterator, whose place can be neither read nor set."""
    kind = type(node.thing)
    if node.kind is not Kind.CONSTANT or not issubclass(kind, Iterator):
        return False
    return not (
        kind is enumerate or kind.__module__.startswith("paceline.") or hasattr(kind, "write")
    )


def _checksum(content: object) -> int | None:
    with contextlib.suppress(Exception):
        return digest(content, reads_gpu=True)
    return None


def _has_content(node: Node, checksum: int | None) -> bool:
    """What is too large to save may have been made again by the top of the epoch."""
    if checksum is None or node.kind in (Kind.TABLE, Kind.CONSTANT):
        return False
    return _checksum(contents.content_of(node.thing, node.kind)) == checksum
