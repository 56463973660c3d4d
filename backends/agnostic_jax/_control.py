"""Control flow and transforms as JAX's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from agnostic.extend import Array, FlatBackward, FlatFunction, FlatStep, branch_error
from agnostic_jax._internals import is_tracing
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


def cond(pred: Array, if_true: FlatFunction, if_false: FlatFunction, arrays: Arrays) -> Arrays:
    return jax.lax.cond(pred, traceable(if_true), traceable(if_false), arrays)


def vmap(fn: FlatFunction, arrays: Arrays) -> Arrays:
    return jax.vmap(traceable(fn))(arrays)


def checkpoint(fn: FlatFunction, arrays: Arrays) -> Arrays:
    return jax.checkpoint(traceable(fn))(arrays) if is_tracing() else fn(arrays)


def attach_vjp(
    outputs: Arrays, inputs: Arrays, residuals: Arrays, backward: FlatBackward
) -> Arrays:
    attached = jax.custom_vjp(lambda outputs, inputs, residuals: outputs)
    attached.defvjp(
        lambda outputs, inputs, residuals: (attached(outputs, inputs, residuals), residuals),
        lambda residuals, g: (g, traceable(backward)(residuals, g), None),
    )
    return attached(outputs, inputs, residuals)
