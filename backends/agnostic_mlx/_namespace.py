"""The Array API namespace: `mlx.core`, with what it lacks or defines otherwise.

Where a function has no derivative, these give PyTorch's, as every backend does.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from agnostic.extend import Array, autocast_matmul, autocast_tensordot

xp: Any = ModuleType("agnostic_mlx.xp")
linalg: Any = ModuleType("agnostic_mlx.xp.linalg")
vars(xp).update({name: x for name, x in vars(mx).items() if not name.startswith("_")})
vars(linalg).update({name: x for name, x in vars(mx.linalg).items() if not name.startswith("_")})
xp.linalg, xp.bool = linalg, mx.bool_
xp.__array_api_version__ = mx.__array_api_version__
xp.__array_namespace_info__ = mx.__array_namespace_info__

Function = Callable[..., Any]


def _in(module: Any) -> Callable[[Function], Function]:
    def put(fn: Function) -> Function:
        setattr(module, fn.__name__.removeprefix("_"), fn)
        return fn

    return put


def _is_float(x: Array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _arrays(*values: Any) -> list[Array]:
    """Arrays and Python numbers as arrays of one dtype and shape."""
    dtype = mx.add(*[mx.zeros((), x.dtype) if isinstance(x, mx.array) else x for x in values]).dtype
    return mx.broadcast_arrays(*[mx.asarray(x, dtype) for x in values])


def _with_slopes(fn: Function, slopes: Function) -> Function:
    """An elementwise `fn` whose cotangents are `slopes(cotangent, result, *arguments)`."""
    custom = mx.custom_function(fn)
    custom.vjp(lambda arguments, g, result: slopes(g, result, *arguments))
    return lambda a, b, /: (custom if _is_float((pair := _arrays(a, b))[0]) else fn)(*pair)


# Creation and dtypes


def _anywhere(fn: Function) -> Function:
    """`fn` with the standard's keywords, and without a default dtype of `None`."""

    def create(*args: Any, device: Any = None, dtype: Any = None, **options: Any) -> Array:
        fill = [options.pop("fill_value")] if "fill_value" in options else []
        return fn(*args, *fill, **options, **({} if dtype is None else {"dtype": dtype}))

    return create


