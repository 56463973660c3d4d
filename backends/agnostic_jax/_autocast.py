"""Products in half precision whose results keep their dtypes, for portable code and Flax alike.

A trace without tracers of its own sees each primitive on its way to the trace below. It rounds the
operands of products, also in the jaxprs that `jit`, `scan` and the like have made.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax

from agnostic.backend._internal import HALF, is_dense_product, product_dtype
from agnostic_jax._internals import core, linear_util
from agnostic_jax._namespace import _own_trace, operators

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_DEFAULT = (None, (lax.Precision.DEFAULT,) * 2)
_REWRITTEN: dict[str, WeakKeyDictionary[Any, Any]] = {x: WeakKeyDictionary() for x in HALF}
"""What each jaxpr has become, or `None` if it stays. JAX caches compiled code by the jaxpr."""


@contextmanager
def products_in(half: str | None) -> Iterator[None]:
    """`Backend._autocast`."""
    current = core.find_top_trace(())
    below = current.parent_trace if isinstance(current, _HalfTrace) else current
    trace, portable = _HalfTrace(below, half) if half else below, _own_trace.get() is current
    # Without a default, only a product that asks for a precision itself has one.
    no_default = jax.default_matmul_precision(None)
    with no_default, core.set_current_trace(trace), operators(portable=portable):
        yield


def _forwarded(name: str) -> Any:
    def method(self: _HalfTrace, *args: Any, **options: Any) -> Any:
        return getattr(self.parent_trace, name)(*_rewritten(args, self.half), **options)

    return method


class _HalfTrace(jax.core.Trace):
    def __init__(self, parent: Any, half: str) -> None:
        super().__init__()
        self.parent_trace, self.half, self.requires_low = parent, half, parent.requires_low

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        if not _is_rounded(primitive, args, params, self.half):
            params = {name: _rewritten(x, self.half) for name, x in params.items()}
            return self.parent_trace.process_primitive(primitive, args, params)
        dtype = params["preferred_element_type"] or jnp.result_type(*args[:2])
        with core.set_current_trace(self.parent_trace):
            factors = [lax.convert_element_type(x, self.half) for x in args[:2]]
            y = primitive.bind(*factors, *args[2:], **_giving(params, self.half))
            return lax.convert_element_type(y, dtype)

    stage_value = _forwarded("stage_value")
    process_call = _forwarded("process_call")
    process_custom_jvp_call = _forwarded("process_custom_jvp_call")
    process_custom_vjp_call = _forwarded("process_custom_vjp_call")

    def process_shard_map(self, primitive: Any, fn: Any, args: Any, **params: Any) -> Any:
        def rounded(*given: Any) -> Any:
            with products_in(self.half):
                return fn(*given)

        return self.parent_trace.process_shard_map(primitive, rounded, args, **params)


def _is_rounded(primitive: Any, operands: Sequence[Any], params: Any, half: str) -> bool:
    if primitive.name not in _PRODUCTS or params["precision"] not in _DEFAULT:
        return False
    if product_dtype(factors := operands[:2]) in (None, half):
        return False
    if primitive.name != "dot_general":
        return True
    summed, batched = params["dimension_numbers"]
    rows, columns = (
        math.prod(n for axis, n in enumerate(x.shape) if axis not in (*inner, *outer))
        for x, inner, outer in zip(factors, summed, batched, strict=True)
    )
    return is_dense_product(rows, math.prod(factors[0].shape[a] for a in summed[0]), columns)


def _giving(params: dict[str, Any], half: str) -> dict[str, Any]:
    """A wider result would make the products of the backward pass wide."""
    return {**params, "preferred_element_type": jnp.dtype(half)}


def _rewritten(value: Any, half: str) -> Any:
    """A primitive's parameter with rounded products, or `value` itself if it has none."""
    if type(value) is tuple:
        parts = tuple([_rewritten(x, half) for x in value])
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if isinstance(value, linear_util.WrappedFun):
        return _in_half(value, half)
    if not isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return value
    if value not in (known := _REWRITTEN[half]):
        if isinstance(value, core.Jaxpr):
            eqns = [new for eqn in value.eqns for new in _equations(eqn, half)]
            same = all(a is b for a, b in zip(eqns, value.eqns, strict=False))
            known[value] = None if same else value.replace(eqns=eqns)
        else:
            jaxpr = _rewritten(value.jaxpr, half)
            known[value] = None if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    return known[value] or value


@linear_util.transformation2
def _in_half(fn: Any, half: str, *args: Any) -> Any:
    """A custom derivative, which JAX calls later. It either computes, or returns a jaxpr."""
    with products_in(half):
        return _rewritten(fn(*args), half)


def _equations(eqn: Any, half: str) -> list[Any]:
    if not _is_rounded(eqn.primitive, [x.aval for x in eqn.invars], eqn.params, half):
        params = {name: _rewritten(x, half) for name, x in eqn.params.items()}
        same = all(params[name] is x for name, x in eqn.params.items())
        return [eqn if same else eqn.replace(params=params)]

    def cast(source: Any, target: Any) -> Any:
        params = {"new_dtype": target.aval.dtype, "weak_type": target.aval.weak_type}
        return eqn.replace(
            primitive=lax.convert_element_type_p,
            invars=[source],
            outvars=[target],
            params={**params, "sharding": None},
        )

    wide = *eqn.invars[:2], *eqn.outvars
    x, y, z = (core.Var(v.aval.update(dtype=jnp.dtype(half), weak_type=False)) for v in wide)
    invars, params = [x, y, *eqn.invars[2:]], _giving(eqn.params, half)
    product = eqn.replace(invars=invars, outvars=[z], params=params)
    return [cast(wide[0], x), cast(wide[1], y), product, cast(z, wide[2])]
