"""What a hand-written loop asks to have saved, in the shape that the Trainer's parts take."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from paceline.errors import FormatError, InvalidType, InvalidValue
from paceline.pytorch.callback import PyTorchCallback
from paceline.pytorch.context import PyTorchTrialContext


class Kept(PyTorchCallback):
    def __init__(self, things: Sequence[Any], context: PyTorchTrialContext) -> None:
        things = things if isinstance(things, list | tuple) else [things]
        self._optimizers = [each for each in things if isinstance(each, torch.optim.Optimizer)]
        known = {id(each) for each in (*self._optimizers, *context.models)}
        self._others = [each for each in things if id(each) not in known]
        self.modules = [each for each in self._others if isinstance(each, torch.nn.Module)]
        if not context.models or not self._optimizers:
            raise InvalidValue(
                "a resume needs the model and its optimizer. Write model = loop.wrap_model(model), "
                "and loop.epochs(..., keep=[optimizer])."
            )
        for thing in self._others:
            if not isinstance(thing, dict) and not hasattr(thing, "load_state_dict"):
                raise InvalidType(
                    f"keep has a {type(thing).__name__}, which cannot be restored in place. Put "
                    "it in a dict, and keep that."
                )
        # Every scheduler of torch's but ReduceLROnPlateau leaves this key behind.
        is_scheduled = any("initial_lr" in g for o in self._optimizers for g in o.param_groups)
        if is_scheduled and len(self.modules) == len(self._others):
            raise InvalidValue(
                "the optimizer has a scheduler, which a resume would start afresh. Write "
                "keep=[optimizer, scheduler]."
            )
        context.optimizers.clear()
        for optimizer in self._optimizers:
            context.wrap_optimizer(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"states": [t if isinstance(t, dict) else t.state_dict() for t in self._others]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(states := state_dict["states"]) != len(self._others):
            raise FormatError(
                f"the checkpoint holds {len(states)} things beside models and optimizers, and "
                f"`keep` has {len(self._others)}. Restore that list, or start a new run."
            )
        for thing, state in zip(self._others, states, strict=True):
            if isinstance(thing, dict):
                thing.clear()
                thing.update(state)
            else:
                thing.load_state_dict(state)

    def mark(self) -> tuple[Any, ...]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
        return groups, *copy.deepcopy((settings, self.state_dict()))

    def go_back(self, mark: tuple[Any, ...]) -> None:
        """Undo what the top of an epoch has done for a second time, such as a scheduler's step."""
        groups, settings, state = mark
        for group, before in zip(groups, settings, strict=True):
            group.update(before)
        self.load_state_dict(state)
