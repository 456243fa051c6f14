"""Everything that decides what the next step does: taken for a checkpoint, and put back."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.seeds import derive, reseed_untouched, seed_all
from paceline.common.tensor_files import is_sharded, local_part
from paceline.errors import Changed
from paceline.store.folder import Folder
from paceline.training import random_state
from paceline.training.batches import to_device
from paceline.training.checkpoint import files, optimizers, replicas, sharded
from paceline.training.checkpoint.in_place import InPlace
from paceline.training.checkpoint.portable import freeze, mapped, thaw
from paceline.training.checkpoint.resume import StartingPoint
from paceline.training.checkpoint.slots import Place
from paceline.training.checkpoint.snapshots import Found, Frozen
from paceline.training.checkpoint.spent import SpentGradients
from paceline.training.current_run import current_run
from paceline.training.data.feed import Feed
from paceline.training.hooks import Hooks
from paceline.training.kept import KEY, Kept
from paceline.training.metrics import TrainingWindow
from paceline.training.notices import notice
from paceline.training.parallel import ParallelModel, unwrapped
from paceline.training.progress import Progress
from paceline.training.replica import Replica

_COPIED_BY_TORCH = re.compile(r"/models_state_dict/\d+/(?!.*_extra_state)")
_MOVED_BY_TORCH = re.compile(r"/models_state_dict/|/optimizers_state_dict/\d+/state/")


@dataclass
class TrainingState:
    replica: Replica
    hooks: Hooks
    window: TrainingWindow
    progress: Progress
    is_restart: bool
    """It is automatic, and at the same size, so nothing may have changed."""
    feed: Feed | None = None
    random_at_epoch_start: dict[str, Any] | None = None
    shard_specs: dict[str, Any] = field(default_factory=dict)
    """How each shard that `take` last gave lies in its whole tensor."""

    def __post_init__(self) -> None:
        self.kept = self.hooks if isinstance(self.hooks, Kept) else None
        self.spent = SpentGradients()
        self._first_modes: dict[str, bool] = {}
        self._first_settings: dict[int, optimizers.Settings | None] = {}

    def take(self) -> dict[str, Any]:
        """This rank's part of the state, not yet copied. Only the chief has what all share."""
        replica, own = self.replica, self._take_own()
        shared, parts = dict[str, Any](), dict[str, Any]()
        if replica.distributed.rank == 0 or replica.gradients.sharded:
            shared, parts = self._take_shared(own["random"])
            if self.hooks.named:  # which may have drawn numbers
                random_state.restore(own["random"], replica.device)
        self.shard_specs = {key: part._spec for key, part in parts.items()}
        shards = {key: local_part(part) for key, part in parts.items()}
        return {"own": own, "window": self.window.state(), "shared": shared, "shards": shards}

    def _take_own(self) -> dict[str, Any]:
        replica = self.replica
        mid_window = self.progress.step % replica.aggregation_frequency != 0
        # Once synced, gradients that are left over are the same on every rank.
        is_own = mid_window or replica.gradients.are_unsynced or replica.distributed.rank == 0
        parameters = replica.gradients.parameters()
        spent = [index for index, p in enumerate(parameters) if self.spent.is_droppable(p)]
        whole = [None if is_sharded(p) else p.grad for p in parameters]
        for index in spent:
            whole[index] = None
        is_chief = replica.distributed.rank == 0
        parallel = [model for model in replica.models if isinstance(model, ParallelModel)]
        return {
            "random": random_state.capture(replica.device),
            "gradients": whole if is_own else None,
            "reducers": replica.reducers.state() if self.window else None,
            "feed": self.feed and self.feed.state(),
            "stop_requested": replica.stop_requested,
            "spent": spent,
            "random_at_epoch_start": self.random_at_epoch_start,
            "kept": self.kept.state_of_this_rank() if self.kept and not is_chief else None,
            "unshared": [] if is_chief else [model.unshared() for model in parallel],
            "partitions": [optimizers.partition(each) for each in replica.optimizers],
            "modes": {k: v for k, v in self.modes().items() if self._first_modes.get(k) != v},
            **(self._describe_optimizers() if is_chief else {}),
        }

    def _describe_optimizers(self) -> dict[str, Any]:
        places = {parameter: index for index, parameter in enumerate(self._model_parameters())}
        return {
            "groups": [optimizers.groups_of(each, places) for each in self.replica.optimizers],
            "settings": [[self._first_settings.get(id(e)) for e in kind] for kind in self._tuned()],
        }

    def _model_parameters(self) -> list[torch.Tensor]:
        return [parameter for model in self._modules() for parameter in model.parameters()]

    def _modules(self) -> list[torch.nn.Module]:
        return [*map(unwrapped, self.replica.models), *(self.kept.modules if self.kept else ())]

    def _tuned(self) -> tuple[list[Any], list[Any]]:
        """The optimizers and the schedulers."""
        found = self.kept.schedulers if self.kept else []
        return self.replica.optimizers, self.replica.schedulers + found

    def _switches(self) -> dict[str, tuple[Any, str]]:
        switches: dict[str, tuple[Any, str]] = {}
        for index, model in enumerate(self._modules()):
            for prefix, module in model.named_modules(prefix=str(index)):
                switches[prefix] = module, "training"
                for name, parameter in module._parameters.items():
                    if parameter is not None:
                        switches[f"{prefix}.{name}"] = parameter, "requires_grad"
        return switches

    def modes(self) -> dict[str, bool]:
        """Each module's `training`, and each parameter's `requires_grad`."""
        return {name: getattr(*switch) for name, switch in self._switches().items()}

    def put_modes(self, modes: dict[str, bool]) -> None:
        for name, (holder, attribute) in self._switches().items():
            if name in modes:
                setattr(holder, attribute, modes[name])

    def _take_shared(self, random: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        replica, parts = self.replica, dict[str, Any]()
        state: dict[str, Any] = {
            "models_state_dict": [unwrapped(model).state_dict() for model in replica.models],
            "optimizers_state_dict": [optimizers.shared_state(each) for each in replica.optimizers],
            "lr_schedulers_state_dict": [each.state_dict() for each in replica.schedulers],
            "callbacks": {name: each.state_dict() for name, each in self.hooks.named.items()},
            "rng_state": dict(random),
        }
        if loose := replica.gradients.loose_parameters():
            state["loose_parameters"] = loose
        if replica.scaler is not None:
            state["scaler_state_dict"] = replica.scaler.state_dict()
        if replica.gradients.sharded:
            parameters = enumerate(replica.gradients.parameters())
            state["sharded_gradients"] = {i: p.grad for i, p in parameters if is_sharded(p.grad)}
            state, parts = sharded.split(state)
        if replica.distributed.rank:
            return {}, parts
        self.hooks.before_save(state)
        own_heartbeat().beat(Phase.SAVING)
        return state, parts

    def begin(self, start: StartingPoint, *, in_train_mode: bool) -> list[Any]:
        """Get ready for the first step. Returns each saved rank's state of the feed."""
        replica = self.replica
        self._draw_apart()
        for model in replica.models if in_train_mode else ():
            model.train()
        self._first_modes = self.modes()
        tunable = [*self._tuned()[0], *self._tuned()[1], *(self.kept.tunable if self.kept else ())]
        if not replica.first_step_was_read:  # or the settings may follow from the step
            self._first_settings = {id(each): optimizers.settings_of(each) for each in tunable}
        saved: dict[str, Any] = {"ranks": [], "window": []}
        loose = replica.gradients.loose_parameters()
        if loose and replica.distributed.size > 1:  # as DDP does for a model's
            self._put_loose(replica.distributed.broadcast(freeze(loose)))
        if start.snapshot:
            saved = self._load_snapshot(start.snapshot)
        elif start.location:
            folder = Folder.at(start.location)
            if not start.is_foreign:
                saved = self._read(folder, files.RANKS_FILE)
            shared = sharded.joined(self._read(folder, None), folder, replica.gradients.mesh)
            self._put_shared(shared, str(folder), saved)
            if not start.is_foreign:
                self._put_sharded_gradients(shared)
            elif self.feed:
                self.progress.position = self.feed.position_after(self.progress.step)
            del shared
        if start.train_seconds is not None:
            own_heartbeat().train_seconds = start.train_seconds
        self.hooks.before_training()
        own_heartbeat().beat(Phase.PREPARING)
        for model in replica.models if in_train_mode else ():
            model.train()
        replica.reducers.reset()
        self.window.load(saved["window"], saved.get("unsettled", []))
        if saved["ranks"]:
            self._put_of_ranks(saved["ranks"])
        return [own["feed"] for own in saved["ranks"]]

    def _draw_apart(self) -> None:
        """Or every rank would drop out the same units.

        A `Loop`'s script may have seeded Python and NumPy for all ranks to take the same branches.
        """
        if rank := self.replica.distributed.rank:
            seed = derive(torch.initial_seed(), "rank", rank, self.progress.step)
            if self.kept is None or not self.replica.is_seeded_by_script:
                seed_all(seed)
            torch.manual_seed(seed)
            if run := current_run():
                reseed_untouched(run.plan.seed, seed)

    def _load_snapshot(self, found: Found) -> dict[str, Any]:
        """Put back what all ranks share. Returns the rest, as a checkpoint's file of the ranks."""
        replica, own, chiefs = self.replica, found.own, found.chiefs
        # At the same world size, a rank reads only its own entry and the chief's.
        ranks = [thaw(own.copies(own.state["own"], replica.device))] * replica.distributed.size
        if replica.distributed.rank:
            ranks[0] = thaw(chiefs.copies(chiefs.state["own"], replica.device))
        settled, unsettled = thaw(own.copies(own.state["window"], replica.device))
        saved = {"ranks": ranks, "window": settled, "unsettled": unsettled}
        shared = thaw(_to_load(chiefs, replica.device))
        shared = sharded.joined(shared, own.views(own.state["shards"]), replica.gradients.mesh)
        self._put_shared(shared, "the snapshot", saved)
        self._put_sharded_gradients(shared)
        return saved

    def _read(self, folder: Folder, name: str | None) -> dict[str, Any]:
        """Nodes that do not share the chief's disk get the file from the chief."""
        distributed = self.replica.distributed
        if name is None:
            name = distributed.broadcast(files.state_file(folder) if distributed.rank == 0 else "")
        path, where = Path(folder.path, name), f"{folder}/{name}"
        state: dict[str, Any]
        if all(distributed.allgather(folder.is_local and path.is_file() and is_zipfile(path))):
            state = files.load_tensors(path, where, mmap=True)
            copy = functools.cache(torch.Tensor.clone)  # once for a tensor with two names

            def off_the_file(leaf: Any, at: str) -> Any:
                is_held = isinstance(leaf, torch.Tensor) and not _COPIED_BY_TORCH.match(at)
                return copy(leaf) if is_held else leaf

            state = mapped(state, off_the_file)
        else:
            data = folder.read(name)
            if not all(distributed.allgather(data is not None)):
                data = distributed.broadcast(data)
            state = files.load_tensors(data or b"", where)
        thawed: dict[str, Any] = thaw(state)
        return thawed

    def _put_shared(self, state: dict[str, Any], where: str, saved: dict[str, Any]) -> None:
        replica, rank, ranks = self.replica, self.replica.distributed.rank, saved["ranks"]
        chiefs = ranks[0] if ranks else {}
        self.hooks.before_load(state)
        own_heartbeat().beat(Phase.PREPARING)
        if rank < len(ranks) and ranks[rank].get("kept"):
            kept = state["callbacks"][KEY]
            kept["states"] = replicas.with_own(kept["states"], ranks[rank]["kept"])
        if on_gpu := set(saved.get("on_gpu", ())):
            state = mapped(
                state, lambda v, path: to_device(v, replica.device) if path in on_gpu else v
            )
        for model, weights in _pairs(replica.models, state, "models", where):
            own = model.state_dict() if model in replica.gradients.sharded else {}
            weights.update(
                {k: sharded.laid_out_as(own[k], weights[k]) for k in own if k in weights}
            )
            files.load_weights(unwrapped(model), weights, where)
        for optimizer, groups in zip(replica.optimizers, chiefs.get("groups", ()), strict=False):
            optimizers.add_missing_groups(optimizer, groups, self._model_parameters())
        self._put_loose(state.get("loose_parameters"))
        for index, pair in enumerate(_pairs(replica.optimizers, state, "optimizers", where)):
            optimizer = pair[0]
            optimizers.load(*pair, [o["partitions"][index] for o in ranks if "partitions" in o])
            for parameter, slots in optimizer.state.items() if replica.gradients.sharded else ():
                slots.update({k: sharded.laid_out_as(parameter, v) for k, v in slots.items()})
        in_place = InPlace(self._model_parameters())
        for scheduler, values in _pairs(replica.schedulers, state, "lr_schedulers", where):
            scheduler.load_state_dict(in_place.attributes(scheduler, values))
        if replica.scaler is not None and state.get("scaler_state_dict"):
            replica.scaler.load_state_dict(state["scaler_state_dict"])
        if "rng_state" in state and replica.distributed.rank == 0:
            random_state.restore(state["rng_state"], replica.device)
        for name, stateful in self.hooks.named.items():
            if name in state.get("callbacks", {}):
                stateful.load_state_dict(state["callbacks"][name])
            elif stateful.state_dict():
                notice(f"the checkpoint has no state for the callback '{name}', which starts anew.")
        self._take_changed_settings(chiefs.get("settings", ()))

    def _take_changed_settings(self, saved: list[list[optimizers.Settings | None]]) -> None:
        """What the script sets up now is compared with what it set up then."""
        named = []
        for things, before in zip(self._tuned(), saved, strict=False):
            for thing, old in zip(things, before, strict=False):
                new = self._first_settings.get(id(thing))
                for _, key, was, now in optimizers.changes(old, new):
                    if key != "base_lrs":
                        name = key.removeprefix("initial_")
                        named.append(f"{type(thing).__name__}'s {name}: {was} -> {now}")
                optimizers.take_changes(thing, old, new)
        if named:
            self.accept_change("; ".join(dict.fromkeys(named)), "Training goes on with that.")

    def accept_change(self, what: str, effect: str) -> None:
        if self.is_restart:
            raise Changed(
                f"the restarted script is not what it was ({what}). Undo that, or take it with "
                "`paceline resume`."
            )
        notice(f"changed since the checkpoint: {what}. {effect}")

    def _put_sharded_gradients(self, state: dict[str, Any]) -> None:
        parameters = self.replica.gradients.parameters()
        for index, gradient in state.get("sharded_gradients", {}).items():
            parameters[index].grad = gradient.to(parameters[index].device)

    @torch.no_grad()
    def _put_loose(self, values: list[torch.Tensor] | None) -> None:
        parameters = self.replica.gradients.loose_parameters()
        if [value.shape for value in values or ()] == [parameter.shape for parameter in parameters]:
            for parameter, value in zip(parameters, values or (), strict=True):
                parameter.copy_(value)
        else:
            notice("the checkpoint does not fit the parameters outside models, which start anew.")

    def _put_of_ranks(self, ranks: list[dict[str, Any]]) -> None:
        replica, rank = self.replica, self.replica.distributed.rank
        if rank < len(ranks):
            random_state.restore(ranks[rank]["random"], replica.device)
            self.random_at_epoch_start = ranks[rank].get("random_at_epoch_start")
            parallel = [model for model in replica.models if isinstance(model, ParallelModel)]
            for model, values in zip(parallel, ranks[rank].get("unshared", ()), strict=False):
                for name, tensor in model.unshared().items():
                    tensor.detach().copy_(values.get(name, tensor))
        else:
            random_state.restore(ranks[0]["random"])
            self._draw_apart()
        self.put_modes(ranks[rank if rank < len(ranks) else 0].get("modes", {}))
        if ranks[0]["reducers"]:
            replica.reducers.load([own["reducers"] for own in ranks])
        if self.window or self.progress.validation_due:  # the boundary to stop at is still to come
            replica.stop_requested |= any(own["stop_requested"] for own in ranks)
        gradients = [own["gradients"] for own in ranks if own["gradients"] is not None]
        if len(gradients) == len(ranks) == replica.distributed.size:
            gradients = [gradients[rank]]
        parameters = replica.gradients.parameters()
        if len(gradients[0]) == len(parameters):
            self.spent.stand_in_for([parameters[index] for index in ranks[0].get("spent", ())])
            for parameter, *of_ranks in zip(parameters, *gradients, strict=True):
                present = [gradient for gradient in of_ranks if gradient is not None]
                if present:
                    mean = functools.reduce(torch.add, present) / len(of_ranks)
                    parameter.grad = sharded.laid_out_as(parameter, mean.to(parameter.device))


def paths_on_gpu(shared: dict[str, Any]) -> list[str]:
    """Of a frozen state, the tensors that a resume must move back to the GPU itself."""
    paths = []

    def note(leaf: Any, path: str) -> None:
        if isinstance(leaf, Place) and leaf.on_gpu and not _MOVED_BY_TORCH.match(path):
            paths.append(path)

    mapped(shared, note)
    return paths


def _to_load(frozen: Frozen, device: torch.device) -> Any:
    """The shared state. Weights stay in the slot, so that a resume needs no room for a copy."""
    shared = frozen.state["shared"]

    def view(leaf: Any, path: str) -> Any:
        return frozen.views(leaf) if _COPIED_BY_TORCH.match(path) else leaf

    return frozen.copies(mapped(shared, view), device)


def _pairs(parts: list[Any], state: dict[str, Any], kind: str, where: str) -> list[tuple[Any, Any]]:
    """A callback that removes a key from the checkpoint means those parts to start anew."""
    saved = state.get(f"{kind}_state_dict")
    if saved is None:
        return []
    if len(saved) != len(parts):
        raise Changed(
            f"{where} holds {len(saved)} {kind}, and the trial wraps {len(parts)}. Restore the "
            "trial's code, or edit the checkpoint in a callback's on_checkpoint_load_start."
        )
    return list(zip(parts, saved, strict=True))
