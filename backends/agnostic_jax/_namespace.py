"""`jax.numpy`, with PyTorch's derivatives where the two differ: at kinks, ties and singular points.

Values are JAX's. But for `zeros_like`, a call without a tracer goes straight to JAX's function.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from agnostic.backend._internal import HALF
from agnostic.extend import Array
from agnostic_jax._internals import find_top_trace, is_tracing
from agnostic_trace import matrix_norm as portable_matrix_norm
from agnostic_trace import vector_norm as portable_vector_norm

Function = Callable[..., Array]

_OPERANDS = (int, float, complex, jax.Array, np.ndarray, np.generic)


def _copy_of(module: ModuleType) -> Any:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module))
    return copy


xp = _copy_of(jnp)
xp.linalg = _copy_of(jnp.linalg)


def _differentiable(*args: Any) -> bool:
    """Whether a derivative in real numbers may be asked of a call with these arguments."""
    floating = any(isinstance(x, Tracer) and jnp.issubdtype(x.dtype, jnp.floating) for x in args)
    return floating and not any(isinstance(x, _OPERANDS) and jnp.iscomplexobj(x) for x in args)


class _Replacement:
    """`native`, but for calls on tracers. It keeps the attributes of a ufunc, such as `reduce`."""

    def __init__(self, native: Function, traced: Function) -> None:
        self._native, self._traced = native, traced
        functools.update_wrapper(self, native, updated=())

    def __call__(self, *args: Any, **options: Any) -> Array:
        traced = _differentiable(*args, options.get("min"), options.get("max"))
        return (self._traced if traced else self._native)(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_native"), name)


def _replaces(module: Any) -> Callable[[Function], Function]:
    def install(traced: Function) -> Function:
        name = traced.__name__
        setattr(module, name, _Replacement(getattr(module, name), traced))
        return traced

    return install


def is_plain(x: Any) -> bool:
    """Whether `x` is a numeric array on one CPU device, not weakly typed, in no transform."""
    if is_tracing() or isinstance(x, Tracer) or not isinstance(x, jax.Array) or x.is_deleted():
        return False
    on_cpu = isinstance(x.device, jax.Device) and x.device.platform == "cpu"
    return on_cpu and not x.weak_type and jnp.issubdtype(x.dtype, jnp.number)


@functools.wraps(jnp.zeros_like)
def _zeros_like(x: Any, *args: Any, **options: Any) -> Array:
    # JAX compiles a program for each shape, which takes longer than to copy a million zeros.
    if args or options or not is_plain(x) or x.size > 2**20:
        return jnp.zeros_like(x, *args, **options)
    device = x.device if x.committed else None
    return jax.device_put(np.zeros(x.shape, x.dtype), device, may_alias=False)


xp.zeros_like = _zeros_like


# Elementwise functions


def _with_rules(native: Function, *rules: Function | None) -> Function:
    """`native`, whose tangent is the sum of `rule(tangent, result, *args)` over its arguments."""
    custom = jax.custom_jvp(lambda *args: native(*args))

    def jvp(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        y = custom(*args)
        parts = [
            jnp.broadcast_to(rule(t.astype(y.dtype), y, *args).astype(y.dtype), y.shape)
            for rule, t in zip(rules, tangents, strict=True)
            if rule and not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0
        ]
        return y, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(y)

    custom.defjvp(jvp, symbolic_zeros=True)
    return jax.jit(custom, inline=True)


def _only(condition: Array, t: Array) -> Array:
    """Selecting, where JAX multiplies by 0, keeps an infinite slope further on from giving NaN."""
    return jnp.where(condition, t, 0)


def _share(t: Array, loses: Array, tie: Array) -> Array:
    return _only(~loses, t) * jnp.where(tie, 0.5, 1)


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)


def _pow_base(t: Array, y: Array, a: Array, b: Array) -> Array:
    b = jnp.asarray(b).astype(y.dtype)
    return t * (b * _pow(jnp.where((a == 0) & (b == 0), 1, a), b - 1))


def _pow_exponent(t: Array, y: Array, a: Array, b: Array) -> Array:
    return t * (y * jnp.log(jnp.where((a == 0) & (b >= 0), 1, a).astype(y.dtype)))


_RULES: dict[str, tuple[Function | None, ...]] = {
    "abs": (lambda t, y, x: t * jnp.sign(x),),
    "atan2": (
        lambda t, y, a, b: t * (b / _nonzero(a * a + b * b)),
        lambda t, y, a, b: t * (-a / _nonzero(a * a + b * b)),
    ),
    "copysign": (lambda t, y, a, b: t * (jnp.sign(a) * jnp.sign(y)), None),
    "hypot": (lambda t, y, a, b: t * (a / y), lambda t, y, a, b: t * (b / y)),
    "maximum": (
        lambda t, y, a, b: _share(t, a < b, a == b),
        lambda t, y, a, b: _share(t, b < a, a == b),
    ),
    "minimum": (
        lambda t, y, a, b: _share(t, a > b, a == b),
        lambda t, y, a, b: _share(t, b > a, a == b),
    ),
    "nextafter": (lambda t, y, a, b: _only(a != b, t), None),
    "remainder": (lambda t, y, a, b: t, lambda t, y, a, b: t * jnp.round((y - a) / b)),
}
for _name, _rules in _RULES.items():
    _native = getattr(jnp, _name)
    setattr(xp, _name, _Replacement(_native, _with_rules(_native, *_rules)))

_pow = _with_rules(jnp.pow, _pow_base, _pow_exponent)
_at_least = _with_rules(
    jnp.maximum, lambda t, y, x, low: _only(x >= low, t), lambda t, y, x, low: _only(x < low, t)
)
_at_most = _with_rules(
    jnp.minimum, lambda t, y, x, high: _only(x <= high, t), lambda t, y, x, high: _only(x > high, t)
)
_between = _with_rules(
    jnp.clip,
    lambda t, y, x, low, high: _only((x >= low) & (x <= high), t),
    lambda t, y, x, low, high: _only((x < low) & (low < high), t),
    lambda t, y, x, low, high: _only((x > high) | (high < low), t),
)


@_replaces(xp)
def pow(x1: Any, x2: Any, /) -> Array:
    """JAX's slope is right for a Python number, unless differentiating leads to `0 ** 0.0`."""
    if isinstance(x2, int) or (isinstance(x2, float) and x2 not in (0, 1)):
        return jnp.pow(x1, x2)
    return _pow(x1, x2)


