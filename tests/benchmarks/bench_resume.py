"""The peak memory of a resumed run beside that of the run which wrote its checkpoint.

Each run is a process of its own. Its peak is the most resident memory above what it had after
warming up on a tiny model, in multiples of the parameters.
"""

import itertools
import os
import resource
import subprocess
import sys
import tempfile

import numpy as np
from timing import print_table

import agnostic as ag

TENSORS, ELEMENTS = 20, 1 << 20
BYTES = 4 * TENSORS * ELEMENTS
CASES = ["AdamW", "donate", "accumulate", "own optimize"]


def loss(params, batch, ctx):
    xp = ag.array_namespace(ctx.key)
    return sum(xp.sum(w) for w in params.values()) * xp.mean(batch)


class Halved(ag.train.TrainStep):
    def step(self, params, batch, ctx):
        value, grads = ag.get_backend(batch).value_and_grad(loss)(params, batch, ctx)
        return ag.train.TrainOutput(grads, value)

    def optimize(self, optimizer, lr, grads):
        optimizer.lr = lr / 2
        optimizer.step(grads)


def fit(be, case, elements, folder, epochs):
    params = {f"w{i}": be.asarray(np.ones(elements, "float32")) for i in range(TENSORS)}
    learner = ag.train.Learner(
        Halved() if case == "own optimize" else loss,
        params,
        ag.optim.AdamW(),
        accumulate=2 if case == "accumulate" else 1,
        donate=case == "donate",
        directory=folder,
    )
    learner.fit([np.ones((2, 1), "float32")] * 2, epochs, renderer="silent", resume=epochs > 1)


def run(backend, case, folder, epochs):
    be = ag.get_backend(backend)
    fit(be, case, 1 << 13, None, 1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fit(be, case, ELEMENTS, folder, int(epochs))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(grown * (1 if sys.platform == "darwin" else 1024) / BYTES)


def peaks(backend, case):
    # Otherwise glibc keeps freed arrays of this size for itself, as it would not larger ones.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
    with tempfile.TemporaryDirectory() as folder:
        for epochs in "12":
            command = [sys.executable, __file__, backend, case, folder, epochs]
            done = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE)
            yield f"{float(done.stdout):.1f}"


def main(*backends):
    pairs = itertools.product(backends or ["numpy", "torch", "jax", "tensorflow"], CASES)
    rows = [[backend, case, *peaks(backend, case)] for backend, case in pairs]
    print_table(["Backend", "Run", "Peak, first run", "Peak, resumed"], rows)


if __name__ == "__main__":
    (run if sys.argv[2:] and sys.argv[2] in CASES else main)(*sys.argv[1:])