for _name in (
    *("arange", "eye", "from_dlpack", "linspace", "empty", "full", "ones", "zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
):
    setattr(xp, _name, _anywhere(getattr(mx, _name)))


@_in(xp)
def _asarray(x: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Array:
    if isinstance(x, (np.ndarray, np.generic)):  # MLX would narrow float64 in silence
        x, dtype = np.asarray(x, order="C"), dtype or getattr(xp, x.dtype.name)
    return mx.array(x, dtype)


@_in(xp)
def _astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    return x.astype(dtype)


@_in(xp)
def _reshape(x: Array, /, shape: Any, *, copy: Any = None) -> Array:
    return mx.reshape(x, shape)


# Elementwise functions


@mx.custom_function
def _select(condition: Array, a: Array, b: Array) -> Array:
    return mx.where(condition, a, b)


@_select.vjp
def _(arguments: Any, g: Array, result: Array) -> Any:
    # MLX multiplies by the mask, which turns an infinite cotangent that is not chosen into NaN.
    condition = arguments[0]
    return mx.zeros_like(condition), _where(condition, g, 0), _where(condition, 0, g)


@_in(xp)
def _where(condition: Array, a: Any, b: Any, /) -> Array:
    a, b = _arrays(a, b)
    chosen = _select if _is_float(a) else mx.where
    return chosen(*mx.broadcast_arrays(mx.stop_gradient(condition), a, b))


def _shared_at_ties(g: Array, result: Array, a: Array, b: Array) -> Any:
    share = _where(a == b, g / 2, g)
    return _where(a == result, share, 0), _where(b == result, share, 0)


def _pow_slopes(g: Array, result: Array, a: Array, b: Array) -> Any:
    constant = b == 0
    of_base = _where(constant, 0, g * b * xp.pow(a, _where(constant, 1, b - 1)))
    return of_base, g * result * mx.log(_where((a == 0) & (b >= 0), 1, a))


def _atan2_slopes(g: Array, result: Array, a: Array, b: Array) -> Any:
    squares = a * a + b * b
    scale = g / _where(squares == 0, 1, squares)
    return scale * b, -scale * a


def _scaled_hypot(a: Array, b: Array) -> Array:
    high, low = mx.maximum(mx.abs(a), mx.abs(b)), mx.minimum(mx.abs(a), mx.abs(b))
    result = high * mx.sqrt(1 + mx.square(low / mx.where(high == 0, 1, high)))
    return mx.where(mx.isinf(a) | mx.isinf(b), math.inf, result)


xp.maximum = _with_slopes(mx.maximum, _shared_at_ties)
xp.minimum = _with_slopes(mx.minimum, _shared_at_ties)
xp.pow = _with_slopes(mx.power, _pow_slopes)
xp.atan2 = _with_slopes(mx.arctan2, _atan2_slopes)
xp.hypot = _with_slopes(_scaled_hypot, lambda g, result, a, b: (g * a / result, g * b / result))

_PORTABLE = ContextVar("portable", default=False)


@contextmanager
def portable_power() -> Iterator[None]:
    """Within it, ``x ** y`` has the derivatives of `xp.pow`. MLX's own are NaN at ``0 ** 0``."""
    token = _PORTABLE.set(True)
    try:
        yield
    finally:
        _PORTABLE.reset(token)


def _power(x: Array, y: Any, native: Function = mx.array.__pow__) -> Array:
    at_risk = isinstance(y, mx.array) or (isinstance(y, (int, float)) and y in (0, 1))
    return xp.pow(x, y) if at_risk and _PORTABLE.get() else native(x, y)


mx.array.__pow__ = _power


def _logarithm(fn: Function, base: int) -> Function:
    """MLX rounds the factor in the derivative to float32."""
    custom = mx.custom_function(fn)
    custom.vjp(lambda x, g, result: g / (x * math.log(base)))
    return custom


xp.log2, xp.log10 = _logarithm(mx.log2, 2), _logarithm(mx.log10, 10)


@_in(xp)
def _clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    if min is not None:
        if isinstance(min, mx.array) and max is not None:  # bounds that meet get no gradient
            min = _where(min == max, mx.stop_gradient(min), min)
        x = _where((x < min) | (min != min), min, x).astype(x.dtype)
    return x if max is None else _where((x > max) | (max != max), max, x).astype(x.dtype)


def _bits(x: Array) -> Array:
    return mx.stop_gradient(x).view({2: mx.int16, 4: mx.int32, 8: mx.int64}[x.itemsize])


@_in(xp)
def _signbit(x: Array, /) -> Array:
    return _bits(x) < 0


@_in(xp)
def _sign(x: Array, /) -> Array:
    return mx.where(mx.isnan(x), mx.stop_gradient(x), mx.sign(x))


@_in(xp)
def _copysign(a: Any, b: Any, /) -> Array:
    a, b = _arrays(a, b)
    return _where(_signbit(b), -mx.abs(a), mx.abs(a))


@_in(xp)
def _nextafter(a: Any, b: Any, /) -> Array:
    a, b = _arrays(a, b)
    bits = _bits(a)
    away = (bits + mx.where((b > a) == (a > 0), 1, -1).astype(bits.dtype)).view(a.dtype)
    moved = mx.where(a == 0, _copysign(mx.ones_like(bits).view(a.dtype), b), away)
    return mx.where(mx.isnan(a) | mx.isnan(b), math.nan, mx.where(a == b, b, moved))


# Reductions, sorting and searching. MLX's indices are unsigned, and would wrap when subtracted.


def _reduction(fn: Function) -> Function:
    def reduce(x: Array, /, *, dtype: Any = None, **options: Any) -> Array:
        return fn(x if dtype is None else x.astype(dtype), **options)

    return reduce


def _cumulative(fn: Function, initial: int) -> Function:
    def scan(
        x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Array:
        if dtype is None and mx.issubdtype(x.dtype, mx.integer):
            dtype = mx.sum(mx.zeros(1, x.dtype)).dtype
        result = fn(x, axis=axis or 0, dtype=dtype)
        widths = [(int(at == (axis or 0) % x.ndim), 0) for at in range(x.ndim)]
        return mx.pad(result, widths, constant_values=initial) if include_initial else result

    return scan


def _indices(fn: Function) -> Function:
    def find(*arrays: Any, **options: Any) -> Array:
        given = [mx.stop_gradient(mx.asarray(x)) for x in arrays]
        return fn(*given, **options).astype(mx.int32)

    return find


def _by_index(fn: Function) -> Function:
    """MLX refuses to differentiate if the indices were computed from the parameters."""
    return lambda x, indices, /, **options: fn(x, mx.stop_gradient(indices), **options)


xp.sum, xp.prod = _reduction(mx.sum), _reduction(mx.prod)
xp.cumulative_sum, xp.cumulative_prod = _cumulative(mx.cumsum, 0), _cumulative(mx.cumprod, 1)
xp.argmax, xp.argmin, xp.searchsorted = map(_indices, (mx.argmax, mx.argmin, mx.searchsorted))
xp.take, xp.take_along_axis = _by_index(mx.take), _by_index(partial(mx.take_along_axis, axis=-1))


@_in(xp)
def _argsort(
    x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Array:
    order = _indices(mx.argsort)(mx.flip(x, axis) if descending else x, axis=axis)
    return x.shape[axis] - 1 - mx.flip(order, axis) if descending else order


@_in(xp)
def _sort(x: Array, /, *, axis: int = -1, **options: bool) -> Array:
    return xp.take_along_axis(x, _argsort(x, axis=axis, **options), axis=axis)


def _root(total: Array, degree: float) -> Array:
    """`total ** (1 / degree)`, with a gradient of 0 at 0."""
    safe = _where(total == 0, 1, total)
    return _where(total == 0, 0, mx.sqrt(safe) if degree == 2 else safe ** (1 / degree))


@_in(xp)
def _std(x: Array, /, **options: Any) -> Array:
    return _root(mx.var(x, **options), 2)


# Linear algebra


@_in(xp)
def _matmul(x: Array, y: Array, /, **options: Any) -> Array:
    return autocast_matmul(partial(mx.matmul, **options), x, y)


@_in(xp)
def _tensordot(x: Array, y: Array, /, axes: Any = 2, **options: Any) -> Array:
    return autocast_tensordot(partial(mx.tensordot, axes=axes, **options), x, y, axes)


def _times(x: Array, y: Any, native: Function = mx.array.__matmul__) -> Array:
    return autocast_matmul(native, x, y)


mx.array.__matmul__ = _times


@_in(linalg)
def _vector_norm(x: Array, /, *, ord: float = 2, **options: Any) -> Array:
    if ord == 0:
        return mx.sum(x != 0, **options).astype(x.dtype)
    if math.isinf(ord) or ord == 1:
        return (mx.sum if ord == 1 else mx.max if ord > 0 else mx.min)(mx.abs(x), **options)
    if ord == 2 and not mx.issubdtype(x.dtype, mx.complexfloating):  # smooth where an entry is 0
        return _root(mx.sum(x * x, **options), 2)
    sizes = mx.abs(x)
    powers = _where(sizes == 0, 0 if ord > 0 else math.inf, _where(sizes == 0, 1, sizes) ** ord)
    return _root(mx.sum(powers, **options), ord)


@_in(linalg)
def _matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    if ord == "fro":
        return _vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    return mx.linalg.norm(x, ord, axis=(-2, -1), keepdims=keepdims, stream=mx.cpu)


for _name in ("det", "eigh", "eigvalsh", "inv", "pinv", "qr", "slogdet"):
    setattr(linalg, _name, partial(getattr(mx.linalg, _name), stream=mx.cpu))  # none runs on a GPU
for _name in ("matmul", "matrix_transpose", "outer", "tensordot", "vecdot"):
    setattr(linalg, _name, getattr(xp, _name))
linalg.svdvals = partial(mx.linalg.svd, compute_uv=False, stream=mx.cpu)
linalg.diagonal = partial(mx.diagonal, axis1=-2, axis2=-1)
linalg.trace = partial(mx.trace, axis1=-2, axis2=-1)


@_in(linalg)
def _svd(x: Array, /, *, full_matrices: bool = True) -> Any:
    u, s, vh = mx.linalg.svd(x, stream=mx.cpu)
    return (u, s, vh) if full_matrices else (u[..., : s.shape[-1]], s, vh[..., : s.shape[-1], :])


# MLX differentiates neither of these two.
_solved = mx.custom_function(lambda a, b: mx.linalg.solve(a, b, stream=mx.cpu))
_factored = mx.custom_function(lambda a: mx.linalg.cholesky(a, stream=mx.cpu))


@_solved.vjp
def _(arguments: Any, g: Array, result: Array) -> Any:
    of_b = _solved(arguments[0].mT, g)
    return -of_b @ result.mT, of_b


@_factored.vjp
def _(a: Array, g: Array, lower: Array) -> Array:
    inner = mx.tril(lower.mT @ g)
    symmetric = (inner + mx.tril(inner, -1).mT) / 2
    return _solved(lower.mT, _solved(lower.mT, symmetric).mT)


@_in(linalg)
def _solve(a: Array, b: Array, /) -> Array:
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    stack = mx.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _solved(*[mx.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b)])


@_in(linalg)
def _cholesky(a: Array, /, *, upper: bool = False) -> Array:
    return _factored(a).mT if upper else _factored(a)
