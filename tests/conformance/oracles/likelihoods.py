"""The likelihoods as SciPy's and PyTorch's distributions, and the decoders on dense matrices."""

import numpy as np
import torch
from scipy import special, stats
from torch import distributions as d

from conformance.oracles import autograd, random

EPSILON = 1e-8


def ambient_mean(y, pi, ambient, rho):
    return y.sum(1)[:, None] * ((1 - rho) * pi + rho * ambient)


SCIPY = {
    "multinomial": special.xlogy,
    "poisson": stats.poisson.logpmf,
    "nb": lambda y, mean, r: stats.nbinom.logpmf(y, r, r / (r + mean)),
    "nb_ambient": lambda y, *x: SCIPY["nb"](y, ambient_mean(y, *x[:3]), x[3]),
    "bernoulli": lambda y, p: stats.bernoulli.logpmf(y > 0, p),
    "gaussian": lambda y, mean, variance: stats.norm.logpdf(y, mean, np.sqrt(variance)),
}
TORCH = {
    "multinomial": lambda y, pi: y * (pi + EPSILON).log(),
    "poisson": lambda y, rate: d.Poisson(rate + EPSILON).log_prob(y) + EPSILON,
    "nb": lambda y, mean, r: d.NegativeBinomial(r, logits=(mean / r).log()).log_prob(y),
    "nb_ambient": lambda y, *x: TORCH["nb"](y, ambient_mean(y, *x[:3]), x[3]),
    "bernoulli": lambda y, p: d.Bernoulli(p).log_prob(y.sign()),
    "gaussian": lambda y, mean, variance: d.Normal(mean, variance.sqrt()).log_prob(y),
}


def decoded(likelihood, params, log_z, y, null, smoothing):
    """The log-likelihood of each entry of `y`."""
    z, logits = (1 - smoothing) * log_z.exp() + smoothing / 3, params["weight"] + params["bias"]
    if likelihood == "gaussian":
        return TORCH[likelihood](y, z @ logits, params["log_variance"].exp())
    pi, total = z @ logits.softmax(1), y.sum(1, keepdim=True)
    if null is not None:
        pi = pi * null / (pi * null).sum(1, keepdim=True)
    arguments = {
        "multinomial": lambda: [pi],
        "poisson": lambda: [total * pi],
        "nb": lambda: [total * pi, params["log_inverse_dispersion"].exp()],
        "nb_ambient": lambda: [
            pi,
            params["ambient"].softmax(0),
            (params["rho_slope"] * total.log() + params["rho_intercept"]).sigmoid(),
            params["log_inverse_dispersion"].exp(),
        ],
        "bernoulli": lambda: [
            1 - (-params["log_scale"].exp() * y.sign().sum(1, keepdim=True) * pi).exp()
        ],
    }
    return TORCH[likelihood](y, *arguments[likelihood]())


def likelihood_case(likelihood, inputs, names, y, null, weights):
    counts, factors, weighing = map(torch.tensor, (y, null, weights))

    def decoder(log_z, *values):
        params = dict(zip(names, values, strict=True))
        return decoded(likelihood, params, log_z, counts, factors, 0.01) @ weighing

    functions = {
        "function": lambda *x: TORCH[likelihood](counts, *x) @ weighing,
        "decoder": decoder,
    }
    (results,) = autograd.derivatives(functions, inputs, 1)
    results["value"]["function"] = SCIPY[likelihood](y, *inputs["function"]) @ weights
    return [results]


def losses(inputs, seed, y):
    noise = torch.tensor(random.draw(random.seeded(seed), "normal", (2, *y.shape)))

    def parts(mean, log_var, prior_mean, prior_log_var):
        q, p = d.Normal(mean, (log_var / 2).exp()), d.Normal(prior_mean, (prior_log_var / 2).exp())
        z = q.loc + q.scale * noise
        return q, p, z, TORCH["poisson"](torch.tensor(y), z * z + 1).sum(2)

    def elbo(*gaussians):
        q, p, _, llik = parts(*gaussians)
        kl = d.kl_divergence(q, p).mean(0)
        assert kl.min() < 1 < kl.max()
        return llik[0].mean() - 0.5 * kl.clamp(min=1).sum()

    def weighted(*gaussians):
        q, p, z, llik = parts(*gaussians)
        return (llik + (p.log_prob(z) - q.log_prob(z)).sum(2)).exp().mean(0).log().mean()

    return autograd.derivatives({"elbo": elbo, "importance_weighted_bound": weighted}, inputs, 1)
