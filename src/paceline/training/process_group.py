"""Start torch's default process group, with the backend and the timeout that suit the job."""

import atexit
import datetime
import os
import socket

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import rendezvous

from paceline.errors import InvalidCall
from paceline.job.plan import timeout_outside_steps
from paceline.training.console import notice_once
from paceline.training.current_run import current_run


def collective_timeout() -> datetime.timedelta:
    """Outlast the launcher's watchdog, which can tell which rank hangs. A timeout cannot."""
    if (run := current_run()) is None:
        return default_pg_timeout
    if not run.plan.hang_timeout:
        return datetime.timedelta(hours=24)
    watchdog = datetime.timedelta(seconds=timeout_outside_steps(run.plan.hang_timeout))
    return max(default_pg_timeout, 2 * watchdog)


def gpu_for(local_rank: int) -> torch.device:
    """Return the rank's GPU. If there are more ranks than GPUs, they share."""
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def join(rank: int, size: int, local_rank: int) -> None:
    """Start the default process group, unless the script has."""
    timeout = collective_timeout()
    if dist.is_initialized():
        if current_run() and _has_default_nccl_timeout():
            distributed_c10d._set_pg_timeout(timeout)
        return
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise InvalidCall(
            f"this is rank {rank} of {size}, but MASTER_ADDR and MASTER_PORT do not "
            "say where the ranks meet. Start the script with `paceline run` or torchrun."
        )
    if torch.cuda.is_available() and dist.is_nccl_available():
        store = next(rendezvous("env://", rank, size, timeout=timeout))[0]
        store = PrefixStore(f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        backend = "cpu:gloo,cuda:nccl"
        if any_rank_shares(store, rank, size, _name_for_nccl(gpu_for(local_rank))):
            backend = "cpu:gloo,cuda:gloo"
            notice_once(
                "some ranks share a GPU, which NCCL refuses, so they exchange gradients through "
                "gloo. For full speed, run one rank for each GPU."
            )
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    else:
        dist.init_process_group("gloo", timeout=timeout, world_size=size, rank=rank)
    atexit.register(_leave)


def any_rank_shares(store: Store, rank: int, size: int, gpu: str) -> bool:
    """A collective: return True if two ranks name one GPU. A later script may reuse the store."""
    if store.compare_set(f"owner/{gpu}", "", str(rank)) != str(rank).encode():
        store.add("sharing", 1)
    meeting, place = divmod(store.add("arrived", 1) - 1, size)
    if place == size - 1:
        store.set(f"complete/{meeting}", "yes")
    store.wait([f"complete/{meeting}"])
    return store.add("sharing", 0) > 0


def _has_default_nccl_timeout() -> bool:
    if not torch.cuda.is_available() or "cuda:nccl" not in dist.get_backend_config():
        return False
    nccl = distributed_c10d._get_default_group()._get_backend(torch.device("cuda"))
    return bool(nccl.options._timeout == vars(distributed_c10d)["default_pg_nccl_timeout"])


def _name_for_nccl(device: torch.device) -> str:
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return f"{host}/{torch.cuda.get_device_properties(device).uuid}"


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
