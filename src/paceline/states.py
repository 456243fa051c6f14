"""The states of a run. They are PyTorchJob's."""

import enum


class State(str, enum.Enum):
    CREATED = "Created"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def is_active(self) -> bool:
        return self in (State.CREATED, State.RUNNING, State.RESTARTING)

    def __str__(self) -> str:
        return self.value
