"""One float32 optimizer step, against each framework's fastest own.

Usage: bench_optimizers.py [torch] [jax] [tensorflow] [start] [--sets NAME ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile

import numpy as np
from timing import interleaved, print_table, verdict

import agnostic as ag


def transformer(layers, width, vocabulary, context):
    """The tensor shapes of a GPT-2 style model."""
    block = [(width,), (width,), (3 * width, width), (3 * width,), (width, width), (width,)]
    block += [(width,), (width,), (4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(vocabulary, width), (context, width), *block * layers, (width,), (width,)]


SETS = {
    "small": [(32, 32)] * 200,
    "1.3M": transformer(4, 128, 4096, 128),
    "30M": transformer(6, 384, 50257, 256),
}
CALLS = {"small": 20, "1.3M": 10, "30M": 1}


def arrays(name, seed):
    rng = np.random.default_rng(seed)
    return {f"t{i:03}": rng.standard_normal(s, np.float32) for i, s in enumerate(SETS[name])}


def compare(label, name, ours, peer, target, rounds=15):
    times = interleaved({"ours": ours, "peer": peer}, rounds=rounds, calls=CALLS[name])
    milliseconds = [f"{1e3 * times[side]:.3g}" for side in ("ours", "peer")]
    ratio = times["ours"] / times["peer"]
    return [
        label,
        name,
        *milliseconds,
        f"{ratio:.2f}" if target is None else verdict(ratio, target),
    ]


def bound(rule, name, backend):
    """The bound optimizer, and a function that steps it."""
    opt = rule.bind(ag.convert(arrays(name, 0), backend), donate=True)
    grads = ag.convert(arrays(name, 1), backend)
    assert opt.execution == "fused", opt.execution.reason
    return opt, lambda: opt.step(grads)


def torch_rows(name):
    import torch

    import agnostic_torch

    def model():
        params = [torch.nn.Parameter(torch.tensor(x)) for x in arrays(name, 0).values()]
        for p, g in zip(params, arrays(name, 1).values(), strict=True):
            p.grad = torch.tensor(g)
        return params

    def drop_in(rule):
        opt = agnostic_torch.Optimizer(model(), rule)
        assert opt.execution == "fused", opt.execution.reason
        return opt.step

    def target(*by_set):
        return dict(zip(SETS, by_set, strict=True))[name]

    params = model()
    fused = torch.optim.AdamW(params, fused=True)

    def clipped():
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        fused.step()

    adamw = ag.optim.AdamW()
    for backend in ("numpy", "torch"):
        label = f"bound on {backend} / torch AdamW, fused"
        yield compare(
            label, name, bound(adamw, name, backend)[1], fused.step, target(None, 1.0, 1.1)
        )
    label = "drop-in / torch AdamW, fused"
    yield compare(label, name, drop_in(adamw), fused.step, target(0.5, 0.8, 1.05))
    ours = drop_in(ag.optim.Clip(adamw, global_norm=1.0))
    yield compare(f"{label}, after clip_grad_norm_", name, ours, clipped, target(0.5, 0.8, 0.8))
    for rule in ("NAdam", "RAdam", "RMSprop"):
        peer = getattr(torch.optim, rule)(model(), foreach=True).step
        ours = drop_in(getattr(ag.optim, rule)())
        yield compare(f"drop-in / torch {rule}, foreach", name, ours, peer, 0.25, rounds=7)


def jax_rows(name):
    import jax
    import optax

    tx = optax.adamw(1e-3)
    params, grads = (ag.convert(arrays(name, seed), "jax") for seed in (0, 1))
    carried = [params, jax.device_put(tx.init(params), jax.devices()[0])]

    def update(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    jitted = jax.jit(update, donate_argnums=(0, 1))

    def peer():
        carried[:] = jitted(*carried, grads)
        carried[0]["t000"].block_until_ready()

    opt, step = bound(ag.optim.AdamW(like="optax"), name, "jax")

    def ours():
        step()
        opt.params["t000"].block_until_ready()

    label = "bound on jax / optax AdamW, jitted with donation"
    yield compare(label, name, ours, peer, 0.8 if name == "small" else 1.0, rounds=25)


def tensorflow_rows(name):
    import keras
    import tensorflow as tf

    variables = [keras.Variable(x) for x in arrays(name, 0).values()]
    grads = [tf.constant(g) for g in arrays(name, 1).values()]
    native = keras.optimizers.AdamW()
    native.build(variables)
    apply = tf.function(lambda grads: native.apply(grads, variables), jit_compile=True)
    ours = bound(ag.optim.AdamW(like="keras"), name, "tensorflow")[1]
    label = "bound on tensorflow / Keras AdamW with XLA"
    target = 0.8 if name == "small" else 1.0
    yield compare(label, name, ours, lambda: apply(grads), target, rounds=25)


FIRST_STEP = """
import sys, time, tracemalloc
import agnostic as ag, agnostic.optim, agnostic_numpy._backend, agnostic_trace.fusion._numba
from bench_optimizers import arrays
params, grads = (ag.convert(arrays(sys.argv[2], seed), sys.argv[1]) for seed in (0, 1))
start = time.perf_counter()
opt = ag.optim.AdamW().bind(params, donate=True)
opt.step(grads)
ag.get_backend(sys.argv[1]).to_numpy(opt.params["t001"])
print(time.perf_counter() - start)
tracemalloc.start()
opt.step(grads)
print(tracemalloc.get_traced_memory()[1])
"""


def start_rows(name):
    """Binding and the first step in a new process, with an empty cache and then with its own."""
    for backend in ("numpy", "torch", "jax", "tensorflow"):
        with tempfile.TemporaryDirectory() as cache:
            env = {
                **os.environ,
                "AGNOSTIC_CACHE_DIR": cache,
                "PYTHONPATH": os.path.dirname(__file__),
            }
            command = [sys.executable, "-c", FIRST_STEP, backend, name]
            cold, _ = subprocess.check_output(command, env=env, text=True).split()
            warm, allocated = subprocess.check_output(command, env=env, text=True).split()
        kilobytes = f"{int(allocated) / 1e3:.0f}" if backend == "numpy" else ""
        yield [backend, name, verdict(float(cold), 3), verdict(float(warm), 0.5), kilobytes]


def main():
    parts = {"torch": torch_rows, "jax": jax_rows, "tensorflow": tensorflow_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts, "start"])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    rows = [row for x in parts if x in args.parts for name in args.sets for row in parts[x](name)]
    if rows:
        rows.sort(key=lambda row: row[0])
        print_table(["Ours / peer", "Tensors", "Ours, ms", "Peer, ms", "Ratio"], rows)
    if "start" in args.parts:
        header = ["Backend", "Tensors", "First step, cold, s", "Again, s", "A step allocates, kB"]
        print_table(header, [row for name in args.sets for row in start_rows(name)])


if __name__ == "__main__":
    main()
