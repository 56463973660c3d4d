"""Any iterable or loader as a source of batches."""

from __future__ import annotations

import inspect
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from agnostic.backend._internal import describe_array, is_array
from agnostic.errors import DataError
from agnostic.train._batches import ArraySource, Batches
from agnostic.train._bookmarks import Bookmark, OpenLoader, batch_digest, is_stateful
from agnostic.train._epochs import out_of_reach, set_epoch
from agnostic.train._metrics import WEIGHT
from agnostic.train._rank_data import samplers_in
from agnostic.train._source import Batch, DataPass, Place, Source
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import Tree, describe

_END = object()
_READ_AHEAD = 3
"""The most batches that can have been handed out, and not used, when a run stops."""


def source_of(data: Any, place: Place, *, training: bool, passes: float, compile: bool) -> Source:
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
        need = f"{passes} epochs" if isinstance(passes, int) else "several validations"
        raise DataError(
            f"This {type(data).__name__} can be gone through only once, but {need} need "
            "it. Pass a list, or a function that takes the epoch's number and returns its batches."
        )
    return IterableSource(data, compile, training=training)


def is_reentrant(data: Any) -> bool:
    """Whether `data` can start one pass in the middle of another."""
    return not (is_stateful(data) or getattr(data, "persistent_workers", False))


class IterableSource(Source):
    """Resumes from the loader's state, or else by drawing the used batches again."""

    def __init__(self, data: Any, compile: bool, *, training: bool) -> None:
        self._data, self._compile, self._training = data, compile, training
        self._begun, self._fresh = False, True
        self._recent: deque[Batch] = deque(maxlen=_READ_AHEAD)
        self._reading: Any = None
        self._was_used: Callable[[], bool] = bool
        """Whether others have drawn from the loader since `_reading` did."""
        self.on_loader: Callable[[Any], None] = lambda loader: None
        """Is shown the loader of each pass, before that starts."""
        self._warned: set[str] = set()
        try:
            self.length = len(data)
        except TypeError:  # it has no length, or does not know it
            self.length = None
        self.stays_open = self._once = training and isinstance(data, Iterator)
        """Whether a later call goes on with the open pass, and the batches that it read ahead."""

    def stay_open(self) -> None:
        """If that is worth it, and no other pass could disturb this one unnoticed."""
        data = self._data
        safe = is_reentrant(data) or is_stateful(data)
        self.stays_open |= safe and not isinstance(data, (list, tuple))

    def is_split(self) -> bool:
        return bool(samplers_in(self._data))

    def settings(self) -> dict[str, Any]:
        return {"batches": self.length, "batch_size": _batch_size(self._data)}

    def batches(self, visit: DataPass) -> Iterator[Batch]:
        mark, first, self._fresh = visit.bookmark, self._fresh, False
        if mark is None or mark.epoch != visit.epoch:
            # A loader that lasts from epoch to epoch may carry its random state along.
            ended = mark.state if mark and first and isinstance(self._data, Iterable) else None
            mark = Bookmark(visit.epoch, *((0, 0) if mark else (visit.start, visit.rows)))
            yield from self._pass(visit, mark, ended)
        elif mark.last:
            self._fresh = first
        else:
            yield from self._pass(visit, mark, None)

    def _pass(self, visit: DataPass, mark: Bookmark, ended: Tree) -> Iterator[Batch]:
        if not self.stays_open:
            yield from self._read(visit, mark, ended)
            return
        unused = [x for x in self._recent if x.bookmark[:2] > mark[:2]]
        latest = self._recent[-1].bookmark if self._recent else None
        paused = latest is not None and latest[:2] == (mark.epoch, mark.batches + len(unused))
        if self._once and latest and not paused and mark.state is None and latest[:2] > mark[:2]:
            raise DataError(
                f"This {type(self._data).__name__} has gone past batch {mark.batches}, where the "
                "run goes on. Make it anew."
            )
        ended_early = paused and inspect.getgeneratorstate(self._reading) == inspect.GEN_CLOSED
        paused = paused and (self._once or not (ended_early or self._was_used()))
        if paused:
            yield from unused
        else:
            self._recent.clear()
        if not paused or ended_early:
            start = latest if paused and latest else mark
            self._reading = self._read(visit, start, ended, replay=not paused)
        for batch in self._reading:
            self._recent.append(batch)
            yield batch

    def close(self) -> None:
        if self._recent and not self._once:  # an iterator could not be opened again
            self._recent.clear()
            self._reading.close()
            self._was_used = bool

    def _read(
        self, visit: DataPass, mark: Bookmark, ended: Tree, *, replay: bool = True
    ) -> Generator[Batch]:
        """The batches after `mark`. `ended` is the loader's state after the epoch before."""
        loader = self._loader(visit.epoch)
        if not self._begun:  # so does Keras, at the start of `fit` and of every evaluation
            _call(loader, "on_epoch_end")
            self._begun = self._training
        _call(loader, "on_epoch_begin")
        ended = ended if is_stateful(loader) and not isinstance(loader, Iterator) else None
        self.on_loader(loader)
        opened = OpenLoader(loader, mark.state if ended is None else ended)
        stream, size = opened.stream, _batch_size(loader)
        if mark.state is None and replay:
            _drop(stream, mark)
        # One batch ahead, to know which is the last. A loader may write it over the one before.
        given, copy = next(stream, _END), not isinstance(loader, (list, tuple))
        if given is _END and ended is not None:  # some loaders start anew by themselves
            yield from self._read(visit, mark, None)
            return
        if self._training and (fault := opened.check()):
            self._warn(
                "state",
                f"The loader's state cannot be saved ({fault}), so a resumed run will draw the "
                "used batches again and drop them. Keep the state in dicts, lists and tuples of "
                "numbers, text, bytes and arrays.",
            )
        if mark.following is not None and batch_digest(mark.following) != batch_digest(given):
            self._warn(
                "restored",
                "With its state restored, the loader gives other batches than it was about to, so "
                "the run differs from an unbroken one, and may miss or repeat rows. Its state "
                "lacks something, such as a shuffle buffer or the seed of a transform.",
            )
        epoch, count, rows = mark[:3]
        state_now = opened.state if self._training else lambda: None
        ahead = state_now()
        while given is not _END:
            batch = visit.place.batch(self._plain(given, visit), _rows(given), copy=copy)
            reason = None if "rows" in self._warned else _disagreement(given)
            count, rows = count + 1, rows + batch.rows
            given = next(stream, _END)
            last = given is _END
            state, ahead = ahead, None if last else state_now()
            if self.stays_open:
                self._was_used = partial(opened.has_left, ahead)
            if size is not None and size != batch.rows and not last:
                reason = reason or _time_major(batch, size)
            doubt = None if reason is None else partial(self._warn_of_rows, reason)
            mark = Bookmark(epoch, count, rows, last, state, None if last or not state else given)
            yield batch._replace(last=last, doubt=doubt, stated=False, bookmark=mark)
        _call(loader, "on_epoch_end")

    def _loader(self, epoch: int) -> Any:
        data = self._data
        if callable(data) and not isinstance(data, Iterable):
            data = data(epoch)
            if not isinstance(data, Iterable):
                raise DataError(
                    "A function given as data must return the batches of the epoch whose number "
                    f"it is given, but it returned {describe_array(data)}."
                )
        if type(data) in (list, tuple):
            return data
        set_epoch(data, epoch, made_by=self._data)
        if missed := out_of_reach(data):
            self._warn(
                "workers",
                f"The loader's persistent workers keep their own {type(missed[0]).__name__}, which "
                "set_epoch does not reach, so they stay at their first epoch. Pass "
                "persistent_workers=False, or keep the epoch in shared memory.",
            )
        return data

    def _warn_of_rows(self, reason: str, names: Sequence[str]) -> None:
        if not names or names[-1] != WEIGHT:  # the metrics after the weight go by rows
            self._warn(
                "rows",
                f"{reason} Batches are weighted by the length of their first array, which may not "
                "be what the loss is a mean over. State that as ag.train.Aux(weight=...), or put "
                "the examples on the first axis of every array.",
            )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def _plain(self, batch: Tree, visit: DataPass) -> Tree:
        """`batch` with its numbers as arrays, so that a new value needs no new trace."""
        leaves, structure = flatten(batch)
        for position, x in enumerate(leaves):
            if isinstance(x, (int, float)):
                leaves[position] = visit.place.backend.asarray(x, None, visit.place.device)
            elif self._compile and x is not None and not is_array(x):
                path = describe(structure.paths()[position])
                raise DataError(
                    f"A batch must hold numeric arrays, but {path} is {describe_array(x)}. "
                    "Encode it or leave it out, or pass compile=False."
                )
        try:
            return structure.unflatten(leaves)
        except DataError:  # a mapping whose class cannot be made from a dict
            return _with_dicts(structure).unflatten(leaves)


