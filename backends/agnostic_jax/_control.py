"""Control flow and transforms as JAX's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from agnostic.extend import Array, FlatStep, branch_error
from agnostic_jax._namespace import operators

Arrays = list[Array]

_VALUE_WAS_READ = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def traceable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` for JAX to trace, with the derivatives and the errors of every backend."""

    def guarded(*args: Any) -> Any:
        try:
            with operators(portable=True):
                return fn(*args)
        except _VALUE_WAS_READ as error:
            raise branch_error() from error

    return guarded


def scan(step: FlatStep, carry: Arrays, xs: Arrays, length: int, reverse: bool) -> Any:
    return jax.lax.scan(traceable(step), carry, xs, length, reverse)
