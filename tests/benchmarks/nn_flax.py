"""The manual's four models in Flax, channels last, trained by optax with donation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from nn_models import channels_last, kernels


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, batch):
        x, labels = batch
        for name, channels in ("conv1", 32), ("conv2", 64):
            x = nn.max_pool(nn.relu(nn.Conv(channels, (3, 3), name=name)(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(128, name="hidden")(x.reshape(len(x), -1)))
        return cross_entropy(nn.Dense(10, name="head")(x), labels)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        qkv = nn.Dense(3 * 128, name="qkv")(nn.LayerNorm(1e-5, name="norm1")(x))
        q, k, v = (a.reshape(*x.shape[:2], 4, -1) for a in jnp.split(qkv, 3, axis=2))
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + nn.Dense(128, name="out")(y.reshape(x.shape))
        y = nn.Dense(512, name="up")(nn.LayerNorm(1e-5, name="norm2")(x))
        return x + nn.Dense(128, name="down")(nn.gelu(y, approximate=False))


class GPT(nn.Module):
    @nn.compact
    def __call__(self, batch):
        tokens, targets = batch
        x = nn.Embed(512, 128, name="tokens")(tokens)
        x += nn.Embed(128, 128, name="positions").embedding[: tokens.shape[1]]
        for number in range(4):
            x = Block(name=f"block{number}")(x)
        logits = nn.Dense(512, name="head")(nn.LayerNorm(1e-5, name="norm")(x))
        return cross_entropy(logits, targets)


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, batch):
        tokens, targets = batch
        x = nn.RNN(nn.OptimizedLSTMCell(128, name="lstm"))(nn.Embed(64, 64, name="tokens")(tokens))
        return cross_entropy(nn.Dense(64, name="head")(x), targets)


class VAE(nn.Module):
    @nn.compact
    def __call__(self, x, noise=None):
        h = nn.relu(nn.Dense(400, name="encoder")(x))
        mean, log_var = nn.Dense(20, name="mean")(h), nn.Dense(20, name="log_var")(h)
        noise = jax.random.normal(self.make_rng("noise"), mean.shape) if noise is None else noise
        z = mean + jnp.exp(0.5 * log_var) * noise
        logits = nn.Dense(784, name="head")(nn.relu(nn.Dense(400, name="decoder")(z)))
        error = optax.sigmoid_binary_cross_entropy(logits, x).sum()
        return (error + 0.5 * jnp.sum(mean**2 + jnp.exp(log_var) - 1 - log_var)) / len(x)


MODELS = {"convnet": ConvNet, "gpt": GPT, "lstm": LSTM, "vae": VAE}


def weights(layers):
    """Flax's tree of parameters, from what `kernels` gives."""
    tree = {}
    for path, arrays in layers.items():
        *outer, name = path.split(".")
        if name == "lstm":
            layer = {}
            for gate, *parts in zip("ifgo", *(np.split(x, 4, -1) for x in arrays), strict=True):
                layer[f"i{gate}"] = {"kernel": parts[0]}
                layer[f"h{gate}"] = {"kernel": parts[1], "bias": parts[2]}
        elif len(arrays) == 1:
            layer = {"embedding": arrays[0]}
        else:
            layer = {"scale" if "norm" in name else "kernel": arrays[0], "bias": arrays[1]}
        (tree.setdefault(outer[0], {}) if outer else tree)[name] = layer
    return jax.tree.map(jnp.array, tree)


def converted(batch):
    return jax.tree.map(lambda x: jnp.asarray(channels_last(x)), batch)


def steps(name, params, lr):
    model, tx, first = MODELS[name](), optax.adamw(lr, weight_decay=0.01), weights(kernels(params))
    held = [first, tx.init(first), jax.random.key(0)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params, state, key, *inputs):
        key, noise = jax.random.split(key) if name == "vae" else (key, key)
        loss, grads = jax.value_and_grad(
            lambda p: model.apply({"params": p}, *inputs, rngs={"noise": noise})
        )(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, key, loss

    def step(*inputs):
        *held[:], loss = update(*held, *inputs)
        return loss

    return {"Flax": step}
