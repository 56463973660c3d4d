"""The plain likelihoods and the decoders, against SciPy."""

import numpy as np
import pytest
from scipy import sparse, special, stats

import agnostic as ag
from agnostic import vae
from agnostic.vae._decoders import DECODERS
from agnostic.vae._rows import SparseRows

RNG = np.random.default_rng(0)
ROWS, FEATURES, TOPICS = 5, 7, 3
Y = (RNG.poisson(3.0, (ROWS, FEATURES)) * (RNG.random((ROWS, FEATURES)) < 0.6)).astype(float)
Y[0, 0], Y[3] = 40, 0
TOTAL = Y.sum(axis=1, keepdims=True)
PI, AMBIENT = RNG.dirichlet(np.ones(FEATURES), ROWS), RNG.dirichlet(np.ones(FEATURES))
R, WEIGHTS = RNG.uniform(0.5, 5, (2, FEATURES))
RHO = RNG.uniform(0.05, 0.5, (ROWS, 1))
LOG_Z = np.log(RNG.dirichlet(np.ones(TOPICS), ROWS))
NULL = vae.BatchNull(RNG.uniform(0.3, 2, (2, FEATURES)), np.array([0, 1, 1, 0, 1], np.int32))


def nbinom(mean, r):
    return stats.nbinom.logpmf(Y, r, r / (r + mean))


def single(be, tree):
    def moved(x):
        if not isinstance(x, np.ndarray):
            return x
        return be.asarray(x, "float32" if x.dtype.kind == "f" else "int32")

    return ag.tree.map(moved, tree)


PLAIN = {
    "multinomial_llik": ((PI,), special.xlogy(Y, PI)),
    "poisson_llik": ((TOTAL * PI,), stats.poisson.logpmf(Y, TOTAL * PI)),
    "negative_binomial_llik": ((TOTAL * PI, R), nbinom(TOTAL * PI, R)),
    "ambient_llik": ((PI, AMBIENT, RHO, R), nbinom(TOTAL * ((1 - RHO) * PI + RHO * AMBIENT), R)),
    "bernoulli_llik": ((PI,), stats.bernoulli.logpmf(Y > 0, PI)),
    "gaussian_llik": ((PI, R), stats.norm.logpdf(Y, PI, np.sqrt(R))),
}


@pytest.mark.parametrize("name", PLAIN)
def test_plain_likelihoods_match_scipy(be_or_strict, name):
    be, (parameters, expected) = be_or_strict, PLAIN[name]
    for weights in (None, WEIGHTS):
        found = getattr(vae, name)(*single(be, (Y, *parameters, weights)))
        wanted = (expected * (1 if weights is None else weights)).sum(axis=1)
        np.testing.assert_allclose(be.to_numpy(found), wanted, rtol=2e-5, atol=1e-5)


def test_the_multinomial_lacks_only_its_coefficient():
    y = Y[0].astype(int)
    coefficient = special.gammaln(y.sum() + 1) - special.gammaln(y + 1).sum()
    found = vae.multinomial_llik(y[None], PI[:1])[0] + coefficient
    assert found == pytest.approx(stats.multinomial.logpmf(y, y.sum(), PI[0]), abs=1e-4)


def reference(name, p, null):
    """Each entry's log-likelihood under a decoder's parameters."""
    if name == "gaussian":
        mean = np.exp(LOG_Z) @ (p["weight"] + p["bias"])
        return stats.norm.logpdf(Y, mean, np.exp(p["log_variance"] / 2))
    pi = np.exp(LOG_Z) @ special.softmax(p["weight"] + p["bias"], axis=1) * null
    pi /= pi.sum(axis=1, keepdims=True)
    if name == "multinomial":
        return special.xlogy(Y, pi)
    if name == "poisson":
        return stats.poisson.logpmf(Y, TOTAL * pi)
    if name == "bernoulli":
        rate = np.exp(p["log_scale"]) * (Y > 0).sum(axis=1, keepdims=True) * pi
        return stats.bernoulli.logpmf(Y > 0, 1 - np.exp(-rate))
    if name == "nb_ambient":
        rho = special.expit(p["rho_slope"] * np.log(np.maximum(TOTAL, 1)) + p["rho_intercept"])
        pi = (1 - rho) * pi + rho * special.softmax(p["ambient"])
    return nbinom(TOTAL * pi, np.exp(p["log_inverse_dispersion"]))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("corrected", [False, True])
