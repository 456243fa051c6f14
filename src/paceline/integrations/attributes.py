"""The state that scripts keep in plain attributes of their modules, callbacks and trainers.

No framework saves a counter, a list of losses or a metric's sums. Whatever has changed since
training began is saved here. The rest comes from the script, so an edit of it takes effect.
"""

import collections
import enum
import io
import zlib
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from paceline.integrations.objects import DATA, Objects, holds_state, kind_of
from paceline.training.checkpoint.frozen import checksums, has_checksum
from paceline.training.checkpoint.in_place import InPlace
from paceline.training.checkpoint.optimizers import load_in_place
from paceline.training.checkpoint.tracking.contents import count_hooks
from paceline.training.random_state import GENERATORS

DATAMODULE = "datamodule"
"""The root whose large tensors are data, and are not compared at each save."""

_SCALARS = (type(None), bool, int, float, str, bytes)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_SEQUENCES = (list, tuple, collections.deque, set)
_FACTORIES = (None, list, int, float, dict, set)
_MOST_ITEMS, _MOST_BYTES, _DEEPEST = 10_000, 2**24, 6
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))


class _Slot(NamedTuple):
    path: str
    held: dict[str, Any]
    key: str

    @property
    def value(self) -> Any:
        return self.held.get(self.key)


class Attributes:
    def __init__(
        self, roots: Mapping[str, Any], known: Iterable[object], ignored: Container[str]
    ) -> None:
        """`known` objects are saved in another way, and `ignored` names are the framework's."""
        self._model, self._ignored = roots["model"], ignored
        self._named = {f"known {i}": each for i, each in enumerate(known) if each is not None}
        self._named |= {f"weight {name}": each for name, each in self._model.named_parameters()}
        self._known = set(map(id, self._named.values()))
        self._owners = self._find_owners(roots)
        """The objects that were there when training began, and whose attributes are watched."""
        self._objects = Objects(self._model, self._named)
        self._initial = {slot.path: self._summary(slot) for slot in self._slots(self._owners)}
        self._changed: set[str] = set()

    def always_save_tensors(self, roots: Container[str]) -> None:
        for slot in self._slots(self._owners):
            is_own = has_checksum(slot.value) and id(slot.value) not in self._known
            if is_own and slot.path.partition(".")[0] in roots:
                self._changed.add(slot.path)

    def state(self) -> dict[str, Any]:
        values, objects, unsaved = dict[str, Any](), dict[str, Any](), dict[str, Any]()
        paths = set()
        for slot in self._slots(self._owners):
            path, value = slot.path, slot.value
            paths.add(path)
            is_same = self._initial.get(path, ...) == self._summary(slot)
            if (
                isinstance(value, torch.optim.Optimizer)
                and id(value) not in self._known
                and is_same
            ):
                values[path] = value.state_dict()
            elif path in self._changed or not is_same:
                self._changed.add(path)
                is_plain = _is_plain(value) and id(value) not in self._known
                (values if is_plain else objects)[path] = value
        try:
            dumped = self._objects.dump(objects)
        except Exception:  # then find out which ones it is
            unsaved = {k: v for k, v in objects.items() if not self._objects.can_save(v)}
            objects = {k: v for k, v in objects.items() if k not in unsaved}
            dumped = self._objects.dump(objects)
        # A hook at the top of the epoch may make these again, and they then get their values.
        inside = self._slots(self._made_again(unsaved))
        values |= {each.path: each.value for each in inside if _is_plain(each.value)}
        return {
            "values": values,
            "objects": {"paths": list(objects), **dumped} if objects else None,
            "gone": sorted(self._initial.keys() - paths),
            "made": [path for path in unsaved if self._initial.get(path) is None],
            "unsaved": {k: None if _advances(v) else kind_of(v) for k, v in unsaved.items()},
            "hooks": count_hooks(self._model),
        }

    def load(self, state: Mapping[str, Any], weights: Iterable[torch.Tensor]) -> list[str]:
        """Return what training had made or changed and cannot be restored.

        The owner of a missing object is left alone, since a restored flag could claim it exists.
        """
        live = {slot.path: slot for slot in self._slots(self._owners)}
        remade = {
            path: slot.value
            for path, slot in live.items()
            if path in (*state["made"], *state.get("unsaved", ()))
            and self._initial.get(path) != self._summary(slot)
        }
        missing = [path for path in state["made"] if path not in remade]
        lost = missing + [
            path
            for path, kind in state.get("unsaved", {}).items()
            if path not in remade or kind_of(remade[path]) != kind
        ]
        owners = self._owners | self._made_again(remade)
        live |= {slot.path: slot for slot in self._slots(self._made_again(remade))}
        left_alone = {path.rpartition(".")[0] for path in missing}
        objects, in_place = {}, InPlace(weights)
        if saved_objects := state.get("objects"):
            try:
                objects = self._objects.load(saved_objects)
            except Exception:  # the script has been edited, and lacks a class or an object
                lost += saved_objects["paths"]
        for path, saved in (state["values"] | objects).items():
            owner, _, name = path.rpartition(".")
            if owner not in owners:  # the script has dropped it, or its key is another each time
                lost += [owner] * ("[" in owner)
                continue
            if owner in left_alone and not isinstance(saved, torch.nn.Module):
                continue
            slot = live.get(path) or _Slot(path, _tables(owners[owner])[0], name)
            if path in objects:
                _put(owners[owner], slot, saved)
            elif isinstance(slot.value, torch.optim.Optimizer):
                load_in_place(slot.value, saved)
            elif isinstance(slot.value, torch.nn.Parameter) and slot.value.shape == saved.shape:
                slot.value.detach().copy_(saved)
            else:
                slot.held[slot.key] = in_place.restored(slot.value, saved)
            self._changed.add(path)
        for slot in (live[path] for path in state.get("gone", ()) if path in live):
            del slot.held[slot.key]
        now = count_hooks(self._model)
        before = state.get("hooks", now)
        others = [name for name in before | now if before.get(name) != now.get(name)]
        return [*dict.fromkeys(lost), *(f"the hooks of {name}" for name in others)]

    def _find_owners(self, roots: Mapping[str, object]) -> dict[str, object]:
        """Walk the attributes and what containers hold, and give each object a name."""
        owners, queue = dict(roots), collections.deque(roots.items())
        self._named |= roots
        seen = self._known | set(map(id, roots.values()))
        while queue:
            slots = self._slots(dict([queue.popleft()]))
            for path, thing in (each for slot in slots for each in _parts(slot.path, slot.value)):
                if id(thing) not in seen:
                    seen.add(id(thing))
                    self._named[path] = thing
                    if _is_an_owner(thing):
                        owners[path] = thing
                        queue.append((path, thing))
        return owners

    def _made_again(self, made: Mapping[str, object]) -> dict[str, object]:
        named = set(map(id, self._named.values())) if made else ()
        return {k: v for k, v in made.items() if _is_an_owner(v) and id(v) not in named}

    def _slots(self, owners: Mapping[str, object]) -> Iterator[_Slot]:
        for owner, thing in owners.items():
            inner = _OF_ANY_MODULE if isinstance(thing, torch.nn.Module) else ()
            for held in _tables(thing):
                for key in list(held):
                    if key not in self._ignored and key not in inner:
                        yield _Slot(f"{owner}.{key}", held, key)

    def _summary(self, slot: _Slot) -> object:
        most = _MOST_BYTES if slot.path.startswith(DATAMODULE) else float("inf")
        return _summary(slot.value, self._known, most)


