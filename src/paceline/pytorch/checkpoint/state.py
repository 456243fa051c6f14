"""Everything that decides what the next step does: taken for a checkpoint, and put back."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.core import random_state
from paceline.core.notices import notice
from paceline.errors import FormatError
from paceline.pulse import Phase, own_pulse
from paceline.pytorch.callback import Callbacks
from paceline.pytorch.checkpoint import files, sharded
from paceline.pytorch.checkpoint.portable import freeze, mapped, thaw
from paceline.pytorch.checkpoint.resume import StartingPoint
from paceline.pytorch.checkpoint.slots import Place
from paceline.pytorch.checkpoint.snapshots import Found
from paceline.pytorch.context import PyTorchTrialContext
from paceline.pytorch.data.feed import Feed
from paceline.pytorch.metrics import TrainingWindow
from paceline.pytorch.parallel import unwrapped
from paceline.pytorch.progress import Progress
from paceline.seeds import derive, seed_all
from paceline.store.folder import Folder
from paceline.tensor_files import is_sharded, local_part

_MOVED_BY_TORCH = re.compile(r"/models_state_dict/|/optimizers_state_dict/\d+/state/")


@dataclass
class TrainingState:
    context: PyTorchTrialContext
    callbacks: Callbacks
    window: TrainingWindow
    progress: Progress
    feed: Feed | None = None
    shard_specs: dict[str, Any] = field(default_factory=dict)
    """How each shard that `take` last gave lies in its whole tensor."""

    def take(self) -> dict[str, Any]:
        """This rank's part of the state, not yet copied. Only the chief has what all share."""
        context, own = self.context, self._take_own()
        shared, parts = dict[str, Any](), dict[str, Any]()
        if context.distributed.rank == 0 or context._gradients.sharded:
            shared, parts = self._take_shared(own["random"])
            if self.callbacks.named:  # which may have drawn numbers
                random_state.restore(own["random"], context.device)
        self.shard_specs = {key: part._spec for key, part in parts.items()}
        shards = {key: local_part(part) for key, part in parts.items()}
        return {"own": own, "window": self.window.state(), "shared": shared, "shards": shards}

    def _take_own(self) -> dict[str, Any]:
        context = self.context
        mid_window = self.progress.step % context._aggregation_frequency != 0
        # Once synced, gradients that are left over are the same on every rank.
        is_own = mid_window or context._gradients.are_unsynced or context.distributed.rank == 0
        whole = [None if is_sharded(p) else p.grad for p in context._gradients.parameters()]
        return {
            "random": random_state.capture(context.device),
            "gradients": whole if is_own else None,
            "reducers": context._reducers.state() if self.window else None,
            "feed": self.feed and self.feed.state(),
            "stop_requested": context.get_stop_requested(),
        }

    def _take_shared(self, random: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        context, parts = self.context, dict[str, Any]()
        state: dict[str, Any] = {
            "models_state_dict": [unwrapped(model).state_dict() for model in context.models],
            "optimizers_state_dict": [optimizer.state_dict() for optimizer in context.optimizers],
            "lr_schedulers_state_dict": [each.state_dict() for each in context.lr_schedulers],
            "callbacks": {name: each.state_dict() for name, each in self.callbacks.named.items()},
            "rng_state": dict(random),
        }
        if loose := context._gradients.loose_parameters():
            state["loose_parameters"] = loose
        if context._scaler is not None:
            state["scaler_state_dict"] = context._scaler.state_dict()
        if context._gradients.sharded:
            parameters = enumerate(context._gradients.parameters())
            state["sharded_gradients"] = {i: p.grad for i, p in parameters if is_sharded(p.grad)}
            state, parts = sharded.split(state)
        if context.distributed.rank:
            return {}, parts
        self.callbacks.call("on_checkpoint_save_start", state)
        own_pulse().beat(Phase.SAVING)
        return state, parts

    def begin(self, start: StartingPoint) -> list[Any]:
        """Get ready for the first step. Returns each saved rank's state of the feed."""
        context, rank = self.context, self.context.distributed.rank
        if rank:  # or every rank would drop out the same units
            seed_all(derive(torch.initial_seed(), "rank", rank, self.progress.step))
        saved: dict[str, Any] = {"ranks": [], "window": []}
        loose = context._gradients.loose_parameters()
        if loose and context.distributed.size > 1:  # as DDP does for a model's
            self._put_loose(context.distributed.broadcast(freeze(loose)))
        if start.snapshot:
            saved = self._load_snapshot(start.snapshot)
        elif start.location:
            folder = Folder.at(start.location)
            if not start.is_foreign:
                saved = self._read(folder, files.RANKS_FILE)
            shared = sharded.joined(self._read(folder, None), folder, context._gradients.mesh)
            self._put_shared(shared, str(folder), set(saved.get("on_gpu", ())))
            if not start.is_foreign:
                self._put_sharded_gradients(shared)
            elif self.feed:
                self.progress.position = self.feed.position_after(self.progress.step)
            del shared
        if start.train_seconds is not None:
            own_pulse().train_seconds = start.train_seconds
        self.callbacks.call("on_training_start")
        own_pulse().beat(Phase.PREPARING)
        for model in context.models:
            model.train()
        context._reducers.reset()
        self.window.load(saved["window"], saved.get("unsettled", []))
        if saved["ranks"]:
            self._put_of_ranks(saved["ranks"])
        return [own["feed"] for own in saved["ranks"]]

    def _load_snapshot(self, found: Found) -> dict[str, Any]:
        """Put back what all ranks share. Returns the rest, as a checkpoint's file of the ranks."""
        context, own, chiefs = self.context, found.own, found.chiefs
        shared = thaw(chiefs.copies(chiefs.state["shared"], context.device))
        shared = sharded.joined(shared, own.views(own.state["shards"]), context._gradients.mesh)
        self._put_shared(shared, "the snapshot", set())
        self._put_sharded_gradients(shared)
        # At the same world size, a rank reads only its own entry and the chief's.
        ranks = [thaw(own.copies(own.state["own"], context.device))] * context.distributed.size
        if context.distributed.rank:
            ranks[0] = thaw(chiefs.copies(chiefs.state["own"], context.device))
        settled, unsettled = thaw(own.copies(own.state["window"], context.device))
        return {"ranks": ranks, "window": settled, "unsettled": unsettled}

    def _read(self, folder: Folder, name: str | None) -> dict[str, Any]:
        """Nodes that do not share the chief's disk get the file from the chief."""
        distributed = self.context.distributed
        if name is None:
            name = distributed.broadcast(files.state_file(folder) if distributed.rank == 0 else "")
        data = folder.read(name)
        if not all(distributed.allgather(data is not None)):
            data = distributed.broadcast(data)
        state: dict[str, Any] = thaw(files.load_tensors(data or b"", f"{folder}/{name}"))
        return state

    def _put_shared(self, state: dict[str, Any], where: str, on_gpu: set[str]) -> None:
        context = self.context
        self.callbacks.call("on_checkpoint_load_start", state)
        own_pulse().beat(Phase.PREPARING)
        if on_gpu:
            state = mapped(state, lambda v, path: context.to_device(v) if path in on_gpu else v)
        for model, weights in _pairs(context.models, state, "models", where):
            own = model.state_dict() if model in context._gradients.sharded else {}
            weights.update(
                {k: sharded.laid_out_as(own[k], weights[k]) for k in own if k in weights}
            )
            files.load_weights(unwrapped(model), weights, where)
        self._put_loose(state.get("loose_parameters"))
        for optimizer, saved in _pairs(context.optimizers, state, "optimizers", where):
            optimizer.load_state_dict(saved)
            for parameter, slots in optimizer.state.items() if context._gradients.sharded else ():
                slots.update({k: sharded.laid_out_as(parameter, v) for k, v in slots.items()})
        for scheduler, saved in _pairs(context.lr_schedulers, state, "lr_schedulers", where):
            scheduler.load_state_dict(saved)
        if context._scaler is not None and state.get("scaler_state_dict"):
            context._scaler.load_state_dict(state["scaler_state_dict"])
        if "rng_state" in state and context.distributed.rank == 0:
            random_state.restore(state["rng_state"], context.device)
        for name, callback in self.callbacks.named.items():
            if name in state.get("callbacks", {}):
                callback.load_state_dict(state["callbacks"][name])
            elif callback.state_dict():
                notice(f"the checkpoint has no state for the callback '{name}', which starts anew.")

    def _put_sharded_gradients(self, state: dict[str, Any]) -> None:
        parameters = self.context._gradients.parameters()
        for index, gradient in state.get("sharded_gradients", {}).items():
            parameters[index].grad = gradient.to(parameters[index].device)

    @torch.no_grad()
    def _put_loose(self, values: list[torch.Tensor] | None) -> None:
        parameters = self.context._gradients.loose_parameters()
        if [value.shape for value in values or ()] == [parameter.shape for parameter in parameters]:
            for parameter, value in zip(parameters, values or (), strict=True):
                parameter.copy_(value)
        else:
            notice("the checkpoint does not fit the parameters outside models, which start anew.")

    def _put_of_ranks(self, ranks: list[dict[str, Any]]) -> None:
        context, rank = self.context, self.context.distributed.rank
        if rank < len(ranks):
            random_state.restore(ranks[rank]["random"], context.device)
        if ranks[0]["reducers"]:
            context._reducers.load([own["reducers"] for own in ranks])
        if self.window or self.progress.validation_due:  # the boundary to stop at is still to come
            context._stop_requested |= any(own["stop_requested"] for own in ranks)
        gradients = [own["gradients"] for own in ranks if own["gradients"] is not None]
        if len(gradients) == len(ranks) == context.distributed.size:
            gradients = [gradients[rank]]
        parameters = context._gradients.parameters()
        if len(gradients[0]) == len(parameters):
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


def _pairs(parts: list[Any], state: dict[str, Any], kind: str, where: str) -> list[tuple[Any, Any]]:
    """A callback that removes a key from the checkpoint means those parts to start anew."""
    saved = state.get(f"{kind}_state_dict")
    if saved is None:
        return []
    if len(saved) != len(parts):
        raise FormatError(
            f"{where} holds {len(saved)} {kind}, and the trial wraps {len(parts)}. Restore the "
            "trial's code, or edit the checkpoint in a callback's on_checkpoint_load_start."
        )
    return list(zip(parts, saved, strict=True))
