"""The contract between a bound optimizer and an adapter that can run its step in place."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from agnostic.backend._arrays import Array, Namespace
from agnostic.backend._interrupts import Commit

Slots = dict[str, Array]


class Leaf(NamedTuple):
    """One parameter during a step."""

    path: str
    p: Array
    g: Array | None
    state: Slots


Total = Callable[[list[Array]], Array]
"""Sums one scalar from each leaf. It is the only way in which a step may combine leaves."""

StepFunction = Callable[
    [Namespace, Total, list[Leaf], Slots, list[Array]], tuple[list[Leaf], Slots]
]
"""`(xp, total, leaves, shared, dials)` to the new leaves and shared state. It is pure."""


class StepSpec(NamedTuple):
    """An optimizer step, and the arrays that it starts from. The stepper takes them over."""

    function: StepFunction
    leaves: list[Leaf]
    """Wrapped parameters and their state, without gradients."""
    shared: Slots
    kinds: list[Hashable]
    """A label for each leaf. The function treats leaves with equal labels alike."""
    dials: int
    """How many numbers, such as learning rates, are given anew with each step."""
    finish: Callable[[Commit], object] = operator.call
    """Runs the writes of a step to their end, if they take more than one call of native code."""


class Cost(NamedTuple):
    """What one step does, counted from its recording."""

    bytes: int
    """Read and written."""
    operations: int
    """On floating-point numbers."""
    passes: int
    """Over the elements. There is more than one if the step takes a norm, or another reduction."""


class Tuning(NamedTuple):
    """How a step's work is shared out. It never changes a result."""

    threads: int
    chunk: int
    """How many elements a thread takes at a time."""


class Stepper(ABC):
    """Holds parameters and state, in whatever layout is fastest, and advances them.

    An interrupted `step` has changed all or nothing. `write`, `reload`, `retune` and `tune` are
    commits: the caller repeats one that is interrupted.
    """

    engine: str
    """What runs the step, such as ``"numba"``."""

    @abstractmethod
    def step(self, grads: Sequence[Array | None], dials: Sequence[float], checked: bool) -> bool:
        """Take one step, with a gradient or `None` for each leaf.

        Unless `checked`, the gradients are as the user gave them. If one is not plainly right,
        change nothing and return `False`: the caller then explains the fault, or calls again with
        dense, unwrapped arrays of the right shape, dtype and device.
        """

    @abstractmethod
    def params(self) -> list[Array]:
        """The parameters, unwrapped. They are valid until the next step."""

    @abstractmethod
    def state(self) -> tuple[list[Slots], Slots]:
        """The state of each leaf and the shared state, unwrapped and valid until the next step."""

    def shared(self) -> Slots:
        """The shared state alone, which can be much quicker to read."""
        return self.state()[1]

    def shared_slot(self, name: str) -> Array:
        """One entry of `shared`, for callers that need it after every step."""
        return self.shared()[name]

    @abstractmethod
    def write(self, params: list[Array]) -> None:
        """Go on from other values of the parameters. The wrapped arrays are handed over."""

    def discard(self, params: list[Array]) -> None:  # noqa: B027 (most cannot, or reuse them)
        """Free the wrapped arrays that `write` has just replaced, as a step would have."""

    def reload(self, spec: StepSpec) -> bool:
        """Go on from other arrays under the same function, if that saves compiling it again."""
        return False

    @abstractmethod
    def retune(self, function: StepFunction) -> None:
        """Go on with another function over the same state. Raises `BackendError` if it cannot."""

    # The hardware. What a stepper cannot tell is `None`.

    def cost(self) -> Cost | None:
        """The cost of the last step, or before the first, of one with all gradients."""
        return None

    def vector_bits(self) -> int | None:
        """The width of the vectors in the machine code of that step; 0 if it has none."""
        return None

    def tunings(self) -> list[Tuning]:
        """The choices that are worth timing."""
        return []

    def tune(self, tuning: Tuning) -> None:  # noqa: B027 (most have no choices)
        """Go on with one of `tunings`."""
