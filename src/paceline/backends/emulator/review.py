"""Before a manifest runs: refuse what cannot work here, and list what is adapted or ignored."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from paceline.backends.emulator.image import EmulatedImage, stages_of
from paceline.backends.emulator.volumes import (
    FILLED_KINDS,
    SYSTEM_FOLDERS,
    absent_paths,
    missing_script,
    mount_flag,
)
from paceline.backends.host import sandbox
from paceline.backends.host.sandbox import Binding
from paceline.common.redaction import keep_secret, mask
from paceline.errors import UsageError
from paceline.job.spec import Submission
from paceline.kubeflow.model import Container
from paceline.kubeflow.pods import Pod, Stage
from paceline.kubeflow.torchrun import TorchrunCommand
from paceline.store.runs import Store

_WIDEST_SUBJECT = 34

_NO_SCRATCH = Path("/nonexistent")
_MOST_ABSENT_PATHS = 3


@dataclass
class Notes:
    rows: dict[str, str] = field(default_factory=dict)
    ignored: dict[str, None] = field(default_factory=dict)

    def ignore(self, fields: Mapping[str, object]) -> None:
        self.ignored |= {name: None for name, value in fields.items() if value}


def review(submission: Submission, store: Store) -> str:
    """Return the table of adaptations, or raise UsageError with every reason not to start."""
    job, notes = submission.job, Notes()
    assert job.manifest is not None
    keep_secret(submission.secret_texts())
    notes.rows["images"] = "this Python and your variables; what pip installs stays in the pod"
    errors = []
    for index, stage in enumerate(stages := stages_of(job)):
        image = EmulatedImage(submission, stage, store, f"{store.folder.path}/runs")
        is_needed = stage.kind == "PyTorchJob" or len(stages) == 1
        for problem in _review_pods(image, stage, notes, is_needed, follows_a_job=index > 0):
            errors.append(f"{job.plan.program.target}: {stage.label}: {problem}")
        _review_job(image, stage, notes, is_last=stage is stages[-1])
        image.network.release()
    if errors:
        raise UsageError(mask("\n".join(dict.fromkeys(errors))))
    if ignored := [*notes.ignored, *job.manifest.others]:
        notes.rows["ignored"] = ", ".join(ignored)
    width = min(max(map(len, notes.rows)), _WIDEST_SUBJECT)
    lines = (f"  {subject.ljust(width)}  {text}" for subject, text in notes.rows.items())
    return mask("\n".join(["adapted to this machine:", *lines]))


def _review_pods(
    image: EmulatedImage, stage: Stage, notes: Notes, is_needed: bool, follows_a_job: bool
) -> list[str]:
    problems: list[str] = []
    for pod in (pod for pod in stage.pods if pod.index == 0):
        own_deadline = {"activeDeadlineSeconds": "a pod's own activeDeadlineSeconds"}
        notes.ignore({own_deadline.get(key, key): value for key, value in pod.spec.others.items()})
        for index, container in enumerate((*pod.spec.init_containers, *pod.spec.containers)):
            may_be_filled = follows_a_job or (index > 0 and bool(pod.spec.init_containers))
            try:
                one = ContainerReview(image, stage, pod, container, notes, may_be_filled)
                problems += one.problems(is_needed)
            except UsageError as error:
                problems.append(str(error).rstrip(".") + ".")
    return problems


def _review_job(image: EmulatedImage, stage: Stage, notes: Notes, is_last: bool) -> None:
    job = stage.resource
    notes.ignore(job.spec.run_policy.others)
    if image.hardware.lacks_gpus:
        subject = f"{image.hardware.gpus_wanted} GPUs"
        notes.rows[subject] = "not here: CPUs instead, and gloo where a flag says nccl"
    if stage.kind == "Job":
        when = ["runs first"] * (not is_last) + ["all its pods at once"] * (job.pod_count > 1)
        if when:
            notes.rows.setdefault(stage.label, ", ".join(when))
        return
    where = "this machine" if sandbox.bubblewrap() else "127.0.0.1 in place of their names"
    notes.rows["pods' hosts and ports"] = f"{where}, on free ports"
    if job.spec.elastic_policy:
        notes.ignore(job.spec.elastic_policy.others)
        backend = "c10d on this machine in place of etcd; " * image.network.has_replaced_etcd
        notes.rows["rendezvous"] = f"{backend}starts 5 s after minReplicas have joined, not 30 s"


class ContainerReview:
    def __init__(
        self,
        image: EmulatedImage,
        stage: Stage,
        pod: Pod,
        container: Container,
        notes: Notes,
        may_be_filled: bool,
    ) -> None:
        """`may_be_filled`: something runs before it, and may put files in its volumes."""
        self._image, self._stage, self._pod, self._container = image, stage, pod, container
        self._notes, self._rows, self._may_be_filled = notes, notes.rows, may_be_filled
        self._resolved = image.resolve(pod, container, "", _NO_SCRATCH)

    def problems(self, is_job_needed: bool) -> Iterator[str]:
        container = self._container
        is_main = container.name == self._pod.spec.main.name
        if self._image.is_left_out(self._pod, container, self._resolved):
            if is_main and is_job_needed:
                yield (
                    f"the container {container.name} has no command, and its image's is not known "
                    "here. Give it, as in --entrypoint 'python train.py'."
                )
            subject = self._stage.label if is_main else f"container {container.name}"
            self._rows[subject] = "left out: only its image has its program"
            return
        self._notes.ignore({**container.others, "resources": container.resources})
        self._note_command()
        self._note_processes()
        self._note_sources()
        yield from self._missing_program()
        for binding in self._resolved.bindings.all:
            yield from self._missing_content(binding)
            self._note_binding(binding)

    @property
    def _has_lost_its_folder(self) -> bool:
        wanted = self._container.working_dir
        return bool(wanted) and PurePosixPath("/", wanted) != PurePosixPath(self._resolved.cwd)

    def _missing_program(self) -> Iterator[str]:
        resolved, wanted = self._resolved, self._container.working_dir
        first, missing = resolved.argv[0], missing_script(resolved, self._may_be_filled)
        if not self._image.has_program(resolved):
            missing = PurePosixPath(resolved.cwd, first) if "/" in first else None
            if missing is None:
                yield f"there is no program '{first[:80]}' here. Install it, or fix the command."
        if missing is None:
            return
        fix = mount_flag(missing)
        if missing.is_relative_to(resolved.cwd) and resolved.cwd != "/":
            if self._has_lost_its_folder:
                fix = f"--mount FOLDER:{wanted}"
            elif not wanted:
                fix = "its folder as CONTEXT, after the manifest"
        yield f"the command needs {missing}, which is not here. Pass {fix}."

    def _missing_content(self, binding: Binding) -> Iterator[str]:
        if binding.volume and binding.volume.source[0] in FILLED_KINDS:
            try:
                self._image.volumes.files(binding.volume, self._pod, self._container, "")
            except UsageError as error:
                yield f"{error}, or pass --mount FOLDER:{binding.pod_path}."

    def _note_command(self) -> None:
        resolved, wanted = self._resolved, self._container.working_dir
        if self._has_lost_its_folder:
            self._rows[f"workingDir {wanted}"] = (
                f"not here, so {resolved.cwd}; or --mount FOLDER:{wanted}"
            )
        self._rows.update(resolved.replaced_tools)
        fate = ", or keeps what is written there" if sandbox.bubblewrap() else ""
        flags = dict.fromkeys(mount_flag(PurePosixPath(path)) for path in absent_paths(resolved))
        for flag in list(flags)[:_MOST_ABSENT_PATHS]:
            self._rows[flag.partition(":")[2]] = f"not on this machine: {flag} supplies it{fate}"
        for tool in sandbox.PACKAGE_MANAGERS:
            if re.search(rf"(?<![-\w/.]){tool}\s+(?!run\b)", " ".join(resolved.argv)):
                self._rows[tool] = "does nothing, since it would change this machine"

    def _note_processes(self) -> None:
        here = TorchrunCommand(self._resolved.argv)
        if not here.uses_torchrun or self._stage.kind == "Job":
            return
        before = TorchrunCommand([*self._container.command, *self._container.args]).flag(
            "nproc_per_node"
        )
        after = here.flag("nproc_per_node")
        if not after or "PET_NPROC_PER_NODE" in (before or ""):
            before = self._stage.resource.nproc_per_node
            after = self._resolved.variables["PET_NPROC_PER_NODE"]
        if before != after:
            self._rows[f"nprocPerNode {before or 'in --entrypoint'}"] = (
                f"{after} in each pod; --nproc changes that"
            )
        elif self._image.hardware.lacks_gpus and after != "1":
            self._rows[f"nprocPerNode {before}"] = "kept, on CPUs; --nproc lowers it"

    def _note_sources(self) -> None:
        for source in self._container.env_from:
            for kind in source.keys() & {"configMapRef", "secretRef"}:
                name = source[kind].get("name", "")
                if self._image.sources.contents(kind, name) is None:
                    self._rows[f"envFrom {name}"] = "not in the file: export its variables"
        for mount in self._container.volume_mounts:
            if any(map(PurePosixPath(mount.mount_path).is_relative_to, SYSTEM_FOLDERS)):
                self._rows[mount.mount_path] = "this machine's own"

    def _note_binding(self, binding: Binding) -> None:
        path, host = str(binding.pod_path), binding.host_path
        if host == Path(path):
            return
        if not host.is_relative_to(_NO_SCRATCH):
            is_empty = binding.volume and not host.is_file() and not any(host.glob("*"))
            hint = f" (empty; --mount FOLDER:{path} replaces it)"
            self._rows[path] = f"{host}{hint if is_empty and not self._may_be_filled else ''}"
        if not self._image.is_bound(binding):
            effect = "not found where a script hard-codes them, and never read-only"
            if sandbox.bubblewrap():
                self._rows[f"paths under {path}"] = f"{effect}: a mount would hide needed files"
            else:
                self._rows["mounted paths"] = f"{effect}: bubblewrap is not available"
