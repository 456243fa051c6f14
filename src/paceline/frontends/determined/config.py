"""Read an experiment config, with its overrides, into what one trial needs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.common import hardware
from paceline.common.python_code import parse_source
from paceline.common.redaction import without_secrets
from paceline.common.validation import validated
from paceline.common.yaml_file import Document, Node, parse_documents
from paceline.errors import UsageError, did_you_mean
from paceline.frontends.determined import searcher
from paceline.frontends.determined.entrypoint import Entrypoint, check_trial_class, parse_entrypoint
from paceline.frontends.determined.environment import variables_of
from paceline.frontends.determined.schema import ExperimentConfig
from paceline.frontends.determined.searcher import length_of
from paceline.job.plan import Experiment
from paceline.search import space

_LENGTHS = ("searcher.max_length", "min_validation_period", "min_checkpoint_period")


@dataclass(frozen=True)
class ReadConfig:
    document: Document
    config: ExperimentConfig
    entrypoint: Entrypoint
    notes: list[str]

    def experiment(self, seed: int) -> Experiment:
        hparams = space.draw(self.config.hyperparameters, seed)
        resolved = _without_unset(self.config)
        if length := length_of(self.config):
            resolved["searcher"]["max_length"] = length
        resolved["reproducibility"]["experiment_seed"] = seed
        return Experiment(without_secrets(resolved), hparams)

    @property
    def holds_secrets(self) -> bool:
        plain = self.document.root.plain()
        return bool(without_secrets(plain) != plain)

    def variables(self, has_gpus: bool | None = None) -> dict[str, str]:
        return variables_of(self.config, hardware.has_gpus_here() if has_gpus is None else has_gpus)


def read_config(document: Document, overrides: Sequence[str], context: Path) -> ReadConfig:
    read = parse_config(document, overrides)
    searcher.check(read.config.hyperparameters, document)
    check_entrypoint(read, context)
    return read


def only_document(documents: list[Document]) -> Document:
    if len(documents) > 1:
        raise documents[1].error((), "a second document starts here. A config has one: remove ---.")
    return documents[0]


def parse_config(document: Document, overrides: Sequence[str] = ()) -> ReadConfig:
    if not isinstance(document.root.value, dict):
        raise document.error((), "an experiment config is a mapping with an entrypoint.")
    notes = [note for override in overrides if (note := _apply(override, document.root))]
    config = validated(ExperimentConfig, document)
    try:
        return ReadConfig(document, config, parse_entrypoint(config.entrypoint), notes)
    except ValueError as error:
        raise document.error(("entrypoint",), f"entrypoint {error}") from None


def check_entrypoint(read: ReadConfig, context: Path) -> None:
    document, config, entrypoint = read.document, read.config, read.entrypoint
    where, program = document.where(("entrypoint",)), entrypoint.program
    if entrypoint.trial_class:
        check_trial_class(entrypoint.trial_class, context, where)
        if length_of(config) is None:
            raise document.error(
                ("searcher",),
                "a class entrypoint needs searcher.max_length. Add, say, max_length: {epochs: 1}.",
            )
    elif program.kind == "script":
        if not (context / program.target).is_file():
            raise UsageError(
                f"{where}: the entrypoint needs {context / program.target}, which is not there. "
                "Check the script's name, and that CONTEXT is the folder with the code."
            )
        parse_source(context / program.target)


def _apply(override: str, root: Node) -> str | None:
    """Apply `a.b=value`, where the value is YAML and commas make a list. Return a note, if any."""
    key, has_value, text = override.partition("=")
    origin = f"--config {key}"
    if not has_value or not all(key.split(".")):
        raise UsageError(f"{origin}: write it as --config section.key=value.")
    is_list = "," in text and key != "entrypoint" and not text.lstrip().startswith(tuple("[{\"'"))
    parsed = parse_documents(os.fsencode(f"[{text}]" if is_list else text), origin)
    value = parsed[0].root if parsed else Node(None, 0)
    _mark(value, origin)
    *sections, last = key.split(".")
    node = root
    for section in sections:
        if section not in node.value or not isinstance(node.value[section].value, dict):
            node.value[section] = Node({}, 0, origin=origin)
        node = node.value[section]
    if ".".join(sections) in _LENGTHS:  # a length has one unit
        node.value.clear()
        node.origin = origin
    is_new = sections[:1] in (["hyperparameters"], ["data"]) and last not in node.value
    guess = did_you_mean(last, map(str, node.value))
    node.value[last] = value
    return f"{origin} adds a key that the config did not have.{guess}" if is_new else None


def _mark(node: Node, origin: str) -> None:
    node.origin = origin
    if isinstance(node.value, dict | list):
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            _mark(child, origin)


def _without_unset(section: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return _without_unset(value) if hasattr(value, "model_fields_set") else value

    return {key: plain(value) for key, value in section if value is not None}
