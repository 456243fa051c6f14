"""Every kind of state that decides what the next step does, each with its save and its load."""

import functools
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.common.seeds import derive, reseed_untouched, seed_all
from paceline.common.tensor_files import is_sharded
from paceline.training import random_state
from paceline.training.checkpoint import files, optimizers, sharded
from paceline.training.checkpoint.frozen import FrozenWeights
from paceline.training.checkpoint.in_place import InPlace
from paceline.training.checkpoint.portable import freeze
from paceline.training.checkpoint.tracking import tracker
from paceline.training.console import notice
from paceline.training.current_run import current_run
from paceline.training.data.order import Feed
from paceline.training.gradients import SpentGradients
from paceline.training.parallel import unwrapped
from paceline.training.stateful import Saved, Scope, State, Stateful


class Registry:
    """The named stateful objects of a session. They are saved and loaded in this order.

    To save a new kind of state, write a `Stateful` and give it a line here.
    """

    def __init__(self, scope: Scope) -> None:
        self.models = _Models(scope)
        self.optimizers = _Optimizers(scope)
        self.loose_parameters = _LooseParameters(scope)
        self.schedulers = _Schedulers(scope)
        self.scaler = _Scaler(scope)
        self.random = _Random(scope)
        self.adapter = scope.adapter
        self.settings = _Settings(scope)
        self.modes = _Modes(scope)
        self.reducers = _Reducers(scope)
        self.stop_request = _StopRequest(scope)
        self.gradients = _Gradients(scope)
        self.data = _Data()
        self.variables = tracker.Tracker(scope)

    def __iter__(self) -> Iterator[Stateful]:
        return iter(vars(self).values())

    @property
    def rank_copies(self) -> dict[str, tuple[str, ...]]:
        return {**self.adapter.rank_copies, tracker.KEY: (tracker.KEY,)}


class _Scoped(Stateful):
    def __init__(self, scope: Scope) -> None:
        self._scope, self._replica = scope, scope.replica
        self._rank = scope.replica.distributed.rank


class _Models(_Scoped):
    frozen: FrozenWeights | None = None
    """Set for a framework's one model. Scripts read the checkpoints of other APIs themselves."""

    def prepare(self) -> None:
        if self._scope.adapter.is_framework:
            self.frozen = FrozenWeights(self._replica.models[0], self._replica.device)

    def shared_state(self) -> State:
        states = [unwrapped(model).state_dict() for model in self._replica.models]
        frozen = {"frozen": self.frozen.take_out(states[0])} if self.frozen else {}
        return {"models_state_dict": states, **frozen}

    def load_shared(self, saved: Saved) -> None:
        left_out = self._restore_frozen(saved)
        for model, weights in saved.paired(self._replica.models, "models"):
            own = model.state_dict() if model in self._replica.gradients.sharded else {}
            for name in filter(weights.__contains__, own):
                weights[name] = sharded.laid_out_as(own[name], weights[name])
            files.load_weights(unwrapped(model), weights, saved.where, left_out)

    def _restore_frozen(self, saved: Saved) -> Set[str] | None:
        if not (self.frozen and (record := saved.shared.get("frozen"))):
            return None
        if not record.get("is_restored"):
            record["is_restored"] = True
            if other := self.frozen.restore(record, saved.base):
                what = f"{len(other)} frozen weights, such as '{other[0]}'"
                self._scope.accept_change(what, "Training goes on with the script's.")
        return set(record["sums"])

    def rank_state(self) -> State:
        models = self._replica.gradients.parallel_models if self._rank else []
        return {"unshared": [model.unshared() for model in models]}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        unshared = own.get("unshared", ()) if own else ()
        for model, values in zip(self._replica.gradients.parallel_models, unshared, strict=False):
            for name, tensor in model.unshared().items():
                tensor.detach().copy_(values.get(name, tensor))


class _Optimizers(_Scoped):
    def shared_state(self) -> State:
        states = [optimizers.shared_state(each) for each in self._replica.optimizers]
        return {"optimizers_state_dict": states}

    def rank_state(self) -> State:
        live = self._replica.optimizers
        state: State = {"partitions": [optimizers.partition(each) for each in live]}
        if self._rank == 0:
            places = {parameter: index for index, parameter in enumerate(self._scope.parameters())}
            state["groups"] = [optimizers.groups_of(each, places) for each in live]
        return state

    def load_shared(self, saved: Saved) -> None:
        live = self._replica.optimizers
        for optimizer, groups in zip(live, saved.chief.get("groups", ()), strict=False):
            optimizers.add_missing_groups(optimizer, groups, self._scope.parameters())
        for index, (optimizer, state) in enumerate(saved.paired(live, "optimizers")):
            partitions = [own["partitions"][index] for own in saved.ranks if "partitions" in own]
            optimizers.load(optimizer, state, partitions)
            if self._replica.gradients.sharded:
                for parameter, slots in optimizer.state.items():
                    slots.update({k: sharded.laid_out_as(parameter, v) for k, v in slots.items()})


