"""A level's rows as batches of one shape, and the largest such batch that fits a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from agnostic import random
from agnostic.train._internal import Batch, DataPass, Place, Share, Source
from agnostic.vae._levels import Level
from agnostic.vae._rows import Gather, Rows

RESIDENT_SHARE = 0.5
"""Data stays on a device while it takes at most this share of the free memory."""


class Feed:
    """Gathers the same rows from each matrix of a level."""

    def __init__(self, level: Level, gathers: Sequence[Gather] | None = None) -> None:
        self.level = level
        self._gathers = gathers or [matrix.take for matrix in level.matrices]

    def gather(self, index: np.ndarray, size: int) -> dict[str, Any]:
        """A batch of `size` rows, in which `mask` is 1 for those of `index`.

        The rest repeat them, since a row of zeros might give NaN in a user's encoder.
        """
        mask = (np.arange(size) < len(index)).astype(np.float32)
        index = index if len(index) == size else np.resize(index, size)
        grade = max(matrix.grade(index) for matrix in self.level.matrices)
        return {"matrices": [gather(index, grade) for gather in self._gathers], "mask": mask}

    def in_order(self, place: Place, size: int) -> Iterator[tuple[dict[str, Any], int]]:
        """Each batch on the device, and how many rows it has."""
        for start in range(0, self.level.rows, size):
            index = np.arange(start, min(start + size, self.level.rows), dtype=np.int32)
            yield place.put(self.gather(index, size), "a batch"), len(index)


def feeds_on(place: Place, levels: Sequence[Level]) -> list[Feed]:
    """A feed for each level, with as many matrices on the device as fit there."""
    on_host = place.device.startswith("cpu")
    room = 0 if on_host else RESIDENT_SHARE * (place.backend.memory_info(place.device).free or 0)
    gathers: dict[Rows, Gather] = {}
    for matrix in dict.fromkeys(matrix for level in levels for matrix in level.matrices):
        fits = 0 < matrix.nbytes <= room
        gathers[matrix] = matrix.resident(place) if fits else matrix.take
        room -= matrix.nbytes if fits else 0
    return [Feed(level, [gathers[matrix] for matrix in level.matrices]) for level in levels]


class Sampler(Source):
    """Batches of a shuffle of the rows, or of a bootstrap sample."""

    length: int
    _rank, _ranks = 0, 1

    def __init__(self, feed: Feed, size: int, bootstrap: bool, identity: dict[str, Any]) -> None:
        rows = feed.level.rows
        self._feed, self._bootstrap, self._identity = feed, bootstrap, identity
        self._size = size if bootstrap else min(size, rows)
        self.length = -(-rows // self._size)

    def settings(self) -> dict[str, Any]:
        return self._identity

    def shared(self, rank: int, ranks: int) -> Source:
        own = copy(self)
        own._rank, own._ranks = rank, ranks
        return own

    def batches(self, visit: DataPass) -> Iterator[Batch]:
        rows, size = self._feed.level.rows, self._size
        if self._bootstrap:
            order = (random.uniform(visit.key, self.length * size, "float64") * rows).astype(
                np.int32
            )
        else:
            order = random.permutation(visit.key, rows)
        length = -(-size // self._ranks)
        for number in range(visit.start, self.length):
            index = order[number * size : (number + 1) * size]
            own = index[self._rank * length :][:length]
            # A rank without rows repeats one, with no weight.
            tree = self._feed.gather(own if len(own) else index[:1], length)
            batch = visit.place.batch(tree, len(index), number == self.length - 1)
            sample = partial(self._sample, index)
            yield batch._replace(share=Share(self._rank * length, length, len(own), size, sample))

    def _sample(self, index: np.ndarray, positions: np.ndarray) -> dict[str, Any]:
        return self._feed.gather(index[positions], len(positions))


FIRST_SIZE = 16

Forward = Callable[[int], Any]
"""Runs one forward pass on so many rows, and returns what it made."""


def fitting_size(
    place: Place, forwards: Sequence[Forward], configured: int, fraction: float | None
) -> int:
    """The batch size, at most `configured`, at which every level's forward pass fits."""
    if fraction is None or place.device.startswith("cpu"):
        return configured
    free = place.backend.memory_info(place.device).free
    if free is None:
        return configured
    # The other half is for the backward pass.
    return min(_grown(place, forward, configured, fraction * free / 2) for forward in forwards)


def _grown(place: Place, forward: Forward, configured: int, budget: float) -> int:
    size = min(FIRST_SIZE, configured)
    # The first pass pays for things that happen once, so its cost predicts nothing.
    forward(size)
    cost = 0
    while size < configured:
        larger = min(2 * size, configured)
        if cost * larger / size > budget:
            break
        try:
            cost = _cost(place, forward, larger)
        except Exception:  # each framework has an error of its own for running out of memory
            break
        if cost > budget:
            break
        size = larger
    return size


def _cost(place: Place, forward: Forward, size: int) -> int:
    """The bytes that one pass takes, by the largest of the signs that the device gives."""
    before = place.backend.memory_info(place.device)
    result = forward(size)
    after = place.backend.memory_info(place.device)
    del result
    pairs = [(before.free, after.free), (after.used, before.used)]
    if after.peak != before.peak:
        pairs.append((after.peak, before.used))
    return max([0, *[a - b for a, b in pairs if a is not None and b is not None]])
