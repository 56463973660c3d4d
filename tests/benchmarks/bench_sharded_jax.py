"""The bound step on a mesh of four JAX devices, against optax's, jitted and donated.

Run it as ``python tests/benchmarks/bench_sharded_jax.py [--quick]``. A CPU is split into four.
"""

import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import numpy as np
import optax
from timing import interleaved, print_table, verdict

import agnostic as ag

MODELS = {"small": (4, 128, 1024), "30M": (8, 512, 4096)}
"""Layers, width and vocabulary."""


def llama(layers, width, vocabulary, mesh):
    """Random values in a Llama's shapes. Every tensor is split along its first axis, as by FSDP."""
    hidden = width * 11 // 4
    layer = dict.fromkeys("qkvo", (width, width)) | {"norm": (width,), "mlp_norm": (width,)}
    layer |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    shapes = {f"{name}_{at}": shape for at in range(layers) for name, shape in layer.items()}
    shapes |= {"embed": (vocabulary, width), "head": (vocabulary, width), "norm": (width,)}
    rng, sharding = np.random.default_rng(0), jax.NamedSharding(mesh, jax.P("fsdp"))
    return {k: jax.device_put(rng.random(x, "float32"), sharding) for k, x in shapes.items()}


def steps(rule, tx, grads):
    """A step of ours and one of optax's, each from its own copy of the same values."""

    def update(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    opt, params = rule.bind(grads), ag.convert(grads, "jax")
    held, jitted = [params, tx.init(params)], jax.jit(update, donate_argnums=(0, 1))

    def ours():
        opt.step(grads)
        jax.block_until_ready(opt.params["norm"])

    def theirs():
        held[:] = jitted(*held, grads)
        jax.block_until_ready(held[0]["norm"])

    return {"ours": ours, "optax": theirs}


def main(quick):
    mesh, rows = jax.make_mesh((4,), ("fsdp",), (jax.sharding.AxisType.Auto,)), []
    cases = [(ag.optim.AdamW(), optax.adamw(1e-3), model, 60) for model in MODELS]
    cases += [(ag.optim.Muon(like="optax"), optax.contrib.muon(0.02), "small", 15)] * (not quick)
    for rule, tx, model, rounds in cases:
        grads, name = llama(*MODELS[model], mesh), type(rule).__name__
        calls = 5 if (name, model) == ("AdamW", "small") else 1
        times = interleaved(steps(rule, tx, grads), rounds=rounds // (1 + quick), calls=calls)
        ratio, size = times["ours"] / times["optax"], sum(x.size for x in grads.values())
        judged = verdict(ratio, 1.0) if name == "AdamW" else f"{ratio:.2f}"
        rows.append(
            [name, f"{size / 1e6:.1f}M", *[f"{1e3 * x:.2f}" for x in times.values()], judged]
        )
    print_table(["Rule", "Parameters", "Ours, ms", "optax, ms", "Ratio"], rows)


if __name__ == "__main__":
    main("--quick" in sys.argv)
