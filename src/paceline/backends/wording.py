"""A run's size, progress and lines, in the words that every view uses."""

from paceline.backends.status import RunStatus
from paceline.job.kubeflow import MAIN_CONTAINER
from paceline.store.logs import LogLine
from paceline.words import counted


def log_text(line: LogLine, has_several_ranks: bool) -> str:
    if line.container is not None:
        source = line.pod if line.container == MAIN_CONTAINER else f"{line.pod}/{line.container}"
        return f"[{source}] {line.text}"
    is_labelled = has_several_ranks and line.rank is not None
    return f"[rank {line.rank}] {line.text}" if is_labelled else line.text


def describe_size(status: RunStatus) -> str:
    if status.is_manifest:
        return counted(status.nodes, "pod")
    ranks = counted(status.nodes * status.nproc, "rank")
    size = ranks if status.nodes == 1 else f"{ranks} ({status.nodes} nodes)"
    return f"{size} a trial" if status.trials else size


def describe_step(status: RunStatus) -> str | None:
    if status.step is None:
        return None
    if status.trials:
        return f"{status.step}/{status.trials} trials"
    return f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
