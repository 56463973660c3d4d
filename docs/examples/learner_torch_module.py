"""Train a `torch.nn.Module` that has batch norm and dropout, and write the result back into it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import agnostic as ag
import agnostic_torch


def loss(module, batch, ctx):
    x, y = batch
    return nn.functional.cross_entropy(module(x), y)


def main():
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    x = x.float() / 16
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
    )

    model = agnostic_torch.trainable(module, loss)
    learner = ag.train.Learner(model.loss_fn, model.params, ag.optim.AdamW(0.01), model.buffers)
    result = learner.fit(ag.train.Batches((x[::2], y[::2]), batch_size=32), epochs=10)
    model.assign(result.model, result.buffers)

    print(f"held-out accuracy {ag.train.accuracy(module.eval()(x[1::2]), y[1::2]):.3f}")


if __name__ == "__main__":
    main()
