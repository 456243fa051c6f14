"""What the ranks do in the tests of shared memory."""

import copy
import datetime
import hashlib
import os
import pickle
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from paceline import pytorch
from paceline.core import DistributedContext
from paceline.training import cpu_pipes

TIMEOUT = datetime.timedelta(seconds=30)


def gradients():
    """Of several types, larger than a slice, smaller than the ranks are many, and sparse."""
    torch.manual_seed(0)
    sizes = {torch.float32: 700_001, torch.bfloat16: 1001, torch.float64: 1}
    digest = hashlib.sha256()
    with pytorch.init() as context:
        layers = [nn.Linear(1, size, bias=False, dtype=kind) for kind, size in sizes.items()]
        models = [context.wrap_model(each) for each in (*layers, nn.Embedding(3, 1, sparse=True))]
        torch.manual_seed(context.distributed.rank)
        for model, kind in [*zip(models, [*sizes, torch.long], strict=True)] * 3:
            model((torch.rand(1) * 3).to(kind)).square().sum().backward()
            digest.update(model.weight.grad.to_dense().view(torch.uint8).numpy().tobytes())
    is_shared = "memfd:paceline" in Path("/proc/self/maps").read_text()
    return SimpleNamespace(digest=digest.hexdigest(), is_shared=is_shared)


def meet_without(lack):
    distributed = DistributedContext.from_torch_distributed()
    distributed.allgather(None)
    rank, patch = {
        "memory": (0, mock.patch("os.posix_fallocate", side_effect=OSError)),
        "proc": (1, mock.patch.object(cpu_pipes, "open_address", side_effect=PermissionError)),
        "host": (2, mock.patch.object(cpu_pipes, "_host", return_value=("elsewhere", 1))),
    }[lack]
    if rank == distributed.rank:
        patch.start()
    before = _open_files()
    return distributed.connect_pipes(TIMEOUT, 4096), _open_files() - before


def exchange_with_a_rank_that_goes():
    distributed = DistributedContext.from_torch_distributed()
    pipes = distributed.connect_pipes(TIMEOUT)
    if distributed.rank == 0:
        return pipes.exchange(b"")
    leash, held = os.pipe()
    if os.fork() == 0:
        os.close(held)
        os._exit(len(os.read(leash, 1)))
    return pipes.close()


def wait_in_vain(timeout):
    distributed = DistributedContext.from_torch_distributed()
    pipes, began = distributed.connect_pipes(timeout), time.thread_time()
    if distributed.rank == 0:
        with pytest.raises(TimeoutError, match="rank 0 has waited 0:00:01"):
            pipes.exchange(b"")
    distributed.allgather(None)
    return time.thread_time() - began


def average_buckets_of_two_sizes():
    with pytorch.init() as context:
        model = context.wrap_model(nn.Linear(1, 1))
        average = model._own_hook
        average(None, SimpleNamespace(buffer=lambda: torch.ones(1 + context.distributed.rank)))


def copies_of_a_wrapped_model():
    with pytorch.init() as context, torch.no_grad():
        model, point = context.wrap_model(nn.Linear(1, 1)), torch.ones(1)
        expected = model(point)
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        return all(each(point) == expected for each in copies)


def _open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def first_step_equals_later_ones(fixes_buckets, **options):
    """gloo's ring stands in for NCCL's."""
    mock.patch("paceline.training.cpu_allreduce.hook_for", return_value=None).start()
    mock.patch("paceline.training.parallel._uses_a_ring", return_value=fixes_buckets).start()
    with pytorch.init() as context:
        layers = nn.Sequential(*(nn.Linear(400, 400) for _ in range(6)))
        model = context.wrap_model(layers, bucket_cap_mb=1, **options)
        rows = torch.randn(
            4, 400, generator=torch.Generator().manual_seed(context.distributed.rank)
        )
        steps = []
        for _ in range(3):
            model.zero_grad()
            model(rows).square().sum().backward()
            steps.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    return torch.equal(steps[0], steps[2])