def test_decoders_match_scipy_on_dense_and_sparse_batches(be, name, corrected):
    decoder = DECODERS[name](FEATURES, TOPICS, weights=WEIGHTS if corrected else None)
    rng = np.random.default_rng(1)
    params = {
        k: np.asarray(rng.normal(size=x.shape)) for k, x in decoder.init(ag.random.key(0)).items()
    }
    expected = reference(name, params, NULL.to_dense() if corrected else 1)
    expected = (expected * (WEIGHTS if corrected else 1)).sum(axis=1)
    batch = SparseRows(sparse.csr_array(Y)).take(np.arange(ROWS), 0)
    for y, null in ((Y, NULL.to_dense()), (batch, NULL)):
        args = single(be, (params, LOG_Z, y, null if corrected else None))
        args = ag.tree.map(lambda x: be.wrap(x) if be.owns(x) else x, args)
        llik = be.to_numpy(decoder.forward_with_llik(*args)[1])
        np.testing.assert_allclose(llik, expected, rtol=3e-5, atol=1e-5)


def test_a_sparse_reconstruction_is_the_dense_one_at_the_stored_entries():
    decoder = vae.PoissonDecoder(FEATURES, TOPICS)
    params, log_z = decoder.init(ag.random.key(0)), LOG_Z.astype(np.float32)
    batch = SparseRows(sparse.csr_array(Y)).take(np.arange(ROWS), 0)
    dense = decoder.forward_with_llik(params, log_z, Y, None)[0]
    stored = decoder.forward_with_llik(params, log_z, batch, None)[0]
    np.testing.assert_allclose(dense.sum(axis=1), TOTAL[:, 0], rtol=1e-5)
    np.testing.assert_allclose(stored.values, dense[batch.rows, batch.cols], rtol=1e-5)


def test_first_values():
    params = vae.NegativeBinomialDecoder(3, 2, frequencies=[6, 2, 0]).init(ag.random.key(0))
    np.testing.assert_allclose(np.exp(params["log_inverse_dispersion"]), 2, rtol=1e-6)
    np.testing.assert_allclose(special.softmax(params["bias"]), np.array([6, 2, 1]) / 9, rtol=1e-6)


def test_smoothing(be):
    found = be.to_numpy(vae.smooth_topics(single(be, LOG_Z), 0.3))
    np.testing.assert_allclose(found, np.log(0.7 * np.exp(LOG_Z) + 0.1), rtol=1e-5)


def test_the_encoder_follows_its_formulas():
    encoder, key = vae.TopicEncoder(FEATURES, TOPICS, hidden=4), ag.random.key(0)
    params, null = encoder.init(key), np.where(Y > 4, 0.01, 2.0).astype(np.float32)
    params["output_bias"][[0, -1]] = 50, -50
    x = np.log1p(Y / np.maximum(null, 0.1))
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-9)
    hidden = x @ params["inputs"][0]
    output = (hidden + np.hypot(hidden, 0.1)) / 2 @ params["output"] + params["output_bias"]
    mean, log_variance = np.hsplit(np.clip(output, -8, 8), 2)
    kl = 0.5 * (np.exp(log_variance) - 1 + mean**2 - log_variance).sum(axis=1)
    noise = np.exp(log_variance / 2) * ag.random.normal(key, mean.shape)
    for train, logits in ((False, mean), (True, mean + noise)):
        found = encoder.apply(params, Y, null, key, train)
        np.testing.assert_allclose(found[0], special.log_softmax(logits, axis=1), atol=1e-5)
        np.testing.assert_allclose(found[1], kl, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vae.poisson_llik(Y, PI.T), "rate in a shape that broadcasts"),
        (lambda: vae.poisson_llik(Y[0], PI[0]), "rows by features"),
        (lambda: vae.smooth_topics(LOG_Z, 1.0), "alpha must be"),
        (lambda: vae.PoissonDecoder(3, 2, weights=[1, 2]), "weights must be 3 finite"),
        (lambda: vae.PoissonDecoder(2**30, 10), "beyond the limit"),
        (lambda: vae.TopicEncoder(3, 10**6), "beyond the limit of 4,096"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ag.DataError, match=message):
        call()
