"""The current Python environment in the part of a manifest's image."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from paceline.alias import python_path_with_alias
from paceline.backends.local.container import Command
from paceline.backends.local.launcher_image import LOOPBACK_INTERFACE
from paceline.backends.local.standin import python_env, sandbox
from paceline.backends.local.standin.hardware import Hardware
from paceline.backends.local.standin.image_tools import WORD_BREAK, with_our_python
from paceline.backends.local.standin.network import Network
from paceline.backends.local.standin.volumes import Binding, Bindings, Volumes, rewrite_paths
from paceline.backends.local.variables import LOOPBACK, Sources, expand
from paceline.job.job import Composed
from paceline.job.pods import Pod
from paceline.job.resource import Container
from paceline.job.stages import Stage
from paceline.masking import SECRETS_VARIABLE
from paceline.plan import OUTPUT_VARIABLE, RUN_FOLDER_VARIABLE
from paceline.store.runs import Store

# Of the user's shell, these would mislead a pod, or lead its pip out of its own environment.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|PET_\w+|TORCHELASTIC_\w+"
    rf"|PIP_(PREFIX|TARGET|USER|ROOT)|CONDA_PREFIX|{RUN_FOLDER_VARIABLE}|{SECRETS_VARIABLE}"
)


@dataclass(frozen=True)
class Resolved:
    """A container as it will run, still with the pod's own paths."""

    words: list[str]
    variables: dict[str, str]
    bindings: Bindings
    cwd: str
    replaced_tools: dict[str, str]


class StandIn:
    def __init__(self, composed: Composed, stage: Stage, store: Store, output: str) -> None:
        job, manifest = composed.job, composed.job.manifest
        assert manifest is not None
        self.label = stage.label
        self._stage, self._workdir, self._output = stage, job.plan.workdir, output
        is_last = stage.label == job.stages()[-1].label
        self._entrypoint = manifest.entrypoint if is_last or stage.kind == "PyTorchJob" else []
        overrides = {**job.source.env, **composed.secret_variables}
        self.sources = Sources(manifest.config_maps, composed.secret_objects, overrides)
        self.volumes = Volumes(store, manifest.mounts, self.sources)
        self.network = Network(stage, resolves_names=bool(sandbox.bubblewrap()))
        self.hardware = Hardware(stage, manifest.nproc)

    def resolve(self, pod: Pod, container: Container, uid: str, scratch: Path) -> Resolved:
        def adapt(name: str, text: str) -> str:
            return self.hardware.variable(pod, name, self.network.variable(name, text))

        variables = self.sources.variables(pod, container, uid, adapt)
        bindings = self.volumes.bindings(pod, container, variables, scratch)
        is_main = container.name == pod.spec.main.name
        command = container.command or (self._entrypoint if is_main else [])
        text = self.hardware.text(
            pod, self.network.text(WORD_BREAK.join([*command, *container.args]))
        )
        text, replaced_tools = with_our_python(text, lambda path: bool(bindings.covering(path)))
        words = [expand(word, variables) for word in text.split(WORD_BREAK)] if command else []
        cwd = str(Path("/", container.working_dir)) if container.working_dir else self._workdir
        if not bindings.covering(cwd) and not Path(cwd).is_dir():
            cwd = self._workdir
        return Resolved(words, variables, bindings, cwd, replaced_tools)

    def has_program(self, resolved: Resolved) -> bool:
        first = resolved.words[0]
        if "/" in first:
            path = str(Path(resolved.cwd, first))
            binding = resolved.bindings.covering(path)
            return bool(binding and binding.volume) or resolved.bindings.on_host(path).exists()
        folders = (
            str(resolved.bindings.on_host(p))
            for p in resolved.variables.get("PATH", "").split(":")
            if p
        )
        path = os.pathsep.join([python_env.outer_path(), *folders])
        return first in python_env.TOOLS or bool(shutil.which(first, path=path))

    def is_left_out(self, pod: Pod, container: Container, resolved: Resolved) -> bool:
        """A helper whose program only its image has."""
        is_init = container in pod.spec.init_containers and container.restart_policy != "Always"
        is_needed = is_init or container.name == pod.spec.main.name
        return not resolved.words or not (is_needed or self.has_program(resolved))

    def is_bound(self, binding: Binding) -> bool:
        """Whether scripts too find it at the pod's path."""
        needed = (tempfile.gettempdir(), self._output)
        return bool(sandbox.bubblewrap()) and not sandbox.would_hide(binding.pod_path, needed)

    def command(self, pod: Pod, container: Container, uid: str, scratch: Path) -> Command | None:
        resolved = self.resolve(pod, container, uid, scratch)
        if self.is_left_out(pod, container, resolved):
            return None
        folder = scratch / "containers" / container.name
        folder.mkdir(parents=True)
        links = {}
        for index, binding in enumerate(resolved.bindings.all):
            self.volumes.make(binding, pod, container, uid, scratch)
            if not self.is_bound(binding):  # by a link, whose path has nothing to upset a shell
                link = folder / f"mount-{index}" / binding.pod_path.name
                link.parent.mkdir()
                link.symlink_to(binding.host_path)
                links[str(binding.pod_path)] = str(link)
        host_cwd = Path(resolved.cwd)
        if resolved.cwd != self._workdir or container.working_dir == self._workdir:
            host_cwd = resolved.bindings.on_host(resolved.cwd)
            host_cwd.mkdir(parents=True, exist_ok=True)
        words = [rewrite_paths(word, links) for word in resolved.words]
        declared = {name: rewrite_paths(text, links) for name, text in resolved.variables.items()}
        variables = self._variables(pod, declared, folder)
        if not sandbox.bubblewrap():
            return Command(words, {**variables, "PWD": str(host_cwd)}, host_cwd)
        bound = [binding for binding in resolved.bindings.all if self.is_bound(binding)]
        cwd = rewrite_paths(resolved.cwd, links) if host_cwd != Path(resolved.cwd) else resolved.cwd
        wrapper = sandbox.wrapper(bound, pod.name, self.network.hosts, cwd, folder)
        return Command([*wrapper, *words], variables, folder, is_wrapped=True)

    def _variables(self, pod: Pod, declared: dict[str, str], folder: Path) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)}
        defaults = self.hardware.defaults(pod, declared.get("PET_NPROC_PER_NODE", ""))
        variables = {**defaults, **inherited, "HOSTNAME": pod.name, **declared}
        paths = (str(folder / "env/bin"), declared.get("PATH"), python_env.outer_path())
        variables |= {
            **python_env.make_environment(folder / "env"),
            **self.hardware.visible_devices(pod),
            "PATH": os.pathsep.join(filter(None, paths)),
            "PYTHONPATH": python_path_with_alias(variables),
            "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
            "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
            "PET_LOCAL_ADDR": LOOPBACK,
            OUTPUT_VARIABLE: self._output,
        }
        if self._stage.resource.spec.elastic_policy:
            variables["PET_RDZV_CONF"] = self.network.rendezvous_settings(
                declared.get("PET_RDZV_CONF", "")
            )
        return variables
