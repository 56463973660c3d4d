"""What a snapshot is refused for: damage, errors of the system, and sizes beyond the limits."""

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from agnostic._internal import describe_kind, file_kind
from agnostic.errors import BackendError, SnapshotError
from agnostic.tree._internal import MAX_DEPTH, Tree, children_of

_UNMARKED = {
    rb"\x00+\Z": "filled with zeros at its start, so it is damaged",
    rb"[^\x00-\x08\x0e-\x1f]+\Z": "a text file",
    rb"(?s).{1,8}\Z": "cut off within its first bytes",
    rb"\Z": "empty",
}
_WAYS_OUT = {
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some space, or choose another disk.",
    errno.EROFS: "Choose a folder that can be written to.",
    errno.EACCES: "Check the permissions of the file and its folder.",
    errno.EPERM: "Check the permissions of the file and its folder.",
    errno.EISDIR: "Name a file, or use a Repository for a folder of steps.",
}


class DamagedError(SnapshotError):
    """The bytes of a file are not those that were saved. An earlier file may still be good."""


class ReplacedError(SnapshotError):
    """Another writer has replaced or removed the snapshot since it was found."""


def describe_file(start: bytes) -> str:
    """What a file that begins with `start` is, for one that is no safetensors file."""
    if kind := file_kind(start):
        return f"this is {describe_kind(kind)}"
    known = (what for pattern, what in _UNMARKED.items() if re.match(pattern, start))
    return f"this is {next(known, 'of an unknown kind, or damaged at its start')}"


def brief(text: str, limit: int = 120) -> str:
    """Text from a file, quoted and cut short for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn what goes wrong into a `SnapshotError` that begins "Cannot `action`"."""
    try:
        yield
    except (SnapshotError, BackendError) as error:
        kind = type(error) if isinstance(error, SnapshotError) else SnapshotError
        raise kind(f"Cannot {action}. {error}") from error.__cause__
    except OSError as error:
        kind = DamagedError if error.errno == errno.EIO else SnapshotError
        way_out = _WAYS_OUT.get(error.errno or 0, "")
        raise kind(f"Cannot {action}: {error.strerror or error}. {way_out}".rstrip()) from error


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
