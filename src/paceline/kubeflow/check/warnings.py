"""The warnings of `check`: what a cluster accepts, but will not run as its author expects.

To add a warning, write one function here that takes a `_Job` and yields `field.warning(message)`,
and decorate it with `@_rule("PyTorchJob")`, or `@_rule("PyTorchJob", "Job")` to cover batch Jobs
too. Then add a case to `test_what_shows_later_is_a_warning` in tests/job/test_check.py.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from paceline.errors import did_you_mean
from paceline.kubeflow.check.admission import malformed, pod_problems
from paceline.kubeflow.check.structure import find_placeholder
from paceline.kubeflow.documents import (
    Field,
    Finding,
    KubeObject,
    argv_of,
    containers_of,
    pytorch_container,
)
from paceline.kubeflow.names import DEFAULT_JOB_PORT, ISTIO_OPT_OUT, JOB_PORT_NAME, RESTART_POLICIES
from paceline.kubeflow.quantity import amount, gpus
from paceline.kubeflow.torchrun import TorchrunCommand

_FREE_TEXT = ("command", "args", "annotations", "labels", "env", "fieldPath", "subPathExpr")
_SHELL = re.compile(r"(.*/)?(ba|z|da|a)?sh")
_SHELL_SYNTAX = ("cd", "source", "export", "&&", "||", "|", ";", ">")
_USE_A_SHELL = "start with bash and -c, and put the rest in one entry."
_SET_BY_THE_IMAGE = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HOME")
_SET_BY_THE_OPERATOR = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")
_OPERATOR_REFERENCE = re.compile(rf"\$\(({'|'.join(_SET_BY_THE_OPERATOR)}|PET_\w+)\)")
_POD_HOST = re.compile(r"(?<![\w$)}-])([a-z][-a-z0-9]{0,62})-(master|worker)-([0-9]{1,9})\b")
_CLEAN_POD_POLICIES = ("None", "Running", "All")
_LONGEST_SERVICE_NAME = 63


class _Job:
    """The parts of a job that rules look at."""

    def __init__(self, job: KubeObject, objects: Sequence[KubeObject]) -> None:
        self.name, self.metadata, self.spec = job.name, job.root["metadata"], job.root["spec"]
        self.objects = objects  # everything in the same file
        self.templates = job.templates()
        self.containers = [each for template in self.templates for each in containers_of(template)]
        self.pytorch_containers = list(filter(None, map(pytorch_container, self.templates)))
        self.replicas = dict(self.spec["pytorchReplicaSpecs"].items())
        self.counts = {kind: each["replicas"].value or 1 for kind, each in self.replicas.items()}


_Rule = Callable[[_Job], Iterator[Finding]]
_RULES: dict[str, list[_Rule]] = {"PyTorchJob": [], "Job": []}


def find_warnings(objects: Sequence[KubeObject]) -> Iterator[Finding]:
    for each in objects:
        if each.is_batch_job or each.kind == "PyTorchJob":
            job = _Job(each, objects)
            for rule in _RULES[each.kind]:
                yield from rule(job)


def _rule(*kinds: str) -> Callable[[_Rule], _Rule]:
    """Register a function as a rule for these kinds of job."""

    def register(rule: _Rule) -> _Rule:
        for kind in kinds:
            _RULES[kind].append(rule)
        return rule

    return register


# Pods and their commands


@_rule("PyTorchJob", "Job")
def _refused_pods(job: _Job) -> Iterator[Finding]:
    for template in job.templates:
        for field, problem in pod_problems(template):
            yield field.warning(f"no pod can be made: {problem}")
        yield from _placeholders(template["spec"])


def _placeholders(field: Field) -> Iterator[Finding]:
    if placeholder := find_placeholder(field.text):
        yield field.warning(malformed(str(field.place[-1]), placeholder))
    for child in (*field, *(value for key, value in field.items() if key not in _FREE_TEXT)):
        yield from _placeholders(child)


@_rule("PyTorchJob", "Job")
def _environment_variables(job: _Job) -> Iterator[Finding]:
    for container in job.containers:
        defined = set()
        for entry in container["env"]:
            yield from _unexpanded(entry["value"], has_shell=False)
            later = _OPERATOR_REFERENCE.search(entry["value"].text)
            if later and later[1] not in defined:
                yield entry.warning(
                    f"{later[0]} is set after this entry, so it stays as it is. Use it in args."
                )
            defined.add(entry["name"].text)


@_rule("PyTorchJob", "Job")
def _shell_syntax(job: _Job) -> Iterator[Finding]:
    for container in job.containers:
        fields = argv_of(container)
        argv = [field.text for field in fields]
        runs_shell = any(_SHELL.fullmatch(arg) for arg in argv[:3])
        is_script = runs_shell or "-c" in argv[:3]
        for field in fields:
            yield from _unexpanded(field, has_shell=is_script)
            if not is_script and field.text in _SHELL_SYNTAX:
                yield field.warning(f"only a shell knows '{field.text}': {_USE_A_SHELL}")
            elif not is_script and re.fullmatch(r"--[\w-]+ \S.*", field.text):
                yield field.warning("this is one argument, space and all. Use = or two entries.")
        if container["command"].value and " " in argv[0].strip():
            yield fields[0].warning(
                f"no shell splits this at its spaces. Use one entry per argument, or {_USE_A_SHELL}"
            )
        has_extra_arguments = runs_shell and argv[1:2] == ["-c"] and len(argv) > 3
        if has_extra_arguments and not re.search(r"\$[{]?[0-9@*]", argv[2]):
            yield fields[3].warning(
                "the shell runs only the first entry after -c. Join them into one."
            )


def _unexpanded(field: Field, has_shell: bool) -> Iterator[Finding]:
    """Warn of a variable or placeholder that nothing fills in. Kubernetes expands only $(NAME)."""
    found = find_placeholder(field.text, variables=not has_shell)
    if found is None:
        return
    name = found.strip("${}")
    if found.startswith("$") and name in _SET_BY_THE_IMAGE:
        yield field.warning(f"nothing expands {found} here. Spell it out, or export it in a shell.")
    elif found.startswith("$"):
        yield field.warning(
            f"nothing expands {found} here. Put the real value in, or write $({name}) if it is a "
            "variable of the container."
        )
    elif re.search(r" |\{\{|<.*[-_]", found):  # {epoch} and <PAD> are meant for the script
        yield field.warning(f"{found} looks like an unfilled placeholder. Put the real value in.")


@_rule("PyTorchJob", "Job")
def _missing_keys(job: _Job) -> Iterator[Finding]:
    for entry in (entry for container in job.containers for entry in container["env"]):
        for kind, reference in (("ConfigMap", "configMapKeyRef"), ("Secret", "secretKeyRef")):
            wanted = entry["valueFrom"][reference]
            sources = (o for o in job.objects if (o.kind, o.name) == (kind, wanted["name"].value))
            for source in sources:
                sections = (source.root[name] for name in ("data", "stringData", "binaryData"))
                keys = [key for section in sections for key, _ in section.items()]
                if wanted["key"].text not in keys and not wanted["optional"].value:
                    guess = did_you_mean(wanted["key"].text, keys) or " Add it there."
                    yield wanted.warning(f"the {kind} {source.name} has no such key.{guess}")


@_rule("PyTorchJob", "Job")
def _memory_in_millibytes(job: _Job) -> Iterator[Finding]:
    for container in job.containers:
        for section in ("limits", "requests"):
            if (memory := container["resources"][section]["memory"]).text.endswith("m"):
                yield memory.warning(
                    f"memory: {memory.text} means thousandths of a byte. Write Mi."
                )


# Restarts and clean-up


@_rule("PyTorchJob")
def _replica_types(job: _Job) -> Iterator[Finding]:
    if (specs := job.spec["pytorchReplicaSpecs"]).value == {}:
        yield specs.warning("there are no replicas. Add a Master or a Worker.")
    if job.replicas.keys() >= {"Master", "Worker"}:
        yield job.replicas["Master"].warning(
            "the job succeeds as soon as the Master exits 0, even if a Worker is still writing or "
            "then fails. End the script with a barrier."
        )


@_rule("PyTorchJob")
def _restart_policies(job: _Job) -> Iterator[Finding]:
    for replica in job.replicas.values():
        restart, own = replica["restartPolicy"], replica["template"]["spec"]["restartPolicy"]
        if restart.text not in ("", *RESTART_POLICIES):
            yield restart.warning(
                f"no pod can be made: restartPolicy must be one of {', '.join(RESTART_POLICIES)}."
            )
        if restart.text == "Always":
            yield restart.warning("with Always the job never succeeds. Use OnFailure.")
        if own.text and own.text != (restart.text or "OnFailure"):
            yield own.warning("the pod's restartPolicy is overwritten. Set it beside replicas.")
    looping = [r for r in job.replicas.values() if r["restartPolicy"].text in ("", "OnFailure")]
    limits = (job.spec["runPolicy"][key] for key in ("backoffLimit", "activeDeadlineSeconds"))
    if looping and not any(limit.is_written for limit in limits):
        yield looping[0]["restartPolicy"].warning(
            "with OnFailure and no limit, a crashing pod is restarted for ever. Set "
            "runPolicy.backoffLimit."
        )


@_rule("PyTorchJob")
def _run_policy(job: _Job) -> Iterator[Finding]:
    policy = job.spec["runPolicy"]
    if (clean := policy["cleanPodPolicy"]).text not in ("", *_CLEAN_POD_POLICIES):
        fix = did_you_mean(clean.text.title(), _CLEAN_POD_POLICIES) or " Use None, Running or All."
        yield clean.warning(
            f"cleanPodPolicy '{clean.text}' acts as All, which deletes the logs.{fix}"
        )
    for key in ("backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"):
        if (policy[key].value or 0) < 0:
            yield policy[key].warning(f"{key} is negative. Give 0 or more, or remove it.")


# Rendezvous and networking


@_rule("PyTorchJob")
def _elastic_policy(job: _Job) -> Iterator[Finding]:
    policy = job.spec["elasticPolicy"]
    if policy.value is None:
        return
    backend, host, workers = policy["rdzvBackend"], policy["rdzvHost"], job.counts.get("Worker", 1)
    fewest = policy["minReplicas"].value or policy["maxReplicas"].value or workers
    most = policy["maxReplicas"].value or fewest
    is_count_known = job.spec["pytorchReplicaSpecs"]["Worker"]["replicas"].value is not None
    if fewest > most:
        yield policy["minReplicas"].warning("minReplicas is above maxReplicas. Swap them.")
    elif "Master" in job.replicas:
        yield policy.warning(
            "an elastic job meets on worker-0, and by default does not count its Master. Use "
            "Workers only."
        )
    elif is_count_known and not fewest <= workers <= most:
        yield policy.warning(
            f"the rendezvous takes {fewest} to {most} pods, and there are {workers} Workers, so "
            "some wait for ever. Make them agree."
        )
    services = [other.name for other in job.objects if other.kind == "Service"]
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
    if (standalone := policy["standalone"]).value:
        yield standalone.warning("with Kubeflow's operator this crashes torchrun. Remove it.")
    if (conf := policy["rdzvConf"]).value == []:
        yield conf.warning("an empty rdzvConf crashes Kubeflow's operator. Remove it.")


@_rule("PyTorchJob")
def _rendezvous_flags(job: _Job) -> Iterator[Finding]:
    pods, has_master = sum(job.counts.values()), "Master" in job.replicas
    for container in job.pytorch_containers if pods != 1 else ():
        command, at = _command_of(container), container["command"]
        address = command.flag("rdzv_endpoint") or command.flag("master_addr") or ""
        names = {entry["name"].text for entry in container["env"]}
        has_address = address or names & {"MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT"}
        if not has_master and not job.spec["elasticPolicy"].is_written:
            if not has_address or ("MASTER_ADDR" in address and "MASTER_ADDR" not in names):
                yield job.spec["pytorchReplicaSpecs"]["Worker"].warning(
                    "without a Master or an elasticPolicy, the pods are not told where to meet. "
                    "Add one of the two."
                )
        elif not has_master and command.is_plain_python and not has_address:
            yield at.warning(
                "an elastic job's pods get no RANK or MASTER_ADDR. Start them with torchrun."
            )
        if not command.uses_torchrun:
            continue
        if command.has_switch("standalone") or re.match(r"localhost\b|127\.", address):
            yield at.warning(
                "each pod meets only itself here. Remove --standalone or the local address."
            )
        nodes, per_node = command.flag("nnodes") or "", job.spec["nprocPerNode"].text
        if "WORLD_SIZE" in nodes and per_node.isdecimal() and per_node != "1":
            yield at.warning(
                "WORLD_SIZE counts processes, not pods. Remove --nnodes: it is set for you."
            )
        elif nodes.isdecimal() and nodes != str(pods):
            yield at.warning(
                f"--nnodes is {nodes}, and there are {pods} pods. Remove it: it is set for you."
            )


@_rule("PyTorchJob")
def _unknown_pod_hosts(job: _Job) -> Iterator[Finding]:
    fields = [job.spec["elasticPolicy"]["rdzvHost"]]
    for container in job.pytorch_containers:
        fields += [*argv_of(container), *(entry["value"] for entry in container["env"])]
    first = f"{job.name}-{'master' if 'Master' in job.replicas else 'worker'}-0"
    for field in fields:
        for found in _POD_HOST.finditer(field.text):
            if found[1] != job.name or int(found[3]) >= job.counts.get(found[2].title(), 0):
                yield field.warning(f"the job has no pod {found[0]}. Its first is {first}.")


@_rule("PyTorchJob")
def _overridden_variables(job: _Job) -> Iterator[Finding]:
    for entry in (entry for container in job.pytorch_containers for entry in container["env"]):
        if "Master" in job.replicas and entry["name"].text in _SET_BY_THE_OPERATOR:
            yield entry.warning(f"the operator overrides {entry['name'].text}. Remove it.")


@_rule("PyTorchJob")
def _refused_services(job: _Job) -> Iterator[Finding]:
    for kind, count in job.counts.items():
        if len(job.name) <= _LONGEST_SERVICE_NAME < len(f"{job.name}-{kind.lower()}-{count - 1}"):
            yield job.metadata["name"].warning(
                "with its pods' suffix the name is over 63 characters, so their services are "
                "refused and the job stalls. Shorten it."
            )
    for container in job.pytorch_containers:
        has_job_port = any(port["name"].text == JOB_PORT_NAME for port in container["ports"])
        for port in container["ports"]:
            if not port["name"].is_written:
                yield port.warning(
                    "with an unnamed port the pod's service is refused. Name the port."
                )
            elif port["containerPort"].value == DEFAULT_JOB_PORT and not has_job_port:
                yield port.warning(
                    f"port 23456 would be in the service twice. Name it {JOB_PORT_NAME}."
                )


@_rule("PyTorchJob")
def _misplaced_istio_opt_out(job: _Job) -> Iterator[Finding]:
    def opt_outs(metadata: Field) -> list[Field]:
        fields = (metadata[section][ISTIO_OPT_OUT] for section in ("annotations", "labels"))
        return [field for field in fields if field.is_written]

    if not all(opt_outs(template["metadata"]) for template in job.templates):
        for misplaced in opt_outs(job.metadata):
            yield misplaced.warning(
                "Istio's opt-out is on the job, and pods do not inherit it. Move it to each "
                "template.metadata."
            )


# Processes and resources


@_rule("PyTorchJob")
def _processes_per_node(job: _Job) -> Iterator[Finding]:
    declared, deprecated = job.spec["nprocPerNode"], job.spec["elasticPolicy"]["nProcPerNode"]
    for container in job.pytorch_containers:
        command, resources = _command_of(container), container["resources"].value
        if declared.text and not re.fullmatch(r"auto|cpu|gpu|[1-9][0-9]*", declared.text):
            yield declared.warning(
                "torchrun refuses this nprocPerNode. Give a number, auto, cpu or gpu."
            )
        if deprecated.is_written and not declared.is_written:
            yield deprecated.warning(
                "elasticPolicy.nProcPerNode is deprecated. Use spec.nprocPerNode, in quotes."
            )
        if command.is_plain_python and gpus(resources) > 1:
            yield container["command"].warning(
                f"the pod asks for {gpus(resources)} GPUs, and plain python starts one process. "
                "Use torchrun, unless the script starts its own."
            )
        if command.is_plain_python and re.fullmatch(r"[2-9]|[1-9][0-9]+", declared.text):
            yield declared.warning(
                f"nprocPerNode counts {declared.text} ranks in each pod, and plain python starts "
                "one, which then waits for the rest. Use torchrun."
            )
        if not command.uses_torchrun:
            continue
        count = command.flag("nproc_per_node") or ""
        if not count or "PET_NPROC_PER_NODE" in count:
            count = declared.text or str(deprecated.value or "auto")
        if count == "cpu" or (count == "auto" and not gpus(resources)):
            cpus = amount(resources, "cpu")
            yield (declared if declared.is_written else container["command"]).warning(
                f"with nprocPerNode {count}, torchrun starts a process for each core of the host"
                f"{f', not for the {cpus:g} CPUs of the pod' if cpus else ''}. Set "
                f'spec.nprocPerNode: "{max(int(cpus), 1)}".'
            )
        if count.isdecimal() and 0 < gpus(resources) < int(count[:9]):
            yield container["resources"].warning(
                f"{count} processes share {gpus(resources)} GPUs, which NCCL refuses. Make them "
                "equal."
            )


@_rule("PyTorchJob")
def _small_shared_memory(job: _Job) -> Iterator[Finding]:
    for template in job.templates:
        if (container := pytorch_container(template)) and not template["spec"]["hostIPC"].value:
            paths = {mount["mountPath"].text.rstrip("/") for mount in container["volumeMounts"]}
            if not paths & {"/dev/shm", "/dev"}:
                yield container.warning(
                    "/dev/shm has only 64 MB, too little for loader workers and NCCL. Mount an "
                    "emptyDir with medium: Memory there, in each template."
                )
                return  # once for the job is enough


def _command_of(container: Field) -> TorchrunCommand:
    return TorchrunCommand([field.text for field in argv_of(container)])
