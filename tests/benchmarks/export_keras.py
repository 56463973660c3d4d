"""The models of `bench_export.py` written in Keras, channels last, with XLA and without."""

import keras
import tensorflow as tf
from export_sizes import (
    CLASSES,
    HEAD,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    LENGTH,
    ROWS,
    SIDE,
    WIDTH,
    WIDTHS,
    WORDS,
    blocks,
    layers,
    rotary_tables,
)
from keras import ops
from nn_keras import converted, cross_entropy

__all__ = ["converted", "steps"]


def rotated(x):
    (cos, sin), (a, b) = rotary_tables(), ops.split(x, 2, -1)
    return ops.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama():
    def dense(x, width, name):
        return keras.layers.Dense(width, use_bias=False, name=name)(x)

    def norm(x, name):
        return keras.layers.RMSNormalization(epsilon=1e-6, name=name)(x)

    tokens = keras.Input((LENGTH,), ROWS["llama"], "int32")
    x = keras.layers.Embedding(WORDS, WIDTH, name="embed_tokens")(tokens)
    for n in range(LAYERS):
        h = norm(x, f"{n}_input_layernorm")
        q, k, v = (
            ops.reshape(dense(h, heads * HEAD, f"{n}_{name}_proj"), (*tokens.shape, heads, HEAD))
            for name, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True)
        )
        k, v = (ops.repeat(a, HEADS // KV_HEADS, 2) for a in (rotated(k), v))
        h = ops.dot_product_attention(rotated(q), k, v, is_causal=True)
        x = x + dense(ops.reshape(h, x.shape), WIDTH, f"{n}_o_proj")
        h = norm(x, f"{n}_post_attention_layernorm")
        h = ops.silu(dense(h, HIDDEN, f"{n}_gate_proj")) * dense(h, HIDDEN, f"{n}_up_proj")
        x = x + dense(h, WIDTH, f"{n}_down_proj")
    return keras.Model(tokens, dense(norm(x, "norm"), WORDS, "lm_head"))


def resnet():
    def layer(x, width, window, stride, name):
        """With a stride, "same" would pad one side only."""
        x = keras.layers.ZeroPadding2D(window // 2)(x) if stride > 1 < window else x
        options = {"use_bias": False, "name": f"{name}convolution"}
        x = keras.layers.Conv2D(
            width, window, stride, "valid" if stride > 1 else "same", **options
        )(x)
        return keras.layers.BatchNormalization(-1, 0.9, 1e-5, name=f"{name}normalization")(x)

    images = keras.Input((SIDE, SIDE, 3), ROWS["resnet"])
    x = keras.layers.ZeroPadding2D(1)(ops.relu(layer(images, WIDTHS[0], 7, 2, "")))
    x = keras.layers.MaxPooling2D(3, 2)(x)
    for name, width, stride in blocks():
        h = layer(ops.relu(layer(x, width, 3, stride, f"{name}0_")), width, 3, 1, f"{name}1_")
        x = ops.relu(h + (layer(x, width, 1, 2, f"{name}shortcut_") if stride > 1 else x))
    return keras.Model(
        images, keras.layers.Dense(CLASSES, name="1_classifier")(ops.mean(x, (1, 2)))
    )


def training_step(name, weights, lr, xla):
    model = {"llama": llama, "resnet": resnet}[name]()
    for layer, arrays in layers(weights).items():
        model.get_layer(layer).set_weights(arrays)
    optimizer, variables = keras.optimizers.AdamW(lr, 0.01, epsilon=1e-8), model.trainable_variables
    optimizer.build(variables)

    @tf.function(jit_compile=xla)
    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = cross_entropy(model(x, training=True), labels)
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    return step


def steps(name, weights, lr):
    titles = {"Keras with XLA": True, "Keras without XLA": False}
    return {title: training_step(name, weights, lr, xla) for title, xla in titles.items()}
