"""Before a manifest runs: refuse what cannot work here, and list what is adapted or ignored."""

import re
from pathlib import Path, PurePosixPath

from paceline.backends.local.standin import python_env, sandbox
from paceline.backends.local.standin.image import Resolved, StandIn
from paceline.backends.local.standin.missing_paths import absent_paths, missing_script
from paceline.backends.local.standin.volumes import FILLED_KINDS, SYSTEM_FOLDERS, Binding
from paceline.errors import UsageError
from paceline.job.job import Composed
from paceline.job.pods import Pod
from paceline.job.resource import Container
from paceline.job.stages import Stage
from paceline.job.torchrun import Command
from paceline.masking import keep_secret, mask
from paceline.store.runs import Store

_NOWHERE = Path("/nonexistent")
_WIDEST_SUBJECT = 34


def review(composed: Composed, store: Store) -> str:
    """The table. Raises UsageError with every reason why the pods could not start."""
    assert composed.job.manifest is not None
    keep_secret(composed.secret_texts())
    found = _Review(composed, store)
    for stage in composed.job.stages():
        found.add(stage)
    if found.errors:
        raise UsageError(mask("\n".join(found.errors)))
    found.ignored |= dict.fromkeys(composed.job.manifest.others)
    if found.ignored:
        found.rows["ignored"] = ", ".join(found.ignored)
    width = min(max(map(len, found.rows)), _WIDEST_SUBJECT)
    lines = (f"  {subject.ljust(width)}  {text}" for subject, text in found.rows.items())
    return mask("\n".join(["adapted to this machine:", *lines]))


