"""The named primitives on TensorFlow.

An index out of range is an error, or gives NaN in compiled code, which cannot raise one.
"""

from types import MappingProxyType

import tensorflow as tf

from agnostic.special._twins import in_range, or_nan
from agnostic_tensorflow import _namespace as xp
from agnostic_tensorflow._array import Array
from agnostic_tensorflow._operands import floating, pair, tensor
from agnostic_tensorflow._sparse import is_on_host, on_host, sampled, sparse
from agnostic_tensorflow._threefry import unsigned_threefry
from agnostic_trace import host


def lgamma(x: Array) -> Array:
    return Array(tf.math.lgamma(floating(x)))


def scatter_add(values: Array, indices: Array, size: int) -> Array:
    valid = in_range(xp, "indices", indices, size)
    return or_nan(xp, valid, tf.math.unsorted_segment_sum(tensor(values), tensor(indices), size))


def sparse_matmul(rows: Array, cols: Array, values: Array, dense: Array, size: int) -> Array:
    weights, table = pair(values, dense)
    return Array(sparse(tensor(rows), tensor(cols), weights, table, size))


def sampled_matmul(rows: Array, cols: Array, a: Array, b: Array) -> Array:
    return Array(sampled(tensor(rows), tensor(cols), *pair(a, b)))


def threefry(key: Array, counters: Array) -> Array:
    if is_on_host(counters.tensor):
        return Array(on_host(host.threefry, [key.tensor, counters.tensor]))
    return Array(unsigned_threefry(key.tensor, counters.tensor))


PRIMITIVES = MappingProxyType(
    {f.__name__: f for f in (lgamma, scatter_add, sparse_matmul, sampled_matmul, threefry)}
)
