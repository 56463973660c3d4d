"""A backend for any Array API library that has no adapter: arithmetic, but no autodiff."""

from functools import cache
from typing import Any

import numpy as np

from agnostic.backend._arrays import Array, Namespace
from agnostic.backend._protocol import Backend, FlatFunction
from agnostic.errors import BackendError


class StandardBackend(Backend):
    """Uses only the standard, which is enough for rules, random numbers and special functions."""

    def __init__(self, xp: Namespace) -> None:
        self.xp = xp
        self.name = xp.__name__
        self.version = getattr(xp, "__version__", "unknown")

    def owns(self, x: Any) -> bool:
        return hasattr(x, "__array_namespace__") and x.__array_namespace__() is self.xp

    def from_host(self, array: np.ndarray, device: str, *, copy: bool) -> Array:
        return self.xp.asarray(array, copy=copy or None)

    def to_host(self, x: Array) -> np.ndarray:
        return np.from_dlpack(x)

    def place(self, x: Array, dtype: str, device: str | None, *, copy: bool) -> Array:
        return self.xp.astype(x, self.native_dtype(dtype), copy=copy)

    def stop_gradient(self, x: Array) -> Array:
        return x

    def differentiate(self, fn: FlatFunction, arrays: list[Array]) -> Any:
        raise self._no_adapter("gradients")

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        raise self._no_adapter("compile")

    def _no_adapter(self, what: str) -> BackendError:
        return BackendError(
            f"No adapter is installed for {self.name}, and {what} cannot work without one. "
            "Move the arrays with ag.convert(tree, 'numpy')."
        )


@cache
def standard_backend(xp: Namespace) -> Backend:
    """The one `StandardBackend` for a namespace."""
    return StandardBackend(xp)
