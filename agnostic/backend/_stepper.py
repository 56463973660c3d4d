"""The contract between a bound optimizer and an adapter that can run its step in place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from agnostic.backend._arrays import Array, Namespace
from agnostic.backend._interrupts import Commit
from agnostic.errors import BackendError

Slots = dict[str, Array]
"""State by name."""


class Leaf(NamedTuple):
    """One parameter during a step: its path, value, gradient (or `None`) and state."""

    path: str
    p: Array
    g: Array | None
    state: Slots


Total = Callable[[list[Array]], Array]
"""Sums one scalar from each leaf. It is the only way in which a recorded step combines leaves."""

StepFunction = Callable[
    [Namespace, Total, list[Leaf], Slots, list[Array]], tuple[list[Leaf], Slots]
]
"""`(xp, total, leaves, shared, hyperparams)` to the new leaves and shared state. It is pure."""


LeavesFunction = Callable[[list[Leaf], Slots, Any], tuple[list[Leaf], Slots]]
"""`(leaves, shared, a tree of other arguments)` to new leaves and shared state. It is pure."""


def plain_total(xp: Namespace) -> Total:
    """The `Total` for leaves that are each given by themselves."""
    return getattr(xp, "agnostic_total", None) or (lambda values: xp.sum(xp.stack(values)))


@dataclass(frozen=True)
class StepSpec:
    """An optimizer step, and the arrays that it starts from. The stepper takes them over."""

    leaves: list[Leaf]
    """Wrapped parameters and their state, without gradients."""
    shared: Slots
    n_hyperparams: int
    """How many numbers, such as learning rates, are given anew with each step."""
    validate: Callable[[Sequence[Array], Sequence[Any]], list[Array | None]]
    """`validate(params, grads)` gives the gradients as dense, unwrapped arrays of the right shape,
    dtype and device, or raises the error that says what is wrong with them."""
    _xp: Namespace
    _function: StepFunction
    _kinds: list[Hashable]
    """A label for each leaf. The function treats leaves with equal labels alike."""
    _finish: Callable[[Commit], object]
    """Runs the writes of a step to their end, if they take more than one call of native code."""

    @property
    def update(self) -> Callable[[list[Leaf], Slots, list[Any]], tuple[list[Leaf], Slots]]:
        """The pure step, from `(leaves, shared, hyperparams)` to new leaves and shared state.

        Its arrays are wrapped. It can be traced, and it does not keep the first arrays alive.
        """
        return partial(self._function, self._xp, plain_total(self._xp))


class ParametersMoved(BackendError):
    """A stepper that writes through addresses has found an array elsewhere, and changed nothing."""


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

    An interrupted `step` has changed all or nothing. An interrupted `write` is called again.
    """

    engine: str
    """What runs the step, such as ``"numba"``."""

    @abstractmethod
    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        """Take one step, with a gradient or `None` for each leaf.

        The gradients are as the user gave them, so pass them through `StepSpec.validate` unless
        they are plainly right. The hyperparameters are Python numbers or unwrapped scalar arrays.
        """

    @abstractmethod
    def params(self) -> list[Array]:
        """The parameters, unwrapped. They are valid until the next step."""

    @abstractmethod
    def state(self) -> tuple[list[Slots], Slots]:
        """The state of each leaf and the shared state, unwrapped and valid until the next step."""

    @abstractmethod
    def write(self, params: list[Array]) -> None:
        """Replace the parameters. The wrapped arrays are handed over."""

    # Shortcuts. Like `write`, those that change something are called again if interrupted.

    def _shared(self) -> Slots:
        """The shared state alone, which can be much quicker to read."""
        return self.state()[1]

    def _shared_slot(self, name: str) -> Array:
        """One entry of `_shared`, for callers that need it after every step."""
        return self._shared()[name]

    def _shared_number(self, name: str) -> Any:
        """`_shared_slot`, or a Python number if it is kept on the host."""
        return self._shared_slot(name)

    def _discard(self, params: list[Array]) -> None:  # noqa: B027 (most cannot, or reuse them)
        """Free the wrapped arrays that `write` has just replaced, as a step would have."""

    def _reload(self, spec: StepSpec) -> bool:
        """Take over other arrays under the same function, if that saves compiling it again."""
        return False

    def _retune(self, function: StepFunction) -> None:
        """Use another function on the same state. Raises `BackendError` if it cannot."""
        raise BackendError("the step must be built again")

    # The hardware. What a stepper cannot tell is `None`.

    def _cost(self) -> Cost | None:
        """The cost of the last step, or before the first, of one with all gradients."""
        return None

    def _vector_bits(self) -> int | None:
        """The width of the vectors in the machine code of that step; 0 if it has none."""
        return None

    def _tunings(self) -> list[Tuning]:
        """The choices that are worth timing."""
        return []

    def _tune(self, tuning: Tuning) -> None:  # noqa: B027 (most have no choices)
        """Use one of `_tunings`."""
