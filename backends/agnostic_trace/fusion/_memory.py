"""`Memory`: what the in-place step must know of how a framework's arrays are laid out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from agnostic.extend import Array


class Memory(ABC):
    """How an adapter's arrays lie in memory."""

    @abstractmethod
    def strides(self, x: Array) -> tuple[int, ...] | None:
        """The strides of `x` in elements; `None` unless its memory plainly holds its values."""

    @abstractmethod
    def writable(self, x: Array) -> bool:
        """Whether `x` may be written to."""

    @abstractmethod
    def fingerprint(self, arrays: Sequence[Any]) -> Any:
        """Something quick to get that is equal only for equal types, shapes, strides and devices.

        For what is not a plain array it may raise the error that reading its layout gives.
        """

    @abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Where the first element of each array is."""

    @abstractmethod
    def copy_like(self, x: Array, p: Array) -> Array:
        """A copy of `x` with the strides of `p`."""

    def data_pointers(self, params: Sequence[Array], state: Sequence[Array]) -> Any:
        """Something that changes if the framework gives one of these arrays other memory."""
        return None

    def wrote(self, arrays: Sequence[Array]) -> None:  # noqa: B027 (most need do nothing)
        """Tell the framework that these arrays have changed."""

    def lies_like(self, x: Array, p: Array) -> bool:
        """Whether the elements of `x` are in the order of those of `p`."""
        strides, wanted = self.strides(x), self.strides(p)
        if strides is None or wanted is None:
            return False
        return all(a == b or n == 1 for a, b, n in zip(strides, wanted, p.shape, strict=True))

    def in_c_order(self, x: Array) -> bool:
        """Whether `x` fills one block of memory, its last axis running fastest."""
        strides, shape = self.strides(x), tuple(x.shape)
        return strides is not None and all(
            size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
            for axis, size in enumerate(shape)
        )

    def dense(self, p: Array) -> bool:
        """Whether the elements of `p` fill one block of memory, in any order of its axes."""
        strides = self.strides(p)
        if strides is None:
            return False
        expected = 1
        for stride, size in sorted(zip(strides, p.shape, strict=True)):
            if size != 1 and stride != expected:
                return 0 in tuple(p.shape)
            expected *= size
        return True
