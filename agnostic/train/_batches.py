"""`Batches`: arrays in memory, shuffled by the portable random stream."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from agnostic import random
from agnostic.backend import Backend
from agnostic.backend._internal import Array, describe_array, device_near, is_array, numpy_dtype
from agnostic.errors import DataError
from agnostic.optim._internal import flag, whole_number
from agnostic.train._compiling import TreeLayout
from agnostic.train._source import Batch, DataPass, Fingerprint, Place, Source, summarize, take_rows
from agnostic.tree import flatten, to_paths
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree, describe

MAX_ROWS = 2**31 - 1
MAX_MOVED_BYTES = 256 * 2**20
"""Data up to this size is moved to the device once. Larger data is moved batch by batch."""


class Batches:
    """The rows of an array, or of a tree of arrays of any framework, in batches.

    Each epoch has its own order, which depends only on the learner's seed, so it is the same on
    every backend and after a resume. The last batch holds the rows that are left, unless
    `drop_last` is set. Validation takes all rows, in order.

    >>> import numpy as np
    >>> len(Batches((np.zeros((5, 3)), np.zeros(5)), batch_size=2))
    3
    """

    def __init__(
        self, data: Tree, batch_size: int, *, shuffle: bool = True, drop_last: bool = False
    ) -> None:
        self.data = data
        self.rows = _count_rows(data)
        """How many rows each array has."""
        self.batch_size = whole_number("batch_size", batch_size, least=1)
        self.shuffle, self.drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        if len(self) == 0:
            raise DataError(
                f"With drop_last=True, {self.rows} rows give no batch of {self.batch_size}. "
                "Use a smaller batch_size, or keep the last batch."
            )

    def __len__(self) -> int:
        return (self.rows + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __repr__(self) -> str:
        return f"<Batches: {self.rows} rows in {len(self)} batches of {self.batch_size}>"


def _count_rows(data: Tree) -> int:
    leaves, structure = flatten(data)
    lengths = {}
    for path, x in zip(structure.paths(), leaves, strict=True):
        if x is None:
            continue
        if not is_array(x) or len(x.shape) == 0 or hasattr(x, "toarray") or hasattr(x, "iloc"):
            got = f"a {type(x).__name__}" if getattr(x, "ndim", 0) else describe_array(x)
            raise DataError(
                f"Batches needs dense numeric arrays with one row for each example, but "
                f"{describe(path)} is {got}. Convert it to a NumPy array, or give fit an iterable "
                "of batches."
            )
        lengths[path] = int(x.shape[0])
    rows = next(iter(lengths.values()), 0)
    for path, length in lengths.items():
        if length != rows:
            raise DataError(
                f"The arrays of Batches must have equally many rows, but "
                f"{describe(next(iter(lengths)))} has {rows} and {describe(path)} has {length}."
            )
    if not 0 < rows <= MAX_ROWS:
        raise DataError(f"Batches needs from 1 to {MAX_ROWS:,} rows, but the data has {rows:,}.")
    return rows


class _Gather(TreeLayout):
    """Takes its rows from the whole data, inside the compiled step. The last array is the order."""

    repeats = True

    def __init__(self, data: TreeLayout, size: int, stride: int) -> None:
        super().__init__(data.structure, data.frame, data, size, stride)
        self._size, self._stride = size, stride

    def batch(self, backend: Backend, arrays: Sequence[Array], index: Array) -> Tree:
        xp, (*data, order) = backend.xp, arrays
        offsets = xp.arange(self._size, dtype=xp.int32, device=device_near(order))
        rows = xp.take(order, index * self._stride + offsets)
        return self.fill([xp.take(x, rows, axis=0) for x in data])


class ArraySource(Source):
    """`Batches`, as one run goes through them."""

    length: int

    def __init__(self, batches: Batches, place: Place, *, training: bool) -> None:
        self._rows, self._size = batches.rows, min(batches.batch_size, batches.rows)
        self._shuffle = batches.shuffle and training
        self._batches, self._place = batches, place
        self.length = len(batches) if training else math.ceil(self._rows / self._size)
        self._last_size = min(self._size, self._rows - (self.length - 1) * self._size)
        self._order_key: list[int] | None = None
        self._moved = _fits_on(place, batches.data)
        if self._moved:
            data, self._arrays = TreeLayout.of(place.backend, place.put(batches.data, "the data"))
            self._layouts = [_Gather(data, n, self._size) for n in (self._size, self._last_size)]

    def settings(self) -> dict[str, Any]:
        names = ("rows", "batch_size", "shuffle", "drop_last")
        return {name: getattr(self._batches, name) for name in names}

    def fingerprint(self) -> Fingerprint:
        arrays = to_paths(self._batches.data)
        found = {path: summarize(x) for path, x in arrays.items() if x is not None}
        return {path: numbers for path, numbers in found.items() if numbers is not None}

    def prepare(self, key: Array) -> None:
        wanted = key.tolist() if self._shuffle else []
        if wanted != self._order_key:
            order = random.permutation(key, self._rows) if wanted else np.arange(self._rows)
            order = order.astype(np.int32, copy=False)
            self._order = self._place.put(order, "the order") if self._moved else order
            self._order_key = wanted

    def batches(self, visit: DataPass) -> Iterator[Batch]:
        if visit.start >= self.length:
            return
        self.prepare(visit.key)
        order = self._order
        if not self._moved:
            for index in range(visit.start, self.length):
                rows = order[index * self._size :][: self._size]
                yield visit.place.batch(self._taken(rows), len(rows), index == self.length - 1)
            return
        arrays = [*self._arrays, order]
        if full := self.length - 1 - visit.start:
            yield Batch(arrays, self._layouts[0], self._size, times=full)
        yield Batch(arrays, self._layouts[1], self._last_size, last=True)

    def _taken(self, rows: np.ndarray) -> Tree:
        return tree_map(lambda x: None if x is None else take_rows(x, rows), self._batches.data)


def _fits_on(place: Place, data: Tree) -> bool:
    """Whether the arrays that are not on the device yet are small enough to be moved there."""
    size = 0
    for x in flatten(data)[0]:
        there = place.backend.owns(x) and place.backend.device_of(x) == place.device
        if x is not None and (not there or isinstance(x, np.memmap)):
            size += math.prod(x.shape) * numpy_dtype(x.dtype).itemsize
    return size <= MAX_MOVED_BYTES
