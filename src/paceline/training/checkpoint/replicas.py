"""At a save, tell what the ranks have in common from what each has of its own."""

import zlib
from typing import Any

import torch

from paceline.common.tensor_files import is_sharded
from paceline.training.checkpoint.portable import mapped
from paceline.training.checkpoint.snapshots import Taken
from paceline.training.console import notice_once
from paceline.training.distributed import DistributedContext
from paceline.training.parallel import ParallelModel, unwrapped
from paceline.training.replica import Replica
from paceline.training.stateful import KEY

_AS_THE_CHIEFS = "__paceline_as_the_chiefs__"
_BYTES_WORTH_COMPARING = 2**16


def gather_own(distributed: DistributedContext, taken: Taken, has_kept: bool) -> list[Any] | None:
    """A collective. The chief gets the other ranks' own state, without what equals its own."""
    frozen = taken.frozen
    if distributed.size == 1:
        return [None]
    taken.copy.wait_for_training_stream()
    own = None if distributed.rank == 0 else frozen.views(frozen.state["own"])
    if has_kept and own is None:
        states = frozen.views(frozen.state["shared"]["callbacks"][KEY]["states"])
        digests: dict[str, int | None] = {}
        mapped(states, lambda leaf, path: digests.setdefault(path, _digest_if_large(leaf)))
        distributed.broadcast(digests)
    elif has_kept and own:
        chiefs: dict[str, int | None] = distributed.broadcast({})

        def unless_same(leaf: Any, path: str) -> Any:
            is_same = chiefs.get(path) is not None and chiefs[path] == _digest_if_large(leaf)
            return _AS_THE_CHIEFS if is_same else leaf

        own["kept"] = mapped(own["kept"], unless_same)
    return distributed.gather(own)


def notice_drift(replica: Replica) -> None:
    """A collective. A checkpoint holds only the chief's weights."""
    if replica.distributed.size == 1:
        return
    parallel = [model for model in replica.models if isinstance(model, ParallelModel)]
    ignored = {parameter for model in parallel for parameter in model._ignored}
    trained = [p for p in replica.gradients.parameters() if p.requires_grad]
    replicas = [p for p in trained if p not in ignored and not is_sharded(p)]
    sums = [p.detach().sum().abs().double().to(replica.device) for p in replicas]
    ranks = replica.distributed.allgather(torch.stack(sums).tolist() if sums else [])
    for parameter, *values in zip(replicas, *ranks, strict=False):
        if max(values) - min(values) > 1e-5 * max(*values, 1):
            named = (
                each
                for model in map(unwrapped, replica.models)
                for each in model.named_parameters()
            )
            name = next((f"'{n}'" for n, p in named if p is parameter), "a parameter")
            notice_once(
                f"the ranks' copies of {name} have drifted apart, so a resume will not be "
                "exact. Every rank must change the weights in the same way."
            )
            return


def _digest_if_large(leaf: Any) -> int | None:
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    if not is_dense or leaf.nbytes < _BYTES_WORTH_COMPARING:
        return None
    return zlib.crc32(leaf.contiguous().view(-1).view(torch.uint8).numpy(), leaf.numel())


def with_own(chiefs: list[Any], own: list[Any]) -> list[Any]:
    """The kept states of a rank, with what `gather_own` has left out."""
    leaves: dict[str, Any] = {}
    mapped(chiefs, lambda leaf, path: leaves.setdefault(path, leaf))
    own = mapped(own, lambda v, path: leaves[path] if type(v) is str and v == _AS_THE_CHIEFS else v)
    return [theirs if mine is None else mine for theirs, mine in zip(chiefs, own, strict=True)]
