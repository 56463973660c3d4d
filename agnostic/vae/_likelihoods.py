"""The likelihoods as plain functions of dense arrays, each giving one number for each row.

A count likelihood is the value that it would have if every count were zero, plus a term for each
count that is not. The decoders use the same terms, on the non-zeros alone.
"""

import math
from collections.abc import Callable
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import Array, Namespace, describe_array, portable
from agnostic.errors import DataError
from agnostic.optim._internal import DECAY
from agnostic.special import lgamma
from agnostic.vae._checks import checked

EPSILON = 1e-8


def multinomial_terms(xp: Namespace, y: Array, pi: Array) -> Array:
    return y * xp.log(pi + EPSILON)


def poisson_terms(xp: Namespace, y: Array, rate: Array) -> Array:
    # XLA's lgamma(1) is not exactly 0, which would add up over the padding of a batch.
    return xp.where(y > 0, y * xp.log(rate + EPSILON) - lgamma(y + 1), 0.0)


def negative_binomial_terms(xp: Namespace, y: Array, mean: Array, r: Array) -> Array:
    ways = lgamma(y + r) - lgamma(r) - lgamma(y + 1)
    return xp.where(y > 0, ways + y * xp.log((mean + EPSILON) / (mean + r)), 0.0)


def gaussian_terms(xp: Namespace, y: Array, mean: Array, variance: Array) -> Array:
    error = y - mean
    return -0.5 * (error * error / variance + xp.log(2 * math.pi * variance))


def multinomial_llik(y: Array, pi: Array, weights: Array | None = None) -> Array:
    """`Σ y log(π + 1e-8)`, without the multinomial coefficient.

    Here and in the other likelihoods, `y` is rows by features, the parameters broadcast to it, and
    `weights` has one factor for each feature. Parameters with a third, leading axis of samples give
    a result of samples by rows.

    >>> import numpy as np
    >>> multinomial_llik(np.array([[2.0, 0.0]]), np.array([[0.5, 0.5]])).round(4).tolist()
    [-1.3863]
    """
    return _summed(multinomial_terms, weights, y=y, pi=pi)


def poisson_llik(y: Array, rate: Array, weights: Array | None = None) -> Array:
    """The Poisson log-likelihood."""
    return _summed(lambda xp, y, rate: poisson_terms(xp, y, rate) - rate, weights, y=y, rate=rate)


def negative_binomial_llik(
    y: Array, mean: Array, inverse_dispersion: Array, weights: Array | None = None
) -> Array:
    """The negative binomial whose variance is `mean + mean² / inverse_dispersion`."""
    return _summed(
        _negative_binomial, weights, y=y, mean=mean, inverse_dispersion=inverse_dispersion
    )


def ambient_llik(
    y: Array,
    pi: Array,
    ambient: Array,
    rho: Array,
    inverse_dispersion: Array,
    weights: Array | None = None,
) -> Array:
    """The negative binomial with mean `L ((1 − ρ) π + ρ ambient)`, where `L` is the row's total.

    `rho` has the shape `[rows, 1]`, or is one number as an array.
    """

    def terms(xp: Namespace, y: Array, pi: Array, ambient: Array, rho: Array, r: Array) -> Array:
        mean = xp.sum(y, axis=1, keepdims=True) * ((1 - rho) * pi + rho * ambient)
        return _negative_binomial(xp, y, mean, r)

    named = {"pi": pi, "ambient": ambient, "rho": rho, "inverse_dispersion": inverse_dispersion}
    return _summed(terms, weights, y=y, **named)


def bernoulli_llik(y: Array, probability: Array, weights: Array | None = None) -> Array:
    """The Bernoulli log-likelihood, in which any `y` above zero counts as one."""

    def terms(xp: Namespace, y: Array, p: Array) -> Array:
        return xp.log(xp.where(y > 0, p, 1 - p) + EPSILON)

    return _summed(terms, weights, y=y, probability=probability)


def gaussian_llik(y: Array, mean: Array, variance: Array, weights: Array | None = None) -> Array:
    """The log-density of independent normal features."""
    return _summed(gaussian_terms, weights, y=y, mean=mean, variance=variance)


def smooth_topics(log_z: Array, alpha: float = 1e-4) -> Array:
    """`log((1 − α) z + α / K)`, which keeps a gradient flowing to every topic.

    >>> import numpy as np
    >>> np.exp(smooth_topics(np.array([[0.0, -np.inf]]), 0.1)).round(2).tolist()
    [[0.95, 0.05]]
    """
    alpha = checked("alpha", alpha, DECAY)

    def compute(backend: Backend, log_z: Array) -> Array:
        xp = backend.xp
        return xp.log((1 - alpha) * xp.exp(log_z) + alpha / log_z.shape[-1]) if alpha else log_z

    return portable(compute, log_z=log_z)


def _negative_binomial(xp: Namespace, y: Array, mean: Array, r: Array) -> Array:
    return negative_binomial_terms(xp, y, mean, r) - r * xp.log1p(mean / r)


def _summed(terms: Callable[..., Array], weights: Array | None, **arrays: Any) -> Array:
    """The weighted sum over features of `terms(xp, y, *parameters)`."""
    named = arrays if weights is None else {**arrays, "weights": weights}

    def compute(backend: Backend, y: Array, *others: Array) -> Array:
        xp = backend.xp
        for name, x in zip(named, (y, *others), strict=True):
            sides = zip(reversed(x.shape), reversed(y.shape), strict=False)
            if (
                y.ndim != 2
                or x.ndim > 2 + (name != "weights")
                or any(a not in (1, b) for a, b in sides)
            ):
                raise DataError(
                    f"Expected y as rows by features, and {name} in a shape that broadcasts to it, "
                    f"but y is {describe_array(y)} and {name} is {describe_array(x)}."
                )
        if len({x.shape[0] for x in others if x.ndim == 3} - {1}) > 1:
            found = [
                f"{n} is {describe_array(x)}" for n, x in zip(named, (y, *others), strict=True)
            ]
            raise DataError(f"Expected one number of samples, but {', '.join(found)}.")
        dtype = others[0].dtype if xp.isdtype(others[0].dtype, "real floating") else xp.float32
        floats = [xp.astype(x, dtype, copy=False) for x in (y, *others)]
        values = terms(xp, *floats[: len(arrays)])
        return xp.sum(values if weights is None else values * floats[-1], axis=-1)

    return portable(compute, **named)
