"""The environment variables that the launcher gives to a rank."""

import os
from collections.abc import Collection

from paceline.common.heartbeat import PULSE_VARIABLE
from paceline.common.records import dump_json
from paceline.common.shared_files import SNAPSHOTS_VARIABLE
from paceline.job.plan import Plan
from paceline.launch.rank_files import RankFiles
from paceline.store.attempts import Start

_LONGEST_VALUE = 100_000  # Linux starts no program with a variable over 128 KiB


def set_rank_environment(
    run_name: str,
    plan: Plan,
    start: Start,
    rank: int,
    files: RankFiles,
    snapshot_memory: str,
    set_by_user: Collection[str],
) -> None:
    """Set this process's variables. It is the forked child that is about to become the rank."""
    for name, value in _job_variables(run_name, plan, start, rank).items():
        if name not in set_by_user:
            os.environ[name] = str(value)
    os.environ[PULSE_VARIABLE] = str(files.heartbeat)
    os.environ[SNAPSHOTS_VARIABLE] = snapshot_memory
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(files.folder / "error.json")
    os.environ.setdefault("PYTHONBREAKPOINT", "paceline.launch.debugger.set_trace")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if plan.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def _job_variables(run_name: str, plan: Plan, start: Start, rank: int) -> dict[str, object]:
    """Return the variables that torchrun and Determined would set."""
    node, nodes = rank // start.nproc, len(start.members)
    variables: dict[str, object] = {}
    if plan.rank_variables or plan.experiment or nodes > 1:
        variables |= {"MASTER_ADDR": start.address, "MASTER_PORT": start.port}
    if plan.rank_variables:  # torchrun's
        may_restart = plan.may_restart_any_script or plan.imports_trainer
        variables |= {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), start.world_size),
            "LOCAL_RANK": rank % start.nproc,
            "LOCAL_WORLD_SIZE": start.nproc,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": nodes,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": run_name,
            "TORCHELASTIC_RESTART_COUNT": start.number - 1,
            "TORCHELASTIC_MAX_RESTARTS": plan.max_restarts if may_restart else 0,
            "TORCHELASTIC_USE_AGENT_STORE": start.world_size > 1,
        }
    elif nodes > 1:  # for the program's own launcher; torchrun reads its flags from PET_
        variables |= {
            **dict.fromkeys(("NODE_RANK", "PET_NODE_RANK"), node),
            **dict.fromkeys(("NNODES", "PET_NNODES"), nodes),
            "PET_MASTER_ADDR": start.address,
            "PET_MASTER_PORT": start.port,
        }
    if plan.experiment and len(config := dump_json(plan.experiment.config)) < _LONGEST_VALUE:
        variables["DET_EXPERIMENT_CONFIG"] = config
    return variables
