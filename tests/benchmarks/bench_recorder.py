"""A loss and its gradient on the NumPy backend, eager and compiled, beside `jax.jit`."""

from itertools import pairwise

import numpy as np
from timing import interleaved, print_table

import agnostic as ag


def log_softmax(xp, x, axis):
    shifted = x - xp.max(x, axis=axis, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))


def classifier(layers, x, labels):
    xp = ag.array_namespace(x)
    for w, b in layers[:-1]:
        x = xp.maximum(x @ w + b, 0)
    scores = log_softmax(xp, x @ layers[-1][0] + layers[-1][1], 1)
    return -xp.mean(xp.take_along_axis(scores, labels[:, None], axis=1))


def mixture(params, rows, cols, counts):
    """The likelihood of a sparse count matrix under a mixture of topics, by plain indexing."""
    xp = ag.array_namespace(counts)
    shares, topics = (
        xp.exp(log_softmax(xp, x, axis)) for x, axis in zip(params, (1, 0), strict=True)
    )
    rates = xp.sum(shares[rows, :] * topics[cols, :], axis=1)
    return -xp.sum(counts * xp.log(rates))


def workloads():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32) / 10

    def whole(limit, count):
        return rng.integers(0, limit, count, np.int32)

    for batch, sizes in ((32, (16, 32, 10)), (128, (784, 256, 256, 10))):
        layers = [(normal(m, n), normal(n)) for m, n in pairwise(sizes)]
        name = f"MLP {'-'.join(map(str, sizes))}, batch {batch}"
        yield name, classifier, (layers, normal(batch, sizes[0]), whole(10, batch))
    entries = (np.sort(whole(128, 100_000)), whole(10_000, 100_000), abs(normal(100_000)))
    yield "10 topics, 100,000 counts", mixture, ([normal(128, 10), normal(10_000, 10)], *entries)


def contenders(loss, args):
    host, jax = ag.get_backend("numpy"), ag.get_backend("jax")
    eager, jax_args = host.value_and_grad(loss), ag.convert(args, jax)
    compiled, jitted = host.compile(eager), jax.compile(jax.value_and_grad(loss))
    return {
        "loss alone": lambda: loss(*args),
        "eager": lambda: eager(*args),
        "compiled": lambda: compiled(*args),
        "JAX compiled": lambda: jitted(*jax_args)[0].block_until_ready(),
    }


def main():
    times = {
        name: interleaved(contenders(loss, args), rounds=15, calls=5)
        for name, loss, args in workloads()
    }
    print_table(
        ["Milliseconds a call", *next(iter(times.values()))],
        [[name, *(f"{1e3 * t:.2f}" for t in row.values())] for name, row in times.items()],
    )


if __name__ == "__main__":
    main()
