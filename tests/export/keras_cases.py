"""A table of Keras's layers and TensorFlow's operations, each with the shapes of its inputs.

In a shape, `N` is a free length. The batch axis comes before it, and is always free.
"""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

N = None
ROWS, STEPS, IMAGES, VOLUMES = (4,), (N, 4), (N, N, 4), (N, 5, N, 2)
WARP = np.float32([[2.71, -1.37, -3.13, 1.93, 3.17, -9.41, 0.013, 0.007]])


def masked(*stack):
    """`stack` after a layer that masks the steps whose first feature is negative."""
    blank = layers.Lambda(lambda x: x * ops.cast(x[..., :1] > 0, x.dtype), lambda shape: shape)
    return keras.Sequential([blank, layers.Masking(), *stack])


class MinimalCell(layers.Layer):
    state_size = 3

    def build(self, shape):
        self.dense = layers.Dense(3)
        self.dense.build((None, shape[-1] + 3))

    def call(self, x, states):
        y = ops.sin(self.dense(ops.concatenate([x, states[0]], -1)))
        return y, [y]


@tf.function
def compiled(x):
    return tf.tanh(x) * tf.cast(tf.shape(x)[1], x.dtype) ** -0.5


def rotated(x):
    angles = ops.arange(ops.shape(x)[1], dtype="float32")[:, None] * np.float32([1.0, 0.1])
    a, b = ops.split(x, 2, axis=-1)
    return ops.concatenate([a * ops.cos(angles) - b * ops.sin(angles), b], -1)


