"""One tensor as bytes, by each method. ``docs/distributed.md`` specifies them.

A codec is given a flat float32 array whose largest magnitude is below 1. All work is on the host,
so the bytes do not depend on the backend.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

BLOCK = 256
"""How many 8-bit values share one scale."""
_HALF_SCALE = np.float32(2**15)
"""Fills float16's range, so that small entries keep their precision."""


class Codec(NamedTuple):
    """`count` is the number of entries of top-k, the rank of a low-rank form, and otherwise 0."""

    code: int
    parts: Callable[[Shape, int], list[tuple[str, int]]]
    """The dtype and length of each array that is sent."""
    decode: Callable[[Shape, list[np.ndarray]], np.ndarray]
    encode: Callable[[np.ndarray, int], list[Any]]
    most: Callable[[Shape], int] = lambda shape: 0
    """The greatest `count` for a shape."""


def _encode_int8(x: np.ndarray, count: int) -> list[Any]:
    scales = np.maximum.reduceat(np.abs(x), np.arange(0, x.size, BLOCK)) / np.float32(127)
    divisors = np.repeat(np.where(scales > 0, scales, 1), BLOCK)[: x.size]
    return [scales, np.clip(np.rint(x / divisors), -127, 127)]


def _decode_int8(shape: Shape, parts: list[np.ndarray]) -> np.ndarray:
    scales, values = parts
    return values * np.repeat(scales, BLOCK)[: values.size]


def _encode_sign(x: np.ndarray, count: int) -> list[Any]:
    return [[np.mean(np.abs(x), dtype=np.float64)], np.packbits(x < 0, bitorder="little")]


def _decode_sign(shape: Shape, parts: list[np.ndarray]) -> np.ndarray:
    negative = np.unpackbits(parts[1], count=math.prod(shape), bitorder="little")
    return (1 - 2 * negative.view(np.int8)) * parts[0]


def _encode_top(x: np.ndarray, count: int) -> list[Any]:
    """Of equal magnitudes the first are taken, so that no choice is left to the sorting code."""
    sizes = np.abs(x)
    least = np.partition(sizes, x.size - count)[x.size - count]
    chosen = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    indices = np.flatnonzero(chosen)
    return [indices, x[indices]]


def _decode_top(shape: Shape, parts: list[np.ndarray]) -> np.ndarray:
    (indices, values), dense = parts, np.zeros(math.prod(shape), np.float32)
    if np.any(indices[1:] <= indices[:-1]) or np.any(indices[-1:] >= np.uint64(dense.size)):
        raise ValueError("its indices are out of order or out of range")
    dense[indices] = values
    return dense


def _index_dtype(shape: Shape) -> str:
    size = math.prod(shape)
    return "<u2" if size <= 2**16 else "<u4" if size <= 2**32 else "<u8"


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """The squarest matrix that a tensor is, if its axes are parted in two without reordering."""
    forms = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(len(shape) + 1)]
    return min(forms, key=sum)


def _decode_low_rank(shape: Shape, parts: list[np.ndarray]) -> np.ndarray:
    rows, columns = matrix_shape(shape)
    return (parts[0].reshape(rows, -1) @ parts[1].reshape(columns, -1).T).reshape(-1)


def _largest_rank(shape: Shape) -> int:
    """The greatest rank whose factors are smaller than the tensor."""
    return max(math.prod(shape) - 1, 0) // max(sum(matrix_shape(shape)), 1)


DENSE = Codec(
    2,
    lambda shape, count: [("<f4", math.prod(shape))],
    lambda shape, parts: parts[0],
    lambda x, count: [x],
)
LOW_RANK = Codec(
    7,
    lambda shape, count: [("<f4", length * count) for length in matrix_shape(shape)],
    _decode_low_rank,
    DENSE.encode,
    _largest_rank,
)
CODECS = {
    "half": Codec(
        3,
        lambda shape, count: [("<f2", math.prod(shape))],
        lambda shape, parts: parts[0].astype(np.float32) / _HALF_SCALE,
        lambda x, count: [x * _HALF_SCALE],
    ),
    "int8": Codec(
        4,
        lambda shape, count: [("<f4", -(-math.prod(shape) // BLOCK)), ("i1", math.prod(shape))],
        _decode_int8,
        _encode_int8,
    ),
    "sign": Codec(
        5,
        lambda shape, count: [("<f4", 1), ("u1", -(-math.prod(shape) // 8))],
        _decode_sign,
        _encode_sign,
    ),
    "topk": Codec(
        6,
        lambda shape, count: [(_index_dtype(shape), count), ("<f4", count)],
        _decode_top,
        _encode_top,
        math.prod,
    ),
    "powersgd": LOW_RANK,
}
BY_CODE = {codec.code: codec for codec in (DENSE, *CODECS.values())}
