"""A PyTorchJob's list of conditions, and the rules for setting one."""

import dataclasses
from dataclasses import dataclass

from paceline.states import State


@dataclass(frozen=True)
class Condition:
    type: State
    status: bool
    reason: str
    message: str
    time: float


def holds(conditions: list[Condition], state: State) -> bool:
    return any(condition.type is state and condition.status for condition in conditions)


def is_finished(conditions: list[Condition]) -> bool:
    return holds(conditions, State.SUCCEEDED) or holds(conditions, State.FAILED)


def with_state(
    conditions: list[Condition], state: State, message: str, now: float
) -> list[Condition]:
    return with_condition(
        conditions, Condition(state, True, f"PyTorchJob{state.value}", message, now)
    )


def with_condition(conditions: list[Condition], new: Condition) -> list[Condition]:
    same = (new.type, new.status, new.reason)
    if is_finished(conditions) or any((c.type, c.status, c.reason) == same for c in conditions):
        return conditions
    rivals = {State.RUNNING: State.RESTARTING, State.RESTARTING: State.RUNNING}
    kept = [c for c in conditions if c.type not in (new.type, rivals.get(new.type))]
    if new.status and new.type in (State.SUCCEEDED, State.FAILED):
        kept = [
            dataclasses.replace(c, status=False) if c.type is State.RUNNING else c for c in kept
        ]
    elif new.status and new.type is State.SUSPENDED and holds(kept, State.RUNNING):
        kept = with_condition(kept, dataclasses.replace(new, type=State.RUNNING, status=False))
    return [*kept, new]