class _Review:
    def __init__(self, composed: Composed, store: Store) -> None:
        self._composed, self._store = composed, store
        self.rows = {
            "images": "played by this Python environment; what pip installs stays in the pod"
        }
        self.errors: dict[str, None] = {}
        self.ignored: dict[str, None] = {}
        self._volumes_may_fill = False

    def add(self, stage: Stage) -> None:
        stand_in = StandIn(self._composed, stage, self._store, f"{self._store.folder.path}/runs")
        for pod in (pod for pod in stage.pods if pod.index == 0):
            self._ignore(pod.spec.others)
            for container in (*pod.spec.init_containers, *pod.spec.containers):
                try:
                    self._container(stand_in, stage, pod, container)
                except UsageError as error:
                    self._refuse(stage, str(error).rstrip(".") + ".")
                self._volumes_may_fill |= container in pod.spec.init_containers
        self._volumes_may_fill = True
        stand_in.network.release()
        job = stage.resource
        self._ignore(job.spec.run_policy.others)
        if stage.kind == "Job":
            at_once = f", its {job.pod_count} pods at once" if job.pod_count > 1 else ""
            self.rows[stage.label] = self.rows.get(stage.label, f"runs first{at_once}")
            return
        self.rows["pods' hosts and ports"] = "this machine, on free ports"
        if job.spec.elastic_policy:
            self._ignore(job.spec.elastic_policy.others)
            backend = "c10d on this machine in place of etcd; " * stand_in.network.has_replaced_etcd
            self.rows["rendezvous"] = f"{backend}waits 5 s for late pods, not 30"
        if stand_in.hardware.lacks_gpus:
            self.rows[f"{stand_in.hardware.gpus_wanted} GPUs"] = (
                "not here: CPUs instead, and gloo where a flag says nccl"
            )

    def _container(self, stand_in: StandIn, stage: Stage, pod: Pod, container: Container) -> None:
        resolved = stand_in.resolve(pod, container, "", _NOWHERE)
        is_main = container.name == pod.spec.main.name
        if stand_in.is_left_out(pod, container, resolved):
            if is_main and (stage.kind == "PyTorchJob" or len(self._composed.job.stages()) == 1):
                raise UsageError(
                    f"the container {container.name} has no command, and its image's is not known "
                    "here. Give it, as in --entrypoint 'python train.py'"
                )
            subject = stage.label if is_main else f"container {container.name}"
            self.rows[subject] = "left out: only its image has its program"
            return
        self._ignore(container.others)
        self._ignore({"resources": container.resources, "ports": len(container.ports) > 1})
        self._program(stand_in, stage, container, resolved)
        self._processes(stand_in, stage, pod, container, resolved)
        for source in container.env_from:
            for kind in source.keys() & {"configMapRef", "secretRef"}:
                if stand_in.sources.contents(kind, name := source[kind].get("name", "")) is None:
                    self.rows[f"envFrom {name}"] = (
                        "not in the file: export its variables, or pass --secret NAME"
                    )
        for mount in container.volume_mounts:
            if any(map(PurePosixPath(mount.mount_path).is_relative_to, SYSTEM_FOLDERS)):
                self.rows[mount.mount_path] = "this machine's own"
        for binding in resolved.bindings.all:
            self._binding(stand_in, stage, pod, container, binding)

    def _program(
        self, stand_in: StandIn, stage: Stage, container: Container, resolved: Resolved
    ) -> None:
        first, wanted = resolved.words[0], container.working_dir
        is_moved = bool(wanted) and PurePosixPath("/", wanted) != PurePosixPath(resolved.cwd)
        if is_moved:
            self.rows[f"workingDir {wanted}"] = (
                f"not here, so {resolved.cwd}; or pass --mount FOLDER:{wanted}"
            )
        missing = missing_script(resolved, self._volumes_may_fill)
        if not stand_in.has_program(resolved):
            if "/" not in first:
                raise UsageError(f"there is no program '{first[:80]}' on this machine. Install it")
            missing = PurePosixPath(resolved.cwd, first)
        if missing:
            fix = (
                f"--mount FOLDER:{missing.parent}"
                if len(missing.parts) > 2
                else f"--mount FILE:{missing}"
            )
            if (
                missing.is_relative_to(resolved.cwd)
                and (is_moved or not wanted)
                and resolved.cwd != "/"
            ):
                fix = (
                    f"--mount FOLDER:{wanted}"
                    if is_moved
                    else "its folder as CONTEXT, after the manifest"
                )
            self._refuse(stage, f"the command needs {missing}, which is not here. Pass {fix}.")
        for path in list(absent_paths(resolved))[:3]:
            self.rows[path] = f"not on this machine; --mount HOST:{path} supplies it"
        for tool in python_env.PACKAGE_MANAGERS:
            if re.search(rf"(?<![-\w/.]){tool}\s", " ".join(resolved.words)):
                self.rows[tool] = "does nothing, since it would change this machine"

    def _processes(
        self, stand_in: StandIn, stage: Stage, pod: Pod, container: Container, resolved: Resolved
    ) -> None:
        written, here = Command([*container.command, *container.args]), Command(resolved.words)
        if not here.uses_torchrun or stage.kind == "Job":
            return
        before, after = written.flag("nproc_per_node"), here.flag("nproc_per_node")
        if not after or "PET_NPROC_PER_NODE" in (before or ""):
            before, after = stage.resource.nproc_per_node, resolved.variables["PET_NPROC_PER_NODE"]
        if before != after:
            self.rows[f"nprocPerNode {before}"] = f"{after} in each pod; --nproc changes that"
        elif stand_in.hardware.lacks_gpus and after != "1":
            self.rows[f"nprocPerNode {before}"] = "kept, on CPUs; --nproc lowers it"

    def _binding(
        self, stand_in: StandIn, stage: Stage, pod: Pod, container: Container, binding: Binding
    ) -> None:
        path = str(binding.pod_path)
        kind = binding.volume.source[0] if binding.volume else "mount"
        if binding.volume and kind in FILLED_KINDS:
            try:
                stand_in.volumes.files(binding.volume, pod, container, "")
            except UsageError as error:
                self._refuse(stage, f"{error}, or pass --mount FOLDER:{path}.")
        if not binding.host_path.is_relative_to(_NOWHERE) and binding.host_path != Path(path):
            is_empty = (
                binding.volume
                and not any(binding.host_path.glob("*"))
                and not self._volumes_may_fill
            )
            self.rows[path] = f"{binding.host_path}" + (
                f" (empty; --mount FOLDER:{path} replaces it)" if is_empty else ""
            )
        if not stand_in.is_bound(binding) and binding.host_path != Path(path):
            why = (
                "this mount would hide files that a pod needs"
                if sandbox.bubblewrap()
                else "bubblewrap is not available"
            )
            subject = f"{path} in a script" if sandbox.bubblewrap() else "paths in scripts"
            self.rows[subject] = f"found only through commands and variables, as {why}"

    def _ignore(self, fields: dict[str, object]) -> None:
        self.ignored |= {name: None for name, value in fields.items() if value}

    def _refuse(self, stage: Stage, message: str) -> None:
        self.errors[f"{self._composed.job.plan.program.target}: {stage.label}: {message}"] = None
