"""Small models in each of JAX's libraries, with the way that a user of it would run them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax._src import compiler

import agnostic as ag


class Case(NamedTuple):
    module: Any
    options: dict
    inputs: Any
    """Makes the arguments for a batch size and a length."""
    params: Any
    native: Any
    """From `params`, the arguments and the mode, to the outputs and the new statistics."""


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(0, 11, (batch, length), np.int32)
    return ids, np.arange(length) <= length - 1 - np.arange(batch)[:, None] % length


def images(batch, length):
    return (floats(batch, length, length + 1, 3),)


def shaken(tree):
    """No bias is 0 and no scale is 1. It also spares compiling the initializers."""
    rng = np.random.default_rng(0)

    def fill(path, x):
        if not hasattr(x, "dtype") or jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(0), x.shape) if hasattr(x, "dtype") else x
        name = jax.tree_util.keystr(path)
        near = 1.0 if "var" in name or "scale" in name else 0.0
        values = near + rng.uniform(-0.5, 0.5, x.shape)
        return jnp.asarray(values.astype(x.dtype))

    return jax.tree.map_with_path(fill, tree)


def by_name(tree):
    """The arrays of a pytree under the names that a ported model gives them."""
    named = {}
    for path, x in jax.tree.leaves_with_path(tree):
        keys = [getattr(k, "key", getattr(k, "idx", getattr(k, "name", None))) for k in path]
        named[ag.tree.format_path(keys)] = x
    return named


# NNX


def built(make):
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, shaken(state))


class ConvNet(nnx.Module):
    def __init__(self, rngs, rate=0.0):
        self.conv = nnx.Conv(3, 4, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (2, 2), (2, 2), rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2), "SAME")
        return self.head(self.dropout(self.up(x)).mean((1, 2)))


class Recurrent(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(3, 5, rngs=rngs))
        self.heads = nnx.List([nnx.Linear(5, 2, rngs=rngs)])

    def __call__(self, x):
        return self.heads[0](self.rnn(x))


def nnx_case(make, inputs):
    module = built(make)
    graph, params, rest = nnx.split(module, nnx.Param, ...)

    def native(params, args, train):
        model = nnx.merge(graph, params, rest, copy=True)
        model.train() if train else model.eval()
        return model(*args), nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))

    return Case(module, {}, inputs, nnx.to_pure_dict(params), native)


# Linen


class Block(linen.Module):
    rate: float

    @linen.compact
    def __call__(self, x, mask, train):
        attention = linen.MultiHeadDotProductAttention(2, dropout_rate=self.rate)
        x = x + attention(linen.LayerNorm()(x), mask=mask, deterministic=not train)
        y = linen.Dense(8)(linen.gelu(linen.Dense(12)(linen.RMSNorm()(x))))
        return x + linen.Dropout(self.rate, deterministic=not train)(y)


class Transformer(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, ids, mask, train=False):
        embed = linen.Embed(11, 8)
        x = embed(ids) + self.param("positions", linen.initializers.zeros, (16, 8))[: ids.shape[1]]
        mask = linen.combine_masks(
            linen.make_attention_mask(mask, mask), linen.make_causal_mask(ids)
        )
        return {"logits": embed.attend(Block(self.rate)(x, mask, train))}


def initialised(module, *args, **kwargs):
    return shaken(jax.eval_shape(lambda: module.init(jax.random.key(0), *args, **kwargs)))


def linen_case(module, inputs):
    variables = initialised(module, *inputs(2, 5))

    def native(params, args, train):
        return module.apply({"params": params}, *args, train), {}

    return Case(module, {"variables": variables}, inputs, variables["params"], native)


# Equinox


class Classifier(eqx.Module):
    layers: list
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self, key, rate=0.0):
        self.layers = [eqx.nn.Linear(3, 6, key=key), eqx.nn.MLP(6, 2, 5, 1, jax.nn.silu, key=key)]
        self.norm = eqx.nn.BatchNorm(6, "rows", mode="batch", momentum=0.8)
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(self.layers[0](x), state)
        return self.layers[1](self.dropout(x, key=key)), state


def equinox_case(rate=0.0):
    model, state = eqx.nn.make_with_state(Classifier)(jax.random.key(0), rate)
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def native(params, args, train):
        model = eqx.nn.inference_mode(eqx.combine(params, rest), not train)
        y, new = jax.vmap(model, (0, None), (0, None), "rows")(*args, jax.tree.map(jnp.copy, state))
        norm = model.norm
        held = {
            name: new.get(getattr(norm, name)) for name in ("batch_counter", "batch_state_index")
        }
        return y, {"norm": held}

    return Case(model, {"state": state, "in_axes": 0}, lambda b, n: (floats(b, 3),), params, native)


# A plain function


def lstm(params, x):
    def step(carry, row):
        i, f, g, o = jnp.split(
            jnp.concatenate([row, carry[0]], -1) @ params["w"] + params["b"], 4, -1
        )
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    last, hs = jax.lax.scan(step, (jnp.zeros((x.shape[0], 4)),) * 2, x.swapaxes(0, 1))
    return hs.swapaxes(0, 1), last


def function_case():
    params = {"w": floats(7, 16) / 2, "b": floats(16)}
    return Case(
        lstm, {"params": params}, sequences, params, lambda p, args, train: (lstm(p, *args), {})
    )


def sequences(batch, length):
    return (floats(batch, length, 3),)


CASES = {
    "equinox mlp": equinox_case,
    "nnx convnet": lambda: nnx_case(ConvNet, images),
    "linen transformer": lambda: linen_case(Transformer(), tokens),
    "nnx lstm": lambda: nnx_case(Recurrent, sequences),
    "function lstm": function_case,
}


@pytest.fixture(scope="module", autouse=True)
def quick_compiler():
    """These programs are tiny and run once, and XLA compiles them in a tenth of the time so."""
    quick = {
        "xla_backend_optimization_level": 0,
        "xla_cpu_parallel_codegen_split_count": 1,
        "xla_cpu_use_fusion_emitters": False,
        "xla_llvm_disable_expensive_passes": True,
    }
    native = compiler.get_compile_options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            compiler,
            "get_compile_options",
            lambda *args, **kwargs: native(*args, **kwargs | {"env_options_overrides": quick}),
        )
        yield
