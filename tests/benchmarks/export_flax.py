"""The models of `bench_export.py` written in Flax, channels last, under `jit` with donation."""

import functools

import jax
import jax.numpy as jnp
import optax
from export_sizes import (
    CLASSES,
    HEAD,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    WIDTH,
    WIDTHS,
    WORDS,
    blocks,
    layers,
    rotary_tables,
)
from flax import linen as nn
from nn_flax import converted, cross_entropy

__all__ = ["converted", "steps"]


def rotated(x):
    (cos, sin), (a, b) = rotary_tables(), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Llama(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        def dense(x, width, name):
            return nn.Dense(width, use_bias=False, name=name)(x)

        x = nn.Embed(WORDS, WIDTH, name="embed_tokens")(tokens)
        for n in range(LAYERS):
            h = nn.RMSNorm(name=f"{n}_input_layernorm")(x)
            q, k, v = (
                dense(h, width, f"{n}_{name}_proj").reshape(*tokens.shape, -1, HEAD)
                for name, width in zip("qkv", (WIDTH, *[KV_HEADS * HEAD] * 2), strict=True)
            )
            h = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
            x = x + dense(h.reshape(x.shape), WIDTH, f"{n}_o_proj")
            h = nn.RMSNorm(name=f"{n}_post_attention_layernorm")(x)
            h = nn.silu(dense(h, HIDDEN, f"{n}_gate_proj")) * dense(h, HIDDEN, f"{n}_up_proj")
            x = x + dense(h, WIDTH, f"{n}_down_proj")
        return dense(nn.RMSNorm(name="norm")(x), WORDS, "lm_head")


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def layer(x, width, window, stride, name):
            options = {"padding": window // 2, "use_bias": False, "name": f"{name}convolution"}
            x = nn.Conv(width, (window, window), stride, **options)(x)
            return nn.BatchNorm(False, momentum=0.9, name=f"{name}normalization")(x)

        x = nn.max_pool(nn.relu(layer(x, WIDTHS[0], 7, 2, "")), (3, 3), (2, 2), [(1, 1)] * 2)
        for name, width, stride in blocks():
            h = layer(nn.relu(layer(x, width, 3, stride, f"{name}0_")), width, 3, 1, f"{name}1_")
            x = nn.relu(h + (layer(x, width, 1, 2, f"{name}shortcut_") if stride > 1 else x))
        return nn.Dense(CLASSES, name="1_classifier")(x.mean((1, 2)))


def variables(weights):
    params, statistics = {}, {}
    for name, arrays in layers(weights).items():
        main = "embedding" if "embed" in name else "scale" if "norm" in name else "kernel"
        params[name] = dict(zip((main, "bias"), arrays, strict=False))
        if len(arrays) == 4:
            statistics[name] = {"mean": arrays[2], "var": arrays[3]}
    return jax.tree.map(jnp.array, (params, {"batch_stats": statistics}))


def steps(name, weights, lr):
    model, tx = {"llama": Llama, "resnet": ResNet}[name](), optax.adamw(lr, weight_decay=0.01)
    params, statistics = variables(weights)
    held = [params, statistics, tx.init(params)]

    def loss_fn(params, statistics, x, labels):
        logits, statistics = model.apply({"params": params, **statistics}, x, mutable="batch_stats")
        return cross_entropy(logits, labels), statistics

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def update(params, statistics, state, *batch):
        gradient = jax.value_and_grad(loss_fn, has_aux=True)
        (loss, statistics), grads = gradient(params, statistics, *batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), statistics, state, loss

    def step(*batch):
        *held[:], loss = update(*held, *batch)
        return loss

    return {"Flax": step}
