"""Save and restore optimizers whole, and let the settings that a user has changed take effect."""

import argparse
import bisect
import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import types
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ChainedScheduler, CyclicLR, LambdaLR, OneCycleLR, SequentialLR

from paceline.errors import Changed
from paceline.training.gradients import parameters_of

Optimizer = torch.optim.Optimizer
Settings = list[dict[str, Any]]
"""One dict for each parameter group, or for a scheduler and each one inside it."""

_PROGRESS = ("last_epoch", "_step_count", "_last_lr", "lr")


def is_partitioned(optimizer: Optimizer) -> bool:
    """Return True if each rank holds the state of only some parameters, as with ZeRO."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def shared_state(optimizer: Optimizer) -> dict[str, Any]:
    return Optimizer.state_dict(optimizer) if is_partitioned(optimizer) else optimizer.state_dict()


def partition(optimizer: Any) -> dict[int, Any]:
    """Return this rank's state, by each parameter's index in the whole optimizer."""
    own = optimizer.optim.state if is_partitioned(optimizer) else {}
    return {i: own[p] for i, p in enumerate(parameters_of(optimizer) if own else ()) if p in own}


def load(optimizer: Any, shared: dict[str, Any], partitions: Sequence[dict[int, Any]]) -> None:
    """Load the optimizer. `partitions` may come from another number of ranks."""
    if not is_partitioned(optimizer):
        load_in_place(optimizer, shared)
        return
    Optimizer.load_state_dict(optimizer, shared)
    saved = {index: state for each in partitions for index, state in each.items()}
    places = {parameter: index for index, parameter in enumerate(parameters_of(optimizer))}
    own = enumerate(places[parameter] for parameter in parameters_of(optimizer.optim))
    state = {local: saved[index] for local, index in own if index in saved}
    optimizer.optim.load_state_dict({**optimizer.optim.state_dict(), "state": state})


def load_in_place(optimizer: Any, saved: dict[str, Any]) -> None:
    """Load into the existing groups and state, which a wrapper such as SAM shares."""
    held = [optimizer, *(each for each in vars(optimizer).values() if isinstance(each, Optimizer))]
    before = [(each, each.param_groups, each.state) for each in held]
    optimizer.load_state_dict(saved)
    for each, groups, state in before:
        for group, loaded in zip(groups, each.param_groups, strict=True):
            group.update(loaded)
        if each.state is not state:
            state.clear()
            state.update(each.state)
        vars(each).update({"param_groups": groups} if "param_groups" in vars(each) else {})
        vars(each).update({"state": state} if "state" in vars(each) else {})


def shares_groups(one: Optimizer, other: Optimizer) -> bool:
    return any(a is b for a, b in zip(one.param_groups, other.param_groups, strict=False))


def groups_of(optimizer: Optimizer, places: dict[torch.Tensor, int]) -> list[list[int | None]]:
    """Return the index in the models of each group's parameters."""
    return [[places.get(p) for p in group["params"]] for group in optimizer.param_groups]


def add_missing_groups(
    optimizer: Optimizer, groups: list[list[int | None]], parameters: list[torch.Tensor]
) -> None:
    """Add the parameter groups that the script had added during training."""
    for group in groups[len(optimizer.param_groups) :]:
        known = [parameters[i] for i in group if i is not None and i < len(parameters)]
        if len(known) != len(group):
            raise Changed(
                f"the checkpoint's {type(optimizer).__name__} has a group of parameters that are "
                "in no wrapped model. Add that group before training starts."
            )
        optimizer.add_param_group({"params": known})


def settings_of(thing: Any) -> Settings | None:
    """Return an optimizer's or scheduler's settings, or None if training has changed them."""
    is_optimizer = isinstance(thing, Optimizer)
    if getattr(thing if is_optimizer else getattr(thing, "optimizer", None), "state", None):
        return None
    return [{k: copy.deepcopy(v) for k, v in each.items() if _is_plain(v)} for each in _held(thing)]


def changes(before: Settings | None, now: Settings | None) -> Iterator[tuple[int, str, Any, Any]]:
    for index, (old, new) in enumerate(zip(before or (), now or (), strict=False)):
        for key in sorted(old.keys() & new.keys()):
            is_setting = key not in _PROGRESS or (key == "lr" and "initial_lr" not in new)
            if is_setting and repr(old[key]) != repr(new[key]):
                yield index, key, old[key], new[key]


