"""Recorded training loops in each framework, with room for the usual mistakes."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable

import jax
import keras
import optax
import tensorflow as tf
import torch
from flax import nnx
from keras import layers
from torch import nn

import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from port import kit


def mean_square(error):
    return tf.reduce_mean(error**2) if tf.is_tensor(error) else (error**2).mean()


def summed_square(error):
    return tf.reduce_sum(error**2) if tf.is_tensor(error) else (error**2).sum()


@dataclasses.dataclass
class Loop:
    """Trains a side of `kit` on inputs of `shape`, towards random targets of shape `target`."""

    shape: tuple = (6,)
    target: tuple = (3,)
    steps: int = 3
    dtype: str = "float32"
    loss: Callable = mean_square
    training: bool = True
    data: Callable = lambda x: x
    first_batch: int = 0
    clear: bool = True
    """This and `before_update` are for PyTorch."""
    before_update: Callable = lambda side: None
    with_optimizer: bool = True

    def run(self, side, path=None):
        """Train, and record at `path` if there is one."""
        adapter, step = {
            kit.Torch: (agnostic_torch, self._torch),
            kit.Jax: (agnostic_jax, self._jax),
            kit.Keras: (agnostic_tensorflow, self._keras),
        }[type(side)]
        optimizer = side.optimizer if self.with_optimizer else None
        recorder = adapter.Recorder(path, side.model, optimizer, steps=self.steps) if path else Idle
        for i in range(self.first_batch, self.first_batch + self.steps):
            x = self.data(kit.batch(self.shape, i, self.dtype))
            step(side, recorder, x, kit.batch(self.target, 1000 + i, self.dtype))
        return path

    def _torch(self, side, recorder, x, y):
        x, y = torch.from_numpy(x), torch.from_numpy(y)
        recorder.begin(x, y)
        if self.clear:
            side.optimizer.zero_grad()
        loss = self.loss(side.model.train(self.training)(x) - y)
        loss.backward()
        self.before_update(side)
        side.optimizer.step()
        if side.scheduler:
            side.scheduler.step()
        recorder.end(loss)

    def _jax(self, side, recorder, x, y):
        side.model.train() if self.training else side.model.eval()
        recorder.begin(functools.partial(_jax_loss, self.loss), side.model, x, y)
        kit._jax_update(side.model, side.optimizer, _jax_gradients(self.loss, side.model, x, y))
        recorder.end()

    def _keras(self, side, recorder, x, y):
        def loss_fn(x, y):
            return self.loss(side.model(x, training=self.training) - y)

        recorder.begin(loss_fn, x, y)
        with tf.GradientTape() as tape:
            loss = loss_fn(x, y)
        variables = side.model.trainable_variables
        side.optimizer.apply(tape.gradient(loss, variables), variables)
        recorder.end()


class Idle:
    begin = end = staticmethod(lambda *args: None)


def _jax_loss(loss, model, x, y):
    return loss(model(x) - y)


@functools.partial(nnx.jit, static_argnums=0)
def _jax_gradients(loss, model, x, y):
    return nnx.grad(functools.partial(_jax_loss, loss))(model, x, y)


def started(framework, builders, optimizer, run):
    """A side with the weights of `run`, or with its own if that is None."""
    side = kit.make(framework, builders, optimizer, seed=1)
    if run is not None:
        with kit.reported(), contextlib.redirect_stderr(io.StringIO()):
            type(side)(side.model).load(run)
    return side


class TorchNet(nn.Module):
    def __init__(self, gelu="none", eps=1e-5, momentum=0.1, dropout=0.0):
        super().__init__()
        self.up, self.bn = nn.Linear(6, 6), nn.BatchNorm1d(6, momentum=momentum)
        self.mid, self.ln, self.head = nn.Linear(6, 5), nn.LayerNorm(5, eps), nn.Linear(5, 3)
        self.gelu, self.dropout = nn.GELU(gelu), nn.Dropout(dropout)

    def forward(self, x):
        x = self.gelu(self.mid(torch.relu_(self.bn(self.up(x)))))
        return self.head(self.dropout(self.ln(x)))


class JaxNet(nnx.Module):
    def __init__(self, rngs, approximate=False, momentum=0.9, dropout=0.0):
        self.a, self.b = nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, momentum=momentum, rngs=rngs)
        self.c, self.d = nnx.Linear(6, 5, rngs=rngs), nnx.LayerNorm(5, epsilon=1e-5, rngs=rngs)
        self.e, self.dropout = nnx.Linear(5, 3, rngs=rngs), nnx.Dropout(dropout, rngs=rngs)
        self.approximate = approximate

    def __call__(self, x):
        x = jax.nn.gelu(self.c(jax.nn.relu(self.b(self.a(x)))), self.approximate)
        return self.e(self.dropout(self.d(x)))


def keras_net(activation="gelu", eps=1e-5, bn_eps=1e-5, dropout=0.0, last=None):
    return keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(6),
            layers.BatchNormalization(momentum=0.9, epsilon=bn_eps),
            layers.ReLU(),
            layers.Dense(5, activation),
            layers.LayerNormalization(epsilon=eps),
            layers.Dropout(dropout),
            layers.Dense(3, last),
        ]
    )


def net(**options):
    """A square kernel, a bias before a batch norm, a GELU and a layer norm."""
    builders = {"torch": TorchNet, "jax": JaxNet, "keras": keras_net}
    return {name: functools.partial(build, **options) for name, build in builders.items()}


def torch_adamw(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)


def keras_cosine():
    return keras.optimizers.schedules.CosineDecay(0.01, 8)


COSINE = optax.cosine_decay_schedule(0.01, 8)
JAX_ADAMW = optax.adamw(COSINE, weight_decay=0.1)
SGD = {
    "torch": lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9),
    "jax": optax.sgd(0.05, 0.9),
    "keras": lambda: keras.optimizers.SGD(0.05, 0.9),
}
