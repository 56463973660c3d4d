"""The most that a device can do, measured with two rules that are fused like any other."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.hardware._autotune import timed
from agnostic.optim import SGD, ElementwiseRule, Rule
from agnostic.optim._internal import Binding

STREAMED = 1 << 25
"""Elements in each of the streaming loop's two arrays, which is more than caches hold."""
COMPUTED = 1 << 23
SECONDS = 0.15


class Peaks(NamedTuple):
    """For each second, in float32. They are `None` where the backend fuses nothing."""

    bytes: float | None
    operations: float | None


@dataclass(frozen=True)
class _Arithmetic(ElementwiseRule):
    """Independent chains of products and sums, enough to keep every arithmetic unit busy."""

    def update_leaf(
        self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array
    ) -> tuple[Array, Slots]:
        chains = [p + offset for offset in range(1, 11)]
        for _ in range(8):
            chains = [x * g + g for x in chains]
        return sum(chains[1:], chains[0]), {}


@cache
def peaks(backend: Backend, device: str) -> Peaks:
    """The peaks of `device`. Measuring them takes about a second, once."""
    room = (backend.memory_info(device).free or 32 * STREAMED) // 32
    moved = _rates(SGD(), backend, device, min(STREAMED, room))
    computed = _rates(_Arithmetic(), backend, device, min(COMPUTED, room))
    return Peaks(moved.bytes, computed.operations)


def _rates(rule: Rule, backend: Backend, device: str, size: int) -> Peaks:
    p, g = (backend.asarray(np.full(size, 0.5, "float32"), device=device, copy=False) for _ in "pg")
    meter = timed(Binding(rule, p, donate=True), [g], SECONDS)
    if meter.cost is None:
        return Peaks(None, None)
    seconds = min(sample.seconds for sample in meter.samples)
    return Peaks(meter.cost.bytes / seconds, meter.cost.operations / seconds)
