"""Trees of dicts, lists, tuples and dataclasses, with one unambiguous path for each leaf."""

from agnostic.tree._path import format_path, parse_path
from agnostic.tree._structure import Structure, flatten, leaves, map, to_paths

__all__ = ["Structure", "flatten", "format_path", "leaves", "map", "parse_path", "to_paths"]
