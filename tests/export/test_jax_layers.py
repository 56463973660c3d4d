"""More of the layers of Flax and Equinox. The export's own check compares each with JAX."""

import math
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx, struct

from agnostic_jax import export_model
from export.jax_models import built, floats, initialised, quick_compiler, tokens  # noqa: F401

LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
KEY, ROWS, IMAGES, IDS = jax.random.key(0), floats(2, 6, 4), floats(2, 8, 8, 4), tokens(2, 6)[0]


def compact(function, x):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            return function(self, x, train)

    return export_model(Model(), (x,), variables=initialised(Model(), x))


def half(module, x, train):
    x = linen.LayerNorm(dtype=jnp.bfloat16)(linen.gelu(linen.Dense(8, dtype=jnp.bfloat16)(x)))
    return linen.Dropout(0.1, deterministic=not train)(x)


def bidirectional(module, x, train):
    both = linen.Bidirectional(linen.RNN(linen.GRUCell(3)), linen.RNN(linen.LSTMCell(3)))
    return both(x, seq_lengths=(x[:, :, 0] > -1).sum(1))


def norms(module, x, train):
    x = linen.GroupNorm(2)(linen.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False))
    x = linen.SpectralNorm(linen.Dense(3))(linen.PReLU()(x), update_stats=train)
    return linen.WeightNorm(linen.Dense(3))(x)


def unet(module, x, train):
    small = linen.max_pool(x, (2, 2), (2, 2))
    return jnp.concatenate([x, linen.ConvTranspose(2, (2, 2), (2, 2))(small)], -1)


def vit(module, x, train):
    patches = linen.Conv(4, (4, 4), 4)(x).reshape(x.shape[0], -1, 4)
    first = jnp.tile(module.param("first", linen.initializers.zeros, (1, 1, 4)), (x.shape[0], 1, 1))
    x = jnp.concatenate([first, patches], 1) + module.param("at", linen.initializers.zeros, (5, 4))
    return linen.remat(linen.MultiHeadDotProductAttention)(2)(x)


def sampled(module, x, train):
    module.sow("intermediates", "x", x)
    return linen.Dense(4)(x) + jax.random.normal(module.make_rng("latent"), x.shape)


@struct.dataclass
class Config:
    deterministic: bool = False


class Configured(linen.Module):
    config: Config

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.1)(x, self.config.deterministic)

    def encode(self, x):
        return self(x) * 2


class Stack(nnx.Module):
    def __init__(self, rngs):
        @nnx.split_rngs(splits=3)
        @nnx.vmap
        def make(rngs):
            linear = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
            return nnx.Sequential(linear, nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))

        self.layers = make(rngs)

    @nnx.jit
    def __call__(self, x):
        step = nnx.remat(lambda x, layer: layer(x))
        return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


class Encoder(eqx.Module):
    layers: tuple

    def __init__(self):
        attention = eqx.nn.MultiheadAttention(2, 8, dropout_p=0.1, key=KEY)
        cell = eqx.nn.GRUCell(8, 8, key=KEY)
        self.layers = eqx.nn.Embedding(11, 8, key=KEY), eqx.nn.LayerNorm(8), attention, cell

    def __call__(self, ids, key=None):
        embed, norm, attention, cell = self.layers
        x = jax.vmap(norm)(jax.vmap(embed)(ids))
        x = x + attention(x, x, x, mask=jnp.tri(ids.shape[0], dtype=bool), key=key)
        return jax.lax.scan(lambda h, row: (cell(row, h), None), jnp.zeros(8), x)[0]


def equinox_convnet():
    layers = [
        eqx.nn.Conv2d(8, 4, 3, padding=1, use_bias=False, key=KEY),
        eqx.nn.BatchNorm(4, "batch", mode="ema"),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Dropout(0.2),
        eqx.nn.ConvTranspose2d(4, 4, 3, 2, key=KEY),
        eqx.nn.AdaptiveAvgPool2d(1),
    ]
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    return export_model(model, (IMAGES, state), in_axes=0)


@jax.jit
def experts(params, x):
    rows = x.reshape(-1, x.shape[-1])
    gates, chosen = jax.lax.top_k(jax.nn.softmax(rows @ params[0]), 2)
    y = jnp.einsum("td,tkde,tk->te", rows, params[1][chosen], gates)
    return y.reshape(x.shape) / math.sqrt(x.shape[-1])


def loss(batch):
    return optax.softmax_cross_entropy_with_integer_labels(batch["x"], batch["y"] % 4).mean()


# Each with how many axes of its first input stay free, and whether its two modes differ.
MODELS = {
    "half precision": (lambda: compact(half, ROWS), 2, True),
    "nnx.scan": (lambda: export_model(built(Stack), (ROWS,)), 2, True),
    "method": (lambda: export_model(Configured(Config()).encode, (ROWS,), variables={}), 3, True),
    "unet": (lambda: compact(unet, IMAGES[:1]), 3, False),
    "equinox encoder": (lambda: export_model(Encoder(), (IDS,), in_axes=0), 2, True),
    "equinox convnet": (equinox_convnet, 3, True),
    "bidirectional": (lambda: compact(bidirectional, ROWS), 2, False),
    "norms": (lambda: compact(norms, IMAGES), 3, True),
    "vit": (lambda: compact(vit, IMAGES), 1, False),
    "sampled": (lambda: compact(sampled, ROWS), 2, False),
    "experts": (
        lambda: export_model(experts, (ROWS,), params=[floats(4, 3), floats(3, 4, 4)]),
        2,
        False,
    ),
    "loss": (lambda: export_model(loss, (), {"batch": {"x": ROWS, "y": IDS}}), 3, False),
}


@pytest.mark.parametrize("name", list(MODELS)[: None if LONG else 4])
def test_a_model_exports_with_its_free_axes_and_both_modes(name):
    export, free, modal = MODELS[name]
    model = export()
    assert sum(isinstance(n, str) for n in next(iter(model.report.shapes.values()))) == free
    assert (model._graph(True) is not model._graph(False)) == modal
    assert model.report.gap < (2e-2 if name == "half precision" else 1e-5)