class _LooseParameters(_Scoped):
    """Parameters that an optimizer trains and no wrapped model holds."""

    def prepare(self) -> None:
        """Start every rank from the chief's values, as DDP does for a model."""
        loose, distributed = self._replica.gradients.loose_parameters(), self._replica.distributed
        if loose and distributed.size > 1 and not self._scope.adapter.is_framework:
            self._assign(distributed.broadcast(freeze(loose)))

    def shared_state(self) -> State:
        loose = self._replica.gradients.loose_parameters()
        return {"loose_parameters": loose} if loose else {}

    def load_shared(self, saved: Saved) -> None:
        self._assign(saved.shared.get("loose_parameters") or [])

    @torch.no_grad()
    def _assign(self, values: list[torch.Tensor]) -> None:
        parameters = self._replica.gradients.loose_parameters()
        if [value.shape for value in values] == [parameter.shape for parameter in parameters]:
            for parameter, value in zip(parameters, values, strict=True):
                parameter.copy_(value)
        else:
            notice("the checkpoint does not fit the parameters outside models, which start anew.")


class _Schedulers(_Scoped):
    def shared_state(self) -> State:
        return {"lr_schedulers_state_dict": [s.state_dict() for s in self._replica.schedulers]}

    def load_shared(self, saved: Saved) -> None:
        in_place = InPlace(self._scope.parameters())
        for scheduler, state in saved.paired(self._replica.schedulers, "lr_schedulers"):
            scheduler.load_state_dict(in_place.attributes(scheduler, state))


class _Scaler(_Scoped):
    def shared_state(self) -> State:
        scaler = self._replica.scaler
        return {} if scaler is None else {"scaler_state_dict": scaler.state_dict()}

    def load_shared(self, saved: Saved) -> None:
        if self._replica.scaler is not None and saved.shared.get("scaler_state_dict"):
            self._replica.scaler.load_state_dict(saved.shared["scaler_state_dict"])


class _Random(_Scoped):
    at_epoch_start: State | None = None

    def prepare(self) -> None:
        if not self._scope.adapter.is_framework:
            self._seed_by_rank()

    def _seed_by_rank(self) -> None:
        """Give each rank a seed of its own, so that they do not all drop out the same units."""
        if self._rank:
            seed = derive(torch.initial_seed(), "rank", self._rank, self._scope.progress.step)
            if not (self._scope.adapter.keeps_script_seeds and self._replica.is_seeded_by_script):
                seed_all(seed)
            torch.manual_seed(seed)
            if run := current_run():
                reseed_untouched(run.plan.seed, seed)

    def shared_state(self) -> State:
        return {"rng_state": random_state.capture(self._replica.device)}

    def load_shared(self, saved: Saved) -> None:
        if "rng_state" in saved.shared and self._rank == 0:
            random_state.restore(saved.shared["rng_state"], self._replica.device)

    def rank_state(self) -> State:
        now = random_state.capture(self._replica.device)
        return {"random": now, "random_at_epoch_start": self.at_epoch_start}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        if own:
            random_state.restore(own["random"], self._replica.device)
            self.at_epoch_start = own.get("random_at_epoch_start")
        else:
            random_state.restore(ranks[0]["random"])
            self._seed_by_rank()


class _Settings(_Scoped):
    """What the script set its optimizers and schedulers up with, so that an edit takes effect."""

    def prepare(self) -> None:
        self._initial: dict[int, optimizers.Settings | None] = {}
        if not self._replica.first_step_was_read:  # else the settings may follow from the step
            live, schedulers = self._tuned()
            for each in (*live, *schedulers, *self._scope.adapter.tunable()):
                self._initial[id(each)] = optimizers.settings_of(each)

    def rank_state(self) -> State:
        if self._rank:
            return {}
        return {"settings": [[self._initial.get(id(e)) for e in kind] for kind in self._tuned()]}

    def load_shared(self, saved: Saved) -> None:
        named = []
        for things, before in zip(self._tuned(), saved.chief.get("settings", ()), strict=False):
            for thing, old in zip(things, before, strict=False):
                new = self._initial.get(id(thing))
                for _, key, was, now in optimizers.changes(old, new):
                    name = f"{type(thing).__name__}'s {key.removeprefix('initial_').lstrip('_')}"
                    if key in ("_schedule_phases", "function"):  # a list of dicts, and a digest
                        named.append(name)
                    elif key != "base_lrs":
                        named.append(f"{name}: {was} -> {now}")
                optimizers.take_changes(thing, old, new)
        if named:
            what = "; ".join(dict.fromkeys(named))
            self._scope.accept_change(what, "Training goes on with that.")

    def _tuned(self) -> tuple[list[Any], list[Any]]:
        own = filter(optimizers.is_scheduler, self._scope.adapter.helpers())
        return self._replica.optimizers, [*self._replica.schedulers, *own]