def take_changes(thing: Any, before: Settings | None, now: Settings | None) -> None:
    """Apply edited settings after the load. A new learning rate keeps the decay so far."""
    held, is_rescheduled = _held(thing), False
    for index, key, old, new in changes(before, now):
        values = held[index]
        if isinstance(thing, Optimizer) and key in ("lr", "initial_lr"):
            values["lr"] = values["lr"] / old * new if old else new
        if key != "lr":
            values[key] = copy.deepcopy(new)
        is_rescheduled |= key != "base_lrs"
    if not isinstance(thing, Optimizer) and any(changes(before, now)):
        thing.load_state_dict(thing.state_dict())  # CyclicLR picks its mode's function there
        groups = thing.optimizer.param_groups
        # A cosine that has reached 0 would stay there, since each rate comes from the last.
        for group, rate in zip(groups, _on_schedule(thing) if is_rescheduled else (), strict=False):
            group["lr"] = rate
        if hasattr(thing, "_last_lr"):
            thing._last_lr = [group["lr"] for group in groups]


def _on_schedule(scheduler: Any) -> list[Any]:
    """Return the rates that its settings give at its step, or none if it has no formula."""
    if isinstance(scheduler, SequentialLR):
        phase = bisect.bisect_right(scheduler._milestones, scheduler.last_epoch)
        active = scheduler._schedulers[phase]
        active.last_epoch = scheduler.last_epoch - [0, *scheduler._milestones][phase]
        return _on_schedule(active)
    if isinstance(scheduler, ChainedScheduler):
        if any(isinstance(each, LambdaLR) for each in scheduler._schedulers):
            return []  # it sets the rate, where the others scale it
        groups, parts = scheduler.optimizer.param_groups, map(_on_schedule, scheduler._schedulers)
        return [
            base and base * math.prod(rate / base for rate in rates)
            for base, *rates in zip((each["initial_lr"] for each in groups), *parts, strict=False)
        ]
    if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch > scheduler.total_steps:
        return []
    if isinstance(scheduler, OneCycleLR | CyclicLR | LambdaLR):
        with warnings.catch_warnings():  # torch warns of any call outside `step`
            warnings.simplefilter("ignore", UserWarning)
            return list(scheduler.get_lr())
    return scheduler._get_closed_form_lr() if hasattr(scheduler, "_get_closed_form_lr") else []


def inner_schedulers(scheduler: Any) -> list[Any]:
    values = vars(scheduler).values()
    members = (m for v in values for m in (v if isinstance(v, list | tuple) else [v]))
    return [member for member in members if is_scheduler(member) and member is not scheduler]


def is_scheduler(thing: Any) -> bool:
    can_step = hasattr(type(thing), "step") and hasattr(type(thing), "load_state_dict")
    held = getattr(thing, "__dict__", {}).get("optimizer") if can_step else None
    return isinstance(held, Optimizer) and not isinstance(thing, Optimizer)


def _held(thing: Any) -> list[dict[str, Any]]:
    if isinstance(thing, Optimizer):
        return thing.param_groups
    schedulers = list(with_inner(thing))
    functions = (f for each in schedulers if isinstance(each, LambdaLR) for f in each.lr_lambdas)
    return [*(vars(each) for each in schedulers), *map(_settings_in, functions)]


def with_inner(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in inner_schedulers(scheduler):
        yield from with_inner(inner)


def _settings_in(function: Any) -> dict[str, Any]:
    """Return the numbers that a schedule's function reads, and a digest of its source."""
    if isinstance(function, functools.partial):
        given = {f"argument {i}": each for i, each in enumerate(function.args, start=1)}
        return _settings_in(function.func) | _numbers(given | function.keywords)
    if not isinstance(function, types.FunctionType):
        return {} if inspect.ismethod(function) else getattr(function, "__dict__", {})
    read, source = dict[str, Any](), ""
    with contextlib.suppress(OSError, ValueError):  # no source, or a variable that is not yet set
        variables = inspect.getclosurevars(function)
        read = {**variables.globals, **variables.nonlocals}
        source = inspect.getsource(function).strip()
    for holder in list(read.values()):  # such as `args.epochs`
        if isinstance(holder, argparse.Namespace) or dataclasses.is_dataclass(holder):
            names = function.__code__.co_names
            read |= {name: getattr(holder, name) for name in names if hasattr(holder, name)}
    read |= {name: each.default for name, each in inspect.signature(function).parameters.items()}
    return _numbers(read) | ({"function": zlib.crc32(source.encode())} if source else {})


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out times, which differ in each process."""
    return {k: v for k, v in values.items() if type(v) in (int, float) and abs(v) < 10**9}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)
