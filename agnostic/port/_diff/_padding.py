"""Which positions of a batch of sequences may be padding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from agnostic.port._diff._evidence import Evidence
from agnostic.port._diff._numbers import gap
from agnostic.port._diff._pairs import Signal

_PAD_TOKENS = 2


def paddings(seen: Evidence, like: np.ndarray) -> dict[str, np.ndarray]:
    """Each way to read padding from either batch: in words, and as the positions that it keeps.

    `like` has the axes batch, time and features.
    """
    found: dict[bytes, tuple[str, np.ndarray]] = {}
    arrays = [
        (f"{side}'s batch[{i}]", x.reshape(like.shape[:2]))
        for side, step in (("A", seen.a), ("B", seen.b))
        for i, x in enumerate(step.batch)
        if like.ndim > 2
        and (len(x), x.shape[-1]) == like.shape[:2]
        and x.size == len(x) * x.shape[-1]
    ]
    for name, x in sorted(arrays, key=lambda named: not _is_mask(named[1])):
        for value in _pad_values(x):
            if (kept := x != value).any(1).all() and not kept.all():
                found.setdefault(kept.tobytes(), (f"where {name} is {value:g}", kept))
    return dict(found.values())


def _is_mask(x: np.ndarray) -> bool:
    return bool(np.isin(x, (0, 1)).all())


def _pad_values(x: np.ndarray) -> Iterator[float]:
    """A mask's 0, unless it would hide a whole row, or the commonest tokens that end a row."""
    if _is_mask(x):
        yield 0 if x.any(1).all() else 1
    elif x.dtype.kind in "iu":
        ends = np.unique(x[:, [0, -1]]).tolist()
        yield from sorted(ends, key=lambda token: -np.count_nonzero(x == token))[:_PAD_TOKENS]


def differs_where_kept(signal: Signal, kept: np.ndarray, limit: float) -> bool | None:
    """Whether a signal differs outside the padding, or None if it has not those positions."""
    if signal.a.shape[:2] != kept.shape:
        return None
    return not gap(signal.a[kept], signal.b[kept]) <= limit


def only_in_padding(signal: Signal, seen: Evidence) -> tuple[str, np.ndarray] | None:
    """The padding to which the difference of a signal is confined, if there is one."""
    options = paddings(seen, signal.a).items()
    return next((x for x in options if not differs_where_kept(signal, x[1], seen.limit)), None)
