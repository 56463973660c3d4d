"""The losses of `ag.vae`, and each likelihood: its function, and its decoder on the non-zeros."""

from typing import Any

import numpy as np

from agnostic import random, vae
from agnostic.extend import Array, Tree
from agnostic.vae._internal import DECODERS
from agnostic_conformance._areas._derivatives import Inputs, derivatives
from agnostic_conformance._case import Case, CaseContext, normal, rounded, uniform

_FUNCTIONS: dict[str, Any] = {
    "multinomial": vae.multinomial_llik,
    "poisson": vae.poisson_llik,
    "nb": vae.negative_binomial_llik,
    "nb_ambient": vae.ambient_llik,
    "bernoulli": vae.bernoulli_llik,
    "gaussian": vae.gaussian_llik,
}


def decoder_params(likelihood: str, seed: int = 0) -> dict[str, np.ndarray]:
    """Parameters for a decoder of 3 topics and 4 features."""
    dispersion = {"log_inverse_dispersion": normal(seed + 2, 4)}
    ambient = {"ambient": normal(seed + 3, 4), "rho_slope": 0.25, "rho_intercept": -2.0}
    own: dict[str, Any] = {
        "nb": dispersion,
        "nb_ambient": dispersion | ambient,
        "bernoulli": {"log_scale": -0.25},
        "gaussian": {"log_variance": uniform(seed + 2, 0, 2, 4)},
    }
    params = {"weight": normal(seed, 3, 4), "bias": normal(seed + 1, 4), **own.get(likelihood, {})}
    return {name: rounded(x) for name, x in params.items()}


def _likelihood(
    context: CaseContext,
    likelihood: str,
    inputs: Inputs,
    names: list[str],
    y: np.ndarray,
    null: np.ndarray,
    weights: np.ndarray,
) -> list[Tree]:
    """The decoder's inputs are `log_z`, and then its parameters with these `names`."""
    decoder = DECODERS[likelihood](4, 3, weights=weights)

    def apply(name: str, fixed: dict[str, Any], first: Array, *rest: Array) -> Array:
        if name == "function":
            return _FUNCTIONS[likelihood](fixed["y"], first, *rest, fixed["weights"])
        batch = vae.SparseBatch(**fixed["entries"], shape=(3, 4))
        params, log_z = dict(zip(names, rest, strict=True)), vae.smooth_topics(first, 0.01)
        return decoder.forward_with_llik(params, log_z, batch, fixed["null"])[1]

    rows, cols = np.array(np.nonzero(y), np.int32)
    entries = {"rows": rows, "cols": cols, "values": y[rows, cols]}
    fixed = {"y": y, "weights": weights, "entries": entries, "null": null}
    return derivatives(context, apply, inputs, 1, fixed)


def _case(likelihood: str, *arguments: np.ndarray) -> Case:
    params = decoder_params(likelihood)
    log_z = rounded(np.log([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [0.0625, 0.1875, 0.75]]))
    given = {
        "likelihood": likelihood,
        "inputs": {"function": list(arguments), "decoder": [log_z, *params.values()]},
        "names": list(params),
        "y": rounded([[3, 0, 1, 0], [0, 0, 7, 2], [1, 12, 0, 4]]),
        "null": uniform(5, 0.5, 1.5, 3, 4),
        "weights": rounded([1, 0.5, 2, 1]),
    }
    return Case(f"vae/{likelihood}", _likelihood, given, 2e-5, quick=likelihood == "multinomial")


def _losses(context: CaseContext, inputs: Inputs, seed: int, y: np.ndarray) -> list[Tree]:
    def apply(name: str, fixed: list[Array], mean: Array, log_var: Array, *prior: Array) -> Array:
        key, y = fixed
        z = vae.reparameterize(key, mean, log_var, 2)
        llik = vae.poisson_llik(y, z * z + 1)
        if name == "elbo":
            kl = vae.gaussian_kl(mean, log_var, *prior)
            return vae.elbo(llik[0, :], kl, beta=0.5, free_bits=1.0)
        densities = vae.gaussian_log_density(z, *prior), vae.gaussian_log_density(z, mean, log_var)
        return vae.importance_weighted_bound(llik, *densities)

    return derivatives(context, apply, inputs, 1, [random.key(seed), y])


_GAUSSIANS = [normal(9, 3, 4), uniform(10, -1, 1, 3, 4), normal(11, 4), uniform(12, -1, 1, 4)]
_LOSSES = {
    "inputs": {"elbo": _GAUSSIANS, "importance_weighted_bound": _GAUSSIANS},
    "seed": 3,
    "y": rounded(np.arange(12).reshape(3, 4) % 5),
}
_PI = rounded(np.array([[4, 1, 2, 1], [1, 1, 5, 1], [1, 3, 1, 3]]) / 8)
_MEAN, _SPREAD = uniform(6, 0.2, 6, 3, 4), uniform(7, 0.5, 4, 4)

CASES = [
    _case("multinomial", _PI),
    _case("poisson", _MEAN),
    _case("nb", _MEAN, _SPREAD),
    _case("nb_ambient", _PI, _PI[2], uniform(8, 0.1, 0.5, 3, 1), _SPREAD),
    _case("bernoulli", _PI),
    _case("gaussian", _MEAN, _SPREAD),
    Case("vae/losses", _losses, _LOSSES, 2e-5, modes=("compiled",)),
]
