"""Compiled code that can travel to another version of Python, because its source goes along."""

import ast
import contextlib
import linecache
import marshal
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, TypedDict

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class FunctionSource(TypedDict):
    text: str
    """The source of this function alone. The rest of its file or cell may hold secrets."""
    line: int
    owner: str | None
    """The class around it, which decides what `super()` and private names mean."""


_known: dict[CodeType, FunctionSource | None] = {}


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    source = _known[code] if code in _known else _find_source(code)
    facts = (code.co_filename, code.co_name, code.co_freevars)
    return restore_code, (_python(), marshal.dumps(code), source, *facts)


def restore_code(
    python: str,
    compiled: bytes,
    source: FunctionSource | None,
    file: str,
    name: str,
    free: tuple[str, ...],
) -> CodeType:
    """Rebuild a code object. Stored calls refer to this by name, with these arguments."""
    code: CodeType | None = marshal.loads(compiled) if python == _python() else None
    if source:
        _show_in_tracebacks(source, file)
        with contextlib.suppress(SyntaxError):
            code = code or _compile(source, file, free)
    if code is None or code.co_freevars != free:
        problem = (
            f"{name} in {file} was sent from Python {python} to Python {_python()}, and cannot be "
            f"rebuilt from source. Move it to a .py file, or use an image with Python {python}."
        )
        body = f"    {', '.join(free)}\n    raise RuntimeError({problem!r})"
        stand_in = FunctionSource(text=f"def stand_in(*_a, **_k):\n{body}", line=1, owner=None)
        code = _compile(stand_in, "<paceline>", free)
    _known[code] = source
    return code


def _python() -> str:
    return "{}.{}".format(*sys.version_info)


def _find_source(code: CodeType) -> FunctionSource | None:
    text = "".join(linecache.getlines(code.co_filename))
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return None
    found = [
        FunctionSource(text=ast.get_source_segment(text, node) or "", line=node.lineno, owner=owner)
        for node, owner in _definitions(tree, None)
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]
    if len(found) > 1:  # lambdas on one line
        found = [source for source in found if _compiles_to(source, code)]
    return found[0] if found else None


def _compiles_to(source: FunctionSource, code: CodeType) -> bool:
    rebuilt = _compile(source, code.co_filename, code.co_freevars)
    parts = ("co_code", "co_names", "co_varnames", "co_consts")
    return all(getattr(rebuilt, part) == getattr(code, part) for part in parts)


def _definitions(parent: ast.AST, owner: str | None) -> Iterator[tuple[_Definition, str | None]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _Definition):
            yield node, owner
        yield from _definitions(node, node.name if isinstance(node, ast.ClassDef) else owner)


def _compile(source: FunctionSource, file: str, free: tuple[str, ...]) -> CodeType:
    """Compile the source inside a function that has its free variables, inside its class."""
    is_lambda = source["text"].startswith("lambda")
    node: Any = ast.parse(f"({source['text']})" if is_lambda else source["text"]).body[0]
    ast.increment_lineno(node, source["line"] - 1)
    definition = node.value if is_lambda else node
    # Defaults and annotations travel as values, and must not count as uses of a name.
    signature = definition.args
    signature.defaults, signature.kw_defaults = [], [None] * len(signature.kwonlyargs)
    lines = [f"class {source['owner'] or '_'}:", f" def around({', '.join(free)}):", "  pass"]
    tree: Any = ast.parse("\n".join(lines))
    around = tree.body[0].body[0]
    around.body = [node]
    if not is_lambda and node.name not in free:  # its own name must still mean the global
        around.body.insert(0, ast.copy_location(ast.Global([node.name]), around))
    code = compile(tree, file, "exec", dont_inherit=True)
    for _ in range(3):
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code


def _show_in_tracebacks(source: FunctionSource, file: str) -> None:
    cache: dict[str, Any] = linecache.cache
    is_ours = file in cache and cache[file][0] == -1
    if is_ours or not linecache.getlines(file):
        lines, own = cache[file][2] if is_ours else [], source["text"].splitlines()
        start = source["line"] - 1
        lines += ["\n"] * (start + len(own) - len(lines))
        lines[start : start + len(own)] = [f"{line}\n" for line in own]
        cache[file] = (-1, None, lines, file)
