"""Bringing data to the host and fitting its dtype to a backend, without changing values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend._arrays import dtype_name, is_array, numpy_dtype
from agnostic.backend._registry import backend_of
from agnostic.errors import BackendError

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend


def host_array(data: Any, dtype: str | None) -> np.ndarray:
    """`data` as a NumPy array in native byte order, cast to `dtype` if one is given."""
    if isinstance(data, (np.ndarray, np.generic)):
        array = np.asarray(data)
    elif is_array(data):
        array = backend_of(data).to_host(data)
    else:
        array = _from_python(data, dtype)
    if not is_array(array):
        raise BackendError(f"Expected numbers to make an array of, but got {array.dtype} values.")
    if dtype is not None:
        return array.astype(numpy_dtype(dtype), copy=False)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def narrow(backend: Backend, array: np.ndarray) -> np.ndarray:
    """`array` in the dtype that `backend` stores it as; an error if a value could change."""
    name = dtype_name(array.dtype)
    stored = backend.stored_dtype(name)
    if stored == name:
        return array
    if array.dtype.kind in "iu" and _fits(array, stored):
        return array.astype(stored)
    raise BackendError(
        f"The {backend.name} backend would store these {name} values as {stored}, which can change "
        f"them. Pass dtype={stored!r} to accept that, or switch on the framework's 64-bit types "
        "(for JAX, set JAX_ENABLE_X64=1 or use jax.enable_x64())."
    )


def _from_python(data: Any, dtype: str | None) -> np.ndarray:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise BackendError(
            f"Cannot make an array of this {type(data).__name__}: {error}"
        ) from error
    if dtype is not None or not _is_python(data):
        return array
    if array.dtype.kind == "i":
        return array.astype("int32") if _fits(array, "int32") else array
    return array.astype({"f": "float32", "c": "complex64"}.get(array.dtype.kind, array.dtype))


def _is_python(data: Any) -> bool:
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return type(data) in (bool, int, float, complex, list, tuple, range)


def _fits(array: np.ndarray, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    return not array.size or limits.min <= int(array.min()) <= int(array.max()) <= limits.max
