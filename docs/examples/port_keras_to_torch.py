"""Train in Keras, and go on in PyTorch, whose own Adam would take other steps."""

import keras
import numpy as np
import torch

import agnostic as ag
import agnostic_tensorflow
import agnostic_torch

x = np.random.default_rng(0).normal(size=(32, 6, 6, 3)).astype("float32")
y = x.mean(axis=(1, 2))

layers = [
    keras.layers.Conv2D(4, 3, activation="tanh"),
    keras.layers.Flatten(),
    keras.layers.Dense(3),
]
source = keras.Sequential([keras.Input((6, 6, 3)), *layers])
source.compile(keras.optimizers.Adam(0.01), loss="mse")
source.fit(x, y, epochs=10, verbose=0)
run = agnostic_tensorflow.export_run(source, source.optimizer)

nn = torch.nn
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-7)
try:
    agnostic_torch.import_run(run, model, optimizer)
except ag.PortError as error:
    print(error)
    optimizer = agnostic_torch.Optimizer(model.named_parameters(), error.rule)
    agnostic_torch.import_run(run, model, optimizer)

for _ in range(10):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(
        model(torch.from_numpy(x).permute(0, 3, 1, 2)), torch.from_numpy(y)
    )
    loss.backward()
    optimizer.step()
unbroken = source.fit(x, y, epochs=10, verbose=0).history["loss"][-1]
print(f"loss at step 20: {loss.item():.6f} in PyTorch, {unbroken:.6f} in Keras")
