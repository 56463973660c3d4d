"""Endless and stateful data, and a run on it that kills itself: ``streams.py FOLDER KIND STEP``."""

import json
import os
import signal
import sys

import numpy as np

import agnostic as ag

TRUTH = np.arange(6, dtype="float32").reshape(3, 2)


def batch_at(index, rows=4):
    x = np.random.default_rng(index).normal(size=(rows, 3)).astype("float32")
    return x, x @ TRUTH + np.float32(index % 3) / 4


def endless():
    index = 0
    while True:
        yield batch_at(index)
        index += 1


class Counted:
    """Goes on for ever from its state, and counts the batches that it makes."""

    def __init__(self):
        self.state, self.made = {"at": 0}, 0

    def __iter__(self):
        while True:
            self.state["at"] += 1
            self.made += 1
            yield batch_at(self.state["at"] - 1)

    def state_dict(self):
        return self.state  # and no copy

    def load_state_dict(self, state):
        self.state = state


class Rows:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return tuple(x[0] for x in batch_at(int(index), 1))


def torchdata_loader(seed=0, **options):
    """Shuffles by a generator that goes on from epoch to epoch."""
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    generator = torch.Generator().manual_seed(seed)
    return StatefulDataLoader(Rows(), 4, shuffle=True, generator=generator, **options)


def grain_dataset():
    import grain

    rows = grain.MapDataset.source(Rows()).shuffle(seed=3).repeat()
    return rows.to_iter_dataset(grain.ReadOptions(0, 0)).batch(4)


def loss_fn(params, batch, ctx):
    xp, (x, y) = ag.array_namespace(ctx.key), batch
    x = ag.nn.dropout(x, 0.2, training=ctx.train, key=ctx.key)
    return xp.mean((x @ params["w"] - y) ** 2)


def learner(directory=None, backend="numpy", rule=None, **options):
    params = ag.convert({"w": np.zeros((3, 2), "float32")}, backend)
    rule = rule or ag.optim.AdamW(ag.optim.schedules.ReduceOnPlateau(0.5, patience=0))
    return ag.train.Learner(loss_fn, params, rule, directory=directory, **options)


VALID = [batch_at(10**6 + index) for index in range(2)]


class Killer(ag.train.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        if run.step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def outcome(folder, kind, killed_at=-1):
    data = {"generator": endless, "stateful": Counted}[kind]()
    result = learner(folder, accumulate=2, save_every_steps=7).fit(
        data,
        steps=65,
        valid=VALID,
        valid_every=10,
        resume=True,
        callbacks=[ag.train.EarlyStopping(patience=100), Killer(killed_at)],
        renderer="silent",
    )
    return {"bits": result.model["w"].tobytes().hex(), "history": result.history}


if __name__ == "__main__":
    print(json.dumps(outcome(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
