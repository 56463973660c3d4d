"""What `checkpoint` saves in peak memory, and `vmap` in time for per-example gradients.

python tests/benchmarks/bench_transforms.py [memory | vmap] [BACKEND ...]
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from timing import interleaved, print_table

import agnostic as ag

BACKENDS = ("numpy", "torch", "jax", "tensorflow", "mlx")
BLOCKS, LAYERS, ROWS, WIDTH = 8, 8, 16384, 64
EXAMPLES, SIZES = 128, (64, 128, 10)
MODES = ("eager", "compiled")


def status(field):
    """A size of this process from Linux, in MiB."""
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1024


def arrays(be, *shapes):
    rng = np.random.default_rng(0)
    return [be.asarray(rng.normal(size=shape) / 8, "float32") for shape in shapes]


def measure(name, mode, checkpointed):
    """Print the growth of peak memory over two gradients, of which the first may compile."""
    be = ag.get_backend(name)

    def block(weights, x):
        for w in weights:
            x = x + be.xp.tanh(x @ w) / 4
        return x

    def loss(params, x):
        for weights in params:
            x = (be.checkpoint(block) if checkpointed == "True" else block)(weights, x)
        return be.xp.mean(x * x)

    def run(x):
        for g in ag.tree.leaves(step(params, x)[1]):
            be.to_numpy(g)

    step = be.compile(be.value_and_grad(loss)) if mode == "compiled" else be.value_and_grad(loss)
    params = [arrays(be, *[(WIDTH, WIDTH)] * LAYERS) for _ in range(BLOCKS)]
    few, many = arrays(be, (2, WIDTH), (ROWS, WIDTH))
    run(few)  # loads the framework's compiler
    before = status("VmRSS:")
    run(many)
    run(many)
    print(status("VmHWM:") - before)


def memory(names):
    # Without this, the C library keeps freed arrays for later.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "TF_CPP_MIN_LOG_LEVEL": "3"}
    rows = []
    for name in names:
        for mode in MODES:
            found = []
            for checkpointed in (False, True):
                command = [sys.executable, __file__, "measure", name, mode, str(checkpointed)]
                done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
                found.append(f"{float(done.stdout):.0f}")
            rows.append([name, mode, *found])
    print_table(["Backend", "Mode", "Peak, MiB", "With checkpoint"], rows)


def per_example(name):
    be = ag.get_backend(name)
    first, hidden, last = SIZES
    *params, x, y = arrays(be, (first, hidden), (hidden, last), (EXAMPLES, first), (EXAMPLES, last))

    def gradient(params, x, y):
        def loss(params):
            return be.xp.sum((be.xp.tanh(x @ params[0]) @ params[1] - y) ** 2)

        return be.value_and_grad(loss)(params)[1]

    def loop(one):
        grads = [one(params, x[at], y[at]) for at in range(EXAMPLES)]
        return [be.to_numpy(be.xp.stack(column)) for column in zip(*grads, strict=True)]

    def mapped(every):
        return list(map(be.to_numpy, every(params, x, y)))

    rows = []
    for mode, prepare in zip(MODES, (lambda fn: fn, be.compile), strict=True):
        one, every = prepare(gradient), prepare(be.vmap(gradient, (None, 0, 0)))
        for a, b in zip(loop(one), mapped(every), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5)
        contenders = {"loop": lambda one=one: loop(one), "vmap": lambda fn=every: mapped(fn)}
        times = interleaved(contenders, rounds=5, warmup=1)
        rows.append([name, mode, *(f"{1e3 * times[x]:.1f}" for x in contenders)])
    return rows


def main(args):
    names = [x for x in args if x in BACKENDS] or BACKENDS
    if "vmap" not in args:
        memory([x for x in names if x != "mlx"])  # whose checkpoint is a plain call
    if "memory" not in args:
        rows = [row for name in names for row in per_example(name)]
        print_table(["Backend", "Mode", "Loop, ms", "vmap, ms"], rows)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["measure"] else main(sys.argv[1:])
