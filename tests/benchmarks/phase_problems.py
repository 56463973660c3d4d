"""Three small models for measuring phase training, and a run that follows their loss."""

import math
import time
from collections.abc import Callable
from functools import cache
from pydoc_data.topics import topics as PYTHON_MANUAL
from typing import Any, NamedTuple

import numpy as np
from folders import DATA
from threadpoolctl import threadpool_limits

import agnostic as ag
from agnostic.train import Batches, Callback, Context, Learner

DIGITS_ROWS = [(32, 0.01), (32, 0.03), (256, 0.01), (256, 0.03), (1797, 0.03)]
"""Batch sizes and learning rates at which unguarded predictions wreck the digits network."""


class Problem(NamedTuple):
    loss_fn: Callable
    first_params: Callable[[int], Any]
    batches: Batches
    scored: Any
    """The batch whose loss is followed."""


class Outcome(NamedTuple):
    loss: float
    passes: int
    predicted: int
    seconds: float


def drawn(seed, shapes):
    """Matrices with a variance of 1 / rows, and vectors of zeros."""
    rng = np.random.default_rng(seed)
    return {
        name: np.float32(rng.normal(0, shape[0] ** -0.5 * (len(shape) > 1), shape))
        for name, shape in shapes.items()
    }


def cross_entropy(xp, scores, labels):
    wanted = labels[..., None] == xp.arange(scores.shape[-1], dtype=xp.int32)
    return -xp.sum(xp.where(wanted, ag.special.log_softmax(scores), 0.0)) / math.prod(labels.shape)


@cache
def digits(batch_size):
    """A 64-64-10 tanh network, scored on the rows that it trains on."""
    from sklearn.datasets import load_digits

    def loss_fn(p, batch, ctx):
        xp, (x, y) = ag.array_namespace(ctx.key), batch
        return cross_entropy(xp, xp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"], y)

    x, y = load_digits(return_X_y=True)
    data = np.float32(x / 16), np.int32(y)
    shapes = {"w1": (64, 64), "b1": (64,), "w2": (64, 10), "b2": (10,)}
    batches = Batches(data, batch_size, drop_last=True)
    return Problem(loss_fn, lambda seed: drawn(seed, shapes), batches, data)


def topics():
    """20 topics of the newsgroups, scored on held-out posts. Batches are dense."""
    path = DATA / "newsgroups_2k.h5ad"
    counts = np.float32(ag.data.read_counts(path).matrix.toarray())
    np.random.default_rng(0).shuffle(counts)
    held_out, x = counts[:512], counts[512:]
    encoder = ag.vae.TopicEncoder(x.shape[1], 20)
    decoder = ag.vae.MultinomialDecoder(x.shape[1], 20, frequencies=x.sum(axis=0))

    def loss_fn(p, batch, ctx):
        log_z, kl = encoder.apply(p["encoder"], batch, None, ctx.key, ctx.train)
        llik = decoder.forward_with_llik(p["decoder"], log_z, batch, None)[1]
        return ag.array_namespace(kl).mean(kl - llik)

    def first_params(seed):
        keys = [ag.random.fold(ag.random.key(seed), part) for part in range(2)]
        return {"encoder": encoder.init(keys[0]), "decoder": decoder.init(keys[1])}

    return Problem(loss_fn, first_params, Batches(x, 128, drop_last=True), held_out)


def transformer(width=32, heads=2, length=16, batch_size=32):
    """One block that predicts the next character of Python's help, scored on held-out text."""
    text = " ".join(" ".join(PYTHON_MANUAL.values()).lower().split()).encode("ascii", "ignore")
    alphabet, codes = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    rows = np.int32(codes[: len(codes) // (length + 1) * (length + 1)]).reshape(-1, length + 1)
    np.random.default_rng(0).shuffle(rows)
    future = np.float32(np.triu(np.full((length, length), -1e9), 1))
    shapes = {
        **dict.fromkeys(["query", "key", "value", "mix"], (width, width)),
        "letters": (len(alphabet), width),
        "places": (length, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
        "out": (width, len(alphabet)),
        "bias": (len(alphabet),),
    }

    def loss_fn(p, batch, ctx):
        xp = ag.array_namespace(ctx.key)

        def normed(h):
            return h / xp.sqrt(xp.mean(h * h, axis=-1, keepdims=True) + 1e-6)

        def by_head(h):
            return xp.permute_dims(xp.reshape(h, (-1, length, heads, width // heads)), (0, 2, 1, 3))

        h = xp.take(p["letters"], xp.reshape(batch[:, :-1], (-1,)), axis=0)
        h = xp.reshape(xp.reshape(h, (-1, length, width)) + p["places"], (-1, width))
        inputs = normed(h)
        q, k, v = (by_head(inputs @ p[name]) for name in ("query", "key", "value"))
        attention = ag.special.softmax(q @ k.mT * (width // heads) ** -0.5 + xp.asarray(future))
        h = h + xp.reshape(xp.permute_dims(attention @ v, (0, 2, 1, 3)), (-1, width)) @ p["mix"]
        h = h + xp.maximum(normed(h) @ p["up"], 0.0) @ p["down"]
        scores = normed(h) @ p["out"] + p["bias"]
        return cross_entropy(xp, scores, xp.reshape(batch[:, 1:], (-1,)))

    batches = Batches(rows[256:], batch_size, drop_last=True)
    return Problem(loss_fn, lambda seed: drawn(seed, shapes), batches, rows[:256])


class Follow(Callback):
    """Stops at `target` or after `passes`. Its clock leaves out scoring, and the first step."""

    def __init__(self, problem, passes, target, every):
        self.problem, self.passes, self.target, self.every = problem, passes, target, every
        self.seconds, self.since = 0.0, None

    def on_step(self, run):
        self.seconds += time.perf_counter() - self.since if self.since else 0.0
        if run.step % self.every == 0 or run.step == self.passes:
            ctx = Context(ag.random.key(0), False, None, None)
            self.loss = float(self.problem.loss_fn(run.params, self.problem.scored, ctx))
            self.step = run.step
            if self.loss <= self.target or run.step == self.passes:
                run.stop()
        self.since = time.perf_counter()


def train(problem, rule, phases, seed, passes, target=-math.inf, every=None):
    """Train on NumPy for `passes` backward passes, looking for `target` after `every` of them."""
    learner = Learner(problem.loss_fn, problem.first_params(seed), rule, seed=seed, phases=phases)
    follow = Follow(problem, passes, target, every or passes)
    with threadpool_limits(1):  # on a busy machine, threads make these small products crawl
        result = learner.fit(problem.batches, passes, callbacks=[follow], renderer="silent")
    if result.status == "interrupted":
        raise KeyboardInterrupt
    predicted = learner.phase_stats.predict_steps if phases else 0
    return Outcome(follow.loss, follow.step, predicted, follow.seconds)
