"""When a script's own variables and objects are saved, and when they are put back.

A resume inside an epoch of a `Loop` runs the lines above `batches` again. So they first get the
state that they had then. What they make is then corrected, since they have now seen later weights,
and the changes of the epoch's steps follow last.
"""

import linecache
import sys
import time
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from paceline.common.python_code import is_the_scripts
from paceline.training.checkpoint.optimizers import inner_schedulers
from paceline.training.checkpoint.tracking import contents
from paceline.training.checkpoint.tracking.baseline import Baseline, Context, Place
from paceline.training.checkpoint.tracking.changes import Changes, apply, collect
from paceline.training.checkpoint.tracking.scopes import Scopes
from paceline.training.checkpoint.tracking.texts import Files
from paceline.training.console import notice
from paceline.training.data.fingerprints import digest
from paceline.training.random_state import GENERATORS
from paceline.training.stateful import Saved, Scope, State, Stateful

KEY = "variables"

_MOST_BYTES_COPIED = 2**25
_MOST_NAMES_SHOWN = 8


class Tracker(Stateful):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._first: Baseline | None = None
        self._at_top: Baseline | None = None
        self._at_batches: Baseline | None = None
        self._scopes: Scopes | None = None
        self._inner: Scopes | None = None
        self._epoch: State = {}
        """The changes that lead into the epoch under way."""
        self._saved: State = {}
        self._own: State | None = None
        self._roots: dict[str, object] = {}
        self._made: list[str] = []
        self._lost: list[str] = []
        self._has_restored = self._is_new_rank = False
        self._flags_at_top: dict[Place, bool] = {}
        self._flags_of_stop: list[tuple[str, str | None]] = []

    def begin(
        self, roots: Mapping[str, object], saved_otherwise: Iterable[object], *, in_loop: bool
    ) -> None:
        """Call this after the load. With `in_loop`, the script's `for` is asking for an epoch."""
        scope = self._scope
        self._scopes = Scopes() if in_loop else None
        models = {f"model{i or ''}": each for i, each in enumerate(scope.modules())}
        self._roots = {**roots, **(self._scopes.named if self._scopes else {}), **models}
        untouched = {id(each): each for each in saved_otherwise if not isinstance(each, GENERATORS)}
        self._context = Context(
            scope.replica,
            self._weights,
            {id(module) for model in scope.modules() for module in model.modules()},
            untouched,
            self._is_saved,
            Files(time.time(), scope.is_of_another_run),
            may_be_edited=not scope.is_automatic,
            is_resized=scope.is_resized,
            is_new_rank=self._is_new_rank,
        )
        self._first = Baseline(self._roots, self._context)
        self._script = self._digest_of_script()

    def restore(self, *, is_inside_epoch: bool = False, goes_on: bool = True) -> None:
        """Bring back the state of the save or, inside an epoch, that of the epoch's top."""
        assert self._first is not None
        if goes_on:  # the user wants more, so a `done = True` must not end it again at once
            self._context.spared.update(Place(*each) for each in self._saved.get("stop", ()))
        if changes := self._saved.get("top" if is_inside_epoch else "whole"):
            self._apply(self._first, changes)
        if not is_inside_epoch:
            self._end_restore()

    def leave_to_the_feed(self, *sources: object) -> None:
        """A resume replays a sampler or a stream from the start, so what they draw on must stay."""
        for source in sources:
            self._context.untouched |= {id(each): each for each in _drawn_on(source)}

    def was_there_at_top(self, thing: object) -> bool:
        return self._at_top is not None and thing in self._at_top

    def note_top_of_epoch(self) -> None:
        assert self._first is not None
        self._at_top = Baseline(self._roots, self._context, self._first)
        self._first.keep_only(self._at_top)
        self._epoch = {"top": _lasting(self._changes(self._first))}
        self._flags_at_top = self._at_top.flags()

    def note_batches(self) -> None:
        """The script's `for` is asking for the epoch's first batch."""
        self._inner = Scopes(self._scopes)
        self._at_batches = Baseline(self._all_roots(), self._context, self._at_top)
        # What the top computes from new settings, or from another world size, is to take effect.
        saved, is_anew = self._saved.get("made"), self._is_edited or self._scope.is_resized
        if saved and not is_anew:
            self._apply(self._at_batches, saved)
            self._at_batches.refresh()
        made = self._epoch["made"] = _lasting(self._changes(self._at_batches, self._at_top))
        self._at_top = None
        if saved and self._is_edited and _digest_of(saved) != _digest_of(made):
            notice(
                "the script or its arguments have changed, so training goes on with what the lines "
                "above `batches` have now computed. That differs from before, by the change or "
                "since they have seen later weights."
            )

    def restore_steps(self) -> None:
        """Call this once the feed is at its place, and before it reads on."""
        if self._at_batches and (changes := self._saved.get("steps")):
            self._apply(self._at_batches, changes)
        self._end_restore()

    def note_end_of_batches(self, *, is_inside_epoch: bool) -> None:
        """If training ends inside an epoch, a resume with more steps goes on from this moment."""
        if self._at_batches and is_inside_epoch:
            self._epoch["steps"] = _lasting(self._changes(self._at_batches))
        if self._inner:
            self._inner.close()
        self._at_batches = self._inner = None

    def note_stop(self) -> None:
        """The script has ended training itself. Note the flags that its last epoch has turned."""
        if not self._flags_at_top:
            return
        flags = Baseline(self._roots, self._context, self._first).flags().items()
        self._flags_of_stop = [
            (*p,) for p, flag in flags if self._flags_at_top.get(p, flag) != flag
        ]

    def held_now(self) -> Baseline:
        return Baseline(self._all_roots(), self._context)

    def close(self) -> None:
        self._first = self._at_top = self._at_batches = self._scopes = self._inner = None
        self._roots, self._epoch = {}, {}

    def rank_state(self) -> State:
        own: State = {}
        if self._at_batches:
            own = {**self._epoch, "steps": self._changes(self._at_batches)}
        elif self._first:
            is_inside_epoch = self._scope.progress.position.steps > 0
            own = {**(self._epoch if is_inside_epoch else {}), "whole": self._changes(self._first)}
        own |= {"script": self._script, "stop": self._flags_of_stop} if own else {}
        is_chief = self._scope.replica.distributed.rank == 0
        self._own = own if is_chief else None
        return {KEY: None if is_chief else [own]}

    def shared_state(self) -> State:
        own, self._own = self._own, None
        return {KEY: [own]}

    def load_shared(self, saved: Saved) -> None:
        if saved.ranks:  # a warm start takes the weights alone
            self._saved = saved.shared.get(KEY, [None])[0] or {}
            self._is_new_rank = self._scope.replica.distributed.rank >= len(saved.ranks)

    def _all_roots(self) -> dict[str, object]:
        return {**self._roots, **(self._inner.named if self._inner else {})}

    def _apply(self, baseline: Baseline, changes: Changes) -> None:
        before, now = changes["hooks"], self._hooks()
        others = [name for name in before | now if before.get(name) != now.get(name)]
        made, lost = apply(baseline, changes, lacks_hooks=bool(others))
        self._made += map(str, made)
        self._lost += [*(f"the hooks of {name}" for name in others), *map(str, lost)]
        self._has_restored |= any(key != "training" for _, key, *_ in changes["saved"])

    def _changes(self, baseline: Baseline, since: Baseline | None = None) -> Changes:
        return {**collect(baseline, since), "hooks": self._hooks()}

    def _hooks(self) -> dict[str, int]:
        return {
            k: v for each in self._scope.modules() for k, v in contents.count_hooks(each).items()
        }

    def _end_restore(self) -> None:
        context, is_edited = self._context, self._is_edited
        made, lost, self._made, self._lost, self._saved = self._made, self._lost, [], [], {}
        if context.edits:
            self._scope.accept_change("; ".join(context.edits), "Training goes on with that.")
        if made and is_edited:
            notice(
                "what training has made comes back as it was, whatever has changed in the script "
                f"or its arguments: {_listed(made)}."
            )
        if self._has_restored and context.is_resized:
            notice(
                "each rank goes on with its own variables, and a new rank with those of rank 0. "
                "So a sum that the script keeps for each rank is off."
            )
        if lost:
            notice(
                f"this resume is not exact if training depends on {_listed(lost)}. Training has "
                "made or changed the first of these, which cannot be restored, and others may be "
                "left out with it. Make it before training starts or, if it is large, list it in "
                "`keep` or a callback's state_dict."
            )
        context.edits, context.spared, self._has_restored = [], set(), False

    @property
    def _is_edited(self) -> bool:
        return not self._scope.is_automatic and self._saved.get("script") != self._script

    def _is_saved(self, thing: object) -> bool:
        replica, adapter = self._scope.replica, self._scope.adapter
        saved = [*replica.optimizers, *replica.schedulers, replica.scaler, *adapter.helpers()]
        for each in filter(None, saved):  # which grows, by wrapped optimizers and schedulers
            is_optimizer = isinstance(each, torch.optim.Optimizer)
            inner = [e for e in vars(each).values() if isinstance(e, torch.optim.Optimizer)]
            saved += [
                e for e in (inner if is_optimizer else inner_schedulers(each)) if e not in saved
            ]
        return any(thing is each for each in saved)

    def _weights(self) -> Iterator[torch.Tensor]:
        """Yield the tensors that a checkpoint has anyway."""
        for model in self._scope.modules():
            for module in model.modules():
                unsaved = module._non_persistent_buffers_set
                for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                    if tensor is not None and name not in unsaved:
                        yield tensor

    def _digest_of_script(self) -> int:
        assert self._first is not None
        files = [each.f_code.co_filename for each in self._scopes.frames] if self._scopes else []
        script = sys.argv[1:], list(map(linecache.getlines, files)), self._first.settings()
        return zlib.crc32(repr(script).encode(errors="replace"))


