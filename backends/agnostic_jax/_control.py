"""Control flow and transforms as JAX's own."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.backend._internal import MAX_TRACES, ValueWasRead
from agnostic.extend import Array, FlatBackward, FlatFunction, FlatStep, branch_error
from agnostic_jax._internals import is_tracing
from agnostic_jax._jit import jit
from agnostic_jax._namespace import operators

Arrays = list[Array]

_converting = ContextVar("converting", default=False)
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
    # A weakly typed array, made of a Python number, would take on the dtype of what it meets.
    carry, xs = jax.tree.map(
        lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, (carry, xs)
    )
    rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in xs]
    traced = jax.make_jaxpr(traceable(step))(carry, rows)
    return _loop(_TracedStep(traced.jaxpr), length, reverse)(traced.consts, carry, xs)


@lru_cache(MAX_TRACES)
def _loop(step: _TracedStep, length: int, reverse: bool) -> Callable[..., Any]:
    def loop(consts: Arrays, carry: Arrays, xs: Arrays) -> Any:
        def body(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            results = jax.core.eval_jaxpr(step.jaxpr, consts, *carry, *x)
            return results[: len(carry)], results[len(carry) :]

        return jax.lax.scan(body, carry, xs, length, reverse)

    return jit(loop)


class _TracedStep:
    """A traced step, equal to any that computes the same, so that eager calls compile only once.

    JAX goes by the identity of the function, but a step is usually a new closure at each call.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr, self._key = jaxpr, _contents(jaxpr)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TracedStep) and self._key == other._key


def _contents(x: Any) -> Hashable:
    """All that decides what a jaxpr computes. What cannot be compared counts by its identity."""
    if isinstance(x, (tuple, list)):
        return tuple(map(_contents, x))
    if hasattr(x, "consts") and not x.consts:
        return _contents(x.jaxpr)
    if hasattr(x, "consts") or not hasattr(x, "eqns"):
        return (type(x), x) if isinstance(x, Hashable) else id(x)
    numbers: dict[Any, int] = {}

    def name(v: Any) -> Hashable:
        known = np.asarray(v.val).tobytes() if hasattr(v, "val") else None
        return v.aval, numbers.setdefault(v, len(numbers)) if known is None else known

    inputs = tuple(map(name, x.constvars)), tuple(map(name, x.invars))
    calls = [
        (e.primitive, _contents([*e.params.items()]), *map(name, [*e.invars, *e.outvars]))
        for e in x.eqns
    ]
    return inputs, *calls, *map(name, x.outvars)


def cond(pred: Array, if_true: FlatFunction, if_false: FlatFunction, arrays: Arrays) -> Arrays:
    return jax.lax.cond(pred, traceable(if_true), traceable(if_false), arrays)


def vmap(fn: FlatFunction, arrays: Arrays) -> Arrays:
    return jax.vmap(traceable(fn))(arrays)


def checkpoint(fn: FlatFunction, arrays: Arrays) -> Arrays:
    if not is_tracing():
        return fn(arrays)
    if jax.default_backend() != "cpu":
        return jax.checkpoint(traceable(fn))(arrays)
    # On a CPU, XLA drops the barrier of `jax.checkpoint`, and merges the second run with the first.
    traced = jax.make_jaxpr(traceable(fn))(arrays)

    def run(given: Arrays) -> Arrays:
        split = len(traced.consts)
        return jax.core.eval_jaxpr(traced.jaxpr, given[:split], *given[split:])

    def pull(given: Arrays, g: Arrays) -> tuple[Arrays]:
        return jax.vjp(run, _after(g, given))[1](g)

    recomputed = jax.custom_vjp(run)
    recomputed.defvjp(lambda given: (run(given), given), pull)
    return recomputed([*traced.consts, *arrays])


def _after(cotangents: Arrays, arrays: Arrays) -> Arrays:
    """`arrays`, as values that XLA cannot know before it has the `cotangents`."""
    firsts = [g.ravel()[0] for g in cotangents if g.size and jnp.issubdtype(g.dtype, jnp.floating)]
    never = _shared(jnp.array([(x > 0) & (x < 0) for x in firsts], bool).any())
    return [jnp.where(never, jnp.zeros_like(x), x) for x in arrays]


@jax.custom_batching.custom_vmap
def _shared(flag: Array) -> Array:
    """One flag for all examples of a `vmap`, so that each needs no copy of the parameters."""
    return flag


_shared.def_vmap(lambda size, mapped, flags: (_shared(flags.any()), False))


def attach_vjp(
    outputs: Arrays, inputs: Arrays, residuals: Arrays, backward: FlatBackward
) -> Arrays:
    backward, residuals = _without_closure(backward, residuals, outputs)
    attached = jax.custom_vjp(lambda outputs, inputs, residuals: outputs)
    attached.defvjp(
        lambda outputs, inputs, residuals: (attached(outputs, inputs, residuals), residuals),
        lambda residuals, g: (None, traceable(backward)(residuals, g), None),
    )
    return attached(outputs, inputs, residuals)


def _without_closure(
    backward: FlatBackward, residuals: Arrays, outputs: Arrays
) -> tuple[FlatBackward, Arrays]:
    """Makes residuals of the tracers that `backward` closes over: it runs after their trace."""
    if _converting.get() or not is_tracing():  # a backward function may attach itself again
        return backward, residuals
    token = _converting.set(True)
    try:
        traced = jax.make_jaxpr(traceable(backward))(residuals, outputs)
    except ValueWasRead:
        return backward, residuals
    finally:
        _converting.reset(token)
    if not any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        return backward, residuals
    jaxpr, split = traced.jaxpr, len(traced.consts)

    def closed(held: Arrays, g: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(jaxpr, held[:split], *held[split:], *g)

    return closed, [*traced.consts, *residuals]
