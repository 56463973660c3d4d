"""Any iterable of batches as a source: a list, a `DataLoader`, a `tf.data.Dataset`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from agnostic.backend._arrays import describe_array, is_array
from agnostic.errors import DataError
from agnostic.train._batches import ArraySource, Batches
from agnostic.train._source import Batch, Pass, Place, Source
from agnostic.tree._path import describe
from agnostic.tree._structure import Tree, flatten

_END = object()


def source_of(data: Any, place: Place, *, training: bool, passes: int, compile: bool) -> Source:
    """What the user gave as data, ready for `passes` passes."""
    if isinstance(data, Batches):
        return ArraySource(data, place, training=training)
    arrays = isinstance(data, tuple) and data and all(map(is_array, data))
    usable = isinstance(data, Iterable) or hasattr(data, "__getitem__") or callable(data)
    if arrays or is_array(data) or isinstance(data, (str, bytes, Mapping)) or not usable:
        raise DataError(
            f"Expected batches, but got {describe_array(data)}. Wrap arrays in "
            "ag.train.Batches(data, batch_size=...), or pass a list or another iterable of batches."
        )
    if isinstance(data, Iterator) and passes > 1:
        raise DataError(
            f"This {type(data).__name__} can be gone through only once, but {passes} epochs need "
            "it. Pass a list, or a function that takes the epoch's number and returns its batches."
        )
    return IterableSource(data, compile)


class IterableSource(Source):
    """Resumes by starting the pass again and dropping the batches that were used."""

    def __init__(self, data: Any, compile: bool) -> None:
        self._data, self._compile = data, compile
        try:
            self.length = len(data)
        except TypeError:  # it has no length, or does not know it
            self.length = None
        if self.length == 0:
            raise DataError("The data has no batches. Check its source, and any filter on it.")

    def settings(self) -> dict[str, Any]:
        size = getattr(self._data, "batch_size", None)
        return {"batches": self.length, "batch_size": size if isinstance(size, int) else None}

    def batches(self, visit: Pass) -> Iterator[Batch]:
        stream = self._stream(visit.epoch)
        dropped = [_rows(x) for x in islice(stream, visit.start)]
        if (len(dropped), sum(dropped)) != (visit.start, visit.rows):
            raise DataError(
                f"The run stopped after {visit.start} batches of epoch {visit.epoch + 1}, which "
                f"held {visit.rows} rows, but this data starts with {len(dropped)} batches that "
                f"hold {sum(dropped)}. Resume with the same data and batch size."
            )
        # One batch ahead, to know which is the last.
        batch = next(stream, _END)
        while batch is not _END:
            following = next(stream, _END)
            yield visit.place.batch(self._plain(batch, visit), _rows(batch), following is _END)
            batch = following

    def _stream(self, epoch: int) -> Iterator[Any]:
        data = self._data
        if callable(data) and not isinstance(data, Iterable):
            data = data(epoch)
            if not isinstance(data, Iterable):
                raise DataError(
                    "A function given as data must return the batches of the epoch whose number "
                    f"it is given, but it returned {describe_array(data)}."
                )
        for part in (data, getattr(data, "sampler", None)):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)
        return iter(data)

    def _plain(self, batch: Tree, visit: Pass) -> Tree:
        """`batch` with its numbers as arrays, so that a new value needs no new trace."""
        leaves, structure = flatten(batch)
        for position, x in enumerate(leaves):
            if isinstance(x, (int, float)):
                leaves[position] = visit.place.backend.asarray(x)
            elif self._compile and x is not None and not is_array(x):
                path = describe(structure.paths()[position])
                raise DataError(
                    f"A batch must hold numeric arrays, but {path} is {describe_array(x)}. "
                    "Encode it or leave it out, or pass compile=False."
                )
        return structure.unflatten(leaves)


def _rows(batch: Tree) -> int:
    """The length of the first array in `batch` that has one."""
    for x in flatten(batch)[0]:
        if (is_array(x) or isinstance(x, np.ndarray)) and len(x.shape) > 0:
            if x.shape[0] == 0:
                raise DataError("A batch has no rows. Leave empty batches out of the data.")
            return int(x.shape[0])
    raise DataError(
        "A batch must hold an array with one row for each example, but it is "
        f"{describe_array(batch)}. Stack single examples, and use ag.train.Batches."
    )