@_replaces(xp)
def astype(x: Array, dtype: Any, /, **options: Any) -> Array:
    """On a GPU, XLA drops a cast to half precision and back, unless this lies between the two."""
    y = jnp.astype(x, dtype, **options)
    if y.dtype.name not in HALF or y.dtype == x.dtype:
        return y
    own = jnp.finfo(y.dtype)
    return jax.lax.reduce_precision(y, own.nexp, own.nmant)


@_replaces(xp)
def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    if min is None:
        return x if max is None else _at_most(x, max)
    return _at_least(x, min) if max is None else _between(x, min, max)


# Reductions and sorting

_root = _with_rules(jnp.sqrt, lambda t, y, x: _only(y != 0, t) / (2 * _nonzero(y)))


@_replaces(xp)
def std(x: Array, /, *args: Any, **options: Any) -> Array:
    return _root(jnp.var(x, *args, **options))


@_replaces(xp)
def sort(x: Array, /, axis: int | None = -1, *, descending: bool = False, **options: Any) -> Array:
    """JAX sorts upwards and reverses the result, which would also reverse the order of ties."""
    x = jnp.flip(x, axis) if descending else x
    return jnp.sort(x, axis, descending=descending, **options)


@_replaces(xp.linalg)
def vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    if x.size == 0 or ord is None or isinstance(ord, str):
        return jnp.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    return _norm(x, tuple(axis) if isinstance(axis, list) else axis, keepdims, ord)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _norm(x: Array, axis: Any, keepdims: bool, ord: float) -> Array:
    if ord == 2:
        return _root(jnp.sum(x * x, axis=axis, keepdims=keepdims))
    return portable_vector_norm(xp, x, axis=axis, keepdims=keepdims, ord=ord)


@_replaces(xp.linalg)
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    if x.size and x.ndim > 1 and ord in ("fro", None, 1, -1, math.inf, -math.inf):
        return portable_matrix_norm(xp, x, keepdims=keepdims, ord=ord)
    if x.size and ord == 2:
        norm = jnp.max(jnp.linalg.svdvals(x), axis=-1)
        return norm[..., None, None] if keepdims else norm
    return jnp.linalg.matrix_norm(x, keepdims=keepdims, ord=ord)


# Operators

_own_trace: ContextVar[Any] = ContextVar("own_trace", default=None)


@contextmanager
def operators(*, portable: bool) -> Iterator[None]:
    """A block in which the operators of tracers are the namespace's functions, or else JAX's.

    It does not reach into a transform of JAX's that is called inside. That keeps what it traces,
    and would later hand these derivatives to code that never asked for them.
    """
    token = _own_trace.set(find_top_trace(()) if portable else None)
    try:
        yield
    finally:
        _own_trace.reset(token)


def _extend_operator(name: str, function: Function) -> None:
    """JAX chooses the class of a traced array, so only that class can send an operator here."""
    native = getattr(Tracer, name)

    @functools.wraps(native)
    def method(x: Array, *other: Any) -> Any:
        trace = _own_trace.get()
        ours = trace is not None and trace is find_top_trace(())
        ours = ours and all(isinstance(y, _OPERANDS) for y in other)
        return (function if ours else native)(x, *other)

    setattr(Tracer, name, method)


_extend_operator("__abs__", xp.abs)
_extend_operator("__mod__", xp.remainder)
_extend_operator("__pow__", xp.pow)
