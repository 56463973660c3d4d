"""Draws. Element `i` comes from block `i` alone, so a longer draw starts with the shorter one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import Array, Namespace, device_near, dtype_name, is_whole, portable
from agnostic.errors import BackendError, DataError
from agnostic.random._keys import blocks, checked, fold, threefry, top_bits
from agnostic.random._window import Lengths, Part, part_of

MAX_ELEMENTS = 2**31 - 1

Shape = int | Sequence[int]


def bits(key: Array, shape: Shape = ()) -> Array:
    """Random 32-bit words, as int32.

    >>> import agnostic as ag
    >>> hex(bits(ag.random.key(0)))
    '0x6b200159'
    """
    return _draw(key, shape, lambda backend, first, second: first)


def uniform(key: Array, shape: Shape = (), dtype: Any = "float32") -> Array:
    """Uniform numbers in [0, 1), with 24 random bits in float32 and 53 in float64.

    A float32 draw is the float64 draw of the same key, cut short.
    """
    lengths = lengths_of(shape)

    def compute(backend: Backend, key: Array) -> Array:
        xp, real, native = backend.xp, real_dtype(backend, dtype), backend.primitives.get("uniform")
        key, part = _share(key, lengths)
        if native is not None and part is None and real == xp.float32:
            return xp.reshape(native(key, math.prod(lengths)), lengths)
        both = blocks(backend, key, _counters(xp, key, lengths, part))
        drawn = _coarse(xp, both, real)
        if real != xp.float32:
            drawn = drawn + xp.astype(top_bits(both[1, :], 29), real) * 2.0**-53
        return xp.reshape(drawn, lengths)

    return portable(compute, key=key)


def portable_uniform(xp: Namespace, key: Array, count: int) -> Array:
    """The twin of the primitive, which spares dropout the counters and the second words."""
    return _coarse(xp, threefry(xp, key, _counters(xp, key, (count,), None)), xp.float32)


def _coarse(xp: Namespace, both: Array, real: Any) -> Array:
    return xp.astype(top_bits(both[0, :], 24), real) * 2.0**-24


def normal(key: Array, shape: Shape = (), dtype: Any = "float32") -> Array:
    """Standard normal numbers, by the Box-Muller transform. None lies beyond ±6.67."""

    def transform(backend: Backend, first: Array, second: Array) -> Array:
        xp, real = backend.xp, real_dtype(backend, dtype)
        positive = (xp.astype(top_bits(first, 31), real) + 0.5) * 2.0**-31
        angle = xp.astype(second, real) * (math.pi * 2.0**-31)
        return xp.sqrt(-2.0 * xp.log(positive)) * xp.cos(angle)

    return _draw(key, shape, transform)


def permutation(key: Array, n: int) -> Array:
    """The numbers from 0 to `n` - 1 in random order, as int32."""
    if not is_whole(n):
        raise DataError(
            f"Expected a length to permute, but got a {type(n).__name__}. "
            "To shuffle x, use xp.take(x, permutation(key, x.shape[0]), axis=0)."
        )
    return _draw(key, n, lambda be, first, second: _order(be.xp, first, second), independent=False)


def _order(xp: Namespace, first: Array, second: Array) -> Array:
    """Sorts by both words, since ties in one would be common from 65,000 elements on."""
    minor = xp.argsort(second, stable=True)
    return xp.astype(xp.take(minor, xp.argsort(xp.take(first, minor), stable=True)), xp.int32)


def _draw(
    key: Array,
    shape: Shape,
    transform: Callable[[Backend, Array, Array], Array],
    *,
    independent: bool = True,
) -> Array:
    lengths = lengths_of(shape)

    def compute(backend: Backend, key: Array) -> Array:
        drawn = transform(backend, *words(backend, key, lengths, independent))
        return backend.xp.reshape(drawn, lengths)

    return portable(compute, key=key)


def words(
    backend: Backend, key: Array, lengths: Lengths, independent: bool = True
) -> tuple[Array, Array]:
    """The first and the second word of each element's block, as two vectors."""
    key, part = _share(key, lengths, independent)
    both = blocks(backend, key, _counters(backend.xp, key, lengths, part))
    return both[0, :], both[1, :]


def _share(key: Array, lengths: Lengths, independent: bool = True) -> tuple[Array, Part | None]:
    """The key of the next draw, and its part of the whole batch's draw unless it is all of it."""
    key, part = checked(key), part_of(lengths, independent)
    if part is None or isinstance(part, Part):
        return key, part
    return fold(key, "share", part), None


def _counters(xp: Namespace, key: Array, lengths: Lengths, part: Part | None) -> Array:
    if part is None:
        positions = xp.arange(math.prod(lengths), dtype=xp.int32, device=device_near(key))
    else:
        positions = _positions(xp, part, device_near(key))
    return xp.stack([positions, xp.zeros_like(positions)])


def _positions(xp: Namespace, part: Part, device: Any) -> Array:
    """Where the elements of `part` are in the whole draw. Beyond int32, they wrap around."""
    before, after = (xp.arange(x, dtype=xp.int32, device=device) for x in (part.before, part.after))
    rows = xp.asarray(list(part.rows), dtype=xp.int32, device=device)
    starts = (before[:, None] * part.total + rows[None, :]) * part.after
    return xp.reshape(starts[:, :, None] + after[None, None, :], (-1,))


def lengths_of(shape: Any) -> Lengths:
    """`shape`, if one draw can have it."""
    given = list(shape) if hasattr(shape, "__iter__") and not hasattr(shape, "dtype") else [shape]
    if not all(is_whole(length) and length >= 0 for length in given):
        raise DataError(f"Expected a shape of whole numbers that are not negative, not {shape!r}.")
    lengths = tuple([int(length) for length in given])
    if math.prod(lengths) > MAX_ELEMENTS:
        raise DataError(
            f"One draw holds at most {MAX_ELEMENTS:,} elements, but the shape is {lengths}. "
            "Draw it in parts, each from fold(key, part)."
        )
    return lengths


def real_dtype(backend: Backend, dtype: Any) -> Any:
    """The backend's `dtype`, if it can draw in that."""
    name = dtype_name(dtype)
    if name not in ("float32", "float64"):
        raise DataError(f"Expected float32 or float64 for a draw, but got {name}. Cast afterwards.")
    if backend.stored_dtype(name) != name:
        raise BackendError(
            f"The {backend.name} backend has {name} switched off. Draw float32, or switch on its "
            "64-bit types (for JAX, set JAX_ENABLE_X64=1 or use jax.enable_x64())."
        )
    return backend.native_dtype(name)
