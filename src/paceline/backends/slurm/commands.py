"""Slurm's commands, and the record of a run's job. None of this needs accounting or `sacct`."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.common.redaction import mask
from paceline.errors import ClusterError, Unreachable, UsageError
from paceline.store.folder import Format, JsonFile
from paceline.store.runs import RunFolder

_SECONDS = 60
_IS_DOWN = re.compile(r"Unable to contact|timed out|Connection refused|temporarily unable", re.I)
_VARIABLES = {"time": "timelimit", "mem": "mem_per_node", "requeue": "no_requeue"}
_FOR_SBATCH = {
    "partition": "`sinfo` lists the partitions",
    "account|qos|association": "Check --account and --qos",
    "time limit": "Give a shorter --time: the job requeues itself",
    "gres|node configuration|memory|node count|processors|cpu": (
        "Check --nodes, --gpus, --cpu and --memory against `sinfo -o '%P %D %G %c %m'`"
    ),
}


@dataclass(frozen=True)
class SlurmJob:
    """A run's latest job."""

    id: str
    nodes: int
    """The size that it was sent for."""
    hosts: list[str] = field(default_factory=list)
    """Where it has last started."""
    is_running: bool = False
    lost: str | None = None
    """The node to blame if Slurm requeues it now. While all is well, that is the script's own."""
    idle_starts: int = 0
    """How many starts in a row have ended at the time limit or by srun's refusal, with no step."""


def record_of(run: RunFolder) -> JsonFile[SlurmJob]:
    return JsonFile(run.folder, "slurm.json", Format("paceline.slurm"), SlurmJob)


def call(*words: str, text: str = "", env: Mapping[str, str] | None = None) -> str:
    # A user's SQUEUE_STATES or SLURM_TIME_FORMAT would change the answers.
    own = {k: v for k, v in (env or os.environ).items() if env or not re.match("SQUEUE_|SINFO_", k)}
    try:
        done = subprocess.run(
            words,
            input=text,
            capture_output=True,
            errors="replace",
            env=own if env else {**own, "SLURM_TIME_FORMAT": "standard"},
            timeout=_SECONDS,
        )
    except FileNotFoundError:
        raise Unreachable(
            f"there is no {words[0]} here. Use a login node of the cluster."
        ) from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"Slurm's {words[0]} does not answer. Try again later.") from None
    if done.returncode:
        said = mask(" ".join(re.sub(r"(?m)^\w+: (error: )?", "", done.stderr).split()).rstrip("."))
        if _IS_DOWN.search(said):
            raise Unreachable(f"Slurm does not answer ({said}). A running job is not affected.")
        raise ClusterError(f"Slurm's {words[0]} says: {said}.")
    return done.stdout


def submit(script: str, env: Mapping[str, str]) -> str:
    """Return the job's id. Inside a job, that one's variables must not shape the new one."""
    is_inside = "SLURM_JOB_ID" in env
    own = {k: v for k, v in env.items() if not (is_inside and re.match("SLURMD?_(?!CONF)", k))}
    for flag in re.findall(r'(?m)^#SBATCH "?--([-a-z]+)', script):  # a variable would outrank it
        own.pop(f"SBATCH_{_VARIABLES.get(flag, flag).upper().replace('-', '_')}", None)
    try:
        return call("sbatch", "--parsable", text=script, env=own).strip().partition(";")[0]
    except Unreachable:
        raise
    except ClusterError as error:
        fixes = (
            fix for pattern, fix in _FOR_SBATCH.items() if re.search(pattern, str(error), re.I)
        )
        raise UsageError(
            f"{error} {next(fixes, '`render --to sbatch` prints the script')}."
        ) from None


def facts_of(job_id: str) -> dict[str, str] | None:
    """Return what Slurm says of a job, or None once it has forgotten it, minutes after its end."""
    try:
        text = call("scontrol", "show", "job", "--oneliner", job_id)
    except ClusterError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    return dict(reversed(re.findall(r"(?:^|\s)([\w/:]+)=(\S*)", text)))  # a comment comes late


def nodes_in(node_list: str, field: str) -> dict[str, str]:
    """Return one of sinfo's fields, such as %o for the address, by node."""
    lines = call("sinfo", "-aNh", *["-n", node_list] * bool(node_list), "-o", f"%N {field}")
    return dict(line.split(maxsplit=1) for line in lines.splitlines())
