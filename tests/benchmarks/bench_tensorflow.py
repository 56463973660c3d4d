"""The TensorFlow adapter: its sparse products against the host kernels, and its cost per call."""

import numpy as np
import tensorflow as tf
from timing import interleaved, print_table

import agnostic as ag
from agnostic_trace import host

ROWS, FEATURES, ENTRIES = 128, 16_791, 100_000


def sparse_products(be):
    rng = np.random.default_rng(0)
    rows, cols = np.divmod(np.sort(rng.choice(ROWS * FEATURES, ENTRIES, replace=False)), FEATURES)
    rows, cols, values = rows.astype("int32"), cols.astype("int32"), rng.random(ENTRIES, "float32")
    table = []
    for width in (10, 64):
        a, b = rng.random((ROWS, width), "float32"), rng.random((FEATURES, width), "float32")
        for title, name, args in [
            ("`sparse_matmul`", "sparse_matmul", (rows, cols, values, b, ROWS)),
            ("its transpose", "sparse_matmul", (cols, rows, values, a, FEATURES)),
            ("`sampled_matmul`", "sampled_matmul", (rows, cols, a, b)),
        ]:
            times = compare(be, name, args)
            ratio = f"{times['xla'] / times['host']:.1f}"
            table.append([title, width, *(f"{1e3 * t:.2f}" for t in times.values()), ratio])
    print_table(["Product", "Columns", "Numba, ms", "Compiled, ms", "Ratio"], table)


def compare(be, name, args):
    kernel, compiled = getattr(host, name), be.compile(getattr(ag.special, name))
    tensors = ag.convert(args, be)
    contenders = {"host": lambda: kernel(*args), "xla": lambda: compiled(*tensors)}
    return interleaved(contenders, rounds=15, calls=3)


def cost_per_call(be):
    t = tf.ones((4, 4))
    xp, x = be.xp, be.wrap(t)
    ours, theirs = be.compile(lambda x: x + 1), tf.function(lambda t: t + 1, jit_compile=True)
    table = []
    for title, adapter, native in [
        ("`x + x`", lambda: x + x, lambda: t + t),
        ("`x * 0.5`", lambda: x * 0.5, lambda: t * 0.5),
        ("`sum(x)`", lambda: xp.sum(x), lambda: tf.reduce_sum(t)),
        ("`x[1:, 0]`", lambda: x[1:, 0], lambda: t[1:, 0]),
        ("a compiled function", lambda: ours(t), lambda: theirs(t)),
    ]:
        times = interleaved({"adapter": adapter, "native": native}, rounds=15, calls=100)
        table.append([title, *(f"{1e6 * time:.0f}" for time in times.values())])
    print_table(["Call", "Adapter, µs", "TensorFlow, µs"], table)


def main():
    be = ag.get_backend("tensorflow")
    sparse_products(be)
    cost_per_call(be)


if __name__ == "__main__":
    main()
