"""A few numbers that tell one data set from another of the same shape, on any backend.

They are sums and not a hash, so that data which another framework or machine has prepared again,
with other rounding, is still recognised. Checkpoints hold them, so the formula is permanent.
"""

import math
from collections.abc import Sequence

import numpy as np

from agnostic.backend._arrays import Array
from agnostic.backend._registry import backend_of
from agnostic.errors import DataError
from agnostic.train._source import Fingerprint, take_rows
from agnostic.tree._path import describe

_MOST_ROWS, _MOST_VALUES = 256, 2**18
_FREQUENCIES = (1, 2, 3, 4)
_LARGEST = 1e30


def summary(x: Array) -> list[float] | None:
    """The mean and deviation of evenly spaced rows of `x`, then sums that depend on their order.

    Rows that are not all finite have none, so that a run can go on once they are repaired.
    """
    values = _sample(x).real.astype(np.float64).reshape(-1)
    if not (values.size and np.isfinite(values).all()):
        return None
    values = np.clip(values, -_LARGEST, _LARGEST)
    centred = values - values.mean()
    # The squares modulo a prime give weights that follow no period of the data.
    phases = np.arange(1, values.size + 1, dtype=np.int64) ** 2 % 65_521
    sums = [np.sum(centred * np.sin(k * phases)) / math.sqrt(values.size) for k in _FREQUENCIES]
    return [float(x) for x in (values.mean(), values.std(), *sums)]


def _sample(x: Array) -> np.ndarray:
    rows, width = int(x.shape[0]), max(math.prod(x.shape[1:]), 1)
    count = min(rows, _MOST_ROWS, max(_MOST_VALUES // width, 2))
    chosen = (np.arange(count, dtype=np.int64) * (rows - 1) // max(count - 1, 1)).astype(np.int32)
    taken = take_rows(x, chosen)
    return np.asarray(backend_of(taken).to_host(taken))


def check_same_data(saved: Sequence[Fingerprint], given: Sequence[Fingerprint]) -> None:
    """Refuse to resume on other values. What only one side has a summary of passes."""
    for before, now in zip(saved, given, strict=False):
        for path in sorted(before.keys() & now.keys()):
            mean, deviation = before[path][:2]
            slack = 1e-2 * deviation + 1e-6 * abs(mean)
            if not np.allclose(before[path], now[path], rtol=0, atol=slack):
                raise DataError(
                    f"The run cannot go on with other data: the array at {describe(path)} has "
                    "other values, or its rows another order, than the run started with. Prepare "
                    "the data as before (seed any random split), or start a new run, in another "
                    "folder."
                )
