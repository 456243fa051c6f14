"""The settings that every backend has. A backend with more of them subclasses the model."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

from paceline.common.records import Json
from paceline.job.options import Flag

S = TypeVar("S", bound="BackendSettings")

YAML_FILE = "yaml-file"
"""In a field's annotation: its value may also be given as the path of a YAML file."""


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class BackendSettings(BaseModel):
    """Each field is a key of a profile and a keyword of `submit` and `resume`.

    One with a `Flag` in its annotation is also an option of the command line.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    on: str = "local"
    store: str | None = None
    secrets: Annotated[list[str], BeforeValidator(as_list)] = []

    @classmethod
    def keywords(cls) -> dict[str, str]:
        """Map each keyword to its field. `submit` has a `context` of its own."""
        return {"kube_context" if key == "context" else key: key for key in cls.model_fields}

    @classmethod
    def flag(cls, key: str) -> Flag | None:
        return next((each for each in cls.model_fields[key].metadata if type(each) is Flag), None)

    def given(self) -> Json:
        """Return them without the defaults, to be stored or laid over other settings."""
        return self.model_dump(mode="json", exclude_unset=True)

    def updated(self: S, **changes: Any) -> S:
        return self.model_validate({**self.given(), **changes})
