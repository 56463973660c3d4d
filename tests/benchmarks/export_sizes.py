"""What all forms of the models of `bench_export.py` share: sizes, data and the weights' layout."""

import re

import numpy as np

WORDS, WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS, LENGTH = 4096, 256, 688, 4, 8, 4, 128
HEAD = WIDTH // HEADS
WIDTHS, CLASSES, SIDE = (32, 64, 128, 256), 10, 96
ROWS = {"llama": 8, "resnet": 16}


def batch(name):
    """Inputs and labels. Images have their channels first."""
    rng, rows = np.random.default_rng(0), ROWS[name]
    if name == "llama":
        tokens = rng.integers(0, WORDS, (rows, LENGTH + 1), np.int32)
        return tokens[:, :-1], tokens[:, 1:]
    images = rng.standard_normal((rows, 3, SIDE, SIDE), np.float32)
    return images, rng.integers(0, CLASSES, rows, np.int32)


def rotary_tables():
    """The cosines and sines, for arrays with the axes batch, time, heads and half a head."""
    angles = np.arange(LENGTH)[:, None, None] * 1e4 ** -(np.arange(0, HEAD, 2) / HEAD)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def layers(weights):
    """Each layer's arrays in the order and layout of Keras, by a name such as `0_q_proj`."""
    found = {}
    for role in ("weight", "bias", "running_mean", "running_var"):
        for path, x in weights.items():
            if path.endswith(f".{role}"):
                name = "_".join([*re.findall(r"\d+", path), *["shortcut"] * ("shortcut" in path)])
                name = "_".join(filter(None, [name, re.sub(r"\.\d", "", path).split(".")[-2]]))
                turned = x.ndim > 1 and "embed_tokens" not in path
                found.setdefault(name, []).append(
                    x.transpose(*range(2, x.ndim), 1, 0) if turned else x
                )
    return found


def blocks():
    """The name, width and stride of each residual block."""
    for stage, width in enumerate(WIDTHS):
        yield f"{stage}_0_", width, 2 if stage else 1
        yield f"{stage}_1_", width, 1
