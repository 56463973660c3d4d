"""Ways round dtypes that a TensorFlow kernel lacks, or handles badly."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agnostic.errors import DataError
from agnostic_tensorflow._array import Tensor
from agnostic_tensorflow._internals import may_differentiate
from agnostic_tensorflow._operands import cast, scalar
from agnostic_tensorflow._promotion import HALF, REAL, SIGNED

_NARROW = frozenset((tf.bool, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64))
SAME_WIDTH = {dtype.size: dtype for dtype in SIGNED}
"""The signed integer dtype of each size in bytes."""


def in_int64(kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`kernel`, run in int64 for the rarer integer dtypes. Sums and products wrap the same."""
    dtype = tensors[0].dtype
    if dtype not in _NARROW:
        return kernel(*tensors)
    return cast(kernel(*(cast(x, tf.int64) for x in tensors)), dtype)


def in_float32(kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`kernel`, run in float32 for half precision, so that the result is rounded only once."""
    dtype = tensors[0].dtype
    if dtype not in HALF:
        return kernel(*tensors)
    return cast(kernel(*(cast(x, tf.float32) for x in tensors)), dtype)


def widened(kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Whichever of `in_int64` and `in_float32` applies."""
    return (in_float32 if tensors[0].dtype in HALF else in_int64)(kernel, *tensors)


def needs_gradient(x: Tensor) -> bool:
    """Whether it is worth extra operations to get a gradient right where TensorFlow's is not."""
    return x.dtype in REAL and may_differentiate()


def may_lose_nan(x: Tensor) -> bool:
    """Whether XLA may run the next operation. Its maximum and minimum pass over NaN on a CPU."""
    return x.dtype in REAL and not tf.executing_eagerly()


def select(condition: Tensor, x: Any, y: Any) -> Tensor:
    """`x` where `condition` holds and `y` elsewhere. One of them may be a Python number."""
    x = x if isinstance(x, tf.Tensor) else scalar(x, y.dtype)
    y = y if isinstance(y, tf.Tensor) else scalar(y, x.dtype)
    return tf.raw_ops.SelectV2(condition=condition, t=x, e=y)


def frozen(condition: Tensor, x: Tensor) -> Tensor:
    """`x`, without a gradient where `condition` holds."""
    return select(condition, tf.stop_gradient(x), x) if needs_gradient(x) else x


def steered(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value` with the derivatives of `surrogate`, where that is finite."""
    nothing = select(tf.math.is_finite(surrogate), tf.stop_gradient(surrogate) - surrogate, 0)
    return tf.stop_gradient(value) - nothing  # subtracting keeps the sign of a zero


def root(x: Tensor, degree: float = 2) -> Tensor:
    """A root of `x` whose gradient at zero is zero, as for a norm in PyTorch."""

    def plain(x: Tensor) -> Tensor:
        return tf.sqrt(x) if degree == 2 else tf.pow(x, scalar(1 / degree, x.dtype))

    if not needs_gradient(x) or degree < 0:
        return plain(x)
    zero = tf.equal(x, 0)
    return select(zero, 0, plain(select(zero, 1, x)))


def sort_keys(x: Tensor) -> Tensor:
    """Signed integers in the order of `x`, in which both zeros are equal and NaN comes last."""
    if x.dtype.is_complex:
        raise DataError("Complex numbers have no order. Use xp.real, xp.imag or xp.abs first.")
    if x.dtype == tf.uint64:
        return tf.bitwise.bitwise_xor(tf.bitcast(x, tf.int64), scalar(-(2**63), tf.int64))
    if not x.dtype.is_floating:
        return cast(x, tf.int64 if x.dtype in (tf.uint32, tf.int64) else tf.int32)
    x = tf.stop_gradient(cast(x, tf.float32) if x.dtype in HALF else x)
    bits = tf.bitcast(x, SAME_WIDTH[x.dtype.size])
    largest = scalar(int(bits.dtype.max), bits.dtype)
    signed = select(bits < 0, -tf.bitwise.bitwise_and(bits, largest), bits)
    return select(tf.math.is_nan(x), largest, signed)
