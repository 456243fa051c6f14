"""What Kubeflow admits in a PyTorchJob, and the first minutes on a cluster would show."""

import re
from collections.abc import Iterator, Sequence

from paceline.errors import did_you_mean
from paceline.kubeflow.check.rendezvous_warnings import rendezvous_warnings
from paceline.kubeflow.documents import Finding, KubeObject, Part, main_container, words_of
from paceline.kubeflow.names import DEFAULT_JOB_PORT, ISTIO_OPT_OUT, JOB_PORT_NAME, RESTART_POLICIES
from paceline.kubeflow.quantity import amount, gpus
from paceline.kubeflow.torchrun import TorchrunCommand

_CLEAN_POD_POLICIES = ("None", "Running", "All")
_LONGEST_NAME_OF_A_SERVICE = 63


def job_warnings(job: KubeObject, others: Sequence[KubeObject]) -> Iterator[Finding]:
    spec = job.root["spec"]
    replicas = dict(spec["pytorchReplicaSpecs"].items())
    yield from _policies(job, replicas)
    yield from rendezvous_warnings(job, others)
    cramped: list[Finding] = []
    for kind, replica in replicas.items():
        last_pod = f"{job.name}-{kind.lower()}-{(replica['replicas'].value or 1) - 1}"
        if len(job.name) <= _LONGEST_NAME_OF_A_SERVICE < len(last_pod):
            yield job.root["metadata"]["name"].warning(
                "with its pods' suffix the name is over 63 characters, so their services are "
                "refused and the job stalls. Shorten it."
            )
        yield from _istio(job, replica["template"])
        if container := main_container(replica["template"]):
            yield from _processes(spec, container)
            yield from _ports(container)
            cramped += _shared_memory(replica["template"], container)
    yield from cramped[:1]


def _policies(job: KubeObject, replicas: dict[str, Part]) -> Iterator[Finding]:
    spec = job.root["spec"]
    policy = spec["runPolicy"]
    if spec["pytorchReplicaSpecs"].value == {}:
        yield spec["pytorchReplicaSpecs"].warning(
            "there are no replicas. Add a Master or a Worker."
        )
    if replicas.keys() >= {"Master", "Worker"}:
        yield replicas["Master"].warning(
            "the job succeeds as soon as the Master exits 0, even if a Worker is still writing or "
            "then fails. End the script with a barrier."
        )
    for replica in replicas.values():
        restart, own = replica["restartPolicy"], replica["template"]["spec"]["restartPolicy"]
        if restart.text not in ("", *RESTART_POLICIES):
            yield restart.warning(
                f"no pod can be made: restartPolicy must be one of {', '.join(RESTART_POLICIES)}."
            )
        if restart.text == "Always":
            yield restart.warning("with Always the job never succeeds. Use OnFailure.")
        if own.text and own.text != (restart.text or "OnFailure"):
            yield own.warning("the pod's restartPolicy is overwritten. Set it beside replicas.")
    looping = [r for r in replicas.values() if r["restartPolicy"].text in ("", "OnFailure")]
    if looping and not any(policy[k].is_written for k in ("backoffLimit", "activeDeadlineSeconds")):
        yield looping[0]["restartPolicy"].warning(
            "with OnFailure and no limit, a crashing pod is restarted for ever. Set "
            "runPolicy.backoffLimit."
        )
    clean = policy["cleanPodPolicy"]
    if clean.text not in ("", *_CLEAN_POD_POLICIES):
        guess = (
            did_you_mean(clean.text.title(), _CLEAN_POD_POLICIES) or " Use None, Running or All."
        )
        yield clean.warning(
            f"cleanPodPolicy '{clean.text}' acts as All, which deletes the logs.{guess}"
        )
    for key in ("backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"):
        if (policy[key].value or 0) < 0:
            yield policy[key].warning(f"{key} is negative. Give 0 or more, or remove it.")


def _istio(job: KubeObject, template: Part) -> Iterator[Finding]:
    sections = ("annotations", "labels")
    if not any(template["metadata"][section][ISTIO_OPT_OUT].is_written for section in sections):
        for misplaced in (job.root["metadata"][section][ISTIO_OPT_OUT] for section in sections):
            if misplaced.is_written:
                yield misplaced.warning(
                    "Istio's opt-out is on the job, and pods do not inherit it. Move it to each "
                    "template.metadata."
                )


def _processes(spec: Part, container: Part) -> Iterator[Finding]:
    command, resources = TorchrunCommand(words_of(container)), container["resources"].value
    declared, older = spec["nprocPerNode"], spec["elasticPolicy"]["nProcPerNode"]
    if declared.text and not re.fullmatch(r"auto|cpu|gpu|[1-9][0-9]*", declared.text):
        yield declared.warning(
            "torchrun refuses this nprocPerNode. Give a number, auto, cpu or gpu."
        )
    if older.is_written and not declared.is_written:
        yield older.warning(
            "elasticPolicy.nProcPerNode is deprecated. Use spec.nprocPerNode, in quotes."
        )
    if command.is_plain_python and gpus(resources) > 1:
        yield container["command"].warning(
            f"the pod asks for {gpus(resources)} GPUs, and plain python starts one process. Use "
            "torchrun, unless the script starts its own."
        )
    if command.is_plain_python and re.fullmatch(r"[2-9]|[1-9][0-9]+", declared.text):
        yield declared.warning(
            f"nprocPerNode counts {declared.text} ranks in each pod, and plain python starts one, "
            "which then waits for the rest. Use torchrun."
        )
    count = command.flag("nproc_per_node") or ""
    if not count or "PET_NPROC_PER_NODE" in count:
        count = declared.text or str(older.value or "auto")
    if command.uses_torchrun and (count == "cpu" or (count == "auto" and not gpus(resources))):
        cpus = amount(resources, "cpu")
        yield (declared if declared.is_written else container["command"]).warning(
            f"with nprocPerNode {count}, torchrun starts a process for each core of the host"
            f"{f', not for the {cpus:g} CPUs of the pod' if cpus else ''}. Set spec.nprocPerNode: "
            f'"{max(int(cpus), 1)}".'
        )
    if command.uses_torchrun and count.isdecimal() and 0 < gpus(resources) < int(count[:9]):
        yield container["resources"].warning(
            f"{count} processes share {gpus(resources)} GPUs, which NCCL refuses. Make them equal."
        )


def _ports(container: Part) -> Iterator[Finding]:
    ports = list(container["ports"])
    has_job_port = any(port["name"].text == JOB_PORT_NAME for port in ports)
    for port in ports:
        if not port["name"].is_written:
            yield port.warning("with an unnamed port the pod's service is refused. Name the port.")
        elif port["containerPort"].value == DEFAULT_JOB_PORT and not has_job_port:
            yield port.warning(
                f"port 23456 would be in the service twice. Name it {JOB_PORT_NAME}."
            )


def _shared_memory(template: Part, container: Part) -> Iterator[Finding]:
    paths = [mount["mountPath"].text.rstrip("/") for mount in container["volumeMounts"]]
    if "/dev/shm" not in paths and "/dev" not in paths and not template["spec"]["hostIPC"].value:
        yield container.warning(
            "/dev/shm has only 64 MB, too little for loader workers and NCCL. Mount an emptyDir "
            "with medium: Memory there, in each template."
        )
