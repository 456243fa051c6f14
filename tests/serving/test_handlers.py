import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cli import ROOT, write
from torch import nn

from paceline import models
from paceline.errors import UsageError

pytestmark = pytest.mark.usefixtures("quick_check")

LETTERS = """
    import torch

    EXAMPLE = {"word": ["ab", "cd"]}

    def load():
        return torch.nn.Linear(1, 2)

    def preprocess(inputs):
        return torch.tensor([[float(len(word))] for word in inputs["word"]])

    def postprocess(scores):
        return {"label": ["no" if row[0] > row[1] else "yes" for row in scores], "scores": scores}
"""


def linear(*weights):
    return {"weight": torch.tensor(weights).view(-1, 1), "bias": torch.zeros(len(weights))}


def test_a_handler_builds_the_model_and_turns_text_into_tensors_and_back():
    version = models.register("m", linear(1.0, 2.0), handler=write("handler.py", LETTERS))
    Path("handler.py").unlink()
    assert version.about["signature"]["batches"]
    answers = models.load("m")(["abc", "é"])
    assert answers["label"].tolist() == ["yes", "yes"]
    assert answers["scores"].tolist() == [[3, 6], [1, 2]]


def test_whatever_preprocess_raises_is_put_down_to_the_inputs():
    handler = write("h.py", LETTERS.replace("len(word)", "{'ab': 1, 'cd': 2}[word[:2]]"))
    models.register("m", linear(1.0, 2.0), handler=handler)
    with pytest.raises(ValueError, match="preprocessing 'word' raises KeyError"):
        models.load("m")(["other"])


def test_a_handler_that_parses_its_strings_gives_any_number_of_rows():
    handler = write("h.py", LETTERS.replace("len(word)", "int(word, 16)"))
    signature = models.register("m", linear(1.0, 2.0), handler=handler).about["signature"]
    assert [each["shape"] for each in signature["outputs"]] == [[-1], [-1, 2]]
    assert not signature["batches"] and "fails on the made-up rows" in signature["notes"][-1]


def test_padding_that_reaches_the_answer_keeps_requests_apart():
    padded = LETTERS.replace("float(len(word))", 'float(max(map(len, inputs["word"])))')
    version = models.register("m", linear(1.0, 2.0), handler=write("handler.py", padded))
    assert not version.about["signature"]["batches"]


def test_a_handler_may_only_wrap_the_captured_graph():
    model = nn.Linear(3, 2)
    handler = write("h.py", "def postprocess(scores):\n    return scores.softmax(1)")
    models.register("m", model, example=torch.randn(4, 3), handler=handler)
    served, rows = models.load("m"), torch.randn(5, 3)
    assert served.signature.batches
    torch.testing.assert_close(served(rows), model(rows).softmax(1))


def test_each_version_keeps_its_own_copy_of_the_modules_that_its_handler_imports():
    write(
        "code/h.py", "from nets.small import build\ndef load(weights):\n    return build(weights)"
    )
    write("code/nets/__init__.py", "")
    write("code/unrelated.py", "")
    for factor in (2, 3):
        write(
            "code/nets/small.py", f"def build(w):\n    return lambda x: x * w['weight'] * {factor}"
        )
        models.register("m", linear(1.0), handler="code/h.py")
    shutil.rmtree("code")
    assert [models.load(f"m:{number}")([[5.0]]).item() for number in (1, 2)] == [10, 15]
    models.pull("m", "pulled")
    assert not list(Path("pulled").rglob("unrelated.py"))


def test_a_version_of_the_first_release_is_served_with_a_handler():
    shutil.copytree(
        ROOT / "tests/formats/v1-loop/store/models", f"{os.environ['PACELINE_HOME']}/models"
    )
    (version,) = models.ls()
    with pytest.raises(UsageError, match=r"it has weights, and no graph.*--handler"):
        models.load(version.name)
    handler = write("h.py", "def load(weights):\n    return lambda x: x * len(weights)")
    assert np.array_equal(models.load(version.name, handler=handler)([1]), [2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def pre_process(x): ...", "none of load, preprocess, postprocess. Did you mean"),
        ("def load(:", r"h.py:1: this is not valid Python"),
        ("import nowhere", "ModuleNotFoundError in line 1 of the handler"),
        ("def load(path): ...", "load takes 'path'. It may take weights, folder and device"),
        ("def load(weights): ...", "load returns NoneType"),
        ("import torch\ndef load(): return torch.nn.Linear(9, 9)", "size mismatch for weight"),
        (
            "EXAMPLE = {'x': [1]}\ndef load(weights): return lambda x: 1 / 0",
            "ZeroDivisionError in line 2",
        ),
        ("EXAMPLE = {'x': [1]}\ndef load(weights): return lambda x: object()", "an output must be"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_handler_that_fails_registers_nothing(text, message):
    with pytest.raises(UsageError, match=message):
        models.register("m", linear(1.0), handler=write("h.py", text))
    assert not models.ls()


def test_a_version_that_answers_otherwise_than_at_its_registration_is_refused(monkeypatch):
    text = """
        import os
        EXAMPLE = {"x": [1.0]}

        def load(folder):
            return lambda x: x * len(os.environ["K"])
    """
    monkeypatch.setenv("K", "a")
    models.register("m", linear(1.0), handler=write("h.py", text))
    monkeypatch.setenv("K", "ab")
    with pytest.raises(UsageError, match="answers otherwise than when it was registered"):
        models.load("m")
