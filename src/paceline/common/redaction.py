"""Keep secrets out of what is stored."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

SECRETS_VARIABLE = "PACELINE_SECRETS"
"""The names, with commas between, of the variables that hold secrets."""
REDACTED = "********"
ARGUMENT_VARIABLE = "PACELINE_SECRET_ARG_"
"""With a number from 1, the variable that carries a secret among a program's arguments."""

_SECRET_KEYS = ("secret_key", "access_key", "connection_string", "credential", "registry_auth")
_CREDENTIAL = re.compile(
    r"(^|_)(SECRET|CREDENTIALS?|APIKEY)(_|$)|PASS(WORD|WD|PHRASE)(_|$)"
    r"|(^|_)(API|ACCESS|AUTH|PRIVATE|SESSION|HF|HUB|WANDB|GITHUB)_(KEY|KEY_ID|TOKEN)$|^TOKEN$"
)
_MAY_BE_CREDENTIAL = re.compile(r"(^|_)TOKEN(_|$)|_(KEY|KEY_ID|PASS|PWD)$|WEBHOOK(_URL)?$")
_SWITCH = re.compile(r"[0-9]{1,3}|true|false|yes|no|on|off|none|null", re.IGNORECASE)
# A number, words such as val_loss or train/acc1, or a tokenizer's <eos> or [PAD].
_PLAIN = re.compile(
    r"[-+]?[0-9.]{1,12}(e[-+]?[0-9]+)?|[A-Z]{1,12}|<\S{1,30}>|\[\S{1,30}\]|\W{1,4}"
    r"|/?[A-Z]?[a-z]{1,15}[0-9]{0,4}([-_./ ]([A-Z]?[a-z]{1,15}[0-9]{0,4}|[0-9]{1,4})){0,5}"
)
_ASSIGNED = re.compile(
    r"""(?:(?<!\S)(?:\+*(?P<key>[\w.-]{1,80})=|(?P<flag>--?[\w.-]{1,80})[ \x1f](?!-))"""
    r"""|"(?P<field>\w{1,80})": ?)['"]?(?P<value>[^\s'"]+)|\b(?P<url>\w{1,20}://[^\s'"]+)"""
)
# Stricter than for variables: `label_key` and `pad_token` are everyday keys of `data`.
_SECRET_DATA_KEY = re.compile(
    r"(.*_)?(secret|password|passwd|(api|access|secret|private)_?key|(api|auth|access|hf)_token)|token"
)
_URL_WITH_PASSWORD = re.compile(r"(://[^/\s]*:|https?://)[^/\s]+@")  # or with a token alone
_WELL_KNOWN = re.compile(
    r"hf_[A-Za-z0-9]{30}|ghp_[A-Za-z0-9]{36}|AKIA[0-9A-Z]{16}|PRIVATE KEY-----"
)
_SHORTEST_MASKED, _TOO_LONG_FOR_CHANCE = 4, 16

_extra_secrets: set[str] = set()


def looks_secret(name: str, value: str = "") -> bool:
    """Judge an environment variable or a flag. For a name like MAX_TOKEN, the value decides."""
    name = re.sub(r"[-.]", "_", name).strip("_").upper()
    if _URL_WITH_PASSWORD.search(value):
        return True
    if _SWITCH.fullmatch(value) or re.search("_(SERVICE_HOST|PORT)(_|$)", name):  # of a Service
        return False
    is_possible = _MAY_BE_CREDENTIAL.search(name) and not _PLAIN.fullmatch(value)
    return bool(_CREDENTIAL.search(name) or is_possible)


def with_data_secrets(data: Any, change: Callable[[str, str], str], place: str = "") -> Any:
    """Replace each credential in a config's `data` by `change(variable_name, credential)`."""
    if isinstance(data, Mapping):
        return {k: with_data_secrets(v, change, f"{place}.{k}") for k, v in data.items()}
    if not isinstance(data, str) or not data:
        return data
    is_named = _SECRET_DATA_KEY.fullmatch(place.rpartition(".")[2].lower())
    variable = f"PACELINE_SECRET_DATA{re.sub(r'[^A-Z0-9]', '_', place.upper())}"
    return (
        change(variable, data) if is_named or data == REDACTED or looks_secret("", data) else data
    )


