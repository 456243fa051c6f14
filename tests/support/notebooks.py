"""Notebooks that submit functions, run in a real kernel against either backend."""

import shutil

import nbclient
import nbformat

from support.cli import ROOT, write

CELLS = [
    """
import os, threading, paceline
TEXT = "$x `date` \\\\ ${HOME}"

class Oops(Exception):
    pass

class Scale:
    def __init__(self, by): self.by = by
    def __call__(self, x): return x * self.by * FACTOR

FACTOR, shift = 1, lambda x: x + 1

def sibling(x):
    import model
    return model.double(x)

def work(x, *, by):
    if x < 0:
        raise Oops(f"negative: {x}")
    return TEXT, shift(Scale(by)(sibling(x))), os.environ["RANK"], Scale(3)
""",
    """
run = paceline.submit(work, args=[2], kwargs={"by": 10}, nproc=2, on=ON)
text, value, rank, scale = run.result()
assert (text, value, rank) == (TEXT, 41, "0")
FACTOR = 2
assert isinstance(scale, Scale) and scale(1) == 6
""",
    """
run = paceline.submit(work, args=[-1], kwargs={"by": 1}, on=ON)
try:
    run.result()
except Oops as error:
    print(error.__cause__)
""",
    """
lock = threading.Lock()
try:
    paceline.submit(lambda: sibling(lock), on=ON)
except ValueError as error:
    print(error)
""",
]


def execute(notebook):
    """The outputs of each code cell."""
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=280).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def text_of(outputs):
    return "".join(
        each.get("text") or each.get("data", {}).get("text/html", "") for each in outputs
    )


def check_cells(on):
    write("model.py", "def double(x): return 2 * x")
    cells = [nbformat.v4.new_code_cell(text) for text in (f"ON = {on!r}", *CELLS)]
    *_, raised, unsendable = map(text_of, execute(nbformat.v4.new_notebook(cells=cells)))
    assert 'raise Oops(f"negative: {x}")' in raised
    assert "Oops: negative: -1" in raised
    assert "<lambda> -> lock cannot be sent" in unsendable


def check_example():
    shutil.copytree(ROOT / "examples/fashion_mnist", "fashion_mnist")
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("STEPS = 300", "STEPS = 40")
    *_, here, sent, view, result = map(text_of, execute(notebook))
    assert "step 40" in here
    assert "[rank 2] 3 ranks" in sent
    assert "Succeeded</span>" in sent
    assert "step 40" in view
    assert float(result.split()[-1]) > 0.3
