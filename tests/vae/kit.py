"""Small planted data, and an encoder and a decoder as a user would write them."""

import numpy as np

import agnostic as ag
from agnostic.vae import TopicModel, TrainConfig


def planted(rows=120, topics=3, width=8, depth=60, seed=0):
    """Counts from topics with disjoint features; each row's proportions; and the topics."""
    rng = np.random.default_rng(seed)
    beta = np.kron(np.eye(topics), np.ones(width)) * rng.uniform(0.5, 1.5, topics * width)
    beta /= beta.sum(axis=1, keepdims=True)
    z = rng.dirichlet([0.2] * topics, rows)
    return np.stack([rng.multinomial(depth, p) for p in z @ beta]), z, beta


def model(n_topics=3, **options):
    return TopicModel(n_topics, **{"epochs": 3, "hidden": 8, "renderer": "silent", **options})


def config(**options):
    return TrainConfig(**{"epochs": 2, "minibatch_size": 32, "renderer": "silent", **options})


def execution(be):
    """How a small model's optimizer runs: under XLA, as part of the one compiled step."""
    return "compiled" if be.name in ("jax", "tensorflow") else "fused"


def on_host(tree):
    return ag.tree.to_paths(ag.convert(tree, "numpy"))


def assert_same_bits(a, b):
    a, b = on_host(a), on_host(b)
    assert a.keys() == b.keys()
    for path in a:
        np.testing.assert_array_equal(a[path], b[path], err_msg=path)


class LinearEncoder:
    """Dense and deterministic. It divides by each row's total, so a row of zeros gives NaN."""

    def __init__(self, features, topics):
        self.features, self.dim_latent = features, topics

    def init(self, key):
        return {"w": ag.random.normal(key, (self.features, self.dim_latent))}

    def apply(self, params, x, null, key, train):
        xp = ag.array_namespace(x)
        x = x if null is None else x / null
        mean = (x / xp.sum(x, axis=1, keepdims=True)) @ params["w"]
        return ag.special.log_softmax(mean), 0.5 * xp.sum(mean * mean, axis=1)


class PlainDecoder:
    name = "plain"

    def __init__(self, features, topics):
        self.dim_obs, self.topics = features, topics

    def init(self, key):
        return {"logits": ag.random.normal(key, (self.topics, self.dim_obs))}

    def forward_with_llik(self, params, log_z, y, null):
        pi = ag.array_namespace(y).exp(log_z) @ ag.special.softmax(params["logits"])
        return pi, ag.vae.multinomial_llik(y, pi)
