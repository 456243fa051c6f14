"""How many ranks a cluster's node runs, and over how many nodes a config's slots go. No I/O."""

from paceline.errors import InvalidValue
from paceline.job.options import Options
from paceline.job.spec import Requirements, Submission


def ranks_for(kind: str, gpus: int, cpus: int) -> int:
    """Return one for each GPU or, without any, for each whole CPU."""
    if kind != "cpu" and gpus:
        return gpus
    if kind == "gpu":
        raise InvalidValue("--nproc gpu needs nodes that have GPUs. Add --gpus N.")
    return cpus or 1


def sized(
    submission: Submission, options: Options, gpus: int | None, cpus: int, ranks: int
) -> tuple[Submission, int | None]:
    """Size a new job for nodes like these, and return it with the GPUs that each needs.

    A script gets `ranks` on each node. A job that has run keeps its size.
    """
    plan, wanted = submission.job.plan, submission.requirements
    if wanted and plan.launch == 1:
        is_given = options.nproc is not None or options.nodes is not None
        return (submission, gpus) if is_given else _spread(submission, wanted, gpus, cpus)
    if plan.launch == 1 and options.nproc is None and plan.rank_variables:
        submission = submission.with_plan(nproc=ranks)
        submission.job.check_size()
    plan = submission.job.plan
    if gpus and plan.rank_variables and gpus != plan.nproc:
        note = f"each node has {gpus} GPUs and {plan.nproc} ranks. See --nproc."
        submission = submission.with_notes(note)
    return submission, gpus


def _spread(
    submission: Submission, wanted: Requirements, gpus: int | None, cpus: int
) -> tuple[Submission, int | None]:
    """Spread a config's slots evenly over as few nodes as hold them."""
    slots, per_slot, room = max(wanted.slots, 1), wanted.has_rank_per_slot, gpus or cpus or 1
    fewest = next(n for n in range(1, slots + 1) if slots % n == 0 and slots // n <= room)
    nodes = 1 if wanted.is_single_node or not (per_slot or gpus) else fewest
    submission = submission.with_plan(
        nodes=nodes,
        min_nodes=nodes,
        max_nodes=nodes,
        nproc=slots // nodes if per_slot else 1,
        rank_variables=submission.job.plan.rank_variables or nodes > 1,
    )
    if gpus:
        return submission, slots // nodes if wanted.slots else 0
    if wanted.slots and gpus is None:
        note = "each slot is a CPU worker. For GPUs, say how many a node has by --gpus."
        submission = submission.with_notes(note)
    return submission, gpus