class _Modes(_Scoped):
    """Each module's `training` and each parameter's `requires_grad`, where training changed it."""

    def prepare(self) -> None:
        self._initial = self.read()

    def rank_state(self) -> State:
        return {"modes": {k: v for k, v in self.read().items() if self._initial.get(k) != v}}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        self.apply((own or ranks[0]).get("modes", {}))

    def read(self) -> dict[str, bool]:
        return {name: getattr(holder, attribute) for name, holder, attribute in self._flags()}

    def apply(self, modes: dict[str, bool]) -> None:
        for name, holder, attribute in self._flags():
            if name in modes:
                setattr(holder, attribute, modes[name])

    def _flags(self) -> Iterator[tuple[str, object, str]]:
        for index, model in enumerate(self._scope.modules()):
            for prefix, module in model.named_modules(prefix=str(index)):
                yield prefix, module, "training"
                for name, parameter in module._parameters.items():
                    if parameter is not None:
                        yield f"{prefix}.{name}", parameter, "requires_grad"


class _Reducers(_Scoped):
    def rank_state(self) -> State:
        return {"reducers": self._replica.reducers.state() if self._scope.window else None}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        if ranks[0]["reducers"]:
            self._replica.reducers.load([each["reducers"] for each in ranks])


class _StopRequest(_Scoped):
    def rank_state(self) -> State:
        return {"stop_requested": self._replica.stop_requested}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        # It counts only while the boundary to stop at is still to come.
        if self._scope.window or self._scope.progress.validation_due:
            self._replica.stop_requested |= any(each["stop_requested"] for each in ranks)


class _Gradients(_Scoped):
    """Gradients that a later optimizer step will use, as in the middle of an accumulation."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.spent = SpentGradients()

    def shared_state(self) -> State:
        if not self._replica.gradients.sharded:
            return {}
        parameters = enumerate(self._replica.gradients.parameters())
        return {"sharded_gradients": {i: p.grad for i, p in parameters if is_sharded(p.grad)}}

    def load_shared(self, saved: Saved) -> None:
        if saved.ranks:
            parameters = self._replica.gradients.parameters()
            for index, gradient in saved.shared.get("sharded_gradients", {}).items():
                parameters[index].grad = gradient.to(parameters[index].device)

    def rank_state(self) -> State:
        replica, parameters = self._replica, self._replica.gradients.parameters()
        spent = [index for index, p in enumerate(parameters) if self.spent.is_droppable(p)]
        gradients = [None if is_sharded(p) else p.grad for p in parameters]
        for index in spent:
            gradients[index] = None
        # Once synced, gradients are the same on every rank, and only the chief's are saved.
        is_accumulating = self._scope.progress.step % replica.aggregation_frequency != 0
        may_differ = replica.gradients.are_unsynced or self._scope.adapter.is_framework
        is_needed = is_accumulating or may_differ or self._rank == 0
        return {"gradients": gradients if is_needed else None, "spent": spent}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        gradients = [each["gradients"] for each in ranks if each["gradients"] is not None]
        if len(gradients) == len(ranks) == self._replica.distributed.size:
            gradients = [gradients[self._rank]]
        parameters = self._replica.gradients.parameters()
        if len(gradients[0]) != len(parameters):
            return
        self.spent.stand_in_for([parameters[index] for index in ranks[0].get("spent", ())])
        for parameter, *of_ranks in zip(parameters, *gradients, strict=True):
            if present := [gradient for gradient in of_ranks if gradient is not None]:
                mean = functools.reduce(torch.add, present) / len(of_ranks)
                parameter.grad = sharded.laid_out_as(parameter, mean.to(parameter.device))


@dataclass
class _Data(Stateful):
    """What the feed needs beside the position, which is in the manifest."""

    feed: Feed | None = None
    loaded: list[Any] = field(default_factory=list)
    """Each saved rank's state, until the feed starts."""

    def rank_state(self) -> State:
        return {"feed": self.feed and self.feed.state()}

    def load_rank(self, own: State | None, ranks: list[State]) -> None:
        self.loaded = [each["feed"] for each in ranks]
