"""Keep secrets out of what is stored."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

SECRETS_VARIABLE = "PACELINE_SECRETS"
"""The names, with commas between, of the variables that hold secrets."""
REDACTED = "********"

_SECRET_KEYS = ("secret_key", "access_key", "connection_string", "credential", "registry_auth")
_SECRET_NAME = re.compile(
    r"(^|_)(SECRET|TOKEN|PASSWORD|PASSWD|CREDENTIALS?|APIKEY)(_|$)|_KEY(_ID)?$"
)
# Stricter than for variables: `label_key` and `pad_token` are everyday keys of `data`.
_SECRET_DATA_KEY = re.compile(
    r"(.*_)?(secret|password|passwd|(api|access|secret|private)_?key|(api|auth|access|hf)_token)|token"
)
_URL_WITH_PASSWORD = re.compile(r"(://[^/\s]*:|https?://)[^/\s]+@")  # or with a token alone
_SHORTEST_MASKED = 4

_kept_secret: set[str] = set()


def looks_secret(variable: str, value: str = "") -> bool:
    return bool(_SECRET_NAME.search(variable.upper()) or _URL_WITH_PASSWORD.search(value))


def with_data_secrets(data: Any, change: Callable[[str, str], str], place: str = "") -> Any:
    """`change` gets each credential in a config's `data`, after a variable's name to carry it."""
    if isinstance(data, Mapping):
        return {k: with_data_secrets(v, change, f"{place}.{k}") for k, v in data.items()}
    if not isinstance(data, str) or not data:
        return data
    is_named = _SECRET_DATA_KEY.fullmatch(place.rpartition(".")[2].lower())
    variable = f"PACELINE_SECRET_DATA{re.sub(r'[^A-Z0-9]', '_', place.upper())}"
    return (
        change(variable, data) if is_named or data == REDACTED or looks_secret("", data) else data
    )


def masked_arguments(words: Sequence[str]) -> list[str]:
    """Without the values of flags such as --hf-token."""

    def is_secret(flag: str) -> bool:
        name = flag.lstrip("-").replace("-", "_").lower()
        return flag.startswith("-") and bool(_SECRET_DATA_KEY.fullmatch(name))

    def masked(before: str, word: str) -> str:
        flag, equals, _ = word.partition("=")
        if equals and is_secret(flag):
            return f"{flag}={REDACTED}"
        return REDACTED if is_secret(before) or looks_secret("", word) else word

    return [masked(*pair) for pair in itertools.pairwise(["", *words])]


def keep_secret(texts: Iterable[str]) -> None:
    """Mask these too from now on."""
    _kept_secret.update(texts)


def mask(text: str) -> str:
    """Without the values of this process's secret variables."""
    names = filter(None, os.environ.get(SECRETS_VARIABLE, "").split(","))
    secrets = (*_kept_secret, *(os.environ.get(name, "") for name in names))
    lines = (line for secret in secrets for line in secret.splitlines())
    for line in sorted(lines, key=len, reverse=True):
        if len(line) >= _SHORTEST_MASKED:
            text = text.replace(line, REDACTED)
    return text


def without_secrets(config: Any) -> Any:
    """A copy of an experiment config that is fit to store: its credentials are masked."""
    if not isinstance(config, Mapping):
        return config
    masked = {
        key: _masked(config[key]) for key in config.keys() & {"checkpoint_storage", "environment"}
    }
    if "data" in config:
        masked["data"] = with_data_secrets(config["data"], lambda *_: REDACTED)
    return {**config, **masked}


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        names_secret = looks_secret(*(str(value.get(k, "")) for k in ("name", "value")))  # of env
        hidden = (*_SECRET_KEYS, "value") if names_secret else _SECRET_KEYS
        return {k: REDACTED if k in hidden and v else _masked(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    if isinstance(value, str) and "=" in value and looks_secret(*value.partition("=")[::2]):
        return f"{value.partition('=')[0]}={REDACTED}"
    return value
