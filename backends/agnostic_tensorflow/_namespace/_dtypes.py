"""Functions about dtypes, and the namespace's description of itself."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from agnostic.errors import DataError
from agnostic_tensorflow._array import Array
from agnostic_tensorflow._devices import default_device, known_devices, moved
from agnostic_tensorflow._operands import ARRAYS, cast, common_dtype, tensor
from agnostic_tensorflow._promotion import (
    COMPLEX,
    HALF,
    KIND,
    REAL,
    SCALAR_KIND,
    SIGNED,
    UNSIGNED,
    DType,
    as_dtype,
    promote,
)

_KINDS = {
    "bool": (tf.bool,),
    "signed integer": SIGNED,
    "unsigned integer": UNSIGNED,
    "integral": SIGNED + UNSIGNED,
    "real floating": REAL,
    "complex floating": COMPLEX,
    "numeric": SIGNED + UNSIGNED + REAL + COMPLEX,
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    return as_dtype(x.dtype if isinstance(x, (*ARRAYS, np.ndarray, np.generic)) else x)


def astype(x: Any, dtype: DType, /, *, copy: bool = True, device: str | None = None) -> Array:
    given = tensor(x)
    result = cast(given, as_dtype(dtype))
    rounds = result is not given and result.dtype in HALF and given.dtype in REAL
    if rounds and not tf.executing_eagerly():
        # On a GPU, XLA drops a cast to half precision and back, unless something lies between.
        result = tf.where(tf.math.is_nan(given), result + np.nan, result)
    result = moved(result, device)
    return x if not copy and type(x) is Array and result is x.tensor else Array(result)


def can_cast(from_: Any, to: DType, /) -> bool:
    source, target = _dtype_of(from_), as_dtype(to)
    if (source.is_bool, source.is_integer) != (target.is_bool, target.is_integer):
        return False
    if source.is_integer:
        return np.can_cast(source.name, target.name)
    return promote(source, target) == target


def finfo(type: Any, /) -> FloatInfo:
    dtype = _dtype_of(type).real_dtype
    info = ml_dtypes.finfo(dtype.as_numpy_dtype)
    eps, largest, lowest, tiny = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, largest, lowest, tiny, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    dtype = _dtype_of(type)
    info = np.iinfo(dtype.as_numpy_dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DType, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise DataError(f"Expected a dtype or one of the kinds {list(_KINDS)}, not {kind!r}.")
    return as_dtype(dtype) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    scalars = [x for x in arrays_and_dtypes if type(x) in SCALAR_KIND]
    dtypes = [_dtype_of(x) for x in arrays_and_dtypes if type(x) not in SCALAR_KIND]
    if not dtypes:
        raise DataError("result_type needs at least one array or dtype.")
    return common_dtype(dtypes, scalars)


class __array_namespace_info__:
    """What the namespace supports."""

    def capabilities(self) -> dict[str, Any]:
        # Slicing has kernels for no more than eight axes.
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 8}

    def default_device(self) -> str:
        return default_device()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        return {
            "real floating": tf.float32,
            "complex floating": tf.complex64,
            "integral": tf.int32,
            "indexing": tf.int32,
        }

    def devices(self) -> tuple[str, ...]:
        return tuple(known_devices())

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        standard = [dtype for dtype in KIND if dtype not in HALF]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
