"""PowerSGD (Vogels et al., 2019): one step of power iteration for each step of training.

    P ← orthonormal(mean(M Q))        Q ← mean(Mᵀ P)        mean(M) ≈ P Qᵀ

Both products are linear in `M`, so ranks add up their factors and never gather them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from agnostic import random

Mean = Callable[[list[np.ndarray]], list[np.ndarray]]
"""Takes each array's mean over the ranks."""


def factors(
    matrices: list[np.ndarray], starts: list[np.ndarray], mean: Mean
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """`P` and `Q` for each matrix, from the `Q` that each starts with."""
    products = mean([m @ q for m, q in zip(matrices, starts, strict=True)])
    left = [_orthonormal(p) for p in products]
    return left, mean([m.T @ p for m, p in zip(matrices, left, strict=True)])


def first_start(path: str, columns: int, rank: int) -> np.ndarray:
    """The first `Q` of a parameter, with the same bits on every rank."""
    key = random.fold(random.key(0), "powersgd", path)
    return random.uniform(key, (columns, rank)) - np.float32(0.5)


def next_start(q: np.ndarray, old: np.ndarray) -> np.ndarray:
    """`q` with columns of one size. One that is zero would stay so for good, and keeps its old."""
    sizes = np.max(np.abs(q), axis=0)
    usable = (sizes > 0) & np.isfinite(sizes)
    return np.where(usable, q / np.where(usable, sizes, 1), old).astype(np.float32)


def _orthonormal(p: np.ndarray) -> np.ndarray:
    """Gram-Schmidt without BLAS, whose rounding could differ between two ranks' processors."""
    columns = np.array(p.T, np.float64, order="C")
    for at, column in enumerate(columns):
        column /= np.max(np.abs(column)) or 1.0
        for earlier in columns[:at]:
            column -= np.sum(column * earlier) * earlier
        length = np.sqrt(np.sum(column * column))
        # What is left of a column that depends on the others is rounding, and has no direction.
        column *= 1 / length if length > 1e-6 else 0.0
    return columns.T.astype(p.dtype)
