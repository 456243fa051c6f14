"""The lines of a `Loop`'s epoch above `batches`: what they draw, and their rerun after a resume."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from paceline.pytorch.script_state import ScriptState
from paceline.training import random_state
from paceline.training.session import Session


class EpochTop:
    def __init__(self, session: Session, script_state: ScriptState) -> None:
        """A collective, before the session gives each rank its own random numbers."""
        self._session, self._script_state = session, script_state
        self._device, self._distributed = session.replica.device, session.replica.distributed
        states = self._distributed.allgather(torch.get_rng_state().numpy().tobytes())
        self._draws_alike = len(states) > 1 and len(set(states)) == 1
        self._own_random: tuple[dict[str, Any], int] | None = None
        """This rank's generators while it draws as the chief does, and the chief's seed."""
        self._undo: Callable[[], None] | None = None

    @property
    def is_replayed(self) -> bool:
        """True while the lines run a second time, after a resume inside their epoch."""
        return self._undo is not None

    def begin(self) -> None:
        """A collective. Ranks that were seeded alike draw alike, so a `randperm` is one order."""
        own = random_state.capture(self._device)
        if self._session.progress.position.steps:
            self._begin_replay(own)
            return
        if self._draws_alike:
            random_state.restore_torchs(self._distributed.broadcast(own), self._device)
            self._own_random = (own, torch.initial_seed()) if self._distributed.rank else None
        self._session.registry.random.at_epoch_start = random_state.capture(self._device)

    def end(self) -> None:
        self.draw_apart()
        if self._undo:
            self._undo()
            self._undo = None

    def draw_apart(self) -> None:
        """Go back to this rank's own numbers, for dropout, unless the script has just seeded it."""
        if self._own_random and self._own_random[1] == torch.initial_seed():
            random_state.restore_torchs(self._own_random[0], self._device)
        self._own_random = None

    def draw_alike_after_training(self) -> None:
        """A collective, as for the next `random_split`."""
        if self._draws_alike:
            random_state.restore(self._distributed.broadcast(random_state.capture()))

    def _begin_replay(self, random: dict[str, Any]) -> None:
        registry, parameters = self._session.registry, self._session.replica.gradients.parameters()
        # A zero_grad up there must not wipe the gradients that are being accumulated.
        pending = filter(registry.gradients.spent.is_pending, parameters)
        gradients = [(parameter, copy.deepcopy(parameter.grad)) for parameter in pending]
        remembered, modes = self._script_state.remember(), registry.modes.read()

        def undo() -> None:
            for parameter, gradient in gradients:
                parameter.grad = gradient
            self._script_state.undo_since(remembered)
            registry.modes.apply(modes)
            random_state.restore(random, self._device)

        self._undo = undo
        random_state.restore(registry.random.at_epoch_start or random, self._device)
