"""The cost of a compiled call, and the sparse products with their gradients on each backend."""

import os
import time

import numpy as np
from timing import interleaved, print_table

import agnostic as ag

BACKENDS = os.environ.get("AGNOSTIC_TEST_BACKENDS", "numpy,torch,jax,tensorflow").split(",")
ROWS, FEATURES, ENTRIES = 128, 16_791, 100_000


def finished(tree):
    """Waits for a backend that computes in the background."""
    return np.asarray(tree[0])


def tiny_problem(be):
    rng = np.random.default_rng(0)
    layers = [{"w": rng.normal(size=(32, 32)) / 6, "b": np.zeros(32)} for _ in range(3)]
    return ag.convert((layers, rng.normal(size=(32, 32))), be, dtype="float32")


def tiny_step(xp, value_and_grad):
    def loss(layers, x):
        for layer in layers:
            x = xp.tanh(x @ layer["w"] + layer["b"])
        return xp.mean(x * x)

    def step(layers, x):
        value, grads = value_and_grad(loss)(layers, x)
        return value, ag.tree.map(lambda p, g: p - 0.01 * g, layers, grads)

    return step


def native_step(be):
    if be.name == "jax":
        import jax

        return "jax.jit", jax.jit(tiny_step(be.xp, jax.value_and_grad))
    import torch

    def value_and_grad(loss):
        def run(layers, x):
            layers = [{k: p.detach().requires_grad_() for k, p in one.items()} for one in layers]
            value = loss(layers, x)
            value.backward()
            return value.detach(), [{k: p.grad for k, p in one.items()} for one in layers]

        return run

    return "eager autograd", tiny_step(torch, value_and_grad)


def compiled_call(be):
    args = tiny_problem(be)
    name, native = native_step(be)
    finished(native(*args))
    start = time.perf_counter()
    ours = be.compile(tiny_step(be.xp, be.value_and_grad))
    finished(ours(*args))
    first = time.perf_counter() - start
    contenders = {"ours": lambda: finished(ours(*args)), name: lambda: finished(native(*args))}
    times = interleaved(contenders, rounds=101, calls=50)
    micros = [f"{1e6 * seconds:.0f}" for seconds in times.values()]
    return [
        be.name,
        f"{first:.2f}",
        micros[0],
        name,
        micros[1],
        f"{times['ours'] / times[name]:.2f}",
    ]


def sparse_step(be, topics):
    rng = np.random.default_rng(0)
    rows, cols = divmod(np.sort(rng.choice(ROWS * FEATURES, ENTRIES, replace=False)), FEATURES)
    entries = be.asarray(rows, "int32"), be.asarray(cols, "int32")
    counts = be.asarray(rng.integers(1, 5, ENTRIES), "float32")
    weights = be.asarray(rng.random((FEATURES, topics)), "float32")

    def loss(weights, rows, cols, counts):
        hidden = ag.special.sparse_matmul(rows, cols, counts, weights, ROWS)
        return be.xp.sum(counts * be.xp.log(ag.special.sampled_matmul(rows, cols, hidden, weights)))

    step = be.compile(be.value_and_grad(loss))
    return lambda: finished(step(weights, *entries, counts))


def main():
    backends = [ag.get_backend(name) for name in BACKENDS]
    print("One SGD step on three layers of 32 units\n")
    print_table(
        ["Backend", "First call (s)", "`be.compile` (µs)", "Peer", "Peer (µs)", "Ratio"],
        [compiled_call(be) for be in backends if be.name in ("torch", "jax")],
    )
    print(f"Both sparse products and their gradients, {ENTRIES:,} entries, compiled (ms)\n")
    table = []
    for topics in (10, 64):
        steps = {be.name: sparse_step(be, topics) for be in backends}
        times = interleaved(steps, rounds=11, calls=3)
        table.append([topics, *(f"{1e3 * seconds:.1f}" for seconds in times.values())])
    print_table(["K", *BACKENDS], table)


if __name__ == "__main__":
    main()
