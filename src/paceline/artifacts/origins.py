"""Put a model's files into a folder, from a run, checkpoint or source, and return its lineage."""

import re
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.artifacts import lineage, weights
from paceline.artifacts.pulling import local_copy
from paceline.artifacts.sources import FileSource
from paceline.common.console import tell
from paceline.common.tensor_files import STATE_FILE
from paceline.errors import CheckpointNotFound, InvalidValue
from paceline.store.checkpoints import (
    CheckpointManifest,
    base_of,
    best_first,
    find_damage,
    manifest_of,
)
from paceline.store.folder import Folder
from paceline.store.graphs import SERVING, copy_graph
from paceline.store.runs import RunFolder, copy_checkpoint

About = dict[str, Any]
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_CONFIGS = ("config.json", "adapter_config.json")
_IN_A_CHECKPOINT = re.compile(r"(^|/)checkpoint-\d+/")


def from_run(run: RunFolder, folder: Path, checkpoint: str | None = None) -> About:
    """Take the named checkpoint, else the best, else the latest, else the model in the output."""
    saved = {
        m.id: (each, m) for each in run.trials() or [run] for m in each.checkpoints.published()
    }
    manifests = [manifest for _, manifest in saved.values() if checkpoint in (None, manifest.id)]
    for manifest in {m.id: m for m in (*best_first(manifests), *manifests[::-1])}.values():
        owner = saved[manifest.id][0]
        try:
            about = from_checkpoint(owner.checkpoints.folder / manifest.id, folder)
        except CheckpointNotFound as damage:
            if checkpoint:
                raise
            tell(f"passing over one: {damage}")
            continue
        if any(other.fit for each, other in saved.values() if each is owner):
            about["training"] = manifest.fit + 1
        return {**(lineage.of_run(owner, manifest) if owner.exists() else {}), **about}
    names = sorted(run.output.tree())
    if saved_pretrained := _pretrained_in(names):
        for name in saved_pretrained:
            home = run.output / name.parent.as_posix() if name.parent.name else run.output
            home.copy_file(name.name, Folder.at(folder))
        return {**lineage.of_run(run), "source": str("output" / saved_pretrained[0].parent)}
    found = [name for name in names if name.endswith(_SUFFIXES)]
    if len(found) != 1:
        listed = f"Its output has {', '.join(found[:8])}" if found else "Nor has its output a model"
        raise CheckpointNotFound(
            f"{run.name} has no whole checkpoint. {listed}. Give --from the path of a file, such "
            f"as one in {run.output}."
        )
    with tempfile.TemporaryDirectory(prefix="paceline-") as between:
        run.output.copy_file(found[0], Folder.at(between))
        weights.convert_file(Path(between, found[0]), folder, f"{run.output}/{found[0]}")
    return {**lineage.of_run(run), "source": f"output/{found[0]}"}


def _pretrained_in(names: list[str]) -> list[PurePosixPath]:
    """Return the files of the one folder that `save_pretrained` has written, if there is one."""
    paths = [path for path in map(PurePosixPath, names) if not _IN_A_CHECKPOINT.search(str(path))]
    configured = {path.parent for path in paths if path.name in _CONFIGS}
    folders = configured & {path.parent for path in paths if path.suffix == ".safetensors"}
    if len(folders) != 1:
        return []
    return [path for path in paths if path.parent in folders and path.suffix != ".bin"]


def from_checkpoint(checkpoint: Folder, folder: Path) -> About:
    with tempfile.TemporaryDirectory(prefix="paceline-") as between:
        here = checkpoint
        if not checkpoint.is_local:
            copy_checkpoint(checkpoint, here := Folder.at(between) / checkpoint.name)
        manifest: CheckpointManifest | None = manifest_of(here).read()
        if not here.names() or (manifest and find_damage(here)):
            raise CheckpointNotFound(
                f"{checkpoint} is not whole: {find_damage(here)}. Use another: `paceline "
                "checkpoints RUN` lists them."
            )
        found = [name for name in here.tree() if name.endswith(_SUFFIXES)]
        if STATE_FILE not in found and len(found) != 1:  # a script's own, by the Core API
            raise InvalidValue(f"{checkpoint} has no one model file. Give --from the path of one.")
        name = STATE_FILE if STATE_FILE in found else found[0]
        base = base_of(here, manifest.base) if manifest and manifest.base else None
        if base and (damage := find_damage(base)):
            raise CheckpointNotFound(f"the frozen weights of {checkpoint} are not whole: {damage}.")
        frozen = Path(base.path, STATE_FILE) if base else None
        weights.convert_file(Path(here.path, name), folder, f"{checkpoint}/{name}", frozen)
        if manifest and manifest.attributes:
            run = RunFolder(Folder(checkpoint.fs, checkpoint.path.rsplit("/", 2)[0]))
            add_graph(run, manifest.state.get("launch", 0), manifest.attributes, folder)
        return lineage.of_checkpoint(here, manifest)


def add_graph(run: RunFolder, launch: int, attributes: dict[str, str], folder: Path) -> None:
    """Add the graph that the run has captured of the model with these attributes."""
    if found := run.graphs.find(launch, attributes):
        copy_graph(found, Folder.at(folder) / SERVING)
    elif run.exists():
        tell(
            f"{run.name} has no graph of the model as it is here, so serving it needs a handler. A "
            "job captures one within seconds of a checkpoint, if it lasts that long."
        )


def from_source(source: FileSource, folder: Path) -> About:
    """Take one file, a checkpoint's folder, or a folder such as `save_pretrained` writes."""
    names = [entry.path for entry in source.entries]
    with local_copy(source) as local:
        here = Path(local.folder.path)
        about: About = {}
        if len(names) == 1:
            weights.convert_file(here / names[0], folder, source.label)
        elif STATE_FILE in names:
            about = from_checkpoint(local.folder, folder)
        elif stored := [name for name in names if name.endswith(".safetensors")]:
            for name in stored:
                weights.check_safetensors(here / name, f"{source.label}/{name}")
            about = lineage.of_a_pulled_model(local.folder)
            for name in names:
                local.folder.copy_file(name, Folder.at(folder))
        elif sum(name.endswith(_SUFFIXES) for name in names) == 1:
            about = from_checkpoint(local.folder, folder)
        else:
            raise InvalidValue(
                f"{source.label} is no checkpoint, and has no .safetensors. Name the one file that "
                "holds the weights."
            )
    return {**about, "source": source.label}
