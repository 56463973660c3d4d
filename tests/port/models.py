"""The same architectures, written in each framework as its users would."""

import jax
import jax.numpy as jnp
import keras
import torch
from flax import nnx
from keras import layers
from torch import nn

WIDE = {"dtype": "float64"}
JAX_WIDE = {"param_dtype": jnp.float64}


class Wrapped(nn.Module):
    """`layer` under the name "layer", called by `call(layer, x)`: by default, channels last."""

    def __init__(self, layer, call=lambda layer, x: layer(x.movedim(-1, 1)).movedim(1, -1)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


class TorchConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)
        self.head = nn.Linear(24, 5)

    def forward(self, x):
        x = torch.relu(self.norm(self.conv(x.permute(0, 3, 1, 2))))
        return self.head(x.flatten(1))


class JaxConvNet(nnx.Module):
    def __init__(self, rngs):
        self.c = nnx.Conv(3, 4, (3, 3), padding="VALID", use_bias=False, rngs=rngs, **JAX_WIDE)
        self.n = nnx.BatchNorm(4, momentum=0.9, rngs=rngs, **JAX_WIDE)
        self.n.mean = nnx.BatchStat(jnp.zeros(4, jnp.float64))
        self.n.var = nnx.BatchStat(jnp.ones(4, jnp.float64))
        self.out = nnx.Linear(24, 5, rngs=rngs, **JAX_WIDE)

    def __call__(self, x):
        return self.out(jax.nn.relu(self.n(self.c(x))).reshape(len(x), -1))


def keras_conv_net():
    return keras.Sequential(
        [
            keras.Input((4, 5, 3), **WIDE),
            layers.Conv2D(4, 3, use_bias=False, **WIDE),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5, **WIDE),
            layers.ReLU(**WIDE),
            layers.Flatten(**WIDE),
            layers.Dense(5, **WIDE),
        ]
    )


class JaxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs, **JAX_WIDE)
        self.ln_1, self.ln_2 = (nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs, **JAX_WIDE) for _ in "12")
        self.up = nnx.Linear(8, 12, rngs=rngs, **JAX_WIDE)
        self.down = nnx.Linear(12, 8, rngs=rngs, **JAX_WIDE)

    def __call__(self, x):
        x = self.ln_1(x + self.attention(x))
        return self.ln_2(x + self.down(jax.nn.relu(self.up(x))))


def keras_block():
    inputs = keras.Input((3, 8), **WIDE)
    attended = layers.MultiHeadAttention(2, 4, **WIDE)(inputs, inputs)
    x = layers.LayerNormalization(epsilon=1e-5, **WIDE)(inputs + attended)
    fed = layers.Dense(8, **WIDE)(layers.Dense(12, "relu", **WIDE)(x))
    return keras.Model(inputs, layers.LayerNormalization(epsilon=1e-5, **WIDE)(x + fed))


class TorchRecurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.rnn = kind(4, 4, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0]


def keras_recurrent(layer):
    return keras.Sequential([keras.Input((3, 4)), layer])


CONV_NET = {"torch": lambda: TorchConvNet().double(), "jax": JaxConvNet, "keras": keras_conv_net}
BLOCK = {
    "torch": lambda: nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True).double(),
    "jax": JaxBlock,
    "keras": keras_block,
}
LSTM = {
    "torch": TorchRecurrent,
    "jax": lambda rngs: nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs), rngs=rngs),
    "keras": lambda: keras_recurrent(layers.LSTM(4, return_sequences=True, unroll=True)),
}
