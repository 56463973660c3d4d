"""The linear algebra of the main namespace."""

from typing import Any

import tensorflow as tf

from agnostic.errors import DataError
from agnostic_tensorflow._array import Array, Tensor
from agnostic_tensorflow._namespace._binary import multiply
from agnostic_tensorflow._namespace._kernels import in_int64
from agnostic_tensorflow._namespace._manipulation import moveaxis
from agnostic_tensorflow._namespace._reductions import sum
from agnostic_tensorflow._namespace._unary import conj
from agnostic_tensorflow._operands import many_axes, pair, rank, tensor


def matmul(x1: Any, x2: Any, /) -> Array:
    x, y = pair(x1, x2)
    ranks = rank(x), rank(y)
    if 0 in ranks:
        raise DataError(f"matmul cannot take a scalar, but the shapes are {x.shape} and {y.shape}.")
    if ranks == (2, 2):
        return Array(in_int64(lambda x, y: tf.raw_ops.MatMul(a=x, b=y), x, y))
    x = tf.expand_dims(x, 0) if ranks[0] == 1 else x
    y = tf.expand_dims(y, 1) if ranks[1] == 1 else y
    product = in_int64(tf.linalg.matmul, x, y)
    added = [axis for axis, ndim in zip((-2, -1), ranks, strict=True) if ndim == 1]
    return Array(tf.squeeze(product, added) if added else product)


def matrix_transpose(x: Any, /) -> Array:
    return Array(tensor(x)).mT


def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Array:
    x, y = pair(x1, x2)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = many_axes(left, rank(x)), many_axes(right, rank(y))
    _check_contraction(x, y, left, right)
    return Array(in_int64(lambda x, y: tf.tensordot(x, y, [left, right] if left else 0), x, y))


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    x, y = (moveaxis(x, axis, -1).tensor for x in pair(x1, x2))
    _check_contraction(x, y, [-1], [-1])
    return sum(multiply(conj(x), y), axis=-1, dtype=x.dtype)


def _check_contraction(x: Tensor, y: Tensor, left: list[int], right: list[int]) -> None:
    first, second = [x.shape[axis] for axis in left], [y.shape[axis] for axis in right]
    if not tf.TensorShape(first).is_compatible_with(second):
        raise DataError(
            f"Axes that are summed over must match, but have sizes {first} and {second}."
        )
