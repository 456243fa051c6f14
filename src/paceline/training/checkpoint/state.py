"""Collect the registry's state for a save, and load it back from a checkpoint or a snapshot."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch.nn.utils import prune

from paceline.common.heartbeat import Phase, own_heartbeat
from paceline.common.tensor_files import local_part
from paceline.store.checkpoints import base_of
from paceline.store.folder import Folder
from paceline.training import random_state
from paceline.training.batches import to_device
from paceline.training.checkpoint import files, replicas, sharded
from paceline.training.checkpoint.portable import leaves, mapped, thaw
from paceline.training.checkpoint.registry import Registry
from paceline.training.checkpoint.resume import StartingPoint, download_of
from paceline.training.checkpoint.slots import Place
from paceline.training.checkpoint.snapshots import Frozen, OpenedSnapshot
from paceline.training.current_run import current_run
from paceline.training.parallel import unwrapped
from paceline.training.stateful import Saved, Scope, State

_COPIED_BY_TORCH = re.compile(r"/models_state_dict/\d+/(?!.*_extra_state)")
_MOVED_BY_TORCH = re.compile(r"/models_state_dict/|/optimizers_state_dict/\d+/state/")


class TrainingState:
    def __init__(self, scope: Scope) -> None:
        self.replica, self.adapter = scope.replica, scope.adapter
        self.window, self.progress = scope.window, scope.progress
        self.registry = Registry(scope)
        self.shard_specs: dict[str, Any] = {}
        """How each shard that `take` last returned lies in its whole tensor."""
        self._is_prepared = False
        self._saved: Saved | None = None
        self._of_ranks: State = {}
        """The rest of what was read, laid out as a checkpoint's ranks file."""

    def take(self) -> State:
        """Return this rank's part of the state, not yet copied. Only the chief has "shared"."""
        replica, is_chief = self.replica, self.replica.distributed.rank == 0
        own, shared, parts = State(), State(), State()
        for stateful in self.registry:
            own.update(stateful.rank_state())
        if is_chief or replica.gradients.sharded:
            for stateful in self.registry:
                shared.update(stateful.shared_state())
            if replica.gradients.sharded:
                shared, parts = sharded.split(shared)
            if is_chief:
                self.adapter.before_save(shared)
                own_heartbeat().beat(Phase.SAVING)
            if self.adapter.runs_user_code:
                random_state.restore(own["random"], replica.device)
        self.shard_specs = {key: part._spec for key, part in parts.items()}
        return {
            "own": own,
            "window": self.window.state(),
            "shared": shared if is_chief else {},
            "shards": {key: local_part(part) for key, part in parts.items()},
        }

    def prepare(self) -> None:
        """A collective: note how the script has set things up, before anything is loaded."""
        if not self._is_prepared:
            self._is_prepared = True
            for stateful in self.registry:
                stateful.prepare()

    def read(self, start: StartingPoint) -> Saved | None:
        """A collective: return what `load` is going to apply, if `start` names anything."""
        if self._saved is None and start.snapshot:
            self._saved = self._read_snapshot(start.snapshot)
        elif self._saved is None and start.location:
            folder, distributed = Folder.at(start.location), self.replica.distributed
            copy = download_of(folder) if start.is_downloaded else None
            if not start.is_foreign:
                self._of_ranks = self._read(copy or folder, files.RANKS_FILE)
            shared = self._read(copy or folder, None)
            shared = sharded.joined(shared, folder, self.replica.gradients.mesh, copy)
            if copy:
                distributed.allgather(None)
                if distributed.local_rank == 0:
                    copy.remove()
            self._saved = self._for_this_rank(
                shared, str(folder), functools.partial(base_of, folder)
            )
        return self._saved

    def load(self, start: StartingPoint, *, in_train_mode: bool) -> None:
        """A collective: get ready for the first step, from whatever `start` names."""
        replica, rank = self.replica, self.replica.distributed.rank
        for model in replica.models if in_train_mode else ():
            model.train()
        self.prepare()
        if saved := self.read(start):
            for stateful in self.registry:
                stateful.load_shared(saved)
        of_ranks, self._of_ranks, self._saved, saved = self._of_ranks, {}, None, None
        if start.is_foreign and (feed := self.registry.data.feed):
            self.progress.position = feed.position_after(self.progress.step)
        if start.train_seconds is not None:
            own_heartbeat().train_seconds = start.train_seconds
        self.adapter.before_training()
        own_heartbeat().beat(Phase.PREPARING)
        for model in replica.models if in_train_mode else ():
            model.train()
        replica.reducers.reset()
        self.window.load(of_ranks.get("window", []), of_ranks.get("unsettled", []))
        if ranks := of_ranks.get("ranks"):
            for stateful in self.registry:
                stateful.load_rank(ranks[rank] if rank < len(ranks) else None, ranks)

    def load_weights(self, checkpoint: Folder) -> None:
        base = functools.partial(base_of, checkpoint)
        shared = self._read(checkpoint, None)
        self.registry.models.load_shared(Saved(str(checkpoint), shared, [], "", base))

    def _read_snapshot(self, found: OpenedSnapshot) -> Saved:
        replica, own, chiefs = self.replica, found.own, found.chiefs
        # At the same world size, a rank reads only its own entry and the chief's.
        ranks = [thaw(own.copies(own.state["own"], replica.device))] * replica.distributed.size
        if replica.distributed.rank:
            ranks[0] = thaw(chiefs.copies(chiefs.state["own"], replica.device))
        settled, unsettled = thaw(own.copies(own.state["window"], replica.device))
        self._of_ranks = {"ranks": ranks, "window": settled, "unsettled": unsettled}
        shared = thaw(_to_load(chiefs, replica.device))
        shared = sharded.joined(shared, own.views(own.state["shards"]), replica.gradients.mesh)
        return self._for_this_rank(shared, "the snapshot", _base_in_this_run)

    def _for_this_rank(self, shared: State, where: str, base: Callable[[str], Folder]) -> Saved:
        device, rank = self.replica.device, self.replica.distributed.rank
        ranks = self._of_ranks.get("ranks", [])
        if not self.adapter.is_framework:
            states = shared.get("models_state_dict") or ()
            for model, weights in zip(self.replica.models, states, strict=False):
                _prune_as_saved(unwrapped(model), weights)
        self.adapter.before_load(shared)
        own_heartbeat().beat(Phase.PREPARING)
        if rank < len(ranks):
            replicas.insert_own(shared, ranks[rank], self.registry.rank_copies)
        if on_gpu := set(self._of_ranks.get("on_gpu", ())):
            shared = mapped(shared, lambda v, path: to_device(v, device) if path in on_gpu else v)
        return Saved(where, shared, ranks, self.adapter.mismatch_hint, base)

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


