"""The folders on this machine that stand in for a container's volumes and mounts."""

import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.backends.emulator.variables import Sources, downward_value, expand
from paceline.backends.host.sandbox import Binding
from paceline.errors import UsageError
from paceline.job.spec import Mount
from paceline.kubeflow.model import Container, Volume
from paceline.kubeflow.pods import Pod
from paceline.store.runs import Store

SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
FILLED_KINDS = ("configMap", "secret", "downwardAPI", "projected")
_POD_LIFETIME_KINDS = ("emptyDir", "ephemeral", *FILLED_KINDS)


_WORD = r"[^\s\"';|&<>()=]+"
_RUNNERS = r"(?:python[\d.]*|torchrun|accelerate|deepspeed|bash|sh|source)"
_SCRIPT = re.compile(
    rf"(?<![-\w]){_RUNNERS}\s(?:[^;|&\n]*?\s)??[\"']?({_WORD}\.(?:py|sh))(?![\w.])"
)
_MAY_MAKE_FILES = re.compile(
    r"\b(git|curl|wget|cp|mv|ln|tar|unzip|tee|aws|gsutil|mkdir)\s|(?<![0-9&])>"
)
_NOT_FOUND = re.compile(
    r"No such file or directory: '(/[^']+)'|can't open file '(/[^']+)'|(/[^\s:']+)'?: No such file"
)
_ABSOLUTE = re.compile(r"(?<![^\s=\"'])/[\w.-]+(?:/[\w.-]+)*")


class Bindings:
    def __init__(self, bindings: Sequence[Binding]) -> None:
        self.all = sorted(bindings, key=lambda binding: len(binding.pod_path.parts))

    def covering(self, path: str) -> Binding | None:
        inside = (b for b in reversed(self.all) if PurePosixPath(path).is_relative_to(b.pod_path))
        return next(inside, None)

    def on_host(self, path: str) -> Path:
        binding = self.covering(path)
        return (
            binding.host_path / PurePosixPath(path).relative_to(binding.pod_path)
            if binding
            else Path(path)
        )


@dataclass(frozen=True)
class Resolved:
    """A container as it will run, still with the pod's own paths."""

    argv: list[str]
    variables: dict[str, str]
    bindings: Bindings
    cwd: str
    replaced_tools: dict[str, str]


def rewrite_paths(text: str, replacements: Mapping[str, str]) -> str:
    """Replace these path prefixes in a text, except inside a URL or a longer name."""
    if not replacements:
        return text
    paths = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    starts = r"(?:(?<![\w./})~$-])|(?<=file://)|(?<=:-))"
    return re.sub(rf"{starts}({paths})(?![\w.-])", lambda found: replacements[found[1]], text)


