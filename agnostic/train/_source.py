"""What the loop asks of data: a `Source` of batches, each a list of arrays with a `TreeLayout`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from agnostic._internal import summaries_match, summary
from agnostic.backend import Backend
from agnostic.backend._internal import (
    Array,
    backend_of,
    is_array,
    is_sharded,
    numpy_dtype,
    placed_like,
    slices_of,
)
from agnostic.errors import BackendError, DataError
from agnostic.train._compiling import TreeLayout
from agnostic.tree import flatten, to_paths
from agnostic.tree._internal import Tree, describe

Fingerprint = dict[str, list[float]]
"""A few numbers for each array of a source, by path, that other values would not share."""


def take_rows(x: Array, rows: np.ndarray) -> Array:
    """Those rows of an array of any framework, where the array is."""
    if isinstance(x, np.ndarray):
        return np.asarray(x[rows])
    owner = backend_of(x)
    indices = owner.wrap(owner.asarray(rows, device=owner.device_of(x)))
    if owner.compiles_to_kernels:  # under a mesh, a compiler refuses an array tied to one device
        indices = owner.wrap(owner._portable(indices))
    return owner.xp.take(owner.wrap(x), indices, axis=0)


def _rows_of_shards(x: Array, rows: np.ndarray) -> np.ndarray:
    """Those rows of a sharded array, all of whose blocks this process holds."""
    owner = backend_of(x)
    taken = np.empty((len(rows), *x.shape[1:]), numpy_dtype(x.dtype))
    for ((start, stop), *others), data, replica in owner._shards(x):
        if replica == 0 and (held := (start <= rows) & (rows < stop)).any():
            at: Any = held, *slices_of(tuple(others))
            taken[at] = owner.to_host(data)[rows[held] - start]
    return taken


def summarize(x: Array) -> list[float] | None:
    """The entry of a `Fingerprint` for one array."""
    if is_sharded(x):
        spans = backend_of(x)._communicator(x) is not None
        return None if spans else summary(x.shape, partial(_rows_of_shards, x))

    def take(rows: np.ndarray) -> np.ndarray:
        taken = take_rows(x, rows)
        return backend_of(taken).to_host(taken)

    return summary(x.shape, take)


def check_same_data(saved: Sequence[Fingerprint], given: Sequence[Fingerprint]) -> None:
    """Refuse to resume on other values. What only one side has a summary of passes."""
    for before, now in zip(saved, given, strict=False):
        for path in sorted(before.keys() & now.keys()):
            if not summaries_match(before[path], now[path]):
                raise DataError(
                    f"The run cannot resume with other data: the array at {describe(path)} has "
                    "other values, or its rows another order, than the run started with. Prepare "
                    "the data as before (seed any random split), or start a new run, in another "
                    "folder."
                )


class Share(NamedTuple):
    """One rank's part of a batch."""

    start: int
    """The position of its first row in the whole batch."""
    length: int
    """How many rows its arrays have, padding included."""
    rows: int
    """How many of them count."""
    total: int = 0
    """How many rows the arrays of the whole batch would have, padding included."""
    sample: Callable[[np.ndarray], Tree] | None = None
    """Makes a batch of the rows at some positions of the whole batch, if the source cut it."""


class Batch(NamedTuple):
    """One batch, on the device."""

    arrays: list[Array]
    layout: TreeLayout
    rows: int
    """The weight of this batch in metrics and in accumulated gradients."""
    last: bool = False
    """Whether it ends its pass, and with that a group of accumulated gradients."""
    times: int = 1
    """How many batches in a row this stands for."""
    share: Share | None = None
    """Set if `arrays` hold one rank's part alone. `rows` still counts those of all ranks."""
    doubt: Callable[[Sequence[str]], None] | None = None
    """Set if `rows` may be wrong. Call it with the names of the step's metrics, and it may warn."""
    stated: bool = True
    """Whether the user has said that the first axis of each array holds the rows."""
    bookmark: Tree = None
    """Where this process's loader stands after this batch, for `DataPass.bookmark`."""


class Place(NamedTuple):
    """Where training runs."""

    backend: Backend
    device: str

    def put(self, tree: Tree, what: str, *, copy: bool = False, like: Tree = None) -> Tree:
        """`tree` with its arrays, from whichever framework, here and wrapped.

        If `like` has a sharded array at the path of one, it is sharded as that is.
        """
        backend, (leaves, structure) = self.backend, flatten(tree)
        models = [] if like is None else [*map(to_paths(like).get, structure.paths())]
        for position, x in enumerate(leaves):
            if is_array(x):
                try:
                    if models and is_sharded(models[position]):
                        moved = placed_like(x, models[position], copy=copy)
                    else:
                        moved = self._moved(x, copy=copy)
                except BackendError as error:
                    path = describe(structure.paths()[position])
                    raise BackendError(f"Cannot convert {path} of {what}. {error}") from error
                leaves[position] = backend.wrap(moved)
        return structure.unflatten(leaves)

    def _moved(self, x: Array, *, copy: bool) -> Array:
        return self.backend.asarray(x, device=self.device, copy=copy)

    def batch(self, tree: Tree, rows: int, last: bool = False, *, copy: bool = False) -> Batch:
        """A batch from a tree. Its shapes, and its leaves that are not arrays, select a trace."""
        layout, arrays = TreeLayout.of(self.backend, self.put(tree, "a batch", copy=copy))
        return Batch(arrays, layout, rows, last)

    def pinned(self, results: list[Any], models: Sequence[Array]) -> list[Any]:
        """For a compiled step to return: `results`, each placed as its argument in `models` is."""
        return results


class ShardedPlace(Place):
    """That of a sharded model, where a sharded array stays as it is."""

    def _moved(self, x: Array, *, copy: bool) -> Array:
        stays = self.backend.owns(x) and is_sharded(x)
        return self.backend.asarray(x, device=None if stays else self.device, copy=copy)


class DataPass(NamedTuple):
    """One visit to a source."""

    place: Place
    key: Array
    """A NumPy key of this visit's own, for choosing rows."""
    epoch: int
    start: int = 0
    """How many batches were used before the run was stopped."""
    rows: int = 0
    """How many rows those held."""
    bookmark: Tree = None
    """That of the last batch which this process used. It takes the place of `start` and `rows`."""


class Source(ABC):
    """Data that can be gone through again and again, from any batch on."""

    length: int | None = None
    """Batches in one pass, if that is known."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Plain values, such as the batch size, that a resumed run must share."""

    @abstractmethod
    def batches(self, visit: DataPass) -> Iterator[Batch]:
        """The batches of one pass, from `visit.start` on."""

    def fingerprint(self) -> Fingerprint:
        """What a resumed run's data must match. Empty if the data cannot be looked at ahead."""
        return {}

    def shared(self, rank: int, ranks: int) -> Source:
        """This source for one of several ranks. `Ranks` cuts batches that have no `share`."""
        return self

    def is_split(self) -> bool:
        """Whether this is known to be one rank's part of the data."""
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of a pass that was kept open for a later call."""

    def prepare(self, key: Array) -> None:  # noqa: B027
        """Use the wait for the device to get ready for the next pass, which will have this key."""
