"""The dtypes, and which one results when two meet.

Within a kind this is the standard's table. Across kinds, where the standard is silent, the higher
kind's dtype wins, as in PyTorch and JAX.
"""

from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from agnostic.errors import DataError
from agnostic.extend import dtype_name

DType = Any

SIGNED = (tf.int8, tf.int16, tf.int32, tf.int64)
UNSIGNED = (tf.uint8, tf.uint16, tf.uint32, tf.uint64)
HALF = (tf.float16, tf.bfloat16)
REAL = (*HALF, tf.float32, tf.float64)
COMPLEX = (tf.complex64, tf.complex128)

BOOLEAN, INTEGRAL, FLOATING, IMAGINARY = range(4)
KIND: dict[DType, int] = {
    tf.bool: BOOLEAN,
    **dict.fromkeys(SIGNED + UNSIGNED, INTEGRAL),
    **dict.fromkeys(REAL, FLOATING),
    **dict.fromkeys(COMPLEX, IMAGINARY),
}
SCALAR_KIND = {bool: BOOLEAN, int: INTEGRAL, float: FLOATING, complex: IMAGINARY}
DEFAULT = (tf.bool, tf.int32, tf.float32, tf.complex64)
"""The default dtype of each kind."""

_BY_NAME = {dtype.name: dtype for dtype in KIND}


def as_dtype(dtype: Any) -> DType:
    """TensorFlow's dtype for a name or for a dtype of any framework."""
    try:
        return _BY_NAME[dtype_name(dtype)]
    except KeyError:
        raise DataError(
            f"Expected one of the dtypes {', '.join(_BY_NAME)}, not {dtype!r}."
        ) from None


@cache
def promote(first: DType, second: DType) -> DType:
    """The dtype of an operation on arrays of these two."""
    low, high = sorted(map(as_dtype, (first, second)), key=KIND.__getitem__)
    if low == high or (KIND[low] < FLOATING and KIND[low] < KIND[high]):
        return high
    if KIND[high] == INTEGRAL:
        result = as_dtype(np.promote_types(low.name, high.name))
        if result.is_integer:
            return result
        raise DataError(f"No integer dtype holds both {low.name} and {high.name}. Use xp.astype.")
    double = 8 in (low.real_dtype.size, high.real_dtype.size)
    return COMPLEX[double] if high.is_complex else (tf.float32, tf.float64)[double]


def promote_scalar(dtype: DType, kind: int) -> DType:
    """The dtype of an operation on an array and a Python scalar of this kind."""
    return dtype if kind <= KIND[dtype] else promote(dtype, DEFAULT[kind])
