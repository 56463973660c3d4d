"""Telling one data set from another, so that a run is never resumed on other data.

A `digest` changes with any bit. A `summary` is a few sums, which still match when another framework
or machine has prepared the data with other rounding. Saved runs hold both, so they are permanent.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128

_HASHED_AT_ONCE = 2**20
_MOST_ROWS, _MOST_VALUES = 256, 2**18
_FREQUENCIES = (1, 2, 3, 4)
_LARGEST = 1e30


def digest(x: np.ndarray) -> str:
    """A hash of an array's bits."""
    return xxh3_128(np.ravel(x).view(np.uint8).data).hexdigest()


def digest_values(arrays: Iterable[tuple[np.ndarray, Any]], hasher: Any = None) -> str:
    """A hash of pairs of an array and the dtype to hash it in, so that its own does not matter."""
    hasher = hasher or xxh3_128()
    for array, dtype in arrays:
        array = np.atleast_1d(array)
        step = max(1, _HASHED_AT_ONCE // max(1, math.prod(array.shape[1:])))
        for start in range(0, len(array), step):
            hasher.update(np.ascontiguousarray(array[start : start + step], dtype).ravel().data)
    return hasher.hexdigest()


def summary(shape: Sequence[int], take: Callable[[np.ndarray], Any]) -> list[float] | None:
    """The mean and deviation of evenly spaced rows, then sums that depend on their order.

    `take` fetches rows of an array of that `shape` to the host. Rows that are not all finite have
    no summary, so that a run can go on once they are repaired.
    """
    rows, width = int(shape[0]), max(math.prod(shape[1:]), 1)
    count = min(rows, _MOST_ROWS, max(_MOST_VALUES // width, 2))
    chosen = (np.arange(count, dtype=np.int64) * (rows - 1) // max(count - 1, 1)).astype(np.int32)
    values = np.asarray(take(chosen)).real.astype(np.float64).reshape(-1)
    if not (values.size and np.isfinite(values).all()):
        return None
    values = np.clip(values, -_LARGEST, _LARGEST)
    centred = values - values.mean()
    # The squares modulo a prime give weights that follow no period of the data.
    phases = np.arange(1, values.size + 1, dtype=np.int64) ** 2 % 65_521
    sums = [np.sum(centred * np.sin(k * phases)) / math.sqrt(values.size) for k in _FREQUENCIES]
    return [float(x) for x in (values.mean(), values.std(), *sums)]


def summaries_match(saved: Sequence[float], given: Sequence[float]) -> bool:
    """Whether two summaries differ by no more than rounding of the data explains."""
    mean, deviation = saved[:2]
    return np.allclose(saved, given, rtol=0, atol=1e-2 * deviation + 1e-6 * abs(mean))
