"""At a save, tell what the ranks have in common from what each has of its own."""

import functools
import gc
import operator
import zlib
from typing import Any

import torch

from paceline.common.tensor_files import is_sharded
from paceline.training.checkpoint.portable import leaves, mapped
from paceline.training.checkpoint.snapshots import Staged
from paceline.training.console import notice_once
from paceline.training.distributed import DistributedContext
from paceline.training.parallel import unwrapped
from paceline.training.replica import Replica

_AS_THE_CHIEFS = "__paceline_as_the_chiefs__"
_BYTES_WORTH_COMPARING = 2**16

RankCopies = dict[str, tuple[str, ...]]


def gather_own(
    distributed: DistributedContext, staged: Staged, copies: RankCopies
) -> list[Any] | None:
    """A collective: give the chief the other ranks' state, less large tensors equal to its own."""
    frozen = staged.frozen
    if distributed.size == 1:
        return [None]
    staged.copy.wait_for_training_stream()
    own = None if distributed.rank == 0 else frozen.views(frozen.state["own"])
    for key, path in copies.items():
        if own is None:
            chiefs = leaves(frozen.views(_at(frozen.state["shared"], path)))
            distributed.broadcast({at: _digest_if_large(leaf) for at, leaf in chiefs.items()})
        else:
            own[key] = _without_equals(own[key], distributed.broadcast({}))
    return distributed.gather(own)


def insert_own(shared: dict[str, Any], own: dict[str, Any], copies: RankCopies) -> None:
    """Put a rank's versions in place of the chief's, with what `gather_own` has left out."""
    for key, path in copies.items():
        if own.get(key):
            chiefs = _at(shared, path)
            pairs = zip(chiefs, _with_equals(own[key], leaves(chiefs)), strict=True)
            chiefs[:] = [theirs if mine is None else mine for theirs, mine in pairs]


def notice_drift(replica: Replica) -> None:
    """A collective: warn if the ranks' weights differ, since only the chief's are saved."""
    if replica.distributed.size == 1:
        return
    ignored = {
        parameter for model in replica.gradients.parallel_models for parameter in model._ignored
    }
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
            fix = (
                "Every rank must change the weights and the learning rate in the same way, so "
                "average a loss over the ranks before a scheduler gets it."
            )
            if not _is_in_ddp(parameter):
                fix = "Its model is not wrapped in DDP, so each rank trains its own. Wrap it."
            notice_once(
                f"the ranks' copies of {name} have drifted apart: they no longer train one model, "
                f"and only rank 0's is saved. {fix}"
            )
            return


def _is_in_ddp(parameter: torch.Tensor) -> bool:
    """Search the process, since a framework keeps its wrapper to itself."""
    kind = torch.nn.parallel.DistributedDataParallel
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), kind))
    return any(parameter is own for each in wrappers for own in each.parameters())


def _digest_if_large(leaf: Any) -> int | None:
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    if not is_dense or leaf.nbytes < _BYTES_WORTH_COMPARING:
        return None
    return zlib.crc32(leaf.contiguous().view(-1).view(torch.uint8).numpy(), leaf.numel())


def _without_equals(own: Any, digests: dict[str, int | None]) -> Any:
    def unless_equal(leaf: Any, path: str) -> Any:
        is_equal = digests.get(path) is not None and digests[path] == _digest_if_large(leaf)
        # An array or a pickle is rebuilt from its data as the file is read, so that has to stay.
        return _AS_THE_CHIEFS if is_equal and not path.endswith("/data") else leaf

    return mapped(own, unless_equal)


def _with_equals(own: Any, chiefs: dict[str, Any]) -> Any:
    return mapped(own, lambda v, at: chiefs[at] if type(v) is str and v == _AS_THE_CHIEFS else v)


def _at(state: Any, path: tuple[str, ...]) -> Any:
    return functools.reduce(operator.getitem, path, state)
