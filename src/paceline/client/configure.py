"""Turn a command's keywords, laid over a profile, into the job's options and its backend."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from paceline.backends.base import Backend, Choice
from paceline.backends.settings import YAML_FILE, BackendSettings
from paceline.backends.table import (
    BACKENDS,
    DEFAULT_BACKEND,
    backend_class,
    name_for_store,
    settings_class,
)
from paceline.client.locations import is_remote, local_store, store_here
from paceline.client.profile import Value, read_profile
from paceline.common.console import tell
from paceline.common.validation import validated
from paceline.common.yaml_file import Document, Node, from_plain, read_documents
from paceline.errors import InvalidType, InvalidValue, UsageError, did_you_mean
from paceline.job.options import OPTIONS, Options
from paceline.job.spec import TargetKind
from paceline.store.runs import Pointer, Store

S = TypeVar("S", bound=BackendSettings)

_NPROC_KINDS = ("auto", "gpu", "cpu")
_PROFILE_OPTIONS = {name for name, declared in OPTIONS.items() if declared.in_profile}


def configure(keywords: Mapping[str, Any], kind: TargetKind) -> tuple[Options, Backend[Any]]:
    """Return the options and the backend of a new run."""
    given, flags = _split(keywords, OPTIONS)
    profile = read_profile(keywords.get("profile"))
    name = _backend_name(flags, profile, DEFAULT_BACKEND)
    settings = _settings(name, {**profile, **flags})
    store = keywords.get("store")
    local = local_store(None if is_remote(store) and BACKENDS[name].store_schemes else store)
    choice = Choice(settings.given(), frozenset(flags))
    backend = _class_for(name, kind, flags).chosen(local, choice)
    _tell_unused(name, flags)
    return _options({**_profile_options(profile, kind), **given}, settings, backend), backend


def configure_resume(
    keywords: Mapping[str, Any], kind: TargetKind, local: Store, homes: Sequence[Pointer | None]
) -> tuple[Options, Backend[Any]]:
    """Return them for a resume. `homes` are the places where the run has been, ending with now.

    A run keeps its backend and its settings, unless a flag or a profile given by name changes them.
    """
    allowed = {name for name, declared in OPTIONS.items() if declared.on_resume}
    given, flags = _split(keywords, allowed)
    named = read_profile(keywords["profile"]) if keywords.get("profile") else {}
    current = homes[-1].backend if homes[-1] else DEFAULT_BACKEND
    name = _backend_name(flags, named, current)
    earlier = next((h.settings for h in reversed(homes) if h and h.backend == name), None)
    is_first_move = earlier is None and name != current
    profile = named or (read_profile(None) if is_first_move else {})
    settings = _settings(name, {**profile, **flags})
    settings = settings.model_validate({**(earlier or {}), **settings.given()})
    if (store := keywords.get("store")) and not BACKENDS[name].store_schemes:
        needed = name_for_store(store)
        raise InvalidValue(f"a {name} run cannot have the store {store}. Add --on {needed}.")
    choice = Choice(settings.given(), frozenset(flags), earlier)
    backend = _class_for(name, kind, flags).chosen(local, choice)
    _tell_unused(name, flags)
    inherited = {k: v for k, v in _profile_options(named, kind).items() if k in allowed}
    return _options({**inherited, **given}, settings, backend), backend


def settings_for(keywords: Mapping[str, Any]) -> BackendSettings:
    """Return the settings of the chosen backend, for a command that starts no job."""
    flags, profile = _split(keywords, ())[1], read_profile(keywords.get("profile"))
    return _settings(_backend_name(flags, profile, DEFAULT_BACKEND), {**profile, **flags})


def backend_for(keywords: Mapping[str, Any]) -> Backend[Any]:
    """Return the backend whose store a command means. A store's URL decides that by itself."""
    store = keywords.get("store")
    settings = settings_for(
        {**keywords, "on": name_for_store(str(store))} if is_remote(store) else keywords
    )
    return backend_class(settings.on).chosen(store_here(store), Choice(settings.given()))


def checked(model: type[S], given: Mapping[str, Any], **flags: str) -> S:
    """Validate settings without any profile. `flags` renames flags, for error messages."""
    values = {
        key: Value(value, flags.get(key) or _flag_name(model, key))
        for key, value in given.items()
        if value is not None
    }
    return _validated(model, values)


def _class_for(name: str, kind: TargetKind, flags: dict[str, Value]) -> type[Backend[Any]]:
    return backend_class(name, for_manifest=kind == "manifest", is_default="on" not in flags)


def _split(
    keywords: Mapping[str, Any], options: Collection[str]
) -> tuple[dict[str, Any], dict[str, Value]]:
    """Return the job's options that were given, and the backends' settings by their keys."""
    models = {
        keyword: (model, key)
        for model in map(settings_class, BACKENDS)
        for keyword, key in model.keywords().items()
    }
    known = [*options, *models, "profile"]
    if unknown := next((keyword for keyword in keywords if keyword not in known), None):
        raise InvalidType(f"there is no option '{unknown}'.{did_you_mean(unknown, known)}")
    given = {keyword: value for keyword, value in keywords.items() if value is not None}
    # A folder is this machine's store, and no setting. A mistyped URL stays, to be refused.
    store = str(given.get("store"))
    if not is_remote(store) and not re.match(r"(s3|claim|pvc|gs):", store, re.IGNORECASE):
        given.pop("store", None)
    flags = {
        models[keyword][1]: Value(value, _flag_name(*models[keyword]))
        for keyword, value in given.items()
        if keyword in models and keyword not in options
    }
    return {name: value for name, value in given.items() if name in options}, flags