def _is_a_config(value: object) -> bool:
    """Return True for a dict such as `hparams`, of which each key is an attribute."""
    if not isinstance(value, dict) or type(value) in _MAPPINGS or _is_large(value):
        return False
    return bool(value) and all(isinstance(key, str) and "." not in key for key in value)


def _is_an_owner(value: object) -> bool:
    is_usual = holds_state(cast(Hashable, type(value))) and hasattr(value, "__dict__")
    return _is_a_config(value) or (is_usual and not isinstance(value, (dict, *_SEQUENCES)))


def _tables(owner: Any) -> list[dict[str, Any]]:
    if isinstance(owner, dict):
        return [owner]
    names = ("_buffers", "_parameters", "_modules") if isinstance(owner, torch.nn.Module) else ()
    return [vars(owner), *(vars(owner)[name] for name in names)]


def _items(value: Any) -> Iterable[tuple[object, Any]] | None:
    """Return the content of a container, or of an object with `__slots__`."""
    if isinstance(value, dict):
        return None if _is_a_config(value) else value.items()
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    kind: Any = type(value)
    if hasattr(kind, "__slots__") and holds_state(kind) and not hasattr(value, "__dict__"):
        return [(name, getattr(value, name, None)) for name in kind.__slots__]
    return None


def _is_large(value: Any) -> bool:
    return isinstance(value, (dict, *_SEQUENCES)) and len(value) > _MOST_ITEMS


def _parts(path: str, value: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, object]]:
    """Yield the objects in a value that are not themselves saved as values."""
    if (items := _items(value)) is not None:
        for key, item in items if depth and not _is_large(value) else ():
            if type(item) not in _SCALARS:
                yield from _parts(f"{path}[{key!r}]", item, depth - 1)
    elif not (_is_plain(value) or _advances(value) or isinstance(value, enum.Enum)):
        yield path, value


def _put(owner: object, slot: _Slot, saved: Any) -> None:
    """Set an attribute. A container is refilled, since the script may have another name for it."""
    live = slot.value
    is_alike = type(live) is type(saved) and live is not saved and not _is_a_config(live)
    if is_alike and isinstance(live, dict | list | set | collections.deque):
        live.clear()
        getattr(live, "extend" if hasattr(live, "extend") else "update")(saved)
        return
    if isinstance(owner, torch.nn.Module) and isinstance(saved, torch.nn.Module):
        setattr(owner, slot.key, saved)
    else:
        slot.held[slot.key] = saved


def _advances(value: object) -> bool:
    return (
        isinstance(value, Iterator)
        and not isinstance(value, (io.IOBase, *DATA))
        and not _is_an_owner(value)
    )


def _is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    kind = type(value)
    if kind in _MAPPINGS:
        is_usual = depth and getattr(value, "default_factory", None) in _FACTORIES
        return bool(is_usual) and all(_is_plain(pair, depth) for pair in value.items())
    if kind in _SEQUENCES:
        return bool(depth) and all(_is_plain(item, depth - 1) for item in value)
    if kind is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.kind != "O")
    return kind in _SCALARS or kind in GENERATORS or has_checksum(value)


def _summary(value: Any, known: Container[int], most_bytes: float, depth: int = _DEEPEST) -> object:
    """Return what changes when the value does. Large tables count as constant while they stay."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.generic):
        return value if value == value else "nan"
    if id(value) in known:
        return "object", id(value)
    if has_checksum(value) and value.nbytes <= most_bytes:
        return value.shape, checksums({"": value})
    if kind is np.ndarray and value.dtype.kind != "O" and value.nbytes <= _MOST_BYTES:
        return value.shape, zlib.crc32(value.tobytes())
    if _is_large(value):
        return id(value), len(value)
    if depth and (items := _items(value)) is not None:
        return [(key, _summary(item, known, most_bytes, depth - 1)) for key, item in items]
    return object() if kind in GENERATORS or _advances(value) else ("object", id(value))
