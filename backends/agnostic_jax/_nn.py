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
from agnostic_trace.xla import (
    Padding,
    PoolWindows,
    Shape,
    as_one_channel,
    batch_norm_channels_last,
    has_colours,
    lstm_backward,
    lstm_forward,
)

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
    if _on_cpu() and (groups > 1 or x.ndim > 4):  # XLA's gradients take 3 to 20 times as long
        return _twin("conv", x, weight, bias, stride, padding, dilation, groups)
    if _on_cpu() and has_colours(x, dilation):
        x, weight, stride, padding = as_one_channel(get_backend("jax"), x, weight, stride, padding)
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
    if _on_cpu():
        return _twin("conv_transpose", x, weight, bias, stride, padding, dilation, groups)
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
    if bias is not None and _on_cpu():
        # Its gradient is then a product. For a sum, XLA would first put the channels back in front.
        ones = jnp.ones((math.prod(y.shape[:-1]), 1), y.dtype)
        bias = (ones @ bias[None]).reshape(y.shape)
    return jnp.moveaxis(_biased(y, bias), -1, 1)


def batch_norm(x: Array, weight: Array, bias: Array, eps: float) -> Any:
    return batch_norm_channels_last(get_backend("jax"), x, weight, bias, eps)


def max_pool(x: Array, *geometry: Any) -> Array:
    backend, windows = get_backend("jax"), PoolWindows(*geometry)
    if not windows.are_small:
        return _twin("max_pool", x, *geometry)

    def jvp(primals: Any, tangents: Any) -> Any:
        y, taps = windows.maxima(backend, *primals)
        backward = functools.partial(windows.gradient, backend, primals[0].shape, taps)
        return y, *jax.vjp(backward, jnp.zeros_like(y))[1](*tangents)

    pool = jax.custom_jvp(lambda x: windows.maxima(backend, x)[0])
    pool.defjvp(jvp)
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


def _on_cpu() -> bool:
    """A traced array has no device. A wrong guess costs only time."""
    return jax.default_backend() == "cpu"


def _twin(name: str, *args: Any) -> Any:
    return TWINS[name](get_backend("jax"), *args)


def _jitted(fn: Function, *, gpu_half: bool = False) -> Function:
    """`fn` compiled for each choice of its arguments that are not arrays.

    It declines half precision, unless it is `gpu_half` and there is an accelerator.
    """

    @functools.cache
    def compiled(static: Shape) -> Function:
        return jax.jit(traceable(fn), static_argnums=static, inline=True)

    def call(*args: Any) -> Any:
        if args[0].dtype.itemsize < 4 and (not gpu_half or _on_cpu()):
            return NotImplemented
        static = [at for at, x in enumerate(args) if not isinstance(x, jax.Array)]
        return compiled(tuple(static))(*args)

    return call


NN_PRIMITIVES: dict[str, Function] = {
    **{name: _jitted(functools.partial(_twin, name)) for name in TWINS},
    **{f.__name__: _jitted(f, gpu_half=True) for f in (linear, conv, conv_transpose)},
    "batch_norm": _jitted(batch_norm),
    "max_pool": _jitted(max_pool),
    "lstm": _jitted(lstm),
    "sigmoid": _jitted(lax.logistic),
}
