"""Reasons why the pods of a PyTorchJob would never meet."""

import re
from collections.abc import Iterator, Sequence

from paceline.kubeflow.documents import Finding, KubeObject, Part, main_container, words_of
from paceline.kubeflow.torchrun import TorchrunCommand

_SET_BY_THE_OPERATOR = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")
_POD_HOST = re.compile(r"(?<![\w$)}-])([a-z][-a-z0-9]{0,62})-(master|worker)-([0-9]{1,9})\b")


def rendezvous_warnings(job: KubeObject, others: Sequence[KubeObject]) -> Iterator[Finding]:
    spec = job.root["spec"]
    counts = {kind: r["replicas"].value or 1 for kind, r in spec["pytorchReplicaSpecs"].items()}
    if spec["elasticPolicy"].value is not None:
        yield from _elastic(job, counts, others)
    for container in filter(None, map(main_container, job.templates())):
        yield from _command(job, container, counts)
        for part in (
            *container["command"],
            *container["args"],
            *(e["value"] for e in container["env"]),
        ):
            yield from _pod_hosts(job, part, counts)
        for entry in container["env"]:
            if "Master" in counts and entry["name"].text in _SET_BY_THE_OPERATOR:
                yield entry.warning(f"the operator overrides {entry['name'].text}. Remove it.")


def _elastic(
    job: KubeObject, counts: dict[str, int], others: Sequence[KubeObject]
) -> Iterator[Finding]:
    policy = job.root["spec"]["elasticPolicy"]
    backend, host, workers = policy["rdzvBackend"], policy["rdzvHost"], counts.get("Worker", 1)
    fewest = policy["minReplicas"].value or policy["maxReplicas"].value or workers
    most = policy["maxReplicas"].value or fewest
    is_count_known = job.root["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"].value is not None
    if fewest > most:
        yield policy["minReplicas"].warning("minReplicas is above maxReplicas. Swap them.")
    elif "Master" in counts:
        yield policy.warning(
            "an elastic job meets on worker-0, and by default does not count its Master. Use "
            "Workers only."
        )
    elif is_count_known and not fewest <= workers <= most:
        yield policy.warning(
            f"the rendezvous takes {fewest} to {most} pods, and there are {workers} Workers, so "
            "some wait for ever. Make them agree."
        )
    services = [other.name for other in others if other.kind == "Service"]
    is_known = host.text.partition(".")[0] in services or _POD_HOST.match(host.text)
    if backend.text not in ("", "c10d", "etcd", "etcd-v2", "static"):
        yield backend.warning(f"torchrun has no rendezvous backend '{backend.text}'. Use c10d.")
    elif backend.text.startswith("etcd") and not is_known:
        yield backend.warning(
            "the operator starts no etcd, and this file has no Service for rdzvHost. Deploy one, "
            "or use c10d without rdzvHost."
        )
    elif host.text and not is_known:
        yield host.warning(
            f"c10d must meet on one of the job's pods, not '{host.text}'. Remove rdzvHost."
        )
    yield from _pod_hosts(job, host, counts)
    if policy["standalone"].value:
        yield policy["standalone"].warning(
            "with Kubeflow's operator this crashes torchrun. Remove it."
        )
    if policy["rdzvConf"].value == []:
        yield policy["rdzvConf"].warning(
            "an empty rdzvConf crashes Kubeflow's operator. Remove it."
        )


def _command(job: KubeObject, container: Part, counts: dict[str, int]) -> Iterator[Finding]:
    command, pods, at = (
        TorchrunCommand(words_of(container)),
        sum(counts.values()),
        container["command"],
    )
    if pods == 1:
        return
    address = command.flag("rdzv_endpoint") or command.flag("master_addr") or ""
    names = {entry["name"].text for entry in container["env"]}
    is_told = address or names & {"MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT"}
    if "Master" not in counts and not job.root["spec"]["elasticPolicy"].is_written:
        if not is_told or ("MASTER_ADDR" in address and "MASTER_ADDR" not in names):
            yield job.root["spec"]["pytorchReplicaSpecs"]["Worker"].warning(
                "without a Master or an elasticPolicy, the pods are not told where to meet. Add "
                "one of the two."
            )
    elif "Master" not in counts and command.is_plain_python and not is_told:
        yield at.warning(
            "an elastic job's pods get no RANK or MASTER_ADDR. Start them with torchrun."
        )
    if not command.uses_torchrun:
        return
    if command.has_switch("standalone") or re.match(r"localhost\b|127\.", address):
        yield at.warning(
            "each pod meets only itself here. Remove --standalone or the local address."
        )
    nodes, per_node = command.flag("nnodes") or "", job.root["spec"]["nprocPerNode"].text
    if "WORLD_SIZE" in nodes and per_node.isdecimal() and per_node != "1":
        yield at.warning(
            "WORLD_SIZE counts processes, not pods. Remove --nnodes: it is set for you."
        )
    elif nodes.isdecimal() and nodes != str(pods):
        yield at.warning(
            f"--nnodes is {nodes}, and there are {pods} pods. Remove it: it is set for you."
        )


def _pod_hosts(job: KubeObject, part: Part, counts: dict[str, int]) -> Iterator[Finding]:
    for found in _POD_HOST.finditer(part.text):
        if found[1] != job.name or int(found[3]) >= counts.get(found[2].title(), 0):
            first = f"{job.name}-{'master' if 'Master' in counts else 'worker'}-0"
            yield part.warning(f"the job has no pod {found[0]}. Its first is {first}.")
