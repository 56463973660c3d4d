"""Looking into files with NumPy alone: their leaves, their integrity and their differences."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np

from agnostic.backend._internal import is_array
from agnostic.snapshot._faults import DamagedError, check_header_size, reporting
from agnostic.snapshot._io import resolve
from agnostic.snapshot._outline import Stored
from agnostic.snapshot._read import Reader, open_file
from agnostic.snapshot._scalars import scalar_to_json
from agnostic.tree._internal import Tree, children_of, extend

_BLOCK = 1 << 16


class Container(NamedTuple):
    kind: str
    size: int

    def __str__(self) -> str:
        return f"{self.kind} of {self.size}" if self.size else f"empty {self.kind}"


class Inspected:
    """An open file, with each of its nodes by path: a `Container`, a `Stored` or a scalar."""

    def __init__(self, path: str) -> None:
        self.path, self._path_bytes = path, 0
        self.nodes: dict[str, Any] = {}
        with reporting(f"read {path}"), ExitStack() as stack:
            source = resolve(path)
            self.reader = Reader(stack.enter_context(open_file(source)), source)
            self._add(self.reader.tree, "")
            self._close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def read(self, stored: Stored) -> np.ndarray:
        with reporting(f"read {self.path}"):
            return self.reader.read(stored)

    def faults(self) -> Iterator[str]:
        """What is wrong with each damaged tensor or shard file."""
        found = set()
        for stored in self.reader.tensors.values():
            for block in stored.layout or [None]:
                with reporting(f"read {self.path}"):
                    try:
                        self.reader.read(stored, block)
                    except DamagedError as error:
                        if str(error) not in found:
                            found.add(str(error))
                            yield str(error)

    def _add(self, node: Tree, path: str) -> None:
        self._path_bytes += len(path)
        check_header_size(self._path_bytes)
        parts = children_of(node)
        self.nodes[path] = node if parts is None else Container(type(node).__name__, len(parts[0]))
        for key, child in zip(*parts, strict=True) if parts else ():
            self._add(child, extend(path, key))


def describe_node(node: Any, limit: int = 60) -> str:
    """One node in a few words."""
    if isinstance(node, (Stored, Container)):
        return str(node)
    huge = isinstance(node, int) and node.bit_length() > 1000  # Python refuses to print some
    text = hex(node) if huge else repr(node)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def differences(a: Inspected, b: Inspected, tolerance: float) -> Iterator[tuple[str, str]]:
    """The path and a description of each way in which two files differ."""
    for path in a.nodes | b.nodes:
        if path not in a.nodes or path not in b.nodes:
            holder, which = (a, "first") if path in a.nodes else (b, "second")
            node = holder.nodes[path]
            if not (isinstance(node, Container) and node.size):
                yield path, f"only in the {which}: {describe_node(node)}"
            continue
        x, y = a.nodes[path], b.nodes[path]
        found = [] if _same_form(x, y, tolerance) else [f"{describe_node(x)} -> {describe_node(y)}"]
        if isinstance(x, Stored) and isinstance(y, Stored) and x.shape == y.shape:
            found += _compare_values(a.read(x), b.read(y), tolerance)
        if found:
            yield path, "; ".join(found)


def _same_form(x: Any, y: Any, tolerance: float) -> bool:
    if type(x) is not type(y):
        return False
    if isinstance(x, Container):
        return x.kind == y.kind
    if isinstance(x, Stored):
        return (x.dtype, x.shape) == (y.dtype, y.shape)
    if isinstance(x, (float, complex)):
        return not _compare_values(np.array(x), np.array(y), tolerance)
    return scalar_to_json(x) == scalar_to_json(y)


def _compare_values(x: np.ndarray, y: np.ndarray, tolerance: float) -> list[str]:
    shape, x, y = x.shape, x.reshape(-1), y.reshape(-1)
    if not (is_array(x) and is_array(y)):
        count = sum(p != q for p, q in zip(x.tolist(), y.tolist(), strict=True))
        return [f"{count:,} of {x.size:,} values differ"] if count else []
    count, largest, place = 0, 0.0, 0
    for start in range(0, x.size, _BLOCK):
        gaps = _gaps(x[start : start + _BLOCK], y[start : start + _BLOCK])
        count += int(np.count_nonzero(~(gaps <= tolerance)))
        position = int(np.argmax(gaps))  # the first NaN, if there is one
        if not (np.isnan(largest) or gaps[position] <= largest):
            largest, place = float(gaps[position]), start + position
    where = f" at {[int(i) for i in np.unravel_index(place, shape)]}" if count and shape else ""
    summary = f"largest difference {largest:.6g}{where}; {count:,} of {x.size:,} values differ"
    return [summary] if count else []


def _gaps(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Absolute differences: 0 where both are NaN, and NaN where only one is."""
    kinds = {x.dtype.kind, y.dtype.kind}
    if kinds <= {"i", "u"} and 8 in (x.itemsize, y.itemsize):  # beyond the digits of a float
        return np.abs(x.astype(object) - y.astype(object)).astype(np.float64)
    wide = np.complex128 if "c" in kinds else np.float64
    with np.errstate(all="ignore"):
        x, y = x.astype(wide), y.astype(wide)
        return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, np.abs(x - y))
