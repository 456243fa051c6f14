"""Blanks of a template that nobody has filled in."""

import re

_BRACES = r"(?<![$\w])\{\{? ?[A-Za-z_.][\w. -]{0,60} ?\}\}?"
_ANGLES = r"<[A-Za-z][\w -]{0,60}>"
_VARIABLE = r"\$\{\w+\}|\$[A-Z][A-Z0-9_]+"


def find_placeholder(text: str, *, variables: bool = True) -> str | None:
    """`{ name }`, `{{ name }}`, `<NAME>` and, with `variables`, `${NAME}` and `$NAME`."""
    found = re.search("|".join([_BRACES, _ANGLES, *[_VARIABLE] * variables]), text)
    return found[0] if found else None
