"""The primitives of `ag.nn` on JAX.

Each is one `jax.jit` call, since op by op a new shape compiles every operation of a portable twin,
and a loop compiles at every call. Convolution and pooling put the channels last, where XLA wants
them, and it cancels the transposes between one layer and the next.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from agnostic.backend import get_backend
from agnostic.extend import Array
from agnostic.nn._internal import TWINS
from agnostic_jax._control import traceable
from agnostic_trace.xla import MAX_TAPS, BlockedWindows, Padding, Shape, lstm_backward, lstm_forward

Function = Callable[..., Any]


def linear(x: Array, weight: Array, bias: Array) -> Array:
    """Without a transpose, which the gradient would have to undo in a copy."""
    y = lax.dot_general(x.reshape(-1, x.shape[-1]), weight, (((1,), (1,)), ((), ())))
    return _biased(y, bias).reshape(*x.shape[:-1], -1)


def _biased(y: Array, bias: Array) -> Array:
    """In at least float32, since XLA sums the gradient of `bias` in the dtype of the addition."""
    wide = jnp.promote_types(y.dtype, jnp.float32)
    return y if bias is None else (y.astype(wide) + bias.astype(wide)).astype(y.dtype)


def conv(
    x: Array,
    weight: Array,
    bias: Array,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Array:
    return _convolved(x, weight, bias, groups, stride, padding, None, dilation)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Array:
    inputs, share, *kernel = weight.shape
    weight = weight.reshape(groups, -1, share, *kernel).swapaxes(1, 2)
    weight = jnp.flip(weight.reshape(-1, inputs // groups, *kernel), range(2, x.ndim))
    axes = zip(kernel, padding, dilation, strict=True)
    margins = [(d * (k - 1) - before, d * (k - 1) - after) for k, (before, after), d in axes]
    return _convolved(x, weight, bias, groups, (1,) * len(kernel), margins, stride, dilation)


def _convolved(x: Array, weight: Array, bias: Array, groups: int, *geometry: Any) -> Array:
    axes = "DHW"[2 - x.ndim :]
    layouts = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    kernel = weight.transpose(*range(2, x.ndim), 1, 0)
    y = lax.conv_general_dilated(jnp.moveaxis(x, 1, -1), kernel, *geometry, layouts, groups)
    if bias is not None and jax.default_backend() == "cpu":
        # Its gradient is then a product. For a sum, XLA would first put the channels back in front.
        ones = jnp.ones((math.prod(y.shape[:-1]), 1), y.dtype)
        bias = (ones @ bias[None]).reshape(y.shape)
    return jnp.moveaxis(_biased(y, bias), -1, 1)


def max_pool(x: Array, kernel: Shape, *geometry: Any) -> Array:
    if math.prod(kernel) > MAX_TAPS:
        return _twin("max_pool", x, kernel, *geometry)
    windows = BlockedWindows(get_backend("jax"), x.shape[2:], kernel, *geometry)
    pool = jax.custom_jvp(lambda x: windows.maxima(x)[0])
    pool.defjvps(lambda tangent, _, x: windows.picked(tangent, windows.maxima(x)[1]))
    return jnp.moveaxis(pool(jnp.moveaxis(x, 1, -1)), -1, 1)


def lstm(x: Array, h: Array, c: Array, w_ih: Array, w_hh: Array, b_ih: Array, b_hh: Array) -> Any:
    bias = jnp.zeros_like(w_hh[:, 0]) if b_ih is None else b_ih + b_hh
    return tuple(_lstm([x, h, c, w_ih, w_hh, bias]))


@jax.custom_jvp
def _lstm(arrays: list[Array]) -> list[Array]:
    return lstm_forward(get_backend("jax"), arrays)[0]


@_lstm.defjvp
def _lstm_jvp(primals: Any, tangents: Any) -> Any:
    """The transpose of the backward pass, which a gradient transposes back. So `jax.jvp` works."""
    backend = get_backend("jax")
    results, residuals = lstm_forward(backend, *primals)
    backward = functools.partial(lstm_backward, backend, residuals)
    return results, *jax.vjp(backward, list(map(jnp.zeros_like, results)))[1](*tangents)


def _twin(name: str, *args: Any) -> Any:
    return TWINS[name](get_backend("jax"), *args)


def _jitted(fn: Function, *, half: bool = False) -> Function:
    """`fn` compiled for each choice of its arguments that are not arrays."""

    @functools.cache
    def compiled(static: Shape) -> Function:
        return jax.jit(traceable(fn), static_argnums=static, inline=True)

    def call(*args: Any) -> Any:
        if args[0].dtype.itemsize < 4 and not half:
            return NotImplemented
        static = [at for at, x in enumerate(args) if not isinstance(x, jax.Array)]
        return compiled(tuple(static))(*args)

    return call


NN_PRIMITIVES: dict[str, Function] = {
    **{name: _jitted(functools.partial(_twin, name)) for name in TWINS},
    **{f.__name__: _jitted(f, half=True) for f in (linear, conv, conv_transpose, max_pool)},
    "lstm": _jitted(lstm),
    "sigmoid": _jitted(lax.logistic),
}
