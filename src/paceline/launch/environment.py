"""The environment variables by which a rank knows its place. No I/O."""

from paceline.common.records import dump_json
from paceline.job.plan import Plan
from paceline.store.attempts import Member, Start

_LONGEST_VALUE = 100_000  # Linux starts no program with a variable over 128 KiB


def variables_of_rank(
    run_name: str, plan: Plan, start: Start, me: Member, rank: int
) -> dict[str, str]:
    node, nodes = start.members.index(me), len(start.members)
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
    return {name: str(value) for name, value in variables.items()}
