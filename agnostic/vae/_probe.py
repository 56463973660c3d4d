"""Finding the largest batch that fits a device's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from agnostic.train._internal import Place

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
