"""Train in PyTorch, and go on in a `Learner` on NumPy."""

import numpy as np
import torch

import agnostic as ag
import agnostic_torch

x = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")
y = np.sin(x)

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def torch_step():
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(torch.from_numpy(x)), torch.from_numpy(y))
    loss.backward()
    optimizer.step()
    return loss.item()


def loss_fn(params, batch, ctx):
    xp, (x, y) = ag.array_namespace(batch[0]), batch
    hidden = xp.tanh(x @ params["0"]["kernel"] + params["0"]["bias"])
    return xp.mean((hidden @ params["2"]["kernel"] + params["2"]["bias"] - y) ** 2)


for _ in range(10):
    torch_step()
run = agnostic_torch.export_run(model, optimizer)

params, buffers, rule = ag.port.unpack(run, "numpy")
learner = ag.train.Learner(loss_fn, params, rule, buffers)
ag.port.import_run(run, learner)
loss = learner.fit([(x, y)], epochs=10, renderer="silent").history[-1]["loss"]

unbroken = [torch_step() for _ in range(10)][-1]
print(f"loss at step 20: {loss:.6f} in the learner, {unbroken:.6f} in PyTorch")
