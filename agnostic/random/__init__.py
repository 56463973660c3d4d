"""Counter-based random numbers that are the same on every backend.

A key is an array of two int32 words. Nothing here has state: the same key always gives the same
draw, and `fold` derives independent keys from it.

>>> import agnostic as ag
>>> key = ag.random.fold(ag.random.key(0), "noise", 3)
>>> ag.random.normal(key, (128, 10)).shape
(128, 10)
"""

from agnostic.random._distributions import bernoulli, categorical, randint, truncated_normal
from agnostic.random._draws import bits, normal, permutation, uniform
from agnostic.random._keys import fold, key

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold",
    "key",
    "normal",
    "permutation",
    "randint",
    "truncated_normal",
    "uniform",
]
