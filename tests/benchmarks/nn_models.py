"""The models of docs/write-a-model.md, read from that page, and seeded data for them."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import agnostic as ag

PAGE = Path(__file__).parents[2] / "docs" / "write-a-model.md"
ROWS = {"convnet": 64, "gpt": 8, "lstm": 32, "vae": 128}
"""Each model's batch size in the benchmark."""


def _definitions():
    text, names = PAGE.read_text(encoding="utf-8").partition("\n## Stop on one backend")[0], {}
    for block in re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], PAGE, "exec"), names)
    return names


_NAMES = _definitions()


def model(name, **sizes):
    """The first parameters, on NumPy, and the loss function."""
    return _NAMES[name](ag.random.key(0), **sizes), _NAMES[f"{name}_loss"]


def batches(name, params, count, rows=None, length=100):
    """`count` batches that fit `params`. `length` is that of the LSTM's sequences."""
    rng, rows = np.random.default_rng(0), rows or ROWS[name]
    outputs = len(params["head"]["bias"])

    def batch():
        if name == "vae":
            return rng.random((rows, outputs), "float32")
        if name == "convnet":
            area = params["hidden"]["weight"].shape[1] // len(params["conv2"]["bias"])
            side = 4 * round(area**0.5)
            images = rng.standard_normal((rows, 1, side, side), "float32")
            return images, rng.integers(outputs, size=rows, dtype="int32")
        steps = len(params["positions"]["weight"]) if name == "gpt" else length
        return tuple(rng.integers(outputs, size=(rows, steps), dtype="int32") for _ in range(2))

    return [batch() for _ in range(count)]


def noise(key, params, batch):
    """What a native model needs besides its batch to give our loss: the VAE's draw from `key`."""
    if "mean" not in params:
        return ()
    return (ag.random.normal(key, (len(batch), len(params["mean"]["bias"]))),)


def context(key):
    return SimpleNamespace(key=key, train=True)


def channels_last(x):
    return np.moveaxis(x, 1, -1) if x.ndim == 4 else x


def kernels(params):
    """The arrays of each layer, by a flat name, in the order and layout of Keras and Flax."""
    found = {}
    for name, layer in params.items():
        if name == "blocks":
            for number, block in enumerate(layer):
                found |= {f"block{number}.{inner}": x for inner, x in kernels(block).items()}
        elif name == "lstm":
            bias = layer["bias_ih_l0"] + layer["bias_hh_l0"]
            found[name] = [layer["weight_ih_l0"].T, layer["weight_hh_l0"].T, bias]
        elif "bias" not in layer:
            found[name] = [layer["weight"]]
        else:
            weight = layer["weight"]
            if name == "hidden":  # it reads the flattened image, which has its channels last there
                planes = weight.reshape(len(weight), len(params["conv2"]["bias"]), -1)
                weight = planes.swapaxes(1, 2).reshape(weight.shape)
            kernel = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
            found[name] = [kernel, layer["bias"]]
    return found
