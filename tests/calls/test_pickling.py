"""Functions and classes on their way to a rank, also to another version of Python."""

import shutil
import subprocess
import threading
from pathlib import Path

import fsspec
import pytest
from support.cli import write

from paceline.backends.kubernetes.payload import payload
from paceline.calls import pickling, source
from paceline.errors import FormatError, InvalidValue

CELL = '''
import dataclasses, functools, math
PASSWORD = "on-another-line"
BASE = 100

def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)
    return wrapper

class Base:
    def size(self): return 1

class Box(Base):
    __hidden = 5
    def size(self):
        text = """
not indented"""
        return super().size() + self.__hidden + len(text)
    @property
    def squares(self): return [n * n + self.__hidden for n in range(3)]

@doubled
def factorial(n, *, one: math.inf = 1):
    return one if n < 2 else n * factorial(n - 1)

def counter(start):
    def count(step=start):
        nonlocal start
        start += step
        return start if start > 5 else count()
    return count

up, down = lambda x: x + BASE, lambda x: (x -
    BASE)

def everything():
    return Box().size(), Box().squares, factorial(3), counter(2)(), up(1), down(1), list(evens())

def evens():
    yield from (n for n in range(5) if n % 2 == 0)

@dataclasses.dataclass
class Generated:
    size: int
'''
EXPECTED = (19, [5, 6, 9], 48, 6, 101, -99, [0, 2, 4])


@pytest.fixture
def cell():
    path, names = Path(write("cell.py", CELL)).absolute(), {"__name__": "__main__"}
    exec(compile(path.read_text(), path, "exec"), names)
    return names


def test_source_stands_in_for_the_code_of_another_python(cell, monkeypatch):
    assert cell["everything"]() == EXPECTED
    data = pickling.dumps({"f": cell["everything"], "class": cell["Generated"]})
    assert b"on-another-line" not in data
    monkeypatch.setattr(source, "_python", lambda: "3.99")
    monkeypatch.setattr(pickling, "_sent_classes", set())
    everything, generated = pickling.loads(data, "call")
    assert everything() == EXPECTED
    with pytest.raises(RuntimeError, match=r"__init__ .* to Python 3.99.*Move it to a .py file"):
        generated(1)


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.13"])
def test_the_pod_side_of_a_real_other_python_runs_a_function(version, cell):
    python = find_python(version)
    Path("pod-side.zip").write_bytes(payload(None)["paceline.zip"])
    shutil.copytree(Path(fsspec.__file__).parent, "fsspec")
    Path("call").write_bytes(pickling.dumps({"f": cell["everything"]}))
    Path("cell.py").unlink()
    program = (
        "from paceline.calls.pickling import *; f, = loads(open('call', 'rb').read(), ''); "
        "open('back', 'wb').write(dumps({'': (f(), f)}))"
    )
    subprocess.run([python, "-c", program], env={"PYTHONPATH": "pod-side.zip"}, check=True)
    ((result, everything),) = pickling.loads(Path("back").read_bytes(), "back")
    assert result == everything() == EXPECTED


def test_a_python_that_is_too_old_is_named():
    boot = write(
        "boot.py", payload(None)["boot.py"].decode().replace("/dev/termination-log", "said")
    )
    assert subprocess.run([find_python("3.8"), boot, "."], capture_output=True).returncode == 1
    assert "has Python 3.8" in Path("said").read_text()


def find_python(version):
    installed = Path("~/.pyenv/versions").expanduser().glob(f"{version}.*/bin/python")
    for python in filter(None, (*installed, shutil.which(f"python{version}"))):
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return pytest.skip(f"there is no Python {version}")


def test_what_cannot_be_sent_is_named_with_the_way_to_it():
    class Holder:
        def __init__(self):
            self.guard = threading.Lock()

    holder = Holder()
    with pytest.raises(InvalidValue, match=r"^train -> holder -> guard cannot be sent"):
        pickling.dumps({"train": lambda: holder})
    with pytest.raises(InvalidValue, match=r"^kwargs -> 'rows' cannot be sent"):
        pickling.dumps({"train": print, "kwargs": {"rows": (n for n in [1])}})


def test_an_exception_with_arguments_of_its_own_keeps_its_type():
    class Mismatch(ValueError):
        def __init__(self, wanted, got):
            super().__init__(f"{got} is not {wanted}")
            self.got = got

    (error,) = pickling.loads(pickling.dumps({"error": Mismatch(1, 2)}), "call")
    assert (type(error), str(error), error.got) == (Mismatch, "2 is not 1", 2)


def test_a_later_format_or_too_much_data_is_refused(monkeypatch):
    data = pickling.dumps({"x": 1}).replace(b'"version": 1', b'"version": 2')
    with pytest.raises(FormatError, match="Upgrade"):
        pickling.loads(data, "call")
    monkeypatch.setattr(pickling, "MAX_BYTES", 100)
    with pytest.raises(InvalidValue, match="as files"):
        pickling.dumps({"args": b"x" * 200})
