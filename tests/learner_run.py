"""A small run that uses every kind of state. As a program, it can be killed and resumed.

python learner_run.py BACKEND FOLDER [SIGNAL STEP]
"""

import os
import signal
import sys

import numpy as np

import agnostic as ag

ROWS, BATCH, EPOCHS = 23, 4, 6


def data(rows=ROWS, seed=1):
    key = ag.random.key(seed)
    x = ag.random.uniform(key, (rows, 5)) - np.float32(0.5)
    noisy = x[:, :3] + ag.random.uniform(ag.random.fold(key, "labels"), (rows, 3))
    return x, np.argmax(noisy, axis=1).astype(np.int32)


def first_model(be):
    shapes = {"w1": (5, 8), "w2": (8, 3), "b": (3,)}
    key = ag.random.key(2)
    params = {k: ag.random.uniform(ag.random.fold(key, k), s) - 0.5 for k, s in shapes.items()}
    buffers = {"mean": np.zeros(8, np.float32), "seen": np.zeros((), np.int32)}
    return ag.convert(params, be), ag.convert(buffers, be)


def loss_fn(params, batch, ctx):
    xp, (x, y) = ag.array_namespace(ctx.key), batch
    hidden = xp.tanh(x @ params["w1"])
    mean = 0.9 * ctx.buffers["mean"] + 0.1 * xp.mean(hidden, axis=0)
    hidden = hidden - ctx.buffers["mean"]
    if ctx.train:
        hidden = xp.where(ag.random.uniform(ctx.key, hidden.shape) < 0.75, hidden / 0.75, 0.0)
    scores = hidden @ params["w2"] + params["b"]
    wanted = xp.astype(y[:, None] == xp.arange(3, dtype=xp.int32), xp.float32)
    loss = -xp.mean(xp.sum(wanted * ag.special.log_softmax(scores), axis=1))
    buffers = {"mean": mean, "seen": ctx.buffers["seen"] + x.shape[0]}
    return loss, ag.train.Aux(buffers, {"accuracy": ag.train.accuracy(scores, y)})


def make_learner(be, folder=None, **options):
    params, buffers = first_model(be)
    rule = ag.optim.AdamW(lr=ag.optim.schedules.Cosine(0.3, steps=30))
    options = {"accumulate": 4, "seed": 7, **options}
    return ag.train.Learner(loss_fn, params, rule, buffers, directory=folder, **options)


def phased_learner(be, folder=None, **options):
    """Its cycle is so short that it predicts in every epoch but the first."""
    config = ag.phase.DeterministicPhaseConfig(
        warmup_steps=1, full_steps=1, correct_every=2, min_trust=0.0
    )
    return make_learner(be, folder, phases=config, **options)


def fit(learner, *callbacks, epochs=EPOCHS, **options):
    return learner.fit(
        ag.train.Batches(data(), BATCH),
        epochs,
        valid=ag.train.Batches(data(8, seed=3), 8),
        callbacks=[ag.train.EarlyStopping(patience=2), *callbacks],
        **{"renderer": "silent", **options},
    )


class At(ag.train.Callback):
    """Calls `action(run)` after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run):
        if run.step == self.step:
            self.action(run)


def assert_same_bits(result, expected):
    assert (result.history, result.status) == (expected.history, expected.status)
    got, wanted = (ag.convert((x.model, x.buffers), "numpy") for x in (result, expected))
    for path, x in ag.tree.to_paths(wanted).items():
        assert x is None or x.tobytes() == ag.tree.to_paths(got)[path].tobytes(), path


def main(backend, folder, signal_name=None, step=-1):
    repository = ag.snapshot.Repository(folder, keep_last=2)

    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def die(run):
        repository.wait()
        os.kill(os.getpid(), getattr(signal, signal_name))

    learner = phased_learner(ag.get_backend(backend), repository, save_every_steps=5)
    result = fit(learner, At(int(step), die), resume=True)
    summary = {name: getattr(result, name) for name in ("model", "buffers", "history", "status")}
    ag.snapshot.save(os.path.join(folder, "result"), summary)


if __name__ == "__main__":
    main(*sys.argv[1:])
