"""Models as people write them, captured and loaded without their class, against themselves."""

import collections
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from paceline import models
from paceline.errors import UsageError
from paceline.serving.runner import IndexGuard

pytestmark = pytest.mark.usefixtures("quick_check")


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.fc, self.compute = nn.Linear(6, 4), forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


class TinyGpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50, 8), nn.Embedding(16, 8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 50, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("bias", torch.ones(16, 16).tril(), persistent=False)

    def forward(self, idx, targets=None):
        _, length = idx.shape
        x = self.tokens(idx) + self.places(torch.arange(length, device=idx.device))
        q, k, v = self.qkv(x).split(8, dim=2)
        scores = (q @ k.mT / math.sqrt(8)).masked_fill(self.bias[:length, :length] == 0, -math.inf)
        logits = self.head(x + F.dropout(scores.softmax(-1), 0.5, self.training) @ v)
        return logits, None if targets is None else F.cross_entropy(logits.mT, targets)


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([nn.Embedding(3, 2), nn.Embedding(900, 2)])
        self.fc = nn.Linear(7, 2)

    def forward(self, batch):
        parts = [table(batch["kinds"][:, i]) for i, table in enumerate(self.tables)]
        mean, spread = self.fc(torch.cat([*parts, batch["sizes"]], 1)).unbind(1)
        return collections.namedtuple("Guess", "mean spread")(mean, spread.exp())


def convolutions():
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2))


def attention():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return Net(lambda m, x: m.fc(m.encoder(x).mean(1)), encoder=nn.TransformerEncoder(layer, 2))


def loaded(model, example):
    models.register("m", model, example=example)
    return models.load("m")


def shapes_of(served):
    return {spec.name: spec.shape for spec in served.signature.inputs}


@pytest.mark.parametrize(
    ("build", "example", "shape", "others"),
    [
        (convolutions, (5, 3, 8, 8), [-1, 3, -1, -1], [(1, 3, 9, 20), (70, 3, 8, 8)]),
        (attention, (4, 10, 6), [-1, -1, 6], [(1, 3, 6), (9, 33, 6)]),
        (lambda: Net(lambda m, x: m.fc(x.view(len(x), -1))), (1, 2, 3), [-1, 2, 3], [(7, 2, 3)]),
        (lambda: Net(lambda m, x: m.fc(x) + torch.ones(4).cuda().to("cuda")), (6, 6), [-1, 6], []),
    ],
    ids=["convolutions", "attention", "len and one row", "made on the GPU"],
)
def test_a_graph_answers_as_its_model_at_other_sizes(build, example, shape, others):
    model = build()
    served = loaded(model, torch.randn(example))
    assert model.training and served.signature.batches and not served.signature.notes
    assert list(shapes_of(served).values()) == [shape]
    for rows in map(torch.randn, others):
        torch.testing.assert_close(served(rows), model.eval()(rows))


def test_a_language_model_is_served_without_its_targets_and_with_its_tied_weights():
    model, tokens = TinyGpt(), torch.randint(50, (4, 16))
    served = loaded(model, (tokens, tokens))
    assert shapes_of(served) == {"idx": [-1, -1]}
    torch.testing.assert_close(served(tokens[:1, :5]), model.eval()(tokens[:1, :5])[0])


def test_a_batch_that_is_a_dict_loses_what_the_model_does_not_read():
    model, kinds = Tabular(), torch.tensor([[0, 899], [2, 5]])
    batch = {"kinds": kinds, "sizes": torch.rand(2, 3), "price": torch.rand(2), "id": ["a", "b"]}
    served = loaded(model, (batch,))
    assert shapes_of(served) == {"kinds": [-1, -1], "sizes": [-1, 3]}
    answers = served(sizes=batch["sizes"].tolist(), kinds=kinds.numpy())
    assert np.allclose(answers["spread"], model(batch).spread.detach())


def test_a_squeezed_output_keeps_its_row():
    model = Net(lambda m, x: m.fc(x)[:, :1].squeeze())
    served, rows = loaded(model, torch.randn(5, 6)), torch.randn(65, 6)
    assert served.signature.batches and served(rows[:1]).shape == (1,)
    torch.testing.assert_close(served(rows), model(rows))


@pytest.mark.parametrize(
    ("forward", "example"),
    [
        (lambda m, x: m.fc(x).softmax(0), torch.randn(9, 6)),
        (lambda m, x: m.fc(x / x.max()), torch.randint(256, (9, 99, 6), dtype=torch.uint8)),
        (lambda m, x: m.fc(x - x.mean(0)).argmax(1), torch.randn(9, 6)),
        (lambda m, x: m.fc(x) + torch.randn(4), torch.randn(9, 6)),
    ],
    ids=["softmax over rows", "scaled by the batch", "only labels", "random"],
)
def test_rows_that_may_depend_on_each_other_are_never_batched(forward, example):
    assert not loaded(Net(forward), example).signature.batches