def paths_on_gpu(shared: dict[str, Any]) -> list[str]:
    """Of a frozen state, the tensors that a resume must move back to the GPU itself."""
    on_gpu = (at for at, leaf in leaves(shared).items() if isinstance(leaf, Place) and leaf.on_gpu)
    return [path for path in on_gpu if not _MOVED_BY_TORCH.match(path)]


def _prune_as_saved(model: torch.nn.Module, weights: State) -> None:
    """Give the model the masks that training has added with `torch.nn.utils.prune`."""
    for key in (key.removesuffix("_orig") for key in weights if key.endswith("_orig")):
        if f"{key}_mask" in weights and key in dict(model.named_parameters()):
            path, _, name = key.rpartition(".")
            prune.identity(model.get_submodule(path), name)


def _base_in_this_run(base: str) -> Folder:
    run = current_run()
    assert run is not None  # only a launcher keeps snapshots
    return run.files.frozen.folder / base


def _to_load(frozen: Frozen, device: torch.device) -> Any:
    """The shared state. Weights stay in the slot, so that a resume needs no room for a copy."""
    shared = frozen.state["shared"]

    def view(leaf: Any, path: str) -> Any:
        return frozen.views(leaf) if _COPIED_BY_TORCH.match(path) else leaf

    return frozen.copies(mapped(shared, view), device)
