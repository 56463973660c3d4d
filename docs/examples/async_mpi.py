"""Asynchronous training: rank 0 is the server, and the others are workers of uneven speed.

mpiexec -n 4 python docs/examples/async_mpi.py
"""

import time

import numpy as np

import agnostic as ag

UPDATES, FEATURES = 300, 20
TRUTH = np.linspace(-1, 1, FEATURES)


def rows(rng, count):
    x = rng.normal(size=(count, FEATURES))
    return x, x @ TRUTH + 0.1 * rng.normal(size=count)


def loss(w, x, y):
    return ag.array_namespace(w).mean((x @ w - y) ** 2)


def serve(world):
    opt = ag.distributed.AsyncOptimizer(
        ag.optim.SGD(lr=0.05), np.zeros(FEATURES), max_staleness=20, compensation="linear"
    )
    ages = {worker: [] for worker in range(1, world.world_size)}
    for worker in ages:
        world.send((opt.params, opt.updates), worker)
    working = len(ages)
    while working:
        worker, (grads, version) = world.receive()
        if opt.updates < UPDATES:
            ages[worker].append(opt.updates - version)
            opt.apply_delayed_gradients(grads, staleness=opt.updates - version)
            world.send((opt.params, opt.updates), worker)
        else:
            world.send(None, worker)
            working -= 1
    for worker, seen in ages.items():
        print(f"worker {worker}: {len(seen)} gradients, mean staleness {np.mean(seen):.1f}")
    final = loss(opt.params, *rows(np.random.default_rng(0), 1000))
    print(f"{opt.updates} updates, {opt.refused} refused, loss {final:.4f}")


def work(world):
    rng, gradient = np.random.default_rng(world.rank), ag.get_backend("numpy").value_and_grad(loss)
    while (task := world.receive(0)[1]) is not None:
        params, version = task
        time.sleep(0.004 * world.rank**2)  # the later ranks stand for slower machines
        world.send((gradient(params, *rows(rng, 32))[1], version), 0)


if __name__ == "__main__":
    world = ag.distributed.connect("mpi")
    if world.world_size < 2:
        raise SystemExit("Start a server and its workers: mpiexec -n 4 python async_mpi.py")
    (work if world.rank else serve)(world)