class Volumes:
    def __init__(self, store: Store, mounts: Sequence[Mount], sources: Sources) -> None:
        self._store, self._mounts, self._sources = store, mounts, sources

    def bindings(
        self, pod: Pod, container: Container, variables: Mapping[str, str], scratch: Path
    ) -> Bindings:
        """Return the container's bind mounts, without creating their folders."""
        volumes, found = {volume.name: volume for volume in pod.spec.volumes}, {}
        for mount in container.volume_mounts:
            path, volume = PurePosixPath("/", mount.mount_path), volumes[mount.name]
            if any(map(path.is_relative_to, SYSTEM_FOLDERS)) or len(path.parts) == 1:
                continue
            part = _inside(mount.sub_path or expand(mount.sub_path_expr, variables))
            read_only = mount.read_only or volume.source[0] in FILLED_KINDS
            found[path] = Binding(path, self.folder(pod, volume, scratch) / part, read_only, volume)
        for given in self._mounts:
            found[PurePosixPath(given.pod)] = Binding(PurePosixPath(given.pod), Path(given.host))
        return Bindings(list(found.values()))

    def folder(self, pod: Pod, volume: Volume, scratch: Path) -> Path:
        kind, source = volume.source
        if kind in _POD_LIFETIME_KINDS:
            return scratch / "volumes" / volume.name
        if kind == "hostPath" and Path(source["path"]).exists():
            return Path(source["path"])
        name = source.get("claimName") or f"{kind}-{source.get('path') or volume.name}"
        return Path(
            self._store.claims.path,
            pod.namespace,
            urllib.parse.quote(name, safe="").replace("..", "%2E."),
        )

    def make(
        self, binding: Binding, pod: Pod, container: Container, uid: str, scratch: Path
    ) -> None:
        if binding.volume is None:
            return
        folder = self.folder(pod, binding.volume, scratch)
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            for name, (data, mode) in self.files(binding.volume, pod, container, uid).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
                (folder / name).chmod(mode & 0o777 | 0o400)
        if not binding.host_path.exists():
            binding.host_path.mkdir(parents=True, exist_ok=True)

    def files(
        self, volume: Volume, pod: Pod, container: Container, uid: str
    ) -> dict[str, tuple[bytes, int]]:
        """Return the content and mode of each file that the volume starts with."""
        kind, source = volume.source
        files = {}
        parts = source.get("sources", ()) if kind == "projected" else [{kind: source}]
        for part_kind, part in (item for each in parts for item in each.items()):
            for item, data in self._items(part_kind, part, pod, container, uid):
                files[_inside(item["path"])] = (
                    data,
                    item.get("mode", source.get("defaultMode", 0o644)),
                )
        return files

    def _items(
        self, kind: str, source: dict[str, Any], pod: Pod, container: Container, uid: str
    ) -> list[tuple[dict[str, Any], bytes]]:
        if kind == "downwardAPI":
            return [
                (item, downward_value(item, pod, container, uid).encode())
                for item in source.get("items", ())
            ]
        if kind not in ("configMap", "secret"):
            return []
        name = source.get("name") or source.get("secretName", "")
        contents = self._sources.contents(kind, name)
        items = source.get("items") or [{"key": key, "path": key} for key in contents or ()]
        lacking = [item["key"] for item in items if item["key"] not in (contents or ())]
        if (contents is None or lacking) and not source.get("optional"):
            what = f"the {kind[0].upper()}{kind[1:]} {name}"
            what = what if contents is None else f"the key {lacking[0]} of {what}"
            raise UsageError(f"a volume needs {what}, which the file does not hold. Add it there")
        return [
            (item, contents[item["key"]]) for item in items if contents and item["key"] in contents
        ]


def _inside(path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise UsageError(
            f"the path '{path}' leads out of its volume. Make it relative, without '..'"
        )
    return path


def missing_script(resolved: Resolved, volumes_may_fill: bool) -> PurePosixPath | None:
    """Return the script that the command starts, if it is certain not to be there."""
    text = " ".join(resolved.argv).replace("\\\n", " ")
    script = _SCRIPT.search(text)
    if script is None:
        return None
    before = text[: script.start(1)]
    path = PurePosixPath(resolved.cwd, *re.findall(rf"\bcd\s+[\"']?({_WORD})", before), script[1])
    if _MAY_MAKE_FILES.search(before) or re.search(r"[$`*~]", str(path)):
        return None
    binding = resolved.bindings.covering(str(path))
    if binding and binding.volume and (volumes_may_fill or binding.read_only):
        return None
    return None if resolved.bindings.on_host(str(path)).exists() else path


def absent_paths(resolved: Resolved) -> Iterator[str]:
    """Return the command's absolute paths that are in no volume and not on this machine."""
    for path in _ABSOLUTE.findall(" ".join(resolved.argv)):
        is_system = any(map(PurePosixPath(path).is_relative_to, (*SYSTEM_FOLDERS, "/tmp")))
        if not is_system and not resolved.bindings.covering(path) and not Path(path[:255]).exists():
            yield path


def mount_flag(path: PurePosixPath) -> str:
    if not path.suffix:
        return f"--mount FOLDER:{path}"
    return f"--mount FOLDER:{path.parent}" if len(path.parts) > 2 else f"--mount FILE:{path}"


def hint_from_output(
    lines: Sequence[str], bindings: Bindings, is_bound: Callable[[Binding], bool]
) -> str:
    """Suggest a fix for a container whose last output names a missing path."""
    found = next(filter(None, map(_NOT_FOUND.search, reversed(lines))), None)
    if found is None:
        return ""
    path = next(filter(None, found.groups()))
    binding = bindings.covering(path)
    if binding and not is_bound(binding):
        return f". It did not find {path}: pass that path in args or env, or install bubblewrap"
    if binding:
        return f". It did not find {path}, which would be {bindings.on_host(path)} here"
    return f". It did not find {path}: {mount_flag(PurePosixPath(path))} would supply that"