def split_off_secrets(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return argv with secrets such as --hf-token's masked, and variables that carry them."""
    variables: dict[str, str] = {}

    # An argument may be a whole shell command, so they are joined by a blank that none has.
    text, position = "\x1f".join(argv), 0
    while found := _ASSIGNED.search(text, position):
        part, position = "url" if found["url"] else "value", found.start() + 1
        value, name = found[part], found["key"] or found["flag"] or found["field"] or ""
        if not value.startswith(("$", "{", REDACTED)) and looks_secret(name, value):
            variables[f"{ARGUMENT_VARIABLE}{len(variables) + 1}"] = value
            text = text[: found.start(part)] + REDACTED + text[found.end(part) :]
    return text.split("\x1f") if variables else list(argv), variables


def with_secrets(argv: Sequence[str]) -> list[str]:
    """Undo `split_off_secrets`, where its variables are set."""
    values = (os.environ.get(f"{ARGUMENT_VARIABLE}{n}", REDACTED) for n in itertools.count(1))
    return [re.sub(re.escape(REDACTED), lambda _: next(values), arg) for arg in argv]


def keep_secret(texts: Iterable[str]) -> None:
    """Mask these too from now on."""
    _extra_secrets.update(texts)


def mask(text: str) -> str:
    """Mask the values of this process's secret environment variables, declared or inherited."""
    return mask_all([text])[0]


def mask_all(texts: Iterable[str]) -> list[str]:
    masked = list(texts)
    for secret, pattern in _secrets():
        masked = [pattern.sub(REDACTED, text) if secret in text else text for text in masked]
    return masked


def holds_a_credential(text: str) -> bool:
    """Look for a long secret of this process, or for a credential with a well-known shape."""
    is_known = any(
        secret in text for secret, _ in _secrets() if len(secret) >= _TOO_LONG_FOR_CHANCE
    )
    return is_known or bool(_WELL_KNOWN.search(text))


def may_end_in_a_secret(text: str) -> bool:
    """Return True if what is printed next could complete a secret."""
    starts = (secret[:size] for secret, _ in _secrets() for size in range(3, len(secret)))
    return text.endswith(tuple(starts))


def _secrets() -> list[tuple[str, re.Pattern[str]]]:
    return _found(tuple(os.environ.items()), frozenset(_extra_secrets))


@functools.lru_cache(maxsize=1)
def _found(
    environment: tuple[tuple[str, str], ...], extra: frozenset[str]
) -> list[tuple[str, re.Pattern[str]]]:
    """Return each secret with its pattern, longest first."""
    variables = dict(environment)
    declared = variables.get(SECRETS_VARIABLE, "").split(",")
    values = {*extra, *(variables.get(name, "") for name in declared)}
    values |= {
        value
        for name, value in environment
        if looks_secret(name, value) and not (value.isalpha() and _PLAIN.fullmatch(value))
        if not re.fullmatch(r"[0-9.]{1,6}", value) and not os.path.exists(value)  # noqa: PTH110
    }
    lines = {line for value in values for line in value.splitlines()}
    return [
        (line, re.compile(_pattern_of(line)))
        for line in sorted(lines, key=len, reverse=True)
        if len(line) >= _SHORTEST_MASKED
    ]


def _pattern_of(secret: str) -> str:
    """Return a secret's pattern. A number or a plain word is masked only where it stands alone."""
    is_plain = secret.isalnum() and _PLAIN.fullmatch(secret)
    return rf"(?<![\w.]){re.escape(secret)}(?!\w|\.\d)" if is_plain else re.escape(secret)


def without_secrets(config: Any) -> Any:
    """Return a copy of an experiment config that is fit to store: its credentials are masked."""
    if not isinstance(config, Mapping):
        return config
    masked = {
        key: _masked(config[key]) for key in config.keys() & {"checkpoint_storage", "environment"}
    }
    if isinstance(entrypoint := config.get("entrypoint"), str):
        masked["entrypoint"] = split_off_secrets([entrypoint])[0][0]
    elif isinstance(entrypoint, list):
        argv, secrets = split_off_secrets(list(map(str, entrypoint)))
        masked["entrypoint"] = argv if secrets else entrypoint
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
