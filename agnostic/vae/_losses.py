"""The parts of any VAE's loss. The Gaussians are elementwise, and the bounds sum and average."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from agnostic import random
from agnostic.backend import Backend
from agnostic.backend._internal import (
    Array,
    Namespace,
    describe_array,
    device_near,
    dtype_name,
    is_array,
    portable,
)
from agnostic.errors import DataError
from agnostic.optim._internal import NON_NEGATIVE, number, whole_number
from agnostic.special import logsumexp
from agnostic.special._internal import on_reals
from agnostic.vae._checks import checked

_CONSTANT = number("an array or a finite number", lambda x: True)


def reparameterize(key: Array, mean: Array, log_var: Any, samples: int | None = None) -> Array:
    """`mean + exp(log_var / 2) ε` for standard normal `ε`, so that gradients reach both.

    The result has the shape of `mean`, after a leading axis of `samples` if that is given.
    """
    leading = () if samples is None else (whole_number("samples", samples, least=1),)

    def compute(backend: Backend, key: Array, mean: Array) -> Array:
        def draw(xp: Namespace, mean: Array, log_var: Array) -> Array:
            noise = random.normal(key, (*leading, *mean.shape), dtype_name(mean.dtype))
            return mean + xp.exp(log_var / 2) * noise

        return _elementwise(draw, mean=mean, log_var=log_var)

    return portable(compute, key=key, mean=mean)


def gaussian_kl(
    mean: Array, log_var: Any, prior_mean: Any = 0.0, prior_log_var: Any = 0.0
) -> Array:
    """`KL(N(mean, exp(log_var)) ‖ prior)` for each entry of `mean`. Nothing is summed.

    >>> import numpy as np
    >>> gaussian_kl(np.array([[0.0, 2.0]]), np.zeros((1, 2))).tolist()
    [[0.0, 2.0]]
    """

    def divergence(xp: Namespace, mean: Array, log_var: Array, centre: Array, log: Array) -> Array:
        gap, log_ratio = mean - centre, log_var - log
        return (gap * gap * xp.exp(-log) + (xp.expm1(log_ratio) - log_ratio)) / 2

    prior = {"prior_mean": prior_mean, "prior_log_var": prior_log_var}
    return _elementwise(divergence, mean=mean, log_var=log_var, **prior)


def gaussian_log_density(z: Array, mean: Any = 0.0, log_var: Any = 0.0) -> Array:
    """`log N(z; mean, exp(log_var))` for each entry of `z`. Nothing is summed."""

    def density(xp: Namespace, z: Array, mean: Array, log_var: Array) -> Array:
        gap = z - mean
        return (gap * gap * xp.exp(-log_var) + (log_var + math.log(2 * math.pi))) / -2

    return _elementwise(density, z=z, mean=mean, log_var=log_var)


def elbo(llik: Array, kl: Array, *, beta: Any = 1.0, free_bits: float = 0.0) -> Array:
    """The evidence lower bound for each row, averaged over the rows. Minimize its negative.

    That is `mean(llik) - beta Σⱼ max(free_bits, mean(kl[:, j]))` for `llik[rows]` and
    `kl[rows, ...]`, where `j` runs over the latent dimensions. `free_bits` is in nats. `beta` may
    be a scalar array, to anneal it in compiled code.

    >>> import numpy as np
    >>> float(elbo(np.array([-3.0, -5.0]), np.array([[0.0, 1.0], [0.0, 3.0]]), free_bits=0.5))
    -6.5
    """
    free_bits = checked("free_bits", free_bits, NON_NEGATIVE)
    weight = {"beta": beta} if _is_traceable(beta) else {}
    if not weight:
        beta = checked("beta", beta, NON_NEGATIVE)
    elif beta.ndim:
        raise DataError(f"Expected a number or a scalar for beta, but got {describe_array(beta)}.")

    def bound(xp: Namespace, llik: Array, kl: Array, beta: Any = beta) -> Array:
        if llik.ndim != 1 or tuple(kl.shape)[:1] != tuple(llik.shape) or not llik.shape[0]:
            raise _misfit("llik[rows] and kl[rows, ...]", llik=llik, kl=kl)
        each = xp.mean(kl, axis=0)
        return xp.mean(llik) - beta * xp.sum(xp.clip(each, free_bits, None) if free_bits else each)

    return _on_reals(bound, llik=llik, kl=kl, **weight)


def importance_weighted_bound(llik: Array, log_prior: Array, log_posterior: Array) -> Array:
    """The log of the mean over samples of `p(x | z) p(z) / q(z | x)`, averaged over the rows.

    `llik` is `[samples, rows]`. The two log-densities are `[samples, rows, ...]`, and are summed
    over the latent dimensions. With more samples the bound rises towards `log p(x)`.
    """

    def bound(xp: Namespace, llik: Array, prior: Array, posterior: Array) -> Array:
        shape, latent = tuple(llik.shape), tuple(prior.shape)
        if len(shape) != 2 or 0 in shape or latent[:2] != shape or tuple(posterior.shape) != latent:
            expected = (
                "llik[samples, rows], and two log-densities of one shape [samples, rows, ...]"
            )
            raise _misfit(expected, llik=llik, log_prior=prior, log_posterior=posterior)
        ratios = xp.reshape(prior - posterior, (*shape, math.prod(latent[2:])))
        return xp.mean(logsumexp(llik + xp.sum(ratios, axis=2), axis=0)) - math.log(shape[0])

    return _on_reals(bound, llik=llik, log_prior=log_prior, log_posterior=log_posterior)


def _is_traceable(x: Any) -> bool:
    """Whether `x` is an array, and not one of NumPy's scalars, which suit any backend."""
    return is_array(x) and not isinstance(x, np.generic)


def _on_reals(compute: Callable[..., Array], **arrays: Array) -> Array:
    return portable(lambda be, *given: on_reals(be, partial(compute, be.xp), *given), **arrays)


def _elementwise(formula: Callable[..., Array], **given: Any) -> Array:
    """`formula(xp, *given)`, where each of the others is a number or broadcasts to the first."""
    main, *others = given
    numbers = {n: checked(n, given[n], _CONSTANT) for n in others if not _is_traceable(given[n])}
    names = [name for name in given if name not in numbers]

    def compute(xp: Namespace, first: Array, *rest: Array) -> Array:
        values = dict(zip(names, (first, *rest), strict=True))
        for name, x in values.items():
            sides = zip(reversed(x.shape), reversed(first.shape), strict=False)
            if x.ndim > first.ndim or any(a not in (1, b) for a, b in sides):
                expected = f"{name} in a shape that broadcasts to that of {main}"
                raise _misfit(expected, **{main: first, name: x})
        like = {"dtype": first.dtype, "device": device_near(first)}
        values |= {name: xp.asarray(x, **like) for name, x in numbers.items()}
        return formula(xp, *[values[name] for name in given])

    return _on_reals(compute, **{name: given[name] for name in names})


def _misfit(expected: str, **arrays: Array) -> DataError:
    found = ", ".join(f"{name} is {describe_array(x)}" for name, x in arrays.items())
    return DataError(f"Expected {expected}, but {found}.")
