"""Each framework's optimizers as the sides of a move, and the move itself."""

import keras
import optax
import torch
from flax import nnx

import agnostic as ag
from port import kit

LAYER = {
    "torch": lambda: torch.nn.Linear(3, 3),
    "jax": lambda rngs: nnx.Linear(3, 3, rngs=rngs),
    "keras": lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)]),
}


def pt(name, scheduler=None, **settings):
    def made(model):
        optimizer = getattr(torch.optim, name)(model.parameters(), **{"lr": 0.05, **settings})
        return optimizer, scheduler and scheduler(optimizer)

    return "torch", made


def ks(name, lr=0.05, **settings):
    return "keras", lambda: getattr(keras.optimizers, name)(lr, **settings)


def ox(*parts):
    return "jax", optax.chain(*parts)


def kernels(params):
    return ag.tree.map(lambda x: x.ndim > 1, params)


def moved(source, target, builders=LAYER, shape=(3,), **options):
    """The gap after four steps on each side. A refusal is answered with the error's rule."""
    a, b, refusal = kit.make(source[0], builders, source[1]), None, ""
    a.train(shape, range(4))
    halfway, b = a.export(), kit.make(target[0], builders, target[1], seed=1)
    try:
        b.load(halfway, **options)
    except ag.PortError as error:
        b, refusal = type(b)(b.model, error.rule), str(error)
        b.load(halfway)
    start = b.vector()
    a.train(shape, range(4, 8))
    b.train(shape, range(4, 8))
    reached = b.vector()
    type(b)(b.model).load(a.export())
    return kit.gap(reached, b.vector(), start), refusal
