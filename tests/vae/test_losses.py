"""The general losses, on a linear Gaussian model whose evidence is known.

The conformance case `vae/losses` compares values and gradients with `torch.distributions`.
"""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import agnostic as ag
from agnostic import vae
from agnostic.extend import dtype_name

KEY = ag.random.key(0)
# z ~ N(0, I) and y ~ N(z W, I / 2). The rows of W are orthogonal, so the posterior is diagonal.
W, Y = np.array([[1.0, 1, 0], [2, -2, 1]]), np.array([[0.5, -1, 2], [1, 1, 0], [0, 3, -1]])
VARIANCE = 1 / (1 + 2 * (W * W).sum(1))
MEAN, LOG_VAR = 2 * VARIANCE * (Y @ W.T), np.log(VARIANCE)
EVIDENCE = stats.multivariate_normal(cov=W.T @ W + np.eye(3) / 2).logpdf(Y).mean()


def bounds(mean, log_var, samples):
    z = vae.reparameterize(KEY, mean, log_var, samples)
    llik = vae.gaussian_llik(Y, z @ W, np.array(0.5))
    densities = vae.gaussian_log_density(z), vae.gaussian_log_density(z, mean, log_var)
    elbo = vae.elbo(llik.mean(0), vae.gaussian_kl(mean, log_var))
    return elbo, vae.importance_weighted_bound(llik, *densities)


def test_both_bounds_are_tight_at_the_true_posterior():
    assert bounds(MEAN, LOG_VAR, 3)[1] == pytest.approx(EVIDENCE, rel=1e-12)
    assert bounds(MEAN, LOG_VAR, 20_000)[0] == pytest.approx(EVIDENCE, abs=0.015)


def test_samples_close_the_gap_that_a_wrong_posterior_leaves():
    elbo, weighted = bounds(MEAN + 0.2, LOG_VAR + 0.5, 20_000)
    gap = vae.gaussian_kl(MEAN + 0.2, LOG_VAR + 0.5, MEAN, LOG_VAR).sum(1).mean()
    assert gap > 0.5
    assert (elbo + gap, weighted) == pytest.approx((EVIDENCE, EVIDENCE), abs=0.03)


def test_free_bits_spare_a_dimension_by_its_mean_over_the_rows():
    be, kl = ag.get_backend("numpy"), np.array([[0.0, 0.0], [0.8, 3.0]])
    run = be.value_and_grad(lambda kl, beta: vae.elbo(np.ones(2), kl, beta=beta, free_bits=0.5))
    for beta in (2, np.array(2.0)):
        value, gradient = be.compile(run)(kl, beta)
        assert (value, gradient.tolist()) == (1 - 2 * (0.5 + 1.5), [[0, -1], [0, -1]])


def test_a_small_divergence_keeps_its_digits():
    kl = vae.gaussian_kl(np.zeros(1, "float32"), np.float32([1e-3]))
    assert_allclose(kl, 1e-6 / 4 + 1e-9 / 12, rtol=1e-3)


def test_half_precision_is_kept():
    be = ag.get_backend("numpy")
    mean, llik = be.asarray(np.ones((4, 2)), "bfloat16"), be.asarray(np.ones(4), "bfloat16")
    z = vae.reparameterize(ag.random.key(0, be), mean, mean)
    bound = vae.elbo(llik, vae.gaussian_kl(mean, 0.0))
    assert (dtype_name(z.dtype), dtype_name(bound.dtype)) == ("bfloat16", "bfloat16")
    assert float(be.to_numpy(bound)) == 0


@pytest.mark.parametrize(
    ("fn", "shapes", "message"),
    [
        (vae.gaussian_kl, [3, (3, 1)], "mean is float64[3], log_var is float64[3, 1]"),
        (vae.gaussian_kl, [(3, 1), 3], "mean is float64[3, 1], log_var is float64[3]"),
        (vae.gaussian_kl, [(3, 2), (3, 2), 3], "prior_mean in a shape that broadcasts"),
        (vae.elbo, [(3, 1), 3], "llik is float64[3, 1], kl is float64[3]"),
        (vae.elbo, [3, (1, 2)], "llik is float64[3], kl is float64[1, 2]"),
        (vae.elbo, [0, 0], "llik is float64[0]"),
        (vae.importance_weighted_bound, [3, (3, 2), (3, 2)], "llik is float64[3], log_prior"),
        (vae.importance_weighted_bound, [(3, 2), (3, 2), (3, 2, 1)], "is float64[3, 2, 1]"),
        (vae.gaussian_llik, [(3, 2), (4, 3, 2), (5, 3, 2)], "one number of samples"),
        (lambda x: vae.elbo(x, x, beta=x), [3], "a scalar for beta, but got float64[3]"),
        (lambda x: vae.elbo(x, x, free_bits=-1), [3], "free_bits must be"),
        (lambda x: vae.reparameterize(KEY, x, x, 0), [3], "samples must be"),
        (lambda x: vae.reparameterize(KEY, x, [0.0]), [3], "log_var must be an array or"),
    ],
)
def test_what_does_not_fit_is_named(fn, shapes, message):
    with pytest.raises(ag.DataError, match=re.escape(message)):
        fn(*map(np.ones, shapes))
