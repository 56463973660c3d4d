"""Record a PyTorch model and its port to Flax, and find out why they train differently."""

import flax.linen as linen
import jax
import numpy as np
import optax
import torch

import agnostic as ag
import agnostic_jax
import agnostic_torch

rng = np.random.default_rng(0)
batches = [[rng.normal(size=(16, n)).astype("float32") for n in (8, 2)] for _ in range(3)]

# The original.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
start = agnostic_torch.export_run(model)

recorder = agnostic_torch.Recorder("torch.safetensors", model, optimizer)
for batch in batches:
    x, y = map(torch.from_numpy, batch)
    recorder.begin(x, y)
    optimizer.zero_grad()
    loss = ((model(x) - y) ** 2).mean()
    loss.backward()
    optimizer.step()
    recorder.end(loss)


class Port(linen.Module):
    approximate: bool

    @linen.compact
    def __call__(self, x):
        hidden = linen.gelu(linen.Dense(32)(x), approximate=self.approximate)
        return linen.Dense(2)(hidden)


def record(module, path):
    def loss_fn(params, x, y):
        return ((module.apply(params, x) - y) ** 2).mean()

    @jax.jit
    def train_step(params, opt_state, x, y):
        updates, opt_state = tx.update(jax.grad(loss_fn)(params, x, y), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    shapes = jax.eval_shape(module.init, jax.random.key(0), batches[0][0])
    params, _ = agnostic_jax.import_run(start, shapes)
    tx = optax.adam(0.01)
    opt_state = tx.init(params)

    recorder = agnostic_jax.Recorder(path, params, opt_state, tx=tx)
    for x, y in batches:
        recorder.begin(loss_fn, params, x, y)
        params, opt_state = train_step(params, opt_state, x, y)
        recorder.end(params, opt_state)


record(Port(approximate=True), "flax.safetensors")  # Flax's default
print(ag.port.diff("torch.safetensors", "flax.safetensors"))

record(Port(approximate=False), "mended.safetensors")
print(ag.port.diff("torch.safetensors", "mended.safetensors"))
