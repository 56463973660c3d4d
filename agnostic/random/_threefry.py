"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), in int32 arithmetic.

Signed words, because several frameworks have little arithmetic on unsigned ones. Sums wrap around
alike in both, so only the right shift differs.
"""

from agnostic.backend import Backend
from agnostic.backend._internal import Array, Namespace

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
