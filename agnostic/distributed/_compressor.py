"""Compressing one rank's gradients, by a codec or by PowerSGD (Vogels et al., 2019).

    P ← orthonormal(mean(M Q))        Q ← mean(Mᵀ P)        mean(M) ≈ P Qᵀ

Both products are linear in `M`, so ranks add up their factors and never gather them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from agnostic import random
from agnostic.backend._internal import widened
from agnostic.distributed._buckets import Layout
from agnostic.distributed._codecs import CODECS, DENSE, LOW_RANK, matrix_shape
from agnostic.distributed._wire import ABSENT, NOT_FINITE, WireEntry, scaled
from agnostic.optim._internal import FLAG, SHARE, integer, one_of, optional, setting, settle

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


Tensors = Sequence[np.ndarray | None]


@dataclass(frozen=True)
class CompressionConfig:
    """How gradients are compressed.

    Args:
        method: ``"half"``, ``"int8"``, ``"sign"``, ``"topk"`` or ``"powersgd"``.
        fraction: The share of each tensor's entries that top-k sends, rounded up.
        k: How many entries of each tensor top-k sends, in place of `fraction`.
        rank: The rank of PowerSGD's factors. A tensor that they would not shrink is sent whole.
        error_feedback: Whether what was left out is added to the next gradient.
    """

    method: str = setting("topk", one_of(*CODECS))
    fraction: float = setting(0.01, SHARE)
    k: int | None = setting(None, optional(integer(1)))
    rank: int = setting(2, integer(1))
    error_feedback: bool = setting(True, FLAG)

    def __post_init__(self) -> None:
        settle(self)


class Compressor:
    """Works on NumPy arrays, one for each trained parameter."""

    def __init__(self, paths: list[str], layout: Layout) -> None:
        self._paths, self._layout, self.config = paths, layout, CompressionConfig()
        self.residuals: dict[str, np.ndarray] = {}
        """What has not been sent yet, by path."""
        self.starts: dict[str, np.ndarray] = {}
        """PowerSGD's last `Q`, by path."""

    def configure(self, config: CompressionConfig) -> None:
        if (config.method, config.rank) != (self.config.method, self.config.rank):
            self.starts = {}
        self.config = config

    def targets(self, grads: Tensors, weight: float = 1.0) -> list[np.ndarray | None]:
        """What there is to send: each gradient times `weight`, plus its residual."""
        found: list[np.ndarray | None] = []
        for path, g, (_, dtype) in zip(self._paths, grads, self._layout, strict=True):
            if g is not None:
                g = np.asarray(np.multiply(g, weight, dtype=widened(dtype), order="C"))
                if path in self.residuals:
                    g += self.residuals[path]
            found.append(g)
        return found

    def remember(self, targets: Tensors, sent: Tensors) -> None:
        """Keep what `sent` lacks of `targets`."""
        for path, target, x in zip(self._paths, targets, sent, strict=True):
            if target is not None and x is not None:
                self.residuals.pop(path, None)
                if self.config.error_feedback:
                    self.residuals[path] = np.asarray(target - x)

    def encode(self, targets: Tensors) -> list[WireEntry]:
        """An entry for each target. If one is not finite, the others do not matter."""
        peaks = [0.0 if x is None else float(np.max(np.abs(x), initial=0)) for x in targets]
        if not all(map(math.isfinite, peaks)):
            return [ABSENT if x is None else NOT_FINITE for x in targets]
        return [
            ABSENT if x is None else self._entry(at, x, math.frexp(peak)[1])
            for at, (x, peak) in enumerate(zip(targets, peaks, strict=True))
        ]

    def low_rank_mean(self, targets: Tensors, mean: Mean) -> list[np.ndarray | None]:
        """PowerSGD's form of the mean of all ranks' targets, whose `None` must coincide."""
        given = {at: x for at, x in enumerate(targets) if x is not None}
        large = {at: x for at, x in given.items() if self.start_shape(at)}
        small = {at: x for at, x in given.items() if at not in large}

        def mean_with_small(products: list[np.ndarray]) -> list[np.ndarray]:
            means = mean([*products, *small.values()])
            given.update(zip(small, means[len(products) :], strict=True))
            small.clear()
            return means[: len(products)]

        for at, pair in zip(large, self._factors(large, mean_with_small), strict=True):
            given[at] = (pair[0] @ pair[1].T).reshape(self._layout[at][0])
        return [given.get(at) for at in range(len(targets))]

    def start_shape(self, at: int) -> tuple[int, int] | None:
        """The shape of a parameter's `Q`, or `None` if it is not sent as factors."""
        shape, config = self._layout[at][0], self.config
        if config.method != "powersgd" or config.rank > LOW_RANK.most(shape):
            return None
        return matrix_shape(shape)[1], config.rank

    def _entry(self, at: int, target: np.ndarray, exponent: int) -> WireEntry:
        shape, config, count = self._layout[at][0], self.config, 0
        codec, x = (
            CODECS[config.method],
            scaled(target.reshape(-1), -exponent).astype(np.float32, copy=False),
        )
        if self.start_shape(at):
            return WireEntry.of(codec, shape, exponent, config.rank, *self._factors({at: x}, list))
        if codec is LOW_RANK or not x.size:
            codec = DENSE
        elif config.method == "topk":
            # A product such as 0.07 * 100 comes out just above the whole number.
            count = min(config.k or math.ceil(config.fraction * x.size * (1 - 1e-12)), x.size)
        return WireEntry.of(codec, shape, exponent, count, codec.encode(x, count))

    def _factors(
        self, tensors: dict[int, np.ndarray], mean: Mean
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        matrices = [x.reshape(matrix_shape(self._layout[at][0])) for at, x in tensors.items()]
        paths, starts = [self._paths[at] for at in tensors], self.starts
        for path, matrix in zip(paths, matrices, strict=True):
            if path not in starts:
                starts[path] = first_start(path, matrix.shape[1], self.config.rank)
        left, right = factors(matrices, [starts[path] for path in paths], mean)
        for path, q in zip(paths, right, strict=True):
            starts[path] = next_start(q, starts[path])
        return list(zip(left, right, strict=True))
