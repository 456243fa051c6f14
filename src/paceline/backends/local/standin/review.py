"""Before a manifest runs: refuse what cannot work here, and list what is adapted or ignored."""

from paceline.backends.local.standin import sandbox
from paceline.backends.local.standin.container_review import ContainerReview, Notes
from paceline.backends.local.standin.image import StandIn
from paceline.errors import UsageError
from paceline.job.job import Composed
from paceline.job.stages import Stage
from paceline.masking import keep_secret, mask
from paceline.store.runs import Store

_WIDEST_SUBJECT = 34


def review(composed: Composed, store: Store) -> str:
    """The table. Raises UsageError with every reason why the pods could not start."""
    job, notes = composed.job, Notes()
    assert job.manifest is not None
    keep_secret(composed.secret_texts())
    notes.rows["images"] = "this Python and your variables; what pip installs stays in the pod"
    errors = []
    for index, stage in enumerate(stages := job.stages()):
        stand_in = StandIn(composed, stage, store, f"{store.folder.path}/runs")
        is_needed = stage.kind == "PyTorchJob" or len(stages) == 1
        for problem in _review_pods(stand_in, stage, notes, is_needed, follows_a_job=index > 0):
            errors.append(f"{job.plan.program.target}: {stage.label}: {problem}")
        _review_job(stand_in, stage, notes, is_last=stage is stages[-1])
        stand_in.network.release()
    if errors:
        raise UsageError(mask("\n".join(dict.fromkeys(errors))))
    if ignored := [*notes.ignored, *job.manifest.others]:
        notes.rows["ignored"] = ", ".join(ignored)
    width = min(max(map(len, notes.rows)), _WIDEST_SUBJECT)
    lines = (f"  {subject.ljust(width)}  {text}" for subject, text in notes.rows.items())
    return mask("\n".join(["adapted to this machine:", *lines]))


def _review_pods(
    stand_in: StandIn, stage: Stage, notes: Notes, is_needed: bool, follows_a_job: bool
) -> list[str]:
    problems: list[str] = []
    for pod in (pod for pod in stage.pods if pod.index == 0):
        own_deadline = {"activeDeadlineSeconds": "a pod's own activeDeadlineSeconds"}
        notes.ignore({own_deadline.get(key, key): value for key, value in pod.spec.others.items()})
        for index, container in enumerate((*pod.spec.init_containers, *pod.spec.containers)):
            may_be_filled = follows_a_job or (index > 0 and bool(pod.spec.init_containers))
            try:
                one = ContainerReview(stand_in, stage, pod, container, notes, may_be_filled)
                problems += one.problems(is_needed)
            except UsageError as error:
                problems.append(str(error).rstrip(".") + ".")
    return problems


def _review_job(stand_in: StandIn, stage: Stage, notes: Notes, is_last: bool) -> None:
    job = stage.resource
    notes.ignore(job.spec.run_policy.others)
    if stand_in.hardware.lacks_gpus:
        subject = f"{stand_in.hardware.gpus_wanted} GPUs"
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
        backend = "c10d on this machine in place of etcd; " * stand_in.network.has_replaced_etcd
        notes.rows["rendezvous"] = f"{backend}starts 5 s after minReplicas have joined, not 30 s"
