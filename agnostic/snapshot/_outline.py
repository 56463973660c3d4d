"""The tree that a header describes, with a placeholder for each tensor."""

import math
from collections import OrderedDict
from typing import Any

from agnostic.errors import SnapshotError
from agnostic.snapshot import _dtypes
from agnostic.snapshot._faults import DamagedError, brief, check_extent, check_marks
from agnostic.snapshot._header import (
    DIGEST_DIGITS,
    Entry,
    Header,
    checked_shape,
    digest_count,
    parse_json,
)
from agnostic.snapshot._manifest import Layout, read_manifest
from agnostic.snapshot._scalars import scalar_from_json
from agnostic.tree._internal import Tree


class Stored:
    """A tensor that is still in its file. Tied leaves share one of these."""

    __slots__ = ("digest", "dtype", "element", "entry", "layout", "name", "shape")

    def __init__(self, name: str, entry: Entry, digest: str | None) -> None:
        self.name, self.entry, self.digest = name, entry, digest
        self.dtype, self.shape = _dtypes.NAMES[entry.code], entry.shape
        self.element = False
        """Whether it was a NumPy scalar."""
        self.layout: Layout | None = None
        """Where its blocks are, if it lies in shard files."""

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def read_outline(header: Header) -> tuple[Tree, dict[str, Stored]]:
    """The tree of a file, and its tensors by name. An ordinary file is one flat record."""
    if header.version is None:
        tensors = {name: Stored(name, entry, None) for name, entry in header.entries.items()}
        return dict(tensors), tensors
    digests, tensors, stop = header.metadata.get("agnostic.digests", ""), {}, 0
    for name in sorted(header.entries):
        entry = header.entries[name]
        start, stop = stop, stop + DIGEST_DIGITS * digest_count(entry, header.version)
        tensors[name] = Stored(name, entry, digests[start:stop])
    if len(digests) != stop:
        raise DamagedError("It is damaged: it does not have one checksum for each tensor.")
    for name, (entry, layout) in read_manifest(header)[1].items():
        tensors[name] = Stored(name, entry, None)
        tensors[name].layout = layout
    text = header.metadata.get("agnostic.tree", "")
    check_marks(text.encode(errors="replace"))  # escapes can hide them from the first count
    data = parse_json(text, "tree")
    _check_extent(data)
    decoder = _OutlineDecoder(tensors)
    tree = decoder.node(data)
    if len(decoder.forms) != len(tensors):
        raise DamagedError("It is damaged: it holds tensors that are not part of its tree.")
    return tree, tensors


def _check_extent(root: Any) -> None:
    level, nodes, depth = [root], 1, 0
    while level:
        below: list[Any] = []
        for data in level:
            if type(data) is list and len(data) in (2, 3) and type(data[-1]) is list:
                check_extent(nodes + len(below) + len(data[-1]), depth)
                below += data[-1]
        level, nodes, depth = below, nodes + len(below), depth + 1


class _OutlineDecoder:
    def __init__(self, tensors: dict[str, Stored]) -> None:
        self.tensors = tensors
        self.forms: dict[str, list[Any]] = {}

    def node(self, data: Any) -> Tree:
        if type(data) is not list:
            return _scalar(data)
        match data:
            case ["tensor" | "element", str(name), *_] if name in self.tensors:
                return self._tensor(self.tensors[name], data)
            case ["list" | "tuple" as kind, list(items)]:
                children = [self.node(item) for item in items]
                return children if kind == "list" else tuple(children)
            case ["dict" | "ordered" as kind, list(keys), list(items)] if len(keys) == len(items):
                fields = {_key(key): self.node(x) for key, x in zip(keys, items, strict=True)}
                if len(fields) == len(keys):
                    return fields if kind == "dict" else OrderedDict(fields)
        raise DamagedError("It is damaged: its tree has a malformed node.")

    def _tensor(self, stored: Stored, data: list[Any]) -> Stored:
        agrees = self.forms.setdefault(stored.name, data) == data
        if len(data) > 2:
            shape = checked_shape(data[3]) if len(data) == 4 else None
            agrees = agrees and shape is not None and _carries(stored.entry, data[2], shape)
            stored.dtype, stored.shape = data[2], shape or ()
        stored.element = data[0] == "element"
        agrees = agrees and (stored.layout is None or stored.dtype not in _dtypes.RAGGED)
        if not agrees or (stored.element and stored.shape):
            raise DamagedError(f"It is damaged: its tree misdescribes {brief(stored.name)}.")
        return stored


def _carries(entry: Entry, dtype: Any, shape: _dtypes.Shape) -> bool:
    if not isinstance(dtype, str):
        return False
    if dtype in _dtypes.RAGGED:
        size = entry.end - entry.begin
        return entry[:2] == ("U8", (size,)) and size >= 8 * math.prod(shape)
    carrier = _dtypes.carrier(dtype)
    return carrier is not None and entry[:2] == (carrier.code, shape + carrier.axes)


def _scalar(data: Any) -> Any:
    try:
        return scalar_from_json(data)
    except SnapshotError:
        raise DamagedError("It is damaged: its tree has a malformed scalar.") from None


def _key(data: Any) -> Any:
    key = _scalar(data)
    if type(key) is str or (type(key) is int and key.bit_length() <= 64):
        return key
    raise DamagedError("It is damaged: its tree has a key that is no string or integer.")