def _flag_name(model: type[BackendSettings], key: str) -> str:
    flag = model.flag(key)
    return flag.name if flag else f"--{key.replace('_', '-')}"


def _backend_name(flags: dict[str, Value], profile: dict[str, Value], default: str) -> str:
    chosen = flags.get("on") or profile.get("on") or Value(default, "")
    if not isinstance(chosen.value, str) or chosen.value not in BACKENDS:
        what = chosen.origin if "on" in flags else f"{chosen.origin}: on"
        raise InvalidValue(f"{what} is '{chosen.value}'. Give {' or '.join(BACKENDS)}.")
    return chosen.value


def _settings(name: str, values: dict[str, Value]) -> BackendSettings:
    """Validate every key, also another backend's, and return this backend's settings."""
    chosen, models = settings_class(name), list(map(settings_class, BACKENDS))
    known = {*_PROFILE_OPTIONS, *(key for model in models for key in model.model_fields)}
    if unknown := next((key for key in values if key not in known), None):
        if unknown in OPTIONS:
            place = f"by {flag.name}" if (flag := OPTIONS[unknown].flag) else "after --"
            raise UsageError(
                f"{values[unknown].origin}: a profile cannot hold '{unknown}'. Give it {place}."
            )
        fix = did_you_mean(unknown, known) or " Remove it."
        raise UsageError(f"{values[unknown].origin}: unknown key '{unknown}'.{fix}")
    own = chosen.model_fields.keys() - BackendSettings.model_fields.keys()
    for other in (model for model in models if model is not chosen):
        _validated(other, {key: value for key, value in values.items() if key not in own})
    return _validated(chosen, {**values, "on": Value(name, "--on")})


def _validated(model: type[S], values: dict[str, Value]) -> S:
    nodes = {
        key: _node(value, is_file=YAML_FILE in model.model_fields[key].metadata)
        for key, value in values.items()
        if key in model.model_fields
    }
    return validated(model, Document("an option", Node(nodes, 0)))


def _node(given: Value, is_file: bool) -> Node:
    """Return the value as a YAML node, every part of which knows where it came from."""
    value = os.fspath(given.value) if isinstance(given.value, os.PathLike) else given.value
    node, origin = from_plain(value), given.origin
    if is_file and isinstance(value, str):
        path = given.folder / Path(value).expanduser()
        if len(documents := read_documents(path)) != 1:
            raise UsageError(f"{path} must hold one YAML document. It has {len(documents)}.")
        node, origin = documents[0].root, str(path)
    pending = [node]
    while pending:
        each = pending.pop()
        each.origin = origin
        if isinstance(each.value, dict | list):
            pending += each.value.values() if isinstance(each.value, dict) else each.value
    return node


def _tell_unused(name: str, flags: dict[str, Value]) -> None:
    unused = flags.keys() - settings_class(name).model_fields.keys()
    for other in BACKENDS:
        keywords = settings_class(other).keywords()
        if theirs := ", ".join(keyword for keyword, key in keywords.items() if key in unused):
            tell(f"these options are for --on {other}, and have no effect here: {theirs}.")
            unused -= set(keywords.values())


def _profile_options(profile: dict[str, Value], kind: TargetKind) -> dict[str, Any]:
    """Return the job's options in a profile. What a config or a manifest says outranks them."""
    values = {name: profile[name] for name in _PROFILE_OPTIONS & profile.keys()}
    for name, each in values.items():
        try:
            if name != "nproc" or each.value not in _NPROC_KINDS:
                Options(**{name: each.value}).plan_changes()
        except InvalidValue as error:
            raise UsageError(f"{each.origin}: {error}") from None
    return {
        name: each.value
        for name, each in values.items()
        if kind == "script" or (kind == "config" and not OPTIONS[name].in_config)
    }


def _options(values: dict[str, Any], settings: BackendSettings, backend: Backend[Any]) -> Options:
    for name, value in values.items():
        if OPTIONS[name].takes_list and isinstance(value, str):
            raise InvalidValue(f"{name} is one string. Give a list, such as {name}=[{value!r}].")
    if isinstance(nproc := values.get("nproc"), str):
        is_number = re.fullmatch(r"-?[0-9]{1,9}", nproc)
        if not is_number and nproc not in _NPROC_KINDS:
            raise InvalidValue(f"--nproc is '{nproc}'. Give a whole number, auto, gpu or cpu.")
        values["nproc"] = int(nproc) if is_number else backend.ranks_per_node(nproc)
    values["secrets"] = [*values.get("secrets", ()), *settings.secrets]
    return Options(**values, has_gpus=backend.has_gpus)
