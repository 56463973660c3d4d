"""The manual's four models in Keras, channels last, in a `tf.function` with XLA and without."""

import keras
import tensorflow as tf
from keras import layers
from nn_models import channels_last, kernels


def cross_entropy(logits, labels):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def convnet():
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for name, channels in ("conv1", 32), ("conv2", 64):
        model.add(layers.Conv2D(channels, 3, padding="same", activation="relu", name=name))
        model.add(layers.MaxPooling2D(2))
    for layer in layers.Flatten(), layers.Dense(128, "relu", name="hidden"):
        model.add(layer)
    model.add(layers.Dense(10, name="head"))
    return model, lambda batch: cross_entropy(model(batch[0]), batch[1])


class Positions(layers.Embedding):
    def call(self, x):
        return x + self.embeddings[: x.shape[1]]

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape)


def gpt():
    def norm(name):
        return layers.LayerNormalization(epsilon=1e-5, name=name)

    tokens = keras.Input((128,), batch_size=8, dtype="int32")
    x = layers.Embedding(512, 128, name="tokens")(tokens)
    x = Positions(128, 128, name="positions", autocast=False)(x)
    for block in (f"block{number}." for number in range(4)):
        qkv = layers.Dense(3 * 128, name=block + "qkv")(norm(block + "norm1")(x))
        q, k, v = (layers.Reshape((128, 4, 32))(a) for a in keras.ops.split(qkv, 3, axis=2))
        y = layers.Reshape((128, 128))(keras.ops.dot_product_attention(q, k, v, is_causal=True))
        x = x + layers.Dense(128, name=block + "out")(y)
        y = layers.Dense(512, "gelu", name=block + "up")(norm(block + "norm2")(x))
        x = x + layers.Dense(128, name=block + "down")(y)
    model = keras.Model(tokens, layers.Dense(512, name="head")(norm("norm")(x)))
    return model, lambda batch: cross_entropy(model(batch[0]), batch[1])


def lstm():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(64, 64, name="tokens")(tokens)
    x = layers.LSTM(128, return_sequences=True, name="lstm")(x)
    model = keras.Model(tokens, layers.Dense(64, name="head")(x))
    return model, lambda batch: cross_entropy(model(batch[0]), batch[1])


def vae():
    pixels, noise = keras.Input((784,)), keras.Input((20,))
    h = layers.Dense(400, "relu", name="encoder")(pixels)
    mean, log_var = layers.Dense(20, name="mean")(h), layers.Dense(20, name="log_var")(h)
    h = layers.Dense(400, "relu", name="decoder")(mean + keras.ops.exp(0.5 * log_var) * noise)
    model = keras.Model([pixels, noise], [layers.Dense(784, name="head")(h), mean, log_var])

    def loss(x, noise=None):
        noise = tf.random.normal((len(x), 20)) if noise is None else noise
        logits, mean, log_var = model([x, noise])
        error = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(x, logits))
        return (error + 0.5 * tf.reduce_sum(mean**2 + tf.exp(log_var) - 1 - log_var)) / len(x)

    return model, loss


MODELS = {"convnet": convnet, "gpt": gpt, "lstm": lstm, "vae": vae}


def converted(batch):
    return tf.nest.map_structure(lambda x: tf.constant(channels_last(x)), batch)


def training_step(name, params, lr, xla):
    (model, loss_fn), optimizer = MODELS[name](), keras.optimizers.AdamW(lr, 0.01, epsilon=1e-8)
    for layer, arrays in kernels(params).items():
        model.get_layer(layer).set_weights(arrays)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=xla)
    def step(*inputs):
        with tf.GradientTape() as tape:
            loss = loss_fn(*inputs)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def steps(name, params, lr):
    titles = {"Keras with XLA": True, "Keras without XLA": False}
    return {title: training_step(name, params, lr, xla) for title, xla in titles.items()}
