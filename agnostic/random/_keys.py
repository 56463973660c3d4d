"""Keys, and Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011) in int32.

Signed words, because several frameworks have little arithmetic on unsigned ones. Sums wrap around
alike in both, so only the right shift differs.

The second word of a counter says what its block is for: 0 for a draw, 1 for folding in an int32,
and a negative number for folding in a digest. No two uses of one key share a counter.
"""

import hashlib
from functools import partial
from typing import Any

import numpy as np

from agnostic.backend import Backend, get_backend
from agnostic.backend._internal import (
    Array,
    Namespace,
    describe_array,
    device_near,
    dtype_name,
    is_array,
    is_whole,
    portable,
    trace_time_constant,
)
from agnostic.errors import DataError

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA


def top_bits(words: Array, count: int) -> Array:
    """The highest `count` bits of each word, as a number that is not negative."""
    return (words >> (32 - count)) & ((1 << count) - 1)


def threefry(xp: Namespace, key: Array, counters: Array) -> Array:
    """The portable twin of the primitive: one block for each column of `counters[2, n]`."""
    # Slices and not elements, since NumPy warns when a scalar wraps around.
    schedule = (key[:1], key[1:], key[:1] ^ key[1:] ^ PARITY)
    x, y = counters[0, :] + schedule[0], counters[1, :] + schedule[1]
    for group in range(1, 6):
        for distance in ROTATIONS[1 - group % 2]:
            x = x + y
            y = ((y << distance) | top_bits(y, distance)) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return xp.stack([x, y])


def blocks(backend: Backend, key: Array, counters: Array) -> Array:
    """`threefry`, by the backend's own primitive where it has one."""
    native = backend.primitives.get("threefry")
    return threefry(backend.xp, key, counters) if native is None else native(key, counters)


_INDEX = 1
_SIGN = 1 << 31


def key(seed: int, backend: Any = "numpy", *, device: str | None = None) -> Array:
    """The key for `seed`, from 0 to 2**64 - 1: its high word and its low word.

    >>> key(2**32 + 7).tolist()
    [1, 7]
    """
    if not is_whole(seed) or not 0 <= int(seed) < 1 << 64:
        raise DataError(
            f"Expected a whole number from 0 to 2**64 - 1 as the seed, but got {seed!r}."
        )
    words = np.array(divmod(int(seed), 1 << 32), np.uint32).view(np.int32)
    backend = get_backend(backend)
    return backend._uncommitted(words) if device is None else backend.asarray(words, device=device)


def fold(key: Array, *parts: Any) -> Array:
    """A new key for each sequence of names and indices, independent of `key` and of each other.

    An index is a Python integer or, where it changes inside compiled code, an int32 scalar array.
    Both give the same key.

    >>> fold(key(0), "noise", 3).tolist() == fold(fold(key(0), "noise"), 3).tolist()
    True
    """
    if not parts:
        return portable(lambda backend, key: checked(key), key=key)
    for part in parts:
        if isinstance(part, str) or is_whole(part):
            key = portable(partial(_fold_counter, counter=_counter(part)), key=key)
        elif is_array(part) and tuple(part.shape) == () and dtype_name(part.dtype) == "int32":
            key = portable(_fold_index, key=key, index=part)
        else:
            raise DataError(
                "Expected a name, an integer or an int32 scalar array to fold into the key, but "
                f"got {describe_array(part)}. Cast an index with xp.astype(index, xp.int32)."
            )
    return key


def checked(key: Array) -> Array:
    """`key`, if it is one."""
    if tuple(key.shape) != (2,) or dtype_name(key.dtype) != "int32":
        raise DataError(
            f"Expected a key, which is an int32[2] array, but got {describe_array(key)}. "
            "Make one with ag.random.key(seed, backend=...)."
        )
    return key


def _fold_counter(backend: Backend, key: Array, counter: tuple[int, int]) -> Array:
    if (folded := _at_once(backend, key, None, *counter)) is not NotImplemented:
        return folded
    xp = backend.xp
    column = xp.asarray([[counter[0]], [counter[1]]], dtype=xp.int32, device=device_near(key))
    return blocks(backend, key, column)[:, 0]


def _fold_index(backend: Backend, key: Array, index: Array) -> Array:
    if (folded := _at_once(backend, key, index, 0, _INDEX)) is not NotImplemented:
        return folded
    xp = backend.xp
    column = xp.reshape(xp.stack([index, xp.full_like(index, _INDEX)]), (2, 1))
    return blocks(backend, key, column)[:, 0]


def _at_once(backend: Backend, key: Array, index: Array | None, first: int, second: int) -> Any:
    """The primitive ``_fold``: the block for a counter, with `index` in place of its `first`."""
    key, native = checked(key), backend.primitives.get("_fold")
    return NotImplemented if native is None else native(key, index, first, second)


def _counter(part: Any) -> tuple[int, int]:
    if isinstance(part, str):
        return _digest(b"name", part.encode("utf-8", "surrogatepass"))
    if -_SIGN <= int(part) < _SIGN:
        return int(part), _INDEX
    return _digest(b"integer", f"{int(part):x}".encode())


@trace_time_constant
def _digest(kind: bytes, data: bytes) -> tuple[int, int]:
    digest = hashlib.blake2b(data, digest_size=8, person=kind).digest()
    first, second = (int.from_bytes(digest[at : at + 4], "little", signed=True) for at in (0, 4))
    return first, second | -_SIGN