def _digest_of(changes: Changes) -> int:
    return digest(changes["tensors"], zlib.crc32(changes["pickle"]), reads_gpu=True)


def _listed(names: Iterable[str]) -> str:
    shown = list(dict.fromkeys(names))
    more = len(shown) - _MOST_NAMES_SHOWN
    return ", ".join(shown[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _lasting(changes: Changes) -> Changes:
    """Copy the smallest tensors, for a save later in the epoch. Others have changed by then."""
    tensors, room = list(changes["tensors"]), _MOST_BYTES_COPIED
    for index in sorted(range(len(tensors)), key=lambda index: tensors[index].numel()):
        room -= tensors[index].numel() * tensors[index].element_size()
        tensors[index] = tensors[index].detach().clone() if room >= 0 else tensors[index].detach()
    return {**changes, "tensors": tensors}


def _drawn_on(source: Any, depth: int = 2) -> Iterator[object]:
    """Yield a sampler or a stream, the objects that it holds, and the generators that it names."""
    if isinstance(source, Iterator):
        yield source
    if not contents.holds_state(type(source)) or isinstance(source, torch.nn.Module):
        return
    yield source
    methods = (each for kind in type(source).__mro__ for each in vars(kind).values())
    for method in methods:
        if isinstance(method, types.FunctionType) and is_the_scripts(method.__module__):
            named = (method.__globals__.get(name) for name in method.__code__.co_names)
            yield from (each for each in named if isinstance(each, GENERATORS))
    for part in getattr(source, "__dict__", {}).values():
        if isinstance(part, (*GENERATORS, list)):
            yield part
        elif depth and not hasattr(part, "__getitem__"):  # a sampler's dataset is not replayed
            yield from _drawn_on(part, depth - 1)
