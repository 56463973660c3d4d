"""How the values of each dtype lie in a safetensors file."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend._internal import dtype_name, numpy_dtype
from agnostic.errors import BackendError, SnapshotError

Shape = tuple[int, ...]

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
"""The dtypes that safetensors has, with its names for them."""
NAMES = {code: name for name, code in CODES.items()}
WIDTHS = {code: int(re.findall(r"\d+|$", code)[0] or 8) // 8 for code in NAMES}

RAGGED = {"text": "T", "object[str]": "O", "object[bytes]": "O"}
"""Strings of any length: each one's size in bytes as an int64, and then all their bytes."""

_ONE_BYTE = re.compile(
    r"u?int[124]|float4_e2m1fn|float6_(e2m3|e3m2)fn|float8_(e3m4|e4m3|e4m3b11fnuz)"
)
_TIME = re.compile(r"(datetime|timedelta)64(\[([1-9][0-9]{0,8})?([YMWDhms]|[munpfa]s)\])?")
_FIXED_TEXT = re.compile(r"(str|bytes)\[([1-9][0-9]{0,7})\]")


class Carrier(NamedTuple):
    """The safetensors dtype that holds a dtype's values, and the axes that it adds at the end."""

    code: str
    axes: Shape = ()


@lru_cache(maxsize=256)
def carrier(name: str) -> Carrier | None:
    """What carries the dtype `name` of fixed width, or `None` if a file cannot hold it."""
    if name in CODES:
        return Carrier(CODES[name])
    if name == "complex128":
        return Carrier("F64", (2,))
    if _ONE_BYTE.fullmatch(name):
        return Carrier("U8")
    if _TIME.fullmatch(name):
        return Carrier("I64")
    if text := _FIXED_TEXT.fullmatch(name):
        return Carrier("U32" if text[1] == "str" else "U8", (int(text[2]),))
    return None


@lru_cache(maxsize=256)
def file_dtype(name: str) -> np.dtype[Any]:
    """The little-endian NumPy dtype for a name that has a `carrier`."""
    if text := _FIXED_TEXT.fullmatch(name):
        return np.dtype(f"<{'U' if text[1] == 'str' else 'S'}{text[2]}")
    try:
        dtype = numpy_dtype(name)
    except BackendError:
        raise SnapshotError(f"The dtype {name} needs a newer ml_dtypes. Upgrade it.") from None
    return dtype if np.little_endian else dtype.newbyteorder("<")


def stored_name(array: np.ndarray) -> str:
    """The name under which a file knows the dtype of `array`."""
    kind = array.dtype.kind
    if kind in "TO":
        if all(isinstance(item, str) for item in array.flat):
            return "text" if kind == "T" else "object[str]"
        if all(isinstance(item, bytes) for item in array.flat):
            return "object[bytes]"
        raise SnapshotError(
            "It is an array of Python objects that are not all strings, and nothing is pickled. "
            "Fill in missing values, give it a plain dtype with astype(), or use tolist()."
        )
    if kind in "US":
        name = f"str[{array.itemsize // 4}]" if kind == "U" else f"bytes[{array.itemsize}]"
    else:
        name = dtype_name(array.dtype)
    if carrier(name) is None:
        fields = array.dtype.names is not None
        way_out = "Store each field as an array" if fields else "Cast it with astype()"
        raise SnapshotError(f"A snapshot has no portable form for {array.dtype}. {way_out}.")
    return name


def pack_ragged(array: np.ndarray) -> np.ndarray:
    """The bytes that stand for an array of strings."""
    items = [x if isinstance(x, bytes) else x.encode(errors="surrogatepass") for x in array.flat]
    sizes = np.array([len(item) for item in items], "<i8")
    return np.frombuffer(b"".join([sizes.tobytes(), *items]), np.uint8)


def unpack_ragged(data: bytes, name: str, shape: Shape) -> np.ndarray:
    """The inverse of `pack_ragged`. Raises `ValueError` if `data` is not of that form."""
    count = math.prod(shape)
    sizes = np.frombuffer(data, "<i8", count).tolist()
    if min(sizes, default=0) < 0 or 8 * count + sum(sizes) != len(data):
        raise ValueError("the lengths of its strings do not add up")
    array, start = np.empty(count, RAGGED[name]), 8 * count
    for position, size in enumerate(sizes):
        item = data[start : start + size]
        array[position] = item if name == "object[bytes]" else item.decode(errors="surrogatepass")
        start += size
    return array.reshape(shape).copy()