def _drop(stream: Iterator[Any], mark: Bookmark) -> None:
    """Draw the batches up to `mark`."""
    batches = rows = 0
    for batch in islice(stream, mark.batches):
        batches, rows = batches + 1, rows + _rows(batch)
    if (batches, rows) != (mark.batches, mark.rows):
        raise DataError(
            f"The run stopped after {mark.batches} batches of epoch {mark.epoch + 1}, which held "
            f"{mark.rows} rows, but this data starts with {batches} batches that hold {rows}. "
            "Resume with the same data and batch size."
        )


def _call(loader: Any, name: str) -> None:
    """Keras's `PyDataset` has such methods."""
    if callable(method := getattr(loader, name, None)):
        method()


def _batch_size(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else None


def _with_dicts(structure: Structure) -> Structure:
    kind, keys, children = structure
    kind = dict if kind is not None and issubclass(kind, Mapping) else kind
    return Structure(kind, keys, tuple(map(_with_dicts, children)))


def _has_rows(x: Any) -> bool:
    return (is_array(x) or isinstance(x, np.ndarray)) and len(x.shape) > 0


def _rows(batch: Tree) -> int:
    """The length of the first array in `batch` that has one."""
    for x in filter(_has_rows, flatten(batch)[0]):
        if x.shape[0] == 0:
            raise DataError("A batch has no rows. Leave empty batches out of the data.")
        return int(x.shape[0])
    raise DataError(
        "A batch must hold an array with one row for each example, but it is "
        f"{describe_array(batch)}. Stack single examples, and use ag.train.Batches."
    )


def _disagreement(batch: Tree) -> str | None:
    leaves, structure = flatten(batch)
    (first, shape), *others = [(at, x.shape) for at, x in enumerate(leaves) if _has_rows(x)]
    for at, other in others:
        if other[0] != shape[0]:
            paths = structure.paths()
            return (
                f"The arrays of a batch disagree about its rows: {describe(paths[first])} has "
                f"{shape[0]} and {describe(paths[at])} has {other[0]}."
            )
    return None


def _time_major(batch: Batch, size: int) -> str | None:
    """What speaks against the rows of a full batch, if its loader's `batch_size` is another."""
    if any(tuple(x.shape[1:2]) != (size,) for x in batch.arrays if len(x.shape)):
        return None
    return (
        f"The loader's batch_size is {size}, which is the second axis of a batch's arrays, but "
        f"their first axis gives {batch.rows} rows."
    )
