"""The helpers that Determined's scripts import from `determined.util`."""

from paceline.common.python_code import import_from_path, is_overridden
from paceline.common.records import json_encode

__all__ = ["import_from_path", "is_overridden", "json_encode"]
