"""One small training run in each framework, behind one interface. Inputs have channels last."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import tensorflow as tf
import torch
from flax import nnx

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch

FRAMEWORKS = ("torch", "jax", "keras")
DIRECTIONS = [(a, b) for a in FRAMEWORKS for b in FRAMEWORKS if a != b]


def batch(shape, step, dtype="float32"):
    return np.random.default_rng(step).normal(size=(6, *shape)).astype(dtype)


def targets(like, step):
    return np.random.default_rng(1000 + step).normal(size=tuple(like.shape)).astype("float32")


class Side:
    """`optimizer` is a rule, for the drop-in, or what the framework's subclass says."""

    def train(self, shape, steps, dtype="float32"):
        return [float(self.step(batch(shape, step, dtype), step)) for step in steps]

    def vector(self):
        return np.concatenate([np.ravel(x) for x in self.parameters()])


class Torch(Side):
    """`optimizer(model)` gives an optimizer, or that and a scheduler."""

    def __init__(self, model, optimizer=None):
        self.model, self.scheduler = model, None
        if isinstance(optimizer, ag.optim.Rule):
            named = model.named_parameters()
            self.optimizer = agnostic_torch.Optimizer(named, optimizer, compile=False)
        else:
            made = optimizer and optimizer(model)
            self.optimizer, self.scheduler = made if isinstance(made, tuple) else (made, None)

    def step(self, x, step):
        self.optimizer.zero_grad()
        y = self.model.train()(torch.from_numpy(x))
        loss = ((y - torch.from_numpy(targets(y, step))) ** 2).mean()
        loss.backward()
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        return loss.detach()

    def predict(self, x):
        return self.model.eval()(torch.from_numpy(x)).detach().numpy()

    def parameters(self):
        return [p.detach().numpy().copy() for p in self.model.parameters()]

    def export(self, **options):
        return agnostic_torch.export_run(self.model, self.optimizer, self.scheduler, **options)

    def load(self, run, **options):
        agnostic_torch.import_run(run, self.model, self.optimizer, self.scheduler, **options)


@nnx.jit
def _jax_gradients(model, x, y):
    return nnx.value_and_grad(lambda m: ((m(x) - y) ** 2).mean())(model)


@nnx.jit
def _jax_output(model, x):
    return model(x)


@nnx.jit
def _jax_update(model, optimizer, grads):
    optimizer.update(model, grads)


class Jax(Side):
    """`optimizer` is an optax transformation."""

    def __init__(self, model, optimizer=None):
        tx = agnostic_jax.as_optax(optimizer) if isinstance(optimizer, ag.optim.Rule) else optimizer
        self.model, self.optimizer = model, tx and nnx.Optimizer(model, tx, wrt=nnx.Param)
        self._like = None

    def step(self, x, step):
        self._like = self.predict(x) if self._like is None else self._like
        self.model.train()
        loss, grads = _jax_gradients(self.model, x, targets(self._like, step))
        _jax_update(self.model, self.optimizer, grads)
        return loss

    def predict(self, x):
        self.model.eval()
        return np.asarray(_jax_output(self.model, jnp.asarray(x)))

    def parameters(self):
        return [np.array(x) for x in jax.tree.leaves(nnx.state(self.model, nnx.Param))]

    def export(self, **options):
        return agnostic_jax.export_run(self.model, self.optimizer, **options)

    def load(self, run, **options):
        agnostic_jax.import_run(run, self.model, self.optimizer, **options)


class Keras(Side):
    """`optimizer()` gives a Keras optimizer."""

    def __init__(self, model, optimizer=None):
        self.model = model
        if isinstance(optimizer, ag.optim.Rule):
            optimizer = functools.partial(agnostic_tensorflow.KerasOptimizer, optimizer)
        self.optimizer = optimizer and optimizer()

    def step(self, x, step):
        with tf.GradientTape() as tape:
            y = self.model(x, training=True)
            loss = tf.reduce_mean((y - tf.cast(targets(y, step), y.dtype)) ** 2)
        variables = self.model.trainable_variables
        self.optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    def predict(self, x):
        return self.model(x, training=False).numpy()

    def parameters(self):
        return [x.numpy() for x in self.model.trainable_variables]

    def export(self, **options):
        return agnostic_tensorflow.export_run(self.model, self.optimizer, **options)

    def load(self, run, **options):
        agnostic_tensorflow.import_run(run, self.model, self.optimizer, **options)


SIDES = {"torch": Torch, "jax": Jax, "keras": Keras}


def make(framework, builders, optimizer=None, seed=0):
    """`builders` has a function for each framework. That of JAX takes the random streams."""
    torch.manual_seed(seed)
    keras.utils.set_random_seed(seed)
    build = builders[framework]
    return SIDES[framework](build(nnx.Rngs(seed)) if framework == "jax" else build(), optimizer)


@contextlib.contextmanager
def reported():
    """Collects, as one text, the differences that an import reports."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "The port may behave differently")
        yield found
    found.append("\n".join(str(x.message) for x in caught))


def gap(moved, unbroken, start):
    """The distance between two results, over the distance that the unbroken run travelled."""
    return np.linalg.norm(moved - unbroken) / np.linalg.norm(unbroken - start)


def tensors(run):
    """The values, state and steps of a run by path, which a round trip must keep."""
    layers = {name: layer["tensors"] for name, layer in run["layers"].items()}
    found = ag.tree.to_paths(layers)
    ignored = (".source", ".group", ".count.value")
    return {k: x for k, x in found.items() if not k.endswith(ignored) and ".layout." not in k}


def assert_same_bits(a, b):
    a, b = tensors(a), tensors(b)
    assert a.keys() == b.keys()
    for path in a:
        assert np.asarray(a[path]).dtype == np.asarray(b[path]).dtype, path
        assert np.asarray(a[path]).tobytes() == np.asarray(b[path]).tobytes(), path


def mlp(width=4):
    """Three square kernels, which fit either way round."""
    nn, dense = torch.nn, keras.layers.Dense
    return {
        "torch": lambda: nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, width)
        ),
        "jax": lambda rngs: nnx.Sequential(
            nnx.Linear(width, width, rngs=rngs),
            jnp.tanh,
            nnx.Linear(width, width, rngs=rngs),
            nnx.Linear(width, width, rngs=rngs),
        ),
        "keras": lambda: keras.Sequential(
            [keras.Input((width,)), dense(width, "tanh"), dense(width), dense(width)]
        ),
    }


def adamw(framework):
    """Each framework's own AdamW, with a warm-up and then a cosine."""

    def for_torch(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-6, weight_decay=0.1)
        schedulers = torch.optim.lr_scheduler
        parts = [
            schedulers.LinearLR(optimizer, 0.2, total_iters=4),
            schedulers.CosineAnnealingLR(optimizer, 26),
        ]
        return optimizer, schedulers.SequentialLR(optimizer, parts, [4])

    def for_keras():
        lr = keras.optimizers.schedules.CosineDecay(0.002, 26, warmup_target=0.01, warmup_steps=4)
        return keras.optimizers.AdamW(lr, weight_decay=0.1, epsilon=1e-6)

    lr = optax.warmup_cosine_decay_schedule(0.002, 0.01, 4, 30)
    for_jax = optax.adamw(lr, eps=1e-6, weight_decay=0.1)
    return {"torch": for_torch, "jax": for_jax, "keras": for_keras}[framework]
