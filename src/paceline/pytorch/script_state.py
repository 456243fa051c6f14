"""A `Loop`'s state beside its models: what `keep` lists, and optimizers that are seen to step."""

import copy
import functools
import gc
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paceline.common.tensor_files import is_sharded
from paceline.errors import Changed, InvalidType, InvalidValue
from paceline.training.checkpoint import optimizers
from paceline.training.checkpoint.in_place import InPlace
from paceline.training.checkpoint.optimizers import Optimizer
from paceline.training.console import notice
from paceline.training.gradients import parameters_of
from paceline.training.replica import Replica
from paceline.training.stateful import Adapter, Saved

_KEY = "kept"
_GENERATORS = ("get_state", "getstate", "bit_generator")


@dataclass(eq=False)
class _Awaited:
    """A saved optimizer that the restarted script does not have yet."""

    key: tuple[str, str]
    made_in: int | None
    state: dict[str, Any]
    is_carried: bool = False
    """The script holds it from one epoch to the next."""


class ScriptState(Adapter):
    """Checkpoints store it in the place of a callback named "kept"."""

    def __init__(self, things: Sequence[Any], replica: Replica) -> None:
        super().__init__()
        self.rank_copies = {_KEY: ("callbacks", _KEY, "states")}
        self.runs_user_code, self.keeps_script_seeds = True, True
        things = things if isinstance(things, list | tuple) else [things]
        listed = [each for each in things if isinstance(each, Optimizer)]
        known = {id(each) for each in (*listed, *replica.models)}
        known |= {id(model.module) for model in replica.models if hasattr(model, "module")}
        self._replica, self.kept = replica, [each for each in things if id(each) not in known]
        self.modules = [each for each in self.kept if isinstance(each, torch.nn.Module)]
        if not replica.models:
            raise InvalidValue("a resume needs the model. Write model = loop.wrap_model(model).")
        for thing in self.kept:
            is_known = isinstance(thing, dict) or any(hasattr(thing, n) for n in _GENERATORS)
            if not is_known and not hasattr(thing, "load_state_dict"):
                raise InvalidType(
                    f"keep has a {type(thing).__name__}, which cannot be restored in place. Put "
                    "it in a dict, and keep that."
                )
        replica.optimizers.clear()
        for optimizer in listed:
            replica.add_optimizer(optimizer)
        self._alive = _optimizers_and_their_helpers()
        self._found: dict[Optimizer, int | None] = {}
        """Each unlisted optimizer, with the epoch that made it, or None if it came before them."""
        self._helpers: list[Any] = []
        self._awaited: list[_Awaited] = []
        self._awaited_helpers: dict[Any, Any] = {}
        self._once_held = weakref.WeakSet[Optimizer]()
        self.held_now: Callable[[], Container[object]] = tuple
        """Returns what the script's variables lead to."""
        self.epoch = 0
        self._find_helpers(self._alive)
        # Parameters outside the models have gradients to average and save before the first step.
        weights = set(self._weights())
        unlisted = [e for e in self._alive if isinstance(e, Optimizer) and not self._is_saved(e)]
        for optimizer in sorted(unlisted, key=self._key):
            if len({p in weights for p in parameters_of(optimizer)}) == 2:
                self._adopt(optimizer, None, self._alive)

    def tunable(self) -> list[Any]:
        """Return the optimizers and schedulers whose settings a user may have changed."""
        everything = {id(each): each for each in (*self._alive, *self.kept)}.values()
        return [e for e in everything if isinstance(e, Optimizer) or optimizers.is_scheduler(e)]

    def helpers(self) -> list[Any]:
        return [*filter(optimizers.is_scheduler, self.kept), *self._helpers]

    def adopt_held_optimizers(self) -> None:
        """Save the models' optimizers from the start, since a schedule may run before they step."""
        held, weights = self.held_now(), set(self._weights())
        unused = (e for e in self._alive if isinstance(e, Optimizer) and e in held and not e.state)
        for optimizer in sorted(unused, key=self._key):
            if weights.issuperset(parameters_of(optimizer)) and not self._is_saved(optimizer):
                self._adopt(optimizer, None, self._alive)

    def note_step(self, optimizer: Optimizer) -> None:
        """Adopt an optimizer that steps and that the script did not list."""
        replica = self._replica
        if self._is_saved(optimizer):
            return
        if any(optimizer is each for each in self._alive):
            self._adopt(optimizer, None, self._alive)
        elif not set(self._weights()).isdisjoint(parameters_of(optimizer)):
            for older, made_in in list(self._found.items()):  # which the new one replaces
                if made_in is not None and self._key(older) == self._key(optimizer):
                    self._release(older)
            is_scheduled = "initial_lr" in optimizer.param_groups[0]
            alive = _optimizers_and_their_helpers() if is_scheduled else self._alive
            self._adopt(optimizer, self.epoch, alive)
            self.release_dropped_optimizers()
        else:
            return  # of a passing tensor, such as an adversarial input
        replica.gradients.before_optimizer_step(optimizer)

    def release_dropped_optimizers(self) -> None:
        """Stop saving those that training has made, and that its variables no longer hold."""
        late = [each for each, made_in in self._found.items() if made_in is not None]
        held = self.held_now() if late else ()
        for optimizer in late:
            if optimizer in held:
                self._once_held.add(optimizer)
            elif optimizer in self._once_held:
                self._release(optimizer)

    def before_load(self, checkpoint: dict[str, Any]) -> None:
        """Find the checkpoint's unlisted optimizers among those that the script has made."""
        found = checkpoint.get("callbacks", {}).get(_KEY, {}).get("found", [])
        while self._found:
            self._replica.optimizers.remove(self._found.popitem()[0])
        states = checkpoint["optimizers_state_dict"]
        listed = states[: len(states) - len(found)]
        for (key, made_in), state in zip(found, states[len(listed) :], strict=True):
            if made_in is None and self._adopt_by(key, None, self._alive):
                listed.append(state)
            else:
                self._awaited.append(_Awaited(key, made_in, state))
        checkpoint["optimizers_state_dict"] = listed

    def restore_carried_optimizers(self) -> None:
        """Load the optimizers that earlier epochs have made, which variables have brought back."""
        held, others = self._late() if self._awaited else ([], [])
        for awaited in list(self._awaited):
            if any(self._key(each) == awaited.key for each in held):
                awaited.is_carried = True
                if self._restore(awaited, [*held, *others], held):
                    self._awaited.remove(awaited)

    def restore_late_optimizers(self, is_mid_epoch: bool) -> None:
        """Load the optimizers that the top of an epoch makes, which exist only now."""
        all_awaited, self._awaited = self._awaited, []
        held, others = self._late() if all_awaited else ([], [])
        for awaited in all_awaited:
            is_made_anew = awaited.made_in == self.epoch - 1 and not awaited.is_carried
            if is_made_anew and not is_mid_epoch:
                if self._adopt_by(awaited.key, awaited.made_in, [*held, *others]):
                    continue
            elif any(self._restore(awaited, [*held, *others], each) for each in (held, others)):
                continue
            if awaited.made_in is None:
                notice(f"the script no longer makes the checkpoint's {awaited.key[0]}.")
                continue
            raise Changed(
                f"the script made a new {awaited.key[0]} in epoch {awaited.made_in}. It or its "
                "scheduler could not be saved, and the restart has not made it again. Make it "
                "before the loop, or whenever the epoch is at least that one and it is not yet "
                "made. Then resume."
            )

    def _late(self) -> tuple[list[Any], list[Any]]:
        """Return the new optimizers that the script's variables hold, and all other new things."""
        early, held = set(map(id, self._alive)), self.held_now()
        late = [each for each in _optimizers_and_their_helpers() if id(each) not in early]
        own = [each for each in late if isinstance(each, Optimizer) and each in held]
        self._once_held.update(own)
        return own, [each for each in late if each not in own]

    def _restore(self, awaited: _Awaited, alive: list[Any], candidates: list[Any]) -> bool:
        """Adopt and load one of the candidates, unless a scheduler that it had is missing."""
        if not self._adopt_by(awaited.key, awaited.made_in, candidates):
            return False
        self._find_helpers([*self._helpers, *alive])
        wanted = {name for name in self._awaited_helpers if str(awaited.key) in name}
        if not wanted <= dict(self._named_helpers()).keys():
            self._release(self._replica.optimizers[-1])
            return False
        optimizers.load_in_place(self._replica.optimizers[-1], awaited.state)
        self._load_helpers(InPlace(self._weights()))
        return True

    def shared_state(self) -> dict[str, Any]:
        return {"callbacks": {_KEY: self.state_dict()}}

    def load_shared(self, saved: Saved) -> None:
        if _KEY in saved.shared.get("callbacks", {}):
            self.load_state_dict(saved.shared["callbacks"][_KEY])
        else:
            notice("the checkpoint has no state for `keep`, which starts anew.")

    def rank_state(self) -> dict[str, Any]:
        if self._replica.distributed.rank == 0:
            return {_KEY: None}
        # A sharded module is saved in parts, with the shared state.
        sharded = {id(each) for each in self.modules if any(map(is_sharded, each.parameters()))}
        return {_KEY: [None if id(each) in sharded else _state_of(each) for each in self.kept]}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"states": [_state_of(thing) for thing in self.kept]}
        if self._found:
            state["found"] = [(self._key(each), made_in) for each, made_in in self._found.items()]
        if self._helpers:
            state["helpers"] = {key: each.state_dict() for key, each in self._named_helpers()}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(states := state_dict["states"]) != len(self.kept):
            raise Changed(
                f"the checkpoint holds {len(states)} things beside models and optimizers, and "
                f"`keep` has {len(self.kept)}. Restore that list, or start a new run."
            )
        in_place = InPlace(self._weights(), self._replica.optimizers)
        for thing, state in zip(self.kept, states, strict=True):
            if hasattr(thing, "load_state_dict"):
                thing.load_state_dict(in_place.attributes(thing, state))
            elif (restored := in_place.restored(thing, state)) is not thing:
                thing.clear()  # a dict of another class
                thing.update(restored)
        self._awaited_helpers |= state_dict.get("helpers", {})
        self._load_helpers(in_place)

    def remember(self) -> tuple[Any, ...]:
        groups = [group for each in self._replica.optimizers for group in each.param_groups]
        settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        for optimizer in self._replica.optimizers:
            vars(optimizer)["add_param_group"] = functools.partial(_add_group_once, optimizer)
        shared = {id(each): each for each in (*self._replica.optimizers, *self._weights())}
        buffers = {name: buffer.clone() for name, buffer in self._buffers().items()}
        return groups, buffers, *copy.deepcopy((settings, self.state_dict()), shared)

    def undo_since(self, remembered: tuple[Any, ...]) -> None:
        """Undo what the top of an epoch has done for a second time, such as a scheduler's step."""
        groups, buffers, settings, state = remembered
        for name, buffer in self._buffers().items():
            if name in buffers and buffers[name].shape == buffer.shape:
                buffer.detach().copy_(buffers[name])
        for optimizer in self._replica.optimizers:
            vars(optimizer).pop("add_param_group", None)
        for group, before in zip(groups, settings, strict=True):
            group.update(before)
        self.load_state_dict(state)

    def _is_saved(self, optimizer: Optimizer) -> bool:
        """Return True if it is saved, alone or by a wrapper such as ZeRO or Lookahead (not SAM)."""
        return any(
            each is optimizer
            or (
                any(optimizer is held for held in vars(each).values())
                and (each.state is optimizer.state or optimizers.is_partitioned(each))
            )
            for each in self._replica.optimizers
        )

    def _weights(self) -> list[torch.Tensor]:
        models = (*self._replica.models, *self.modules)
        return [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]

    def _buffers(self) -> dict[str, torch.Tensor]:
        models = enumerate(self._replica.models)
        return {k: v for index, model in models for k, v in model.named_buffers(str(index))}

    def _key(self, optimizer: Optimizer) -> tuple[str, str]:
        """Identify it across processes, by its class and the parameters of its first group."""
        places = {weight: index for index, weight in enumerate(self._weights())}
        group = optimizer.param_groups[0]["params"]
        return type(optimizer).__name__, str([places.get(p, tuple(p.shape)) for p in group])

    def _adopt_by(self, key: tuple[str, str], made_in: int | None, alive: list[Any]) -> bool:
        unsaved = (
            e for e in alive if isinstance(e, Optimizer) and e not in self._replica.optimizers
        )
        # One that has stepped in this process is left over from an earlier training.
        matches = sorted((e for e in unsaved if self._key(e) == key), key=lambda e: bool(e.state))
        if matches:
            self._adopt(matches[0], made_in, alive)
        return bool(matches)

    def _adopt(self, optimizer: Optimizer, made_in: int | None, alive: list[Any]) -> None:
        self._found[self._replica.add_optimizer(optimizer)] = made_in
        self._find_helpers([*self._helpers, *alive])

    def _release(self, optimizer: Optimizer) -> None:
        self._replica.optimizers.remove(optimizer)
        del self._found[optimizer]
        self._find_helpers(self._helpers)

    def _find_helpers(self, alive: list[Any]) -> None:
        """Find the loss scalers, and the schedulers of saved optimizers, that are not yet saved."""
        known = self._replica.optimizers
        schedulers = [
            each
            for each in filter(optimizers.is_scheduler, alive)
            if any(optimizers.shares_groups(each.optimizer, optimizer) for optimizer in known)
        ]
        inner = (inner for each in schedulers for inner in optimizers.inner_schedulers(each))
        saved = set(map(id, (*self.kept, *inner)))
        scalers = [e for e in alive if isinstance(e, torch.amp.GradScaler) and e.is_enabled()]
        helpers = {id(each): each for each in (*schedulers, *scalers) if id(each) not in saved}
        # By their settings, since the order in which they are found differs between processes.
        new = [each for each in helpers.values() if not any(each is old for old in self._helpers)]
        new.sort(key=lambda each: (type(each).__name__, repr(optimizers.settings_of(each))))
        self._helpers = [each for each in self._helpers if id(each) in helpers] + new

    def _named_helpers(self) -> list[tuple[str, Any]]:
        named: dict[str, Any] = {}
        for each in self._helpers:
            of = self._key(each.optimizer) if optimizers.is_scheduler(each) else ""
            name = f"{type(each).__name__} {of}"
            while name in named:
                name += "'"
            named[name] = each
        return list(named.items())

    def _load_helpers(self, in_place: InPlace) -> None:
        for name, each in self._named_helpers():
            if (state := self._awaited_helpers.pop(name, None)) is not None:
                each.load_state_dict(in_place.attributes(each, state))


def _add_group_once(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Add the group, unless the checkpoint has already brought it back."""
    given = [group["params"]] if isinstance(group["params"], torch.Tensor) else [*group["params"]]
    tensors = {each[1] if isinstance(each, tuple) else each for each in given}
    if not tensors <= set(parameters_of(optimizer)):
        type(optimizer).add_param_group(optimizer, {**group, "params": given})


def _state_of(thing: Any) -> Any:
    return thing.state_dict() if hasattr(thing, "load_state_dict") else thing


def _optimizers_and_their_helpers() -> list[Any]:
    """Return all live optimizers, schedulers and scalers, also those that have not stepped."""
    everything = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, everything))
        if {"step", "load_state_dict"} <= {name for base in kind.__mro__ for name in vars(base)}
    }
    return [each for each in everything if type(each) in kinds]
