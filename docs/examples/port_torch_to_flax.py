"""Train in PyTorch, save the run, and finish it in Flax and optax."""

import tempfile
from pathlib import Path

import flax.linen as linen
import jax
import numpy as np
import optax
import torch

import agnostic as ag
import agnostic_jax
import agnostic_torch

x = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")
y = np.sin(x)

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=20)


def torch_step():
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(torch.from_numpy(x)), torch.from_numpy(y))
    loss.backward()
    optimizer.step()
    scheduler.step()
    return loss.item()


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.tanh(linen.Dense(8)(x))
        return linen.Dense(8)(hidden)


params = Net().init(jax.random.key(0), x)["params"]
tx = optax.adamw(optax.cosine_decay_schedule(0.01, 20), weight_decay=0.01)


@jax.jit
def flax_step(params, opt_state):
    loss, grads = jax.value_and_grad(lambda p: ((Net().apply({"params": p}, x) - y) ** 2).mean())(
        params
    )
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


for _ in range(10):
    torch_step()

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "run.safetensors"
    ag.snapshot.save(path, agnostic_torch.export_run(model, optimizer, scheduler))
    # From here on, PyTorch is not needed.
    names = {"0": "Dense_0", "2": "Dense_1"}
    params, opt_state = agnostic_jax.import_run(path, params, tx.init(params), names=names, tx=tx)

for _ in range(10):
    params, opt_state, loss = flax_step(params, opt_state)
    unbroken = torch_step()
print(f"loss at step 20: {loss:.6f} in Flax, {unbroken:.6f} in PyTorch")
