"""TensorFlow's own kernels for the core's named primitives."""

from types import MappingProxyType

import tensorflow as tf

from agnostic_tensorflow._array import Array
from agnostic_tensorflow._operands import floating, pair, tensor


def lgamma(x: Array) -> Array:
    return Array(tf.math.lgamma(floating(x)))


def scatter_add(values: Array, indices: Array, size: int) -> Array:
    return Array(tf.math.unsorted_segment_sum(tensor(values), tensor(indices), size))


def sparse_matmul(rows: Array, cols: Array, values: Array, dense: Array, size: int) -> Array:
    weights, table = pair(values, dense)
    terms = weights[:, None] * tf.gather(table, tensor(cols))
    return Array(tf.math.unsorted_segment_sum(terms, tensor(rows), size))


def sampled_matmul(rows: Array, cols: Array, a: Array, b: Array) -> Array:
    left, right = pair(a, b)
    return Array(tf.reduce_sum(tf.gather(left, tensor(rows)) * tf.gather(right, tensor(cols)), 1))


PRIMITIVES = MappingProxyType(
    {f.__name__: f for f in (lgamma, scatter_add, sparse_matmul, sampled_matmul)}
)
