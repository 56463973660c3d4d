"""The learner against hand-written native loops, on a 64-64-10 tanh network for the digits.

    python tests/benchmarks/bench_learner.py [torch] [jax] [tensorflow]

Every loop shuffles each epoch, trains with Adam at batch 32 and reports the epoch's mean loss. The
learner also checks every gradient for NaN. Compiling is timed apart.
"""

import itertools
import sys
import time

import numpy as np
from sklearn.datasets import load_digits
from timing import interleaved, print_table, verdict

import agnostic as ag

BATCH, RATE, EPOCHS, TARGET = 32, 0.01, 10, 1.1


def digits():
    x, y = load_digits(return_X_y=True)
    return (x / 16).astype(np.float32), y.astype(np.int32)


def first_params():
    rng = np.random.default_rng(0)
    shapes = {"w1": (64, 64), "b1": (64,), "w2": (64, 10), "b2": (10,)}
    return {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def portable_loss(params, batch, ctx):
    xp, (x, y) = ag.array_namespace(ctx.key), batch
    scores = xp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]
    wanted = y[:, None] == xp.arange(10, dtype=xp.int32)
    return -xp.sum(xp.where(wanted, ag.special.log_softmax(scores), 0.0)) / x.shape[0]


def torch_module():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10))


def module_loop(x, y):
    """The learner on the native loop's own model and loss."""
    import torch

    import agnostic_torch

    def loss(module, batch, ctx):
        return torch.nn.functional.cross_entropy(module(batch[0]), batch[1])

    model = agnostic_torch.trainable(torch_module(), loss)
    return learner_loop(model.loss_fn, model.params, x, y.astype(np.int64))


def learner_loop(loss_fn, params, x, y):
    learner = ag.train.Learner(loss_fn, params, ag.optim.Adam(RATE))
    batches, totals = ag.train.Batches((x, y), BATCH), itertools.count(EPOCHS, EPOCHS)
    return lambda: learner.fit(batches, next(totals), renderer="silent").history[-1]["loss"]


def native_loop(step, permutation, rows):
    """`step(indices, total)` returns `total` plus the batch's summed loss, still on the device."""

    def train():
        for _ in range(EPOCHS):
            order, total = permutation(rows), np.float32(0)
            for start in range(0, rows, BATCH):
                total = step(order[start : start + BATCH], total)
            loss = float(total) / rows
        return loss

    return train


def torch_loop(x, y, **options):
    import torch

    x, y = torch.from_numpy(x), torch.from_numpy(y).long()
    model = torch_module()
    optimizer = torch.optim.Adam(model.parameters(), RATE, **options)

    def step(rows, total):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        optimizer.step()
        return loss.detach() * len(rows) + total

    return native_loop(step, torch.randperm, len(x))


def jax_loop(x, y, *, on_device):
    import jax
    import jax.numpy as jnp
    import optax

    tx, params = optax.adam(RATE), jax.tree.map(jnp.asarray, first_params())
    held, data = [params, tx.init(params)], (jnp.asarray(x), jnp.asarray(y))

    def loss_of(p, x, y):
        scores = jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
        return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean()

    def update(params, state, total, x, y, rows=None):
        x, y = (x, y) if rows is None else (x[rows], y[rows])
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state, total + loss * len(x)

    jitted = jax.jit(update, donate_argnums=(0, 1))

    def step(rows, total):
        *held[:], total = jitted(
            *held, total, *((*data, rows) if on_device else (x[rows], y[rows]))
        )
        return total

    return native_loop(step, np.random.default_rng(0).permutation, len(x))


def tensorflow_loop(x, y):
    import keras
    import tensorflow as tf

    layers = [keras.Input((64,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(10)]
    model, optimizer = keras.Sequential(layers), keras.optimizers.Adam(RATE)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=True)
    def update(x, y, total):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return total + loss * x.shape[0]

    def step(rows, total):
        return update(x[rows], y[rows], total)

    return native_loop(step, np.random.default_rng(0).permutation, len(x))


NATIVE = {
    "torch": lambda x, y: {
        "eager, default Adam": torch_loop(x, y),
        "eager, fused Adam": torch_loop(x, y, fused=True),
    },
    "jax": lambda x, y: {
        "jit and optax, rows taken on the host": jax_loop(x, y, on_device=False),
        "jit and optax, rows taken inside jit": jax_loop(x, y, on_device=True),
    },
    "tensorflow": lambda x, y: {"tf.function with XLA, Keras": tensorflow_loop(x, y)},
}


def main(*backends):
    x, y = digits()
    steps, rows = EPOCHS * -(-len(x) // BATCH), []
    for backend in backends or NATIVE:
        natives, params = NATIVE[backend](x, y), ag.convert(first_params(), backend)
        learners = {"portable": learner_loop(portable_loss, params, x, y)}
        if backend == "torch":
            learners["the same module"] = module_loop(x, y)
        loops, first = {**learners, **natives}, {}
        for name, loop in loops.items():
            start = time.perf_counter()
            loss = loop()
            first[name] = time.perf_counter() - start
            assert loss < 0.1, f"{name} on {backend} did not train: its loss is {loss}"
        times = interleaved(loops, rounds=11, warmup=0)
        for pair in itertools.product(natives, learners):
            each = " / ".join(f"{times[name] / steps * 1e6:.0f}" for name in pair)
            setup = " / ".join(f"{max(first[name] - times[name], 0):.1f}" for name in pair)
            ratio = verdict(times[pair[1]] / times[pair[0]], TARGET)
            rows.append([backend, *pair, each, ratio, setup])
    header = ["Backend", "Native loop", "Learner's model", "µs a step", "Ratio", "Compiling, s"]
    print_table(header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
