"""Where a job goes and what its pods get. Flags and profiles have the same names."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from paceline.job.cluster.pod_patch import check_patch
from paceline.job.names import IMAGE_NAME
from paceline.job.quantity import parse_quantity
from paceline.masking import looks_secret
from paceline.plan import CLAIM_SCHEME

_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_LABEL_KEY = r"([-a-z0-9.]+/)?[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?"
_FOLDERS = r"(/(?!\.\.?(/|$))[-\w.+=@]+)*/?"
TOLERATION = re.compile(
    rf"(?P<key>{_LABEL_KEY})(=(?P<value>[-\w.]*))?"
    r"(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"
)
CLAIM = re.compile(rf"(?P<name>{_NAME}):(?P<path>/[^:]+)(?P<read_only>:ro)?")


def _shaped(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            shown = re.sub(r"//[^/]*@", "//", text)  # without a password
            raise ValueError(f"is '{shown}'. Give {example}.")
        return text

    return AfterValidator(check)


def _quantity(example: str, least: float) -> BeforeValidator:
    def check(value: object) -> str:
        if (parse_quantity(value) or 0) < least:
            raise ValueError(f"is '{value}'. Give a quantity such as {example}.")
        return str(value)

    return BeforeValidator(check)


def _requirement(text: str) -> str:
    if looks_secret("", text):
        raise ValueError("holds a password, which would be stored. Use --secret PIP_INDEX_URL.")
    if not text.strip() or text.startswith("-"):
        raise ValueError(f"is '{text}'. Give a package, a wheel or a requirements.txt.")
    return text


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_pairs(value: object) -> object:
    entries = _as_list(value)
    if not isinstance(entries, list | tuple):
        return value
    if not all(isinstance(entry, str) and "=" in entry for entry in entries):
        raise ValueError("needs a label and its value. Write KEY=VALUE.")
    return dict(entry.split("=", 1) for entry in entries)


_Name = Annotated[str, _shaped(_NAME, "a name of small letters, digits and dashes")]
_Image = Annotated[str, _shaped(IMAGE_NAME, "a name such as registry.example.com/team/app:1")]
_Bytes = Annotated[str, _quantity("16Gi", 2**20)]
_Many = BeforeValidator(_as_list)
_Store = _shaped(
    rf"({CLAIM_SCHEME}{_NAME}|s3://[-\w.]+){_FOLDERS}", "claim://NAME or s3://BUCKET/FOLDER"
)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    on: Literal["local", "k8s"] = "local"
    context: str | None = None
    namespace: _Name | None = None
    store: Annotated[str, _Store] | None = None
    form: Literal["auto", "pytorchjob", "job"] = "auto"
    image: _Image | None = None
    registry: _Image | None = None
    pull_secret: _Name | None = None
    pip: Annotated[list[Annotated[str, AfterValidator(_requirement)]], _Many] = []
    gpus: int | None = Field(default=None, ge=0, le=1024)
    gpu_resource: Annotated[str, _shaped(_LABEL_KEY, "one like amd.com/gpu")] = "nvidia.com/gpu"
    cpu: Annotated[str, _quantity("4 or 500m", 0.001)] | None = None
    memory: _Bytes | None = None
    claims: Annotated[list[Annotated[str, _shaped(CLAIM.pattern, "NAME:/PATH[:ro]")]], _Many] = []
    secrets: Annotated[list[str], _Many] = []
    cluster_secrets: Annotated[list[_Name], _Many] = []
    node_selector: Annotated[dict[str, str], BeforeValidator(_as_pairs)] = {}
    tolerations: Annotated[
        list[Annotated[str, _shaped(TOLERATION.pattern, "KEY[=VALUE][:NoSchedule]")]], _Many
    ] = []
    queue: _Name | None = None
    service_account: _Name | None = None
    user: int | None = Field(default=None, ge=0, lt=2**31)
    pod_patch: Annotated[dict[str, Any], AfterValidator(check_patch)] = {}
    storage_class: _Name | None = None
    storage_size: _Bytes = "50Gi"
    helper_image: _Image | None = None
    forward_credentials: bool = True

    def given(self) -> dict[str, Any]:
        """Without the defaults, so that it can be stored, or laid over other settings."""
        return self.model_dump(mode="json", exclude_unset=True)

    def updated(self, **changes: Any) -> "Settings":
        return Settings.model_validate({**self.given(), **changes})

    @property
    def claim(self) -> tuple[str, str] | None:
        """The name of the store's claim and the folder in it, if the store is a claim."""
        if not (self.store or "").startswith(CLAIM_SCHEME):
            return None
        name, _, folder = (self.store or "").removeprefix(CLAIM_SCHEME).partition("/")
        return name, folder.strip("/")
