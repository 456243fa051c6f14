"""Find mistakes in a script or a trial class by reading it, before a run is made."""

import ast
import contextlib
import importlib.util
import warnings
from pathlib import Path

from paceline import trial_contract
from paceline.errors import UsageError, did_you_mean

_LARGEST_SOURCE_READ = 2**20


def parse_source(path: Path) -> ast.Module | None:
    """None where the file is too large or too deep to be worth reading here."""
    try:
        if path.stat().st_size > _LARGEST_SOURCE_READ:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        line, problem = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise UsageError(f"{path}:{line}: this is not valid Python: {problem}.") from None
    except (RecursionError, MemoryError):
        return None


def imported_modules(path: Path) -> set[str]:
    """Also the names that it takes from them. None for a file that is not valid Python."""
    tree, names = None, set()
    with contextlib.suppress(UsageError):
        tree = parse_source(path) if path.suffix == ".py" else None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def check_trial_class(spec: str, context: Path, where: str) -> None:
    """Only what is certain from the source. The rest is checked when the class is built."""
    module, _, name = spec.partition(":")
    base = context.joinpath(*module.split("."))
    path = next((p for p in (Path(f"{base}.py"), base / "__init__.py") if p.is_file()), None)
    if path is None:
        top = module.partition(".")[0]
        if not top or not importlib.util.find_spec(top):
            guess = did_you_mean(module, (file.stem for file in context.glob("*.py")))
            raise UsageError(
                f"{where}: the entrypoint needs {base}.py, which is not there.{guess} Check the "
                "module's name, and that CONTEXT is the folder with the code."
            )
        return
    tree = parse_source(path)
    if tree is None:
        return
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    trial = next((node for node in reversed(classes) if node.name == name), None)
    if trial is None:
        text = ast.unparse(tree)
        if name not in text.replace(".", " ").replace(",", " ").replace("(", " ").split() and (
            "import *" not in text
        ):
            guess = did_you_mean(name, (node.name for node in classes))
            raise UsageError(f"{where}: {path} has no class {name}.{guess}")
    elif _is_self_contained(trial):
        defined = {node.name for node in trial.body if isinstance(node, ast.FunctionDef)}
        problem = trial_contract.missing_methods(name, defined)
        if problem := problem or trial_contract.evaluation_problem(name, defined):
            raise UsageError(f"{path}:{trial.lineno}: {problem}")


def _is_self_contained(trial: ast.ClassDef) -> bool:
    """No base class, decorator or assignment could add a method."""
    has_plain_body = all(isinstance(n, ast.FunctionDef | ast.Expr | ast.Pass) for n in trial.body)
    bases = [ast.unparse(base).rpartition(".")[2] for base in trial.bases]
    assigns_method = any(
        isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in trial_contract.EVALUATE_METHODS
        for node in ast.walk(trial)
    )
    is_plain = has_plain_body and not trial.decorator_list and not assigns_method
    return is_plain and bases == ["PyTorchTrial"]
