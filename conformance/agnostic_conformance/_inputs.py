"""Inputs for cases. They do not come from `ag.random`, which is under test.

Cases share the shapes [3, 4] and [4] where they can, since eager JAX compiles each call anew for
each shape.
"""

import numpy as np


def generator(seed: int) -> np.random.RandomState:
    """NumPy's legacy generator, the one whose stream NumPy has promised never to change."""
    return np.random.RandomState(seed)


def rounded(values: np.typing.ArrayLike) -> np.ndarray:
    """`values` as float64 numbers that float32 holds exactly, so that both dtypes start alike."""
    return np.asarray(values, np.float32).astype(np.float64)


def normal(seed: int, *shape: int) -> np.ndarray:
    return rounded(generator(seed).standard_normal(shape))


def uniform(seed: int, low: float, high: float, *shape: int) -> np.ndarray:
    return rounded(generator(seed).uniform(low, high, shape))
