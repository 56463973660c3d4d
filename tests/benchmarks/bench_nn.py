"""The models of docs/write-a-model.md against the same models written natively.

    python tests/benchmarks/bench_nn.py [BACKEND ...] [MODEL ...] [compile] [--rounds N]

Backends are numpy, torch, jax and tensorflow; models are convnet, gpt, lstm and vae. `compile` is
the table of the LSTM's first step at several lengths. What is not chosen is all of its kind.

Ours is an epoch of `Learner.fit`, which also gathers shuffled rows and checks every gradient for
NaN. The peer is a bare loop over ready batches, and NumPy's is PyTorch. Each backend has a process.
"""

import argparse
import importlib
import itertools
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import nn_models
import numpy as np
from timing import interleaved, print_table, verdict

import agnostic as ag

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

RATE = 1e-3
PEERS = {"numpy": "nn_torch", "torch": "nn_torch", "jax": "nn_flax", "tensorflow": "nn_keras"}
STEPS = {"convnet": 40, "gpt": 24, "lstm": 30, "vae": 150}
"""Steps in a turn."""
LENGTHS = (100, 1_000, 10_000)


def learner_loop(backend, loss_fn, params, batches):
    learner = ag.train.Learner(loss_fn, ag.convert(params, backend), ag.optim.AdamW(RATE))
    rows = ag.tree.map(lambda *parts: np.concatenate(parts), *batches)
    data = ag.train.Batches(ag.convert(rows, backend), len(ag.tree.leaves(batches)[0]))
    epochs = itertools.count(1)
    return lambda: learner.fit(data, next(epochs), renderer="silent").history[-1]["loss"]


def native_loop(step, batches):
    return lambda: float([step(batch) for batch in batches][-1])


def step_times(backend, name, rounds):
    """A row of the table, after checking that all sides compute one loss."""
    peer, (params, loss_fn) = importlib.import_module(PEERS[backend]), nn_models.model(name)
    batches, key = nn_models.batches(name, params, STEPS[name]), ag.random.key(1)
    ours = ag.get_backend(backend).compile(lambda p, x, k: loss_fn(p, x, nn_models.context(k)))
    loss = float(ours(*ag.convert((params, batches[0], key), backend)))
    loops = {"ours": learner_loop(backend, loss_fn, params, batches)}
    for title, step in peer.steps(name, params, RATE).items():
        inputs = batches[0], *nn_models.noise(key, params, batches[0])
        theirs = float(step(*peer.converted(inputs)))
        assert math.isclose(loss, theirs, rel_tol=1e-5), f"{name}: {loss}, but {title} has {theirs}"
        loops[title] = native_loop(step, peer.converted(batches))
    times = interleaved(loops, rounds=rounds, warmup=1)
    assert loops["ours"]() < loss, f"{name} did not train on {backend}"
    own, title = times.pop("ours"), min(times, key=times.get)
    each = [f"{1e3 * x / len(batches):.2f}" for x in (own, times[title])]
    ratio = verdict(own / times[title], 1.5 if backend == "numpy" else 1.15)
    return [backend, name, title, *each, ratio]


def compile_time(backend, length):
    """Seconds that the learner's first step takes beyond a later one, on only 2 rows.

    With more, the noise of a long sequence's steps would exceed the time to compile.
    """
    params, loss_fn = nn_models.model("lstm")
    batches = nn_models.batches("lstm", params, 1, rows=2, length=length)
    loop, times = learner_loop(backend, loss_fn, params, batches), []
    for _ in range(3):
        start = time.perf_counter()
        loop()
        times.append(time.perf_counter() - start)
    return times[0] + times[1] - 2 * times[2]


def measure(backend, models, rounds, lengths):
    rows = [step_times(backend, name, rounds) for name in models]
    return rows, [f"{max(compile_time(backend, length), 0):.1f}" for length in lengths]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=9)
    args, tables = parser.parse_args(), [*STEPS, "compile"]
    if unknown := set(args.words) - {*PEERS, *tables}:
        parser.error(f"unknown: {', '.join(unknown)}")
    backends, tables = ([x for x in xs if x in args.words] or [*xs] for xs in (PEERS, tables))
    models, lengths = [x for x in tables if x in STEPS], LENGTHS * ("compile" in tables)
    steps, compiles, spawn = [], [], multiprocessing.get_context("spawn")
    for backend in backends:
        with ProcessPoolExecutor(1, spawn) as process:
            rows, seconds = process.submit(measure, backend, models, args.rounds, lengths).result()
        steps += rows
        compiles.append([backend, *seconds])
    if models:
        print_table(["Backend", "Model", "Peer", "Ours, ms", "Peer, ms", "Ratio"], steps)
    if lengths:
        print_table(["Compiling the LSTM, s", *(f"{x:,} steps" for x in lengths)], compiles)


if __name__ == "__main__":
    main()
