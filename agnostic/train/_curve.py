"""A loss curve of any length in bounded memory, drawn with text."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from agnostic.train._renderers import number

_MOST_POINTS = 1024
_BRAILLE = 0x2800
_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
"""The bit of each of a Braille character's four rows and two columns."""
_LABEL = 11


class Curve:
    """Keeps means of equally many steps, and merges neighbours when there are too many."""

    def __init__(self) -> None:
        self._points: list[float] = []
        self._per_point, self._sum, self._count = 1, 0.0, 0

    def __bool__(self) -> bool:
        return bool(self._points)

    def extend(self, losses: Sequence[float]) -> None:
        for loss in losses:
            self.add_mean(loss, 1)

    def add_mean(self, loss: float, steps: int) -> None:
        """Add `steps` steps that had this loss on average."""
        while steps > 0 and math.isfinite(loss):
            taken = min(steps, self._per_point - self._count)
            self._sum, self._count, steps = (
                self._sum + loss * taken,
                self._count + taken,
                steps - taken,
            )
            if self._count == self._per_point:
                self._points.append(self._sum / self._count)
                self._sum, self._count = 0.0, 0
            if len(self._points) == _MOST_POINTS:
                self._points = np.reshape(self._points, (-1, 2)).mean(axis=1).tolist()
                self._per_point *= 2

    def drawn(self, width: int, rows: int, *, plain: bool) -> list[tuple[str, str]]:
        """The label and dots of each of `rows` lines and a caption; nothing if there is no room."""
        columns = width - _LABEL - 2
        if len(self._points) < 2 or rows < 3 or columns < 8:
            return []
        values = _resampled(np.array(self._points), 2 * columns)
        low, high = float(values.min()), float(values.max())
        logarithmic = low > 0 and high > 20 * low
        scaled = np.log(values) if logarithmic else values
        span = np.ptp(scaled)
        depths = (scaled.max() - scaled) / span if span else np.full(len(scaled), 0.5)
        cells = _cells(np.rint(depths * (4 * rows - 1)).astype(int), rows)
        labels = {0: number(high), rows - 1: number(low)}
        axis = "|" if plain else "│"
        lines = [
            (
                f"{labels.get(row, ''):>{_LABEL}} {axis}",
                "".join(("*" if plain else chr(_BRAILLE + x)) if x else " " for x in line).rstrip(),
            )
            for row, line in enumerate(cells.tolist())
        ]
        steps = len(self._points) * self._per_point + self._count
        caption = f"loss over {steps:,} steps{', log scale' if logarithmic else ''}"
        return [*lines, (" " * (_LABEL + 2) + caption, "")]


def _resampled(points: np.ndarray, count: int) -> np.ndarray:
    if len(points) < count:
        return np.interp(np.linspace(0, len(points) - 1, count), np.arange(len(points)), points)
    edges = np.arange(count + 1) * len(points) // count
    return np.add.reduceat(points, edges[:-1]) / np.diff(edges)


def _cells(depths: np.ndarray, rows: int) -> np.ndarray:
    """The dots of each character, for a line that joins `depths`, counted in dots from the top."""
    before = np.concatenate([depths[:1], depths[:-1]])
    before += np.sign(depths - before)
    level = np.arange(4 * rows)[:, None]
    dots = (np.minimum(before, depths) <= level) & (level <= np.maximum(before, depths))
    return np.einsum("rycx,yx->rc", dots.reshape(rows, 4, -1, 2).astype(int), _DOTS)
