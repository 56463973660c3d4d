"""A step of the learner in bfloat16, against each framework's own mixed-precision loop.

    python tests/benchmarks/bench_precision.py [torch] [jax]

The network has three 1024 x 1024 layers with GELU, and trains with AdamW at batch 512. PyTorch's
loop is under `torch.autocast`, with the fused optimizer. JAX's casts the parameters and the input,
and so keeps its activations in bfloat16.
"""

import copy
import itertools
import sys

import numpy as np
from timing import interleaved, print_table

import agnostic as ag

WIDTH, DEPTH, BATCH, STEPS, RATE = 1024, 3, 512, 20, 1e-4
DRAW = np.random.default_rng(0)
WEIGHTS = [DRAW.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype("float32") for _ in range(DEPTH)]
DATA = DRAW.normal(size=(BATCH, WIDTH)).astype("float32"), DRAW.integers(WIDTH, size=BATCH)


def portable(weights, batch, ctx):
    x = batch[0]
    for w in weights:
        x = ag.nn.gelu(ag.nn.linear(x, w), approximate="tanh")
    return ag.nn.cross_entropy(x, batch[1])


def learning(loss_fn, params, batch, precision):
    learner = ag.train.Learner(loss_fn, params, ag.optim.AdamW(RATE), precision=precision)
    epochs = itertools.count(1)
    return lambda: learner.fit([batch] * STEPS, next(epochs), renderer="silent")


def on_torch():
    import torch

    import agnostic_torch

    def loss(model, batch, ctx=None):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    layers = [(torch.nn.Linear(WIDTH, WIDTH, False), torch.nn.GELU("tanh")) for _ in WEIGHTS]
    model, batch = torch.nn.Sequential(*itertools.chain(*layers)), ag.convert(DATA, "torch")
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    it, weights = agnostic_torch.trainable(copy.deepcopy(model), loss), ag.convert(WEIGHTS, "torch")

    def native():
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(model, batch)
            value.backward()
            optimizer.step()

    return native, {
        "PyTorch, a module": (it.loss_fn, it.params, batch),
        "PyTorch, a portable loss": (portable, weights, batch),
    }


def on_jax():
    import jax
    import optax

    def loss(weights, x, y):
        x = x.astype("bfloat16")
        for w in weights:
            x = jax.nn.gelu(x @ w.astype("bfloat16").T)
        return optax.softmax_cross_entropy_with_integer_labels(x.astype("float32"), y).mean()

    def step(weights, state, batch):
        updates, state = rule.update(jax.grad(loss)(weights, *batch), state, weights)
        return optax.apply_updates(weights, updates), state

    rule, batch, weights = optax.adamw(RATE), ag.convert(DATA, "jax"), ag.convert(WEIGHTS, "jax")
    held, step = [weights, rule.init(weights)], jax.jit(step, donate_argnums=(0, 1))

    def native():
        for _ in range(STEPS):
            held[:] = step(*held, batch)
        jax.block_until_ready(held)

    return native, {"JAX, a portable loss": (portable, ag.convert(WEIGHTS, "jax"), batch)}


def main(names):
    rows = []
    for name in names:
        native, cases = {"torch": on_torch, "jax": on_jax}[name]()
        for case, arguments in cases.items():
            ours = {x: learning(*arguments, x) for x in ("float32", "bfloat16")}
            times = interleaved({**ours, "native": native}, rounds=5, warmup=1)
            cells = [f"{1e3 * seconds / STEPS:.1f}" for seconds in times.values()]
            rows.append([case, *cells, f"{times['bfloat16'] / times['native']:.2f}"])
    print_table(["Step, in ms", "float32", "bfloat16", "Native bfloat16 loop", "Ratio"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["torch", "jax"])
