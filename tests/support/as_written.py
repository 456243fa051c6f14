"""What the ranks do in the tests of scripts as users write them."""

import contextlib
import io
import pickle

import torch
from torch import nn, optim
from torch.utils.data import DataLoader, random_split

from paceline import pytorch
from paceline.store.runs import Store
from support.toy import Points, Toy, bits, network, weights_of

SHARED_BYTES = 2**20


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[1]), batch[2])


def split_by_each_rank():
    loop = pytorch.Loop()
    loop.wrap_model(network())
    own = torch.Generator().manual_seed(loop.distributed.rank)
    for _ in loop.epochs(1):
        loop.batches(DataLoader(random_split(Points(20), [16, 4], own)[0], 4))


class ShardsItself(Toy):
    def build_training_data_loader(self):
        own = range(self.context.distributed.rank, 23, self.context.distributed.size)
        return pytorch.DataLoader(Points(23), 3, sampler=list(own))

    build_validation_data_loader = build_training_data_loader


class Static(Toy):
    def __init__(self, context):
        wrap = context.wrap_model
        context.wrap_model = lambda model: wrap(model, static_graph=True)
        super().__init__(context)


def unbroken_and_resumed(kind):
    """All that this rank holds at the end of each, and the size of the file of the ranks."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(resume=None):
        torch.manual_seed(0)
        loop = pytorch.Loop(checkpoint_period=pytorch.Batch(3), latest_checkpoint=resume)
        model = network(noisy=True)
        if kind == "own buffers":
            model._ddp_params_and_buffers_to_ignore = ["1.running_mean"]
        model, notes = loop.wrap_model(model), {"alike": torch.ones(SHARED_BYTES // 4)}
        optimizer = optim.Adam(model.parameters())
        if kind == "ZeRO":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.01)
        for _ in loop.epochs(1, keep=[optimizer, notes]):
            for batch in loop.batches(DataLoader(Points(30), 6)):
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()
                notes["own"] = notes.get("own", 0) + batch[0].sum().half()
        held = bits(weights_of(model)), pickle.dumps(notes["own"].numpy()), notes["alike"].sum()
        return held, loop.distributed

    unbroken, distributed = run()
    checkpoint = distributed.broadcast(Store().loose_checkpoints.published()[:1])[0]
    size = next(file.size for file in checkpoint.files if file.path == "ranks.pth")
    means = distributed.allgather(unbroken[0]["1.running_mean"])
    assert (means[0] != means[1]) == (kind == "own buffers")
    return unbroken, run(checkpoint.id)[0], size


def with_lbfgs():
    loop = pytorch.Loop()
    model = loop.wrap_model(network())
    optimizer = optim.LBFGS(model.parameters(), 0.5, max_iter=4, line_search_fn="strong_wolfe")
    for _ in loop.epochs(1, keep=[optimizer]):
        for batch in loop.batches(DataLoader(Points(14), 7)):

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := loss_of(model, batch)).backward()
                return loss

            optimizer.step(closure)
    return weights_of(model)


def drift():
    loop = pytorch.Loop()
    model = loop.wrap_model(network())
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for _ in loop.epochs(1):
            for _ in loop.batches(DataLoader(Points(4), 2)):
                model.module[0].bias.data += loop.distributed.rank
    return said.getvalue()
