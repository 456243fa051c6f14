"""Run a function on real gloo ranks. They are forked from a server that has imported torch."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "support.scenarios"]
)


def on_ranks(size, function, *args, nodes=1, **kwargs):
    """Each rank's result, or the exception that it raised."""
    with tempfile.TemporaryDirectory() as folder:
        call = (function, args, kwargs)
        processes = [
            _FORKS.Process(target=_rank, args=(rank, size, nodes, folder, dict(os.environ), call))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(100)
                assert process.exitcode == 0
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def results_on_ranks(size, function, *args, **kwargs):
    results = on_ranks(size, function, *args, **kwargs)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _rank(rank, size, nodes, folder, environment, call):
    per_node = size // nodes
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % per_node}
    place |= {"LOCAL_WORLD_SIZE": per_node, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(environment, **{name: str(value) for name, value in place.items()})
    multiprocessing.set_start_method("fork", force=True)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    function, args, kwargs = call
    try:
        result = function(*args, **kwargs)
        dist.barrier()
    except BaseException as error:
        traceback.print_exc()
        result = error
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    os._exit(0)
