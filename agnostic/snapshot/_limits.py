"""How large and how deep a snapshot may be, checked before any costly work."""

from collections.abc import Mapping
from typing import Any

from agnostic.errors import SnapshotError
from agnostic.tree._internal import MAX_DEPTH, Tree, children_of

MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors library, which has to open every snapshot."""
MAX_HEADER_MARKS = 8_000_000
"""Commas and opening brackets, which bound the objects that parsing a header can create."""
MAX_NODES = 1_000_000
"""Leaves and containers together."""

_WAY_OUT = "Hold bulk data in a few arrays, or split the tree over several files."


def check_header_size(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise SnapshotError(
            f"A header (paths, structure and scalars) may take at most {MAX_HEADER_BYTES:,} bytes, "
            f"but this one takes {size:,} or more. {_WAY_OUT}"
        )


def check_marks(text: bytes) -> None:
    if len(text) > MAX_HEADER_MARKS and sum(map(text.count, b",[{")) > MAX_HEADER_MARKS:
        raise SnapshotError(
            f"A header may hold at most {MAX_HEADER_MARKS:,} commas and opening brackets, but this "
            f"one has more. {_WAY_OUT}"
        )


def check_extent(nodes: int, depth: int) -> None:
    """Refuse `nodes` nodes, or a container that lies inside `depth` others."""
    if nodes > MAX_NODES:
        raise SnapshotError(
            f"A snapshot may hold at most {MAX_NODES:,} leaves and containers, but this tree has "
            f"more, or contains itself. {_WAY_OUT}"
        )
    if depth >= MAX_DEPTH:
        raise SnapshotError(
            f"A snapshot may be nested at most {MAX_DEPTH} deep, but this tree is deeper, or "
            "contains itself."
        )


def check_tree(tree: Tree) -> None:
    """Refuse a tree beyond the limits. Going level by level finds that out soonest."""
    leaf_types: set[type] = set()
    level, nodes, depth = [tree], 1, 0
    while level:
        below: list[Any] = []
        for node in level:
            if type(node) in leaf_types:
                continue
            if isinstance(node, (list, tuple, Mapping)):
                check_extent(nodes + len(below) + len(node), depth)
                below += node.values() if isinstance(node, Mapping) else node
            elif (parts := children_of(node)) is not None:
                check_extent(nodes + len(below) + len(parts[0]), depth)
                below += parts[1]
            else:
                leaf_types.add(type(node))
        level, nodes, depth = below, nodes + len(below), depth + 1
