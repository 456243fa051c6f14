"""Put the current Python environment in the place of a manifest's image."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from paceline.backends.emulator.hardware import Hardware
from paceline.backends.emulator.network import Network
from paceline.backends.emulator.variables import Sources, expand
from paceline.backends.emulator.volumes import Resolved, Volumes, rewrite_paths
from paceline.backends.host import sandbox
from paceline.backends.host.process import Command
from paceline.backends.host.sandbox import LOOPBACK, LOOPBACK_INTERFACE, Binding
from paceline.common.determined import python_path_with_alias
from paceline.common.redaction import SECRETS_VARIABLE
from paceline.job.plan import OUTPUT_VARIABLE, RUN_FOLDER_VARIABLE
from paceline.job.spec import Job, Submission
from paceline.kubeflow.model import Container
from paceline.kubeflow.pods import Pod, Stage, stage_of
from paceline.store.runs import Store

# Of the user's shell, these would mislead a pod, or lead its pip out of its own environment.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|PET_\w+|TORCHELASTIC_\w+"
    rf"|PIP_(PREFIX|TARGET|USER|ROOT)|CONDA_PREFIX|{RUN_FOLDER_VARIABLE}|{SECRETS_VARIABLE}"
)

WORD_BREAK = "\x1f"
"""Joins a command's argv. Patterns take it for a space, so they see a flag with its value."""

_NAME = r"(?P<tool>python|pip|torchrun|accelerate|deepspeed|conda|apt-get)(?:3(?:\.[0-9]+)?)?"
_COMMAND_START = (
    rf"(?P<before>(?:^|[;&|(\n]|-l?c{WORD_BREAK}|\b(?:exec|time|env|nohup|sudo|then|else|do)\s"
    r"|\s--\s)\s*(?:\w+=\S*\s+)*)"
)
_TOOL = re.compile(rf"{_COMMAND_START}(?P<path>(?:(?P<home>/[\w./-]*?)/?bin/)?{_NAME})(?=$|[\s;])")
_ACTIVATION = re.compile(
    rf"{_COMMAND_START}(?:source|\.) +"
    r"(?P<path>(?P<home>\S*?)/?(?:conda\.sh|(?:bin/)?activate))(?=$|[\s;])"
)


def stages_of(job: Job) -> list[Stage]:
    """Return the jobs of a manifest, in the order in which they run."""
    assert job.manifest is not None
    return [stage_of(each, job.plan.suspended) for each in job.manifest.jobs]


class EmulatedImage:
    def __init__(self, submission: Submission, stage: Stage, store: Store, output: str) -> None:
        job, manifest = submission.job, submission.job.manifest
        assert manifest is not None
        self.label = stage.label
        self._stage, self._workdir, self._output = stage, job.plan.workdir, output
        is_last = stage.label == stages_of(job)[-1].label
        self._entrypoint = manifest.entrypoint if is_last or stage.kind == "PyTorchJob" else []
        overrides = {**job.source.env, **submission.secret_variables}
        self.sources = Sources(manifest.config_maps, submission.secret_objects, overrides)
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
        argv = [expand(word, variables) for word in text.split(WORD_BREAK)] if command else []
        cwd = str(Path("/", container.working_dir)) if container.working_dir else self._workdir
        if not bindings.covering(cwd) and not Path(cwd).is_dir():
            cwd = self._workdir
        return Resolved(argv, variables, bindings, cwd, replaced_tools)

    def has_program(self, resolved: Resolved) -> bool:
        first = resolved.argv[0]
        if "/" in first:
            path = str(Path(resolved.cwd, first))
            binding = resolved.bindings.covering(path)
            return bool(binding and binding.volume) or resolved.bindings.on_host(path).exists()
        folders = (
            str(resolved.bindings.on_host(p))
            for p in resolved.variables.get("PATH", "").split(":")
            if p
        )
        path = os.pathsep.join([sandbox.outer_path(), *folders])
        return first in sandbox.TOOLS or bool(shutil.which(first, path=path))

    def is_left_out(self, pod: Pod, container: Container, resolved: Resolved) -> bool:
        """Return True for a helper container whose program only its image has."""
        is_init = container in pod.spec.init_containers and container.restart_policy != "Always"
        is_needed = is_init or container.name == pod.spec.main.name
        return not resolved.argv or not (is_needed or self.has_program(resolved))

    def is_bound(self, binding: Binding) -> bool:
        """Return True if it is really mounted, so that scripts find it at the pod's path."""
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
        argv = [rewrite_paths(word, links) for word in resolved.argv]
        declared = {name: rewrite_paths(text, links) for name, text in resolved.variables.items()}
        variables = self._variables(pod, declared, folder)
        if not sandbox.bubblewrap():
            return Command(argv, {**variables, "PWD": str(host_cwd)}, host_cwd)
        bound = [binding for binding in resolved.bindings.all if self.is_bound(binding)]
        cwd = rewrite_paths(resolved.cwd, links) if host_cwd != Path(resolved.cwd) else resolved.cwd
        wrapper = sandbox.wrapper(bound, pod.name, self.network.hosts, cwd, folder)
        return Command([*wrapper, *argv], variables, folder, is_wrapped=True)

    def _variables(self, pod: Pod, declared: dict[str, str], folder: Path) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)}
        defaults = self.hardware.defaults(pod, declared.get("PET_NPROC_PER_NODE", ""))
        variables = {**defaults, **inherited, "HOSTNAME": pod.name, **declared}
        paths = (str(folder / "env/bin"), declared.get("PATH"), sandbox.outer_path())
        variables |= {
            **sandbox.make_environment(folder / "env"),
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


def with_our_python(text: str, is_mounted: Callable[[str], bool]) -> tuple[str, dict[str, str]]:
    """Point Python paths to ours, and list the changes. The job's venvs stay."""
    replaced = {}

    def is_the_jobs_own(found: re.Match[str]) -> bool:
        made_here = rf"(venv|virtualenv)\s[^;&|\n]*{re.escape(found['home'] or '/')}(?![\w-])"
        return bool(found["home"] and (is_mounted(found["path"]) or re.search(made_here, text)))

    def tool(found: re.Match[str]) -> str:
        if is_the_jobs_own(found) or not re.search(
            "[/.]", found["path"]
        ):  # python3 is ours already
            return found[0]
        replaced[found["path"]] = f"this environment's {found['tool']}"
        return found["before"] + found["tool"]

    def activation(found: re.Match[str]) -> str:
        if is_the_jobs_own(found):
            return found[0]
        replaced[f"source {found['path']}"] = "skipped"
        return found["before"] + "true"

    return _ACTIVATION.sub(activation, _TOOL.sub(tool, text)), replaced
