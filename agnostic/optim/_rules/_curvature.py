"""The limited-memory estimate of the inverse Hessian (Nocedal, 1980), and its slots."""

from __future__ import annotations

import math
from typing import NamedTuple

from agnostic.backend._internal import Array, Leaf, Namespace, Slots, describe_array
from agnostic.optim._rules._objective import Objective, Point, dot
from agnostic.optim._state import slot_error
from agnostic.tree._internal import describe

SLOTS = ("s", "y", "previous_p", "previous_g")
"""The latest moves and changes of the gradient, oldest first and then zeros; the latest point."""


class CurvaturePair(NamedTuple):
    """A move, the change of the gradient along it, and their product."""

    s: Array
    y: Array
    sy: float


def empty_slots(xp: Namespace, p: Array, size: int) -> Slots:
    """The slots of one parameter before anything is known."""
    rows = (size, *p.shape)
    return {
        name: xp.zeros_like(xp.broadcast_to(p, rows) if name in ("s", "y") else p) for name in SLOTS
    }


class Curvature:
    """The pairs in the state of an objective's leaves. A pair needs `sy` above `least`."""

    def __init__(self, objective: Objective, shared: Slots, size: int, least: float) -> None:
        self._objective, self._least, self.size = objective, least, size
        for leaf in objective.active:
            _check(leaf, size)

        def joined(name: str, *rows: int) -> Array:
            return objective.join([leaf.state[name] for leaf in objective.active], rows)

        self._previous = joined("previous_p"), joined("previous_g")
        self._observed = bool(shared["observed"] > 0)
        self.pairs: list[CurvaturePair] = []
        if count := min(int(shared["pairs"]), size):
            s, y = joined("s", size), joined("y", size)
            for row in range(count):
                self._add(s[row, :], y[row, :])

    def _add(self, s: Array, y: Array) -> None:
        # Only pairs along which the loss curves upwards keep the estimate positive definite.
        if self._least < (sy := dot(s, y)) < math.inf and 0 < dot(y, y) < math.inf:
            self.pairs.append(CurvaturePair(s, y, sy))

    def observe(self, point: Point) -> None:
        """Learn from the way in which the gradient has changed since the last point."""
        if self._observed and self.size:
            self._add(point.x - self._previous[0], point.g - self._previous[1])
            del self.pairs[: -self.size]
        self._previous, self._observed = (point.x, point.g), True

    def scale(self) -> float:
        """The multiple of the identity that the pairs correct."""
        return self.pairs[-1].sy / dot(self.pairs[-1].y, self.pairs[-1].y) if self.pairs else 1.0

    def inverse_times(self, v: Array) -> Array:
        """The estimate times `v`, by the two-loop recursion."""
        shares = []
        for s, y, sy in reversed(self.pairs):
            shares.append(dot(s, v) / sy)
            v = v - shares[-1] * y
        v = self.scale() * v
        for (s, y, sy), share in zip(self.pairs, reversed(shares), strict=True):
            v = v + (share - dot(y, v) / sy) * s
        return v

    def slots(self) -> list[Slots]:
        """The slots of each active leaf."""
        xp, (x, g) = self._objective.xp, self._previous
        pairs, blank = self.pairs[max(len(self.pairs) - self.size, 0) :], xp.zeros_like(x)

        def stacked(rows: list[Array]) -> Array:
            # One row too many, because nothing cannot be stacked.
            return xp.stack(rows + [blank] * (self.size + 1 - len(rows)))[: self.size, :]

        vectors = stacked([pair.s for pair in pairs]), stacked([pair.y for pair in pairs]), x, g
        columns = [self._objective.split(vector) for vector in vectors]
        return [dict(zip(SLOTS, row, strict=True)) for row in zip(*columns, strict=True)]

    def counters(self) -> dict[str, int]:
        """The shared slots."""
        return {"pairs": min(len(self.pairs), self.size), "observed": int(self._observed)}


def _check(leaf: Leaf, size: int) -> None:
    for name in SLOTS:
        shape = [size, *leaf.p.shape] if name in ("s", "y") else list(leaf.p.shape)
        if list(leaf.state[name].shape) != shape:
            wanted = describe_array(leaf.p).partition("[")[0] + str(shape)
            raise slot_error(describe(leaf.path), name, wanted, leaf.state[name])
