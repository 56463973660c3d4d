"""Planted mistakes, each of which must be found at its step and tensor, with its cause."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import keras
import optax
import pytest
import torch

import agnostic as ag
from port import kit, loops, models
from port.loops import COSINE, JAX_ADAMW, SGD, Loop


class Run(NamedTuple):
    framework: str
    optimizer: Any = None
    """SGD with momentum, if None."""
    model: dict | None = None
    loop: dict | None = None
    spoil: Any = lambda side: None
    copied: bool = True


def torch_optimizer(kind, *args, **options):
    return lambda model: kind(model.parameters(), *args, **options)


def transposed(side):
    side.model.a.kernel[...] = side.model.a.kernel[...].T


def reshaped(side):
    kernel = side.model.layers[3].kernel
    kernel.assign(kernel.numpy().T.reshape(kernel.shape))


def backwards(side):
    up = side.model.up
    up.forward = lambda x: x @ up.weight + up.bias


def detached(side):
    side.model.mid.register_forward_pre_hook(lambda layer, args: (args[0].detach(),))


def penalised(side):
    side.model.mid.weight.register_hook(lambda g: g + 0.02 * side.model.mid.weight.detach())


def step_decay(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], 0.1)


def keras_step_decay(boundary):
    lr = keras.optimizers.schedules.PiecewiseConstantDecay([boundary], [0.05, 0.005])
    return lambda: keras.optimizers.SGD(lr, 0.9)


def shrink(side):
    side.model.mid.bias.data.mul_(0.9)


def clip(side):
    torch.nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)


PLAIN, ADAMW = Run("torch"), Run("torch", loops.torch_adamw)
STEPPED = Run("torch", step_decay, loop={"steps": 4})
ONE = {"steps": 1}

# fmt: off
MISTAKES = {
    "transposed kernel": (
        PLAIN, Run("jax", spoil=transposed, loop=ONE), 0, "start", "up.kernel", "is transposed"),
    "reshaped kernel": (
        PLAIN, Run("keras", spoil=reshaped, loop=ONE), 0, "start", "mid.kernel", "was reshaped"),
    "weights not copied": (
        PLAIN, Run("keras", copied=False, loop=ONE), 0, "start", "up.kernel", "unrelated weights"),
    "first accumulator": (
        Run("torch", torch_optimizer(torch.optim.Adagrad, 0.1)),
        Run("keras", lambda: keras.optimizers.Adagrad(0.1), loop=ONE),
        0, "start", "up.kernel.v", "start their slot 'v' from different values"),
    "other batches": (
        PLAIN, Run("keras", loop={"first_batch": 1, **ONE}),
        1, "batch", "batch[0]", "B gets here what A gets in step 2"),
    "unscaled data": (
        PLAIN, Run("torch", loop={"data": lambda x: 255 * x}), 1, "batch", "batch[0]", "255 times"),
    "kernel used backwards": (
        PLAIN, Run("torch", spoil=backwards), 1, "forward", "up.output", "B multiplies by it the"),
    "tanh GELU": (
        PLAIN, Run("jax", model={"approximate": True}, loop=ONE),
        1, "forward", "ln.input",
        "the GELU form: after 'mid', A applies the exact GELU and B the tanh"),
    "other activation": (
        PLAIN, Run("keras", model={"activation": "silu"}, loop=ONE),
        1, "forward", "ln.input", "A applies the exact GELU and B SiLU"),
    "softmax twice": (
        PLAIN, Run("keras", model={"last": "softmax"}, loop=ONE),
        1, "forward", "the model's output", "A applies no activation and B a softmax"),
    "layer norm's epsilon": (
        PLAIN, Run("keras", model={"eps": 1e-3}, loop=ONE),
        1, "forward", "ln.output", "epsilon: it is 1e-05 in A and 0.001 in B"),
    "batch norm's epsilon": (
        PLAIN, Run("keras", model={"bn_eps": 1e-3}, loop=ONE),
        1, "forward", "bn.output", "epsilon: it is 1e-05 in A and 0.001 in B"),
    "evaluation mode": (
        PLAIN, Run("keras", loop={"training": False, **ONE}),
        1, "forward", "bn.output", "training mode: A normalizes by the batch's statistics"),
    "dropout left on": (
        PLAIN, Run("torch", model={"dropout": 0.25}),
        1, "forward", "head.input", "dropout of rate 0.25 is on in B"),
    "dropout on both sides": (
        Run("torch", model={"dropout": 0.25}), Run("keras", model={"dropout": 0.25}, loop=ONE),
        1, "forward", "head.input", "different masks"),
    "summed loss": (
        PLAIN, Run("keras", loop={"loss": loops.summed_square, **ONE}),
        1, "loss", "loss", "summed loss against a mean: the loss and gradients of B are 18 times"),
    "halved loss": (
        PLAIN, Run("jax", loop={"loss": lambda e: jnp.mean(optax.l2_loss(e)), **ONE}),
        1, "loss", "loss", "one half"),
    "another loss": (
        PLAIN, Run("torch", loop={"loss": lambda e: e.abs().mean()}), 1, "loss", "loss", None),
    "stopped gradient": (
        PLAIN, Run("torch", spoil=detached),
        1, "gradient", "bn.scale", "no gradient reaches it in B"),
    "penalty": (
        PLAIN, Run("torch", spoil=penalised),
        1, "gradient", "mid.kernel", "0.02 times the weights"),
    "no zero_grad": (
        PLAIN, Run("torch", loop={"clear": False}), 2, "gradient", "head.kernel", "zero_grad"),
    "clipping left out": (
        Run("torch", loop={"before_update": clip}), PLAIN,
        1, "clipping", "up.kernel", "A scales its gradients to a norm of 0.5 and B leaves"),
    "schedule one ahead": (
        ADAMW, Run("jax", optax.adamw(lambda t: COSINE(t + 1), weight_decay=0.1)),
        1, "rate", "up.kernel", "off by one: B is one step ahead"),
    "Keras's boundary": (
        STEPPED, Run("keras", keras_step_decay(2), loop={"steps": 4}),
        3, "rate", "up.kernel", "off by one: A is one step ahead"),
    "no schedule": (STEPPED, PLAIN, 3, "rate", "up.kernel", "the rate is 0.005 in A and 0.05 in B"),
    "rate inside the momentum": (
        STEPPED, Run("keras", keras_step_decay(1)),
        3, "state", "up.kernel.m", "the changing rate is applied after the momentum in A"),
    "Keras's epsilon": (
        ADAMW, Run("keras", lambda: keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-6), loop=ONE),
        1, "update", "up.kernel", "the place of epsilon"),
    "epsilon under the root": (
        Run("torch", torch_optimizer(torch.optim.RMSprop, 0.01, eps=1e-6)),
        Run("jax", optax.rmsprop(0.01, 0.99, 1e-6), loop=ONE),
        1, "update", "up.kernel", "the place of epsilon: the eps term is outside the root in A"),
    "coupled decay": (
        Run("torch", torch_optimizer(torch.optim.Adam, 0.01, weight_decay=0.1)),
        Run("jax", JAX_ADAMW, loop=ONE), 1, "state", "up.kernel.m", "coupled weight decay"),
    "default decay": (
        ADAMW, Run("torch", torch_optimizer(torch.optim.AdamW, 0.01, eps=2e-8)),
        1, "update", "up.kernel", "optimizer: weight_decay is 0.1 in A and 0.01 in B."),
    "norm's momentum": (
        PLAIN, Run("jax", model={"momentum": 0.99}, loop=ONE),
        1, "update", "bn.mean", "momentum, as the weight of the new value, is 0.1 in A and 0.01"),
    "frozen layer": (
        PLAIN, Run("torch", lambda model: SGD["torch"](model.head)),
        1, "update", "up.kernel", "does not change in B"),
    "weights changed by hand": (
        PLAIN, Run("torch", loop={"before_update": shrink}),
        1, "update", "mid.bias", "B's step is not what its optimizer makes"),
}
# fmt: on


@functools.cache
def weights():
    return kit.make("torch", loops.net()).export()


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")

    def recorded(run):
        if not (path := folder / str(id(run))).exists():
            builders, optimizer = loops.net(**run.model or {}), run.optimizer or SGD[run.framework]
            start = weights() if run.copied else None
            side = loops.started(run.framework, builders, optimizer, start)
            run.spoil(side)
            Loop(**run.loop or {}).run(side, path)
        return path

    return recorded


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_and_explained(name, record):
    original, port, *place, cause = MISTAKES[name]
    a, b = record(original), record(port)
    found = ag.port.diff(a, b)
    assert found.first, found
    assert [found.first.step, found.first.stage, found.first.tensor] == place, str(found)
    assert (cause in (found.cause or "")) if cause else (found.cause is None), str(found)
    back = ag.port.diff(b, a)
    assert (back.first.step, back.first.stage) == tuple(place[:2]), str(back)
    assert (back.cause is None) == (cause is None), str(back)


def conv_net(*middle):
    return {"torch": lambda: torch.nn.Sequential(*middle, torch.nn.AdaptiveAvgPool2d(1))}


def test_another_padding_shows_in_the_shape(tmp_path):
    paths, loop = [], Loop((2, 5, 5), (3, 1, 1), 1)
    start = kit.make("torch", conv_net(torch.nn.Conv2d(2, 3, 3))).export()
    for padding in (0, 1):
        builders = conv_net(torch.nn.Conv2d(2, 3, 3, padding=padding))
        side = loops.started("torch", builders, SGD["torch"], start)
        paths.append(loop.run(side, tmp_path / str(padding)))
    found = ag.port.diff(*paths)
    assert (found.first.step, found.first.tensor) == (1, "0.output")
    assert "padding: the output is [6, 3, 3, 3] in A and [6, 5, 5, 3] in B" in found.cause


def test_a_kernel_copied_without_regard_to_the_flatten(tmp_path):
    start = kit.make("torch", models.CONV_NET).export()
    sides = [loops.started(x, models.CONV_NET, SGD[x], start) for x in ("torch", "keras")]
    sides[1].model.layers[-1].kernel.assign(sides[0].model.head.weight.detach().numpy().T)
    loop = Loop((4, 5, 3), (5,), 1, "float64")
    found = ag.port.diff(*[loop.run(side, tmp_path / str(i)) for i, side in enumerate(sides)])
    assert (found.first.step, found.first.tensor) == (0, "head.kernel")
    assert "After a flatten" in found.cause