def windows(x):
    rows, height, width, depth = ops.shape(x)
    x = ops.roll(x[:, : height // 2 * 2, : width // 2 * 2], (-1, 1), (1, 2))
    x = ops.reshape(x, (rows, height // 2, 2, width // 2, 2, depth))
    return ops.reshape(ops.transpose(x, (0, 1, 3, 2, 4, 5)), (-1, 4, depth))


def over_time(x):
    return ops.transpose(x, (1, 0, 2))


LAYERS = {
    "conv1d causal": (lambda: layers.Conv1D(3, 3, padding="causal", dilation_rate=2), STEPS),
    "conv1d strided": (lambda: layers.Conv1D(3, 4, 3, "same"), STEPS),
    "conv2d even": (lambda: layers.Conv2D(2, (2, 4), padding="same"), IMAGES),
    "conv2d sparse": (lambda: layers.Conv2D(2, (1, 2), 3, "same"), IMAGES),
    "conv2d dilated": (lambda: layers.Conv2D(2, 2, padding="same", dilation_rate=(3, 2)), IMAGES),
    "conv2d groups": (lambda: layers.Conv2D(6, 3, groups=2), IMAGES),
    "conv3d": (lambda: layers.Conv3D(2, 2, (2, 1, 1), "same"), VOLUMES),
    "depthwise1d": (lambda: layers.DepthwiseConv1D(3, 2, "same", depth_multiplier=2), STEPS),
    "depthwise2d": (lambda: layers.DepthwiseConv2D(2, dilation_rate=2, depth_multiplier=2), IMAGES),
    "separable1d": (lambda: layers.SeparableConv1D(3, 2, padding="same", dilation_rate=2), STEPS),
    "transposed1d": (lambda: layers.Conv1DTranspose(3, 2, 3), STEPS),
    "transposed2d": (lambda: layers.Conv2DTranspose(2, (3, 4), 2, "same"), IMAGES),
    "transposed3d": (lambda: layers.Conv3DTranspose(2, 2, 2), VOLUMES),
    "max pool1d": (lambda: layers.MaxPooling1D(3, 1, "same"), STEPS),
    "max pool2d": (lambda: layers.MaxPooling2D(3, 2, "same"), IMAGES),
    "max pool3d": (lambda: layers.MaxPooling3D(2), VOLUMES),
    "mean pool1d": (lambda: layers.AveragePooling1D(3, 1, "same"), STEPS),
    "mean pool2d": (lambda: layers.AveragePooling2D((3, 2), 2, "same"), IMAGES),
    "masked mean": (lambda: masked(layers.GlobalAveragePooling1D()), STEPS),
    "global max": (lambda: layers.GlobalMaxPooling2D(keepdims=True), IMAGES),
    "batch norm": (lambda: layers.BatchNormalization(1, 0.7, scale=False), (3, N)),
    "masked batch norm": (lambda: masked(layers.BatchNormalization()), STEPS),
    "layer norm": (lambda: layers.LayerNormalization([1, 2], center=False), (3, 4)),
    "layer norm inside": (lambda: layers.LayerNormalization(1), (3, N)),
    "group norm": (lambda: layers.GroupNormalization(2), IMAGES),
    "rms norm": (lambda: layers.RMSNormalization(), STEPS),
    "unit norm": (lambda: layers.UnitNormalization(), STEPS),
    "normalization": (
        lambda: keras.Sequential([keras.Input(ROWS), layers.Normalization(mean=1.0, variance=3.0)]),
        ROWS,
    ),
    "prelu": (lambda: layers.PReLU(shared_axes=[1]), (3, 4)),
    "einsum dense": (lambda: layers.EinsumDense("...x,xyz->...yz", (2, 3), bias_axes="z"), ROWS),
    "attention": (lambda: layers.Attention(True, "concat"), STEPS, STEPS),
    "additive attention": (lambda: layers.AdditiveAttention(), STEPS, STEPS),
    "dot": (lambda: layers.Dot(2, normalize=True), STEPS, STEPS),
    "maximum": (lambda: layers.Maximum(), STEPS, STEPS),
    "lstm": (lambda: layers.LSTM(3, return_state=True, go_backwards=True), STEPS),
    "gru": (lambda: layers.Bidirectional(layers.GRU(3, return_sequences=True), "mul"), STEPS),
    "gru without bias": (lambda: layers.GRU(3, use_bias=False), STEPS),
    "gru reset before": (lambda: layers.GRU(3, reset_after=False), STEPS),
    "masked gru": (lambda: masked(layers.GRU(3, return_sequences=True, go_backwards=True)), STEPS),
    "simple rnn": (lambda: layers.SimpleRNN(3, return_sequences=True), STEPS),
    "unrolled rnn": (lambda: layers.SimpleRNN(3, unroll=True), (3, 4)),
    "stacked cells": (lambda: layers.RNN([layers.LSTMCell(2), MinimalCell()]), STEPS),
    "conv lstm": (lambda: layers.ConvLSTM1D(2, 3, padding="same"), (N, 5, 2)),
    "time distributed": (lambda: layers.TimeDistributed(layers.Conv1D(2, 2)), (N, 5, 2)),
    "time distributed norm": (
        lambda: layers.TimeDistributed(layers.BatchNormalization()),
        (2, 3, 4),
    ),
    "time distributed lambda": (lambda: layers.TimeDistributed(layers.UnitNormalization()), STEPS),
    "upsampling1d": (lambda: layers.UpSampling1D(3), STEPS),
    "upsampling2d": (lambda: layers.UpSampling2D((2, 3)), IMAGES),
    "bilinear": (lambda: layers.UpSampling2D(interpolation="bilinear"), IMAGES),
    "nearest": (lambda: layers.Resizing(5, 11, "nearest"), IMAGES),
    "bicubic": (lambda: layers.Resizing(4, 9, "bicubic"), (7, 6, 2)),
    "lanczos": (lambda: layers.Resizing(4, 9, "lanczos3", antialias=True), (7, 6, 2)),
    "cropping": (lambda: layers.Cropping2D(((1, 2), (0, 1))), IMAGES),
    "center crop": (lambda: layers.CenterCrop(3, 4), (7, 6, 2)),
    "zero padding": (lambda: layers.ZeroPadding2D(((1, 0), (2, 3))), IMAGES),
    "flatten": (lambda: layers.Flatten(), IMAGES),
    "reshape": (lambda: layers.Reshape((-1, 2)), STEPS),
    "repeat vector": (lambda: layers.RepeatVector(3), ROWS),
}

ACTIVATIONS = (
    "celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu "
    "log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus "
    "softsign sparse_plus sparse_sigmoid squareplus tanh tanh_shrink"
)

FUNCTIONS = {
    "arithmetic": lambda x: [
        *(f(x) for f in (ops.erf, ops.expm1, ops.arctan, ops.arcsinh, ops.cosh, ops.square)),
        *(f(x * x + 1) for f in (ops.log, ops.rsqrt, ops.reciprocal, tf.math.lgamma, ops.log2)),
        *(f(3 * x) for f in (ops.floor, ops.ceil, ops.round, ops.sign)),
        2.0**x + x % 0.7 + x // 0.7 + ops.arctan2(x, x + 1) + ops.logaddexp(x, -x),
    ],
    "guarded division": lambda x: [
        f(ops.relu(x), ops.relu(x + 0.5)) for f in (tf.math.divide_no_nan, tf.math.xlogy)
    ],
    "reductions": lambda x: [
        f(x, axis)
        for f in (ops.sum, ops.mean, ops.prod, ops.max, ops.min, ops.var, ops.logsumexp)
        for axis in (None, 1, (0, 1))
    ],
    "counts": lambda x: [ops.argmax(x, 1), ops.argmin(x, 2), ops.any(x > 1, 1), ops.sum(x > 0), x],
    "cumulative": lambda x: [ops.cumprod(x, 1), tf.cumsum(x, 1, exclusive=True, reverse=True)],
    "sorts": lambda x: [*ops.top_k(x, 2), ops.sort(x, 1), ops.argsort(x, 1)],
    "slices": lambda x: [
        x[:, 1:],
        x[:, -3:, ::2],
        x[..., ::-1],
        x[:, :7, None],
        x[:, -2:0:-2],
        x[-1],
    ],
    "splits": lambda x: [
        *tf.split(x, [1, -1, 2], 1),
        *ops.unstack(x, axis=2),
        ops.stack([x, x], -2),
    ],
    "gathers": lambda x: [
        ops.take(x, [2, -1], 1),
        ops.take_along_axis(x, ops.argsort(x, 1), 1),
        tf.gather(x, ops.argmax(x, 1), axis=1, batch_dims=1),
        tf.gather(x, ops.argmax(x, 2) % 3, axis=2, batch_dims=1),
        tf.gather_nd(x, [[0, 1], [1, 0]]),
        x[:, ops.argmax(x[0, :, 0])],
    ],
    "scatters": lambda x: [
        tf.tensor_scatter_nd_update(x, [[0, 1]], x[1, :1]),
        tf.tensor_scatter_nd_add(x, [[0, 1], [0, 1]], x[1, :2]),
        tf.math.unsorted_segment_sum(x, ops.argmax(x, 2) - 1, 3),
        ops.one_hot(ops.argmax(x, 2) - 1, 3, axis=1),
    ],
    "pads": lambda x: [
        *(ops.pad(x, [(0, 0), (2, 1), (0, 1)], mode) for mode in ("reflect", "symmetric")),
        ops.pad(x, [(1, 0), (0, -ops.shape(x)[1] % 4), (0, 0)], constant_values=2.0),
    ],
    "repeats": lambda x: [ops.tile(x, (1, 2, 3)), ops.repeat(x, 2, 1), ops.flip(x, 1)],
    "triangles": lambda x: [
        ops.tril(y := x @ ops.swapaxes(x, 1, 2)),
        tf.linalg.band_part(y, 1, 2),
        tf.linalg.diag_part(y),
        y * tf.eye(tf.shape(x)[1]),
    ],
    "attention": lambda x: ops.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
    "rotary": rotated,
    "fourier": lambda x: [
        *ops.fft2((x, x * x)),
        *ops.rfft(x, 7),
        ops.irfft((x, x * x), 8),
        tf.signal.irfft(tf.transpose(tf.signal.rfft(x))[1:]),
        tf.abs(tf.signal.ifft(tf.cast(ops.relu(x), tf.complex64))),
    ],
    "median": lambda x: ops.median(x, 1),
    "reversed rows": lambda x: tf.reverse_sequence(x, tf.range(tf.shape(x)[0]) + 2, 1),
    "function": compiled,
    "stop gradient": lambda x: x * ops.stop_gradient(x),
    "losses": lambda x: [
        keras.losses.sparse_categorical_crossentropy(ops.argmax(x, 2), x, from_logits=True),
        keras.losses.categorical_crossentropy(ops.softmax(-x), x, from_logits=True),
        keras.losses.binary_crossentropy(ops.sigmoid(-x), x, from_logits=True),
    ],
    "branch on a size": lambda x: ops.cond(ops.shape(x)[1] > 2, lambda: x[:, 2], lambda: x[:, 0]),
    "scan": lambda x: ops.scan(
        lambda c, y: (ops.tanh(c + y), c), x[:, 0], over_time(x), reverse=True
    ),
    "tf scan": lambda x: tf.scan(lambda c, y: ops.tanh(c) * y, over_time(x)),
    "map": lambda x: tf.map_fn(lambda y: y - ops.mean(y), x),
    "fori loop": lambda x: ops.fori_loop(1, ops.shape(x)[1], lambda i, y: y / 2 + x[:, i], x[:, 0]),
}
"""Each takes `STEPS`."""

ON_IMAGES = {
    "windows": windows,
    "patches": lambda x: tf.image.extract_patches(
        x, [1, 2, 3, 1], [1, 2, 2, 1], [1, 2, 1, 1], "SAME"
    ),
    "keras patches": lambda x: ops.image.extract_patches(x, 2),
    "blocks": lambda x: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2)[..., ::-1, :], 2),
    "warps": lambda x: [
        x,
        *(
            ops.image.affine_transform(ops.stop_gradient(x), WARP, kind, mode, 0.5)
            for kind in ("bilinear", "nearest")
            for mode in ("constant", "nearest", "reflect", "wrap")
        ),
    ],
    "moving window": lambda x: x[:, (at := ops.argmax(x[0, 0, 0]) % 3) : at + 2],
    "counting": lambda x: [x, tf.math.bincount(ops.argmax(x[:, 0], 2), None, 4, 4, axis=-1)],
    "local response": lambda x: tf.nn.local_response_normalization(x, 1),
}


class Applied(layers.Layer):
    """A function, after a weight through which its gradient shows."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], name="scale")

    def call(self, x):
        return self.function(x * self.scale)


class Holder(keras.Model):
    """The same for a layer."""

    def __init__(self, layer):
        super().__init__()
        self.shift, self.layer = self.add_weight(shape=(), name="shift"), layer

    def call(self, x):
        return self.layer(keras.tree.map_structure(lambda y: y + self.shift, x))


CASES = {
    **LAYERS,
    **{name: (functools.partial(Applied, f), STEPS) for name, f in FUNCTIONS.items()},
    **{name: (functools.partial(Applied, f), IMAGES) for name, f in ON_IMAGES.items()},
}
