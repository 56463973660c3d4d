"""Compressed gradients as one message. ``docs/distributed.md`` specifies it.

The message holds no shapes. The reader takes them from its own parameters, so no bytes can make it
allocate more than those need. A change to the layout needs a new `VERSION`.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from agnostic._internal import check_version
from agnostic.backend._internal import describe_array, widened
from agnostic.distributed._buckets import Layout
from agnostic.distributed._codecs import BY_CODE, Codec, Shape
from agnostic.errors import DataError
from agnostic.tree._internal import describe

MAGIC, VERSION = b"AGGR", 1
_HEAD, _ENTRY, _CHECKSUM = struct.Struct("<4sH8s"), struct.Struct("<BhI"), 8
_ABSENT, _NOT_FINITE = 0, 1


class WireEntry(NamedTuple):
    """One tensor: the arrays of a codec, whose result is multiplied by `2 ** exponent`."""

    code: int
    exponent: int = 0
    number: int = 0
    """The codec's `count`."""
    parts: Sequence[np.ndarray] = ()

    @classmethod
    def of(cls, codec: Codec, shape: Shape, exponent: int, count: int, parts: Any) -> WireEntry:
        """An entry with `parts` in the dtypes that are sent."""
        pairs = zip(parts, codec.parts(shape, count), strict=True)
        return cls(
            codec.code, exponent, count, [np.asarray(x, d).reshape(-1) for x, (d, _) in pairs]
        )

    def decoded(self, shape: Shape, dtype: str) -> np.ndarray | None:
        """The tensor that this stands for."""
        if self.code not in BY_CODE:
            return None if self.code == _ABSENT else np.full(shape, np.nan, widened(dtype))
        with np.errstate(all="ignore"):
            flat = BY_CODE[self.code].decode(shape, list(self.parts))
            return scaled(flat.astype(widened(dtype), copy=False), self.exponent).reshape(shape)


ABSENT, NOT_FINITE = WireEntry(_ABSENT), WireEntry(_NOT_FINITE)


def scaled(x: np.ndarray, exponent: int) -> np.ndarray:
    """`x * 2 ** exponent`, as a new array."""
    return x * 2.0**exponent if abs(exponent) < 127 else np.ldexp(x, exponent)


class Wire:
    """Writes and reads the messages for one set of parameters."""

    def __init__(self, paths: list[str], layout: Layout) -> None:
        self._paths, self._layout = paths, layout
        named = [[path, list(shape)] for path, (shape, _) in zip(paths, layout, strict=True)]
        self._digest = xxh3_64_digest(json.dumps(named, separators=(",", ":")).encode())
        largest = sum(_ENTRY.size + 12 * math.prod(shape) for shape, _ in layout)
        self._limit = _HEAD.size + largest + _CHECKSUM

    def write(self, entries: Sequence[WireEntry]) -> bytes:
        pieces = [_HEAD.pack(MAGIC, VERSION, self._digest)]
        for entry in entries:
            pieces += [_ENTRY.pack(*entry[:3]), *[x.tobytes() for x in entry.parts]]
        body = b"".join(pieces)
        return body + xxh3_64_digest(body)

    def read(self, data: Any) -> list[np.ndarray | None]:
        body, at, tensors = self._body(data), _HEAD.size, []
        for path, (shape, dtype) in zip(self._paths, self._layout, strict=True):
            try:
                entry, at = _entry(body, at, shape)
                tensors.append(entry.decoded(shape, dtype))
            except (ValueError, struct.error) as error:
                raise _refused(f"are malformed at {describe(path)}: {error}") from None
        if at != len(body):
            raise _refused(f"go on for {len(body) - at:,} bytes after the last tensor")
        return tensors

    def _body(self, data: Any) -> memoryview:
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise DataError(
                f"Expected the bytes that compress_gradients gave, but got {describe_array(data)}."
            )
        view = memoryview(data)
        if view.nbytes > self._limit:
            raise _refused(
                f"are {view.nbytes:,} bytes long, and these parameters never need more than "
                f"{self._limit:,}"
            )
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        if len(view) < _HEAD.size + _CHECKSUM or view[:4] != MAGIC:
            raise _refused("are cut short, or are something else")
        _, version, digest = _HEAD.unpack_from(view)
        check_version("This message of compressed gradients", version, VERSION, DataError)
        if xxh3_64_digest(view[:-_CHECKSUM]) != view[-_CHECKSUM:]:
            raise _refused("are damaged or cut short: their checksum is wrong")
        if digest != self._digest:
            raise _refused("were made for parameters with other paths or shapes")
        return view[:-_CHECKSUM]


def _entry(body: memoryview, at: int, shape: Shape) -> tuple[WireEntry, int]:
    code, exponent, count = _ENTRY.unpack_from(body, at)
    at, parts = at + _ENTRY.size, []
    if code in BY_CODE:
        if count > (most := BY_CODE[code].most(shape)):
            raise ValueError(f"it counts {count:,} where at most {most:,} fit")
        for dtype, length in BY_CODE[code].parts(shape, count):
            parts.append(np.frombuffer(body, dtype, length, at))
            at += parts[-1].nbytes
    elif code not in (_ABSENT, _NOT_FINITE):
        raise ValueError(f"there is no method {code}")
    return WireEntry(code, exponent, count, parts), at


def _refused(why: str) -> DataError:
    return DataError(
        f"These compressed gradients {why}. Have them sent again, by compress_gradients of an "
        "optimizer with the same parameters."
    )