def test_a_length_that_has_frozen_is_named_and_refused(capsys):
    model = Net(lambda m, x: m.fc(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(6, 6, batch_first=True))
    served, rows = loaded(model, torch.randn(4, 12, 6)), torch.randn(2, 12, 6)
    assert "dimension 1 of 'x' has frozen at 12" in (said := capsys.readouterr().err)
    assert "--handler" in said
    torch.testing.assert_close(served(rows), model(rows))
    with pytest.raises(UsageError, match=r"'x' is FP32 \[2, 5, 6\]. Send FP32 \[-1, 12, 6\]"):
        served(rows[:, :5])


def test_a_branch_on_a_size_refuses_the_side_that_was_not_captured():
    model = Net(lambda m, x: m.fc(x).sum(1) * (2 if x.shape[1] > 14 else 1))
    served = loaded(model, torch.randn(4, 10, 6))
    assert "dimension 1 of 'x' cannot be 20" in served.signature.notes[0]
    with pytest.raises(UsageError, match=r"not take 'x' of \[2, 15, 6\].*x.size.*--handler"):
        served(torch.randn(2, 15, 6))


def test_a_branch_for_a_size_of_one_is_never_passed_over():
    served = loaded(Net(lambda m, x: m.fc(x) * (2 if x.shape[1] == 1 else 1)), torch.randn(4, 9, 6))
    with pytest.raises(UsageError, match="does not take"):
        served(torch.randn(2, 1, 6))


def test_a_first_dimension_that_freezes_keeps_its_real_size():
    model = Net(lambda m, x: m.fc(m.rnn(x)[0][-1]), rnn=nn.GRU(6, 6))
    assert shapes_of(loaded(model, torch.randn(5, 4, 6))) == {"x": [5, -1, 6]}


def test_a_number_among_the_arguments_is_an_input_and_a_training_switch_is_off():
    class Blend(nn.Linear):
        def forward(self, x, alpha, train=True):
            return F.dropout(super().forward(x), training=train) * alpha

    model, rows = Blend(6, 2), torch.randn(5, 6)
    served = loaded(model, (rows, 0.125, True))
    torch.testing.assert_close(served(rows, alpha=0.9), model(rows, 0.9, False))


def test_torchs_own_transformer_is_served_with_its_masks():
    model, mask = (
        nn.Transformer(8, 2, 1, 1, 8, batch_first=True),
        nn.Transformer.generate_square_subsequent_mask,
    )
    served = loaded(
        model, {"src": torch.randn(4, 10, 8), "tgt": torch.randn(4, 6, 8), "tgt_mask": mask(6)}
    )
    given = {"src": torch.randn(2, 7, 8), "tgt": torch.randn(2, 5, 8), "tgt_mask": mask(5)}
    torch.testing.assert_close(served(**given), model.eval()(**given))


def remembering(model, x):
    model.seen = model.seen + x.sum().detach()
    return model.fc(x) + model.seen


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.fc(x) if x.sum() > 0 else -m.fc(x), "takes a size from them, in <lambda> "),
        (lambda m, x: m.fc(torch.from_numpy(x.numpy())), "hands a tensor to NumPy"),
        (remembering, "keeps a state"),
        (lambda m, x: torch.distributions.Normal(m.fc(x), 1), "returns a Normal"),
        (lambda m, x: os.abort(), "killed by SIGABRT"),
    ],
)
def test_a_model_that_cannot_be_captured_is_registered_and_names_the_way_out(
    forward, reason, capsys
):
    models.register("m", Net(forward, seen=torch.zeros(())), example=torch.randn(3, 6))
    assert reason in capsys.readouterr().err
    with pytest.raises(UsageError, match=f"m:1 cannot be served.*{reason}.*--handler"):
        models.load("m")


def test_a_graph_that_answers_otherwise_than_its_model_is_not_served(capsys):
    model = Net(lambda m, x: m.fc(x) + torch.compiler.is_compiling())
    models.register("m", model, example=torch.randn(3, 6))
    assert "answers otherwise than the model did" in capsys.readouterr().err
    with pytest.raises(UsageError, match="answers otherwise"):
        models.load("m")


def test_a_graph_moves_to_another_device_with_the_tensors_that_it_makes():
    from paceline.serving.model import _runner_for

    models.register("m", TinyGpt(), example=torch.randint(50, (4, 16)))
    models.pull("m", folder := Path("m"))
    runner = _runner_for(folder, torch.device("meta"), is_checked=True)
    assert runner.forward({"idx": np.zeros((2, 5), np.int64)}).is_meta


@pytest.mark.parametrize("index", [-1, 5])
@pytest.mark.parametrize(
    "look_up", [F.embedding, lambda i, w: torch.ops.aten.embedding.default(w, i)]
)
def test_an_index_outside_an_embedding_is_refused_before_it_reaches_the_device(look_up, index):
    with IndexGuard():
        assert look_up(torch.tensor([0, 4]), torch.ones(5, 2)).shape == (2, 2)
        with pytest.raises(IndexError, match="outside an embedding of 5 rows"):
            look_up(torch.tensor([index]), torch.ones(5, 2))
