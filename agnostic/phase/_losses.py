"""The latest losses. They stay on their device until a decision needs them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from agnostic.backend._internal import Array, backend_of, describe_array, dtype_name, is_array
from agnostic.errors import DataError

KEPT = 100
_GROUP = 10
_RECENT, _USUAL = 5, 30


def checked_loss(loss: Any) -> float | Array:
    """`loss` as a float, or as a copy that holds on to no graph and to no reused buffer."""
    if isinstance(loss, Real) and not isinstance(loss, bool):
        return float(loss)
    if not is_array(loss) or tuple(loss.shape) != () or "float" not in dtype_name(loss.dtype):
        raise DataError(
            f"The loss must be one real number, or None, but it is {describe_array(loss)}. "
            "Pass its mean over the batch's rows."
        )
    if isinstance(loss, np.ndarray):
        return float(loss)
    backend = backend_of(loss)
    return backend.asarray(backend.stop_gradient(backend.wrap(loss)))


class Losses:
    """The last `KEPT` losses. One that is not finite takes a place, and is otherwise ignored."""

    def __init__(self, values: Iterable[float | None] = ()) -> None:
        self._values = deque(values, KEPT)
        self._unread: deque[float | Array] = deque(maxlen=KEPT)
        self._rising: bool | None = None

    def add(self, loss: float | Array) -> None:
        self._unread.append(loss)
        self._rising = None

    def values(self) -> list[float | None]:
        """The losses, oldest first, with `None` for each that was not finite."""
        while self._unread:
            x = self._unread.popleft()
            x = x if isinstance(x, float) else float(backend_of(x).to_host(x))
            self._values.append(x if abs(x) < 1e300 else None)
        return list(self._values)

    def recent(self) -> float | None:
        """The mean of the last ten."""
        finite = self._finite()
        return fmean(finite[-_GROUP:]) if finite else None

    def rising(self) -> bool:
        """Whether the last few are above the level of the last few dozen."""
        if self._rising is None:
            finite = [x for x in self.values()[-_USUAL:] if x is not None]
            # Measured from the latest, so that rounding cannot make equal losses rise.
            gaps = [x - finite[-1] for x in finite]
            self._rising = bool(gaps) and fmean(gaps[-_RECENT:]) > fmean(gaps)
        return self._rising

    def change(self) -> float:
        """The relative change from the first ten to the last ten; 0 until there are twenty."""
        finite = self._finite()
        if len(finite) < 2 * _GROUP:
            return 0.0
        before, after = fmean(finite[:_GROUP]), fmean(finite[-_GROUP:])
        return (after - before) / max(abs(before), math.ulp(0.0))

    def _finite(self) -> list[float]:
        return [x for x in self.values() if x is not None]
