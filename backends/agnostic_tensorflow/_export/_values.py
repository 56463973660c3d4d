"""What stands for a tensor while a trace is lowered, beside a `Node`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from agnostic.port._internal import Node


@dataclass(frozen=True, eq=False)
class HostTensor:
    """A constant, or a few sizes. An array of objects holds numbers, `Size`s and scalar nodes."""

    values: np.ndarray
    dtype: str

    @classmethod
    def of(cls, values: Any, dtype: str) -> HostTensor:
        """From an array of objects, or a list or an entry. It is numeric if all entries are."""
        if not isinstance(values, np.ndarray):
            entries, values = values, np.empty(len(values) if type(values) is list else (), object)
            for at, entry in enumerate(entries if values.ndim else [entries]):
                values.flat[at] = entry
        numeric = all(isinstance(x, int | float | np.generic) for x in values.flat)
        return cls(values.astype(dtype) if numeric else values, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def is_constant(self) -> bool:
        return self.values.dtype != object


Value = Node | HostTensor


@dataclass(eq=False)
class VariableState:
    """A variable's handle, with the value that it has at this point of the trace."""

    name: str
    kind: Literal["parameter", "buffer", "seed", "metric", "outside"]
    value: Any = None
    written: bool = False


@dataclass(frozen=True)
class LookupTable:
    """The handle of a resource that is no variable."""

    handle: Any


@dataclass(frozen=True, eq=False)
class ComplexPair:
    """A complex tensor, as two real ones of its shape."""

    real: Node
    imag: Node

    @property
    def shape(self) -> Any:
        return self.real.shape


def parts(x: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of what is complex, and anything else twice."""
    if isinstance(x, HostTensor) and "complex" in x.dtype:
        real, imag = (HostTensor(y, y.dtype.name) for y in (x.values.real, x.values.imag))
        return real, imag
    return (x.real, x.imag) if isinstance(x, ComplexPair) else (x, x)


@dataclass(frozen=True)
class SeedKey:
    """The state of a seed generator, for which one of our keys stands."""

    key: Node


@dataclass(frozen=True)
class StackedList:
    """A `tf.TensorArray`. Until something is written, the shape of its rows is not known."""

    length: Any
    rows: Any = None


class NotLowered(Exception):
    """This use of an operation has no counterpart. The message ends "<operation> ..."."""


class NeedsValues(NotLowered):
    """A shape or a branch depends on what arrays hold, unless fixing more axes settles it."""


def entries(x: Any) -> Any:
    """The numbers, sizes and nodes in `x`, as nested lists."""
    if not isinstance(x, HostTensor):
        raise NeedsValues("with a shape or an axis that depends on values")
    return x.values.tolist()


def sizes(x: Any) -> Any:
    """The numbers and sizes in `x`, as nested lists."""
    if isinstance(x, HostTensor) and not x.is_constant:
        for entry in x.values.flat:
            if isinstance(entry, Node):
                entries(entry)
    return entries(x)
