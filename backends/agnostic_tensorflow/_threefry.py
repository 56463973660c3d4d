"""Threefry on unsigned words.

With the portable twin's signed words, XLA takes three times as long to compile a training step
that draws from a folded key.
"""

import tensorflow as tf

from agnostic.random._threefry import _PARITY, _ROTATIONS
from agnostic_tensorflow._array import Tensor


def unsigned_threefry(key: Tensor, counters: Tensor) -> Tensor:
    """One block for each column of `counters[2, n]`."""
    k0, k1, x, y = (w for a in (key, counters) for w in tf.unstack(tf.bitcast(a, tf.uint32), 2))
    schedule = k0, k1, k0 ^ k1 ^ _PARITY
    x, y = x + k0, y + k1
    for group in range(1, 6):
        for distance in _ROTATIONS[1 - group % 2]:
            x += y
            y = (tf.bitwise.left_shift(y, distance) | tf.bitwise.right_shift(y, 32 - distance)) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return tf.bitcast(tf.stack([x, y]), tf.int32)
