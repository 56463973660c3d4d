"""The functions of `ag.nn` with their gradients, by the named primitives and by their twins.

A call takes `ag.nn`, and then the entries of `ARRAYS` and of `FIXED` that its parameters name.
"""

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import agnostic as ag
from agnostic.extend import Array
from agnostic.nn._internal import TWINS
from agnostic_conformance._areas._calls import Calls
from agnostic_conformance._areas._derivatives import Inputs, derivatives
from agnostic_conformance._case import Case, CaseContext, normal, rounded, uniform

ARRAYS = {
    "x": normal(0, 3, 4),
    "y": normal(1, 3, 4),
    "p": uniform(2, 0.1, 0.9, 3, 4),
    "v": normal(3, 4),
    "b": normal(4, 3),
    "kinks": rounded([[0.0, -3, 3, 6], [-1, 1, 0.5, 7], [-0.25, -4, 2, 1.5]]),
    "line": normal(5, 1, 3, 4),
    "image": normal(6, 1, 1, 3, 4),
    "ties": rounded([[[[1.0, 1, 0, -2], [1.0, 0, -2, -2], [3, 0.5, 3, -1]]]]),
    "cube": normal(7, 1, 1, 2, 2, 3),
    "w1": normal(8, 3, 1, 2),
    "w2": normal(9, 3, 1, 2, 2),
    "w3": normal(10, 1, 1, 2, 2, 2),
    "heads": normal(11, 1, 2, 3, 4),
    "mask": rounded([[0, -np.inf, 0.5], [-np.inf] * 3, [-1, 0, 0.25]]),
    "steps": normal(12, 3, 2, 1),
    "h": normal(13, 1, 2, 2) / 2,
    "gates3": normal(14, 6, 4) / 2,
    "gates4": normal(15, 8, 4) / 2,
}
FIXED = {
    "labels": np.array([2, 0, 2], np.int32),
    "ignored": np.array([3, -100, 1], np.int32),
    "lengths": np.array([2, 3], np.int32),
    "mean": normal(16, 4),
    "positive": uniform(17, 0.5, 2, 4),
    "key": np.array([0, 5], np.int32),
}
"""Arrays that get no gradient. They come last."""


def _cell(w: Array) -> dict[str, Array]:
    """The parameters for one input and two hidden units."""
    parts = {"weight_ih": w[:, :1], "weight_hh": w[:, 1:3], "bias_ih": w[:, 3], "bias_hh": w[:, 0]}
    return {f"{name}_l0": x for name, x in parts.items()}


def _each(names: str, call_of: Callable[[str], Any]) -> Calls:
    return {name: call_of(name) for name in names.split()}


PRIMITIVES: Calls = {
    **_each(
        "elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu sigmoid silu "
        "softplus softsign",
        lambda name: lambda nn, kinks: getattr(nn, name)(kinks),
    ),
    "softmax": lambda nn, x: nn.softmax(x, 1),
    "log_softmax": lambda nn, x: nn.log_softmax(x, 0),
    "linear": lambda nn, x, y, b: nn.linear(x, y, b),
    "embedding": lambda nn, x, labels: nn.embedding(labels, x),
    "layer_norm": lambda nn, x, v: nn.layer_norm(x, [4], v, v),
    "rms_norm": lambda nn, x, v: nn.rms_norm(x, [4], v, 1e-6),
    "group_norm": lambda nn, x, v: nn.group_norm(x, 1, v, v),
    "batch_norm": lambda nn, x, v, mean, positive: nn.batch_norm(
        x, mean, positive, v, v, True, 0.3, 0.5
    ),
    "conv": lambda nn, image, w2, b: nn.conv2d(image, w2, b, (2, 1), (1, 0), (1, 2)),
    "conv_transpose": lambda nn, line, w1: nn.conv_transpose1d(line, w1, None, 2, 0, 1),
    "max_pool": lambda nn, ties: nn.max_pool2d(ties, 2, ceil_mode=True),
    "avg_pool": lambda nn, image: nn.avg_pool2d(image, 3, 2, 1),
    "interpolate": lambda nn, image: nn.interpolate(image, (2, 6), mode="bilinear"),
    "attention": lambda nn, heads, image, mask: nn.scaled_dot_product_attention(
        heads, image, image, mask, scale=0.3, enable_gqa=True
    ),
    "lstm": lambda nn, steps, gates4, h: nn.lstm(steps, _cell(gates4), (h, h)),
    "gru": lambda nn, steps, gates3, h: nn.gru(steps, _cell(gates3), h),
    "cross_entropy": lambda nn, x, labels: nn.cross_entropy(x, labels, reduction="none"),
    "binary_cross_entropy": lambda nn, kinks, p: nn.binary_cross_entropy_with_logits(kinks, p),
}
"""For each named primitive, a call that reaches it."""

_LAYERS: Calls = {
    **_each("celu glu relu6 selu tanh", lambda name: lambda nn, kinks: getattr(nn, name)(kinks)),
    "gelu-tanh": lambda nn, x: nn.gelu(x, approximate="tanh"),
    "prelu": lambda nn, kinks, v: nn.prelu(kinks, v),
    "one_hot": lambda nn, x, labels: nn.embedding(nn.one_hot(labels, 4), x[:, :1], padding_idx=0),
    "dropout": lambda nn, x, key: nn.dropout(x, 0.25, key=key),
    "batch_norm": lambda nn, x, mean, positive: nn.batch_norm(x, mean, positive)[0],
    "normalize": lambda nn, x: nn.normalize(x),
    "packed": lambda nn, steps, gates3, lengths: nn.gru(steps, _cell(gates3), lengths=lengths),
}
_WINDOWS: Calls = {
    "conv1d": lambda nn, line, w1, b: nn.conv1d(line, w1, b, 1, "same", dilation=2, groups=3),
    "conv3d": lambda nn, cube, w3: nn.conv3d(cube, w3),
    "conv_transpose2d": lambda nn, image, w2: nn.conv_transpose2d(image, w2[:1, ...], padding=1),
    "conv_transpose3d": lambda nn, cube, w3: nn.conv_transpose3d(cube, w3, padding=(1, 1, 0)),
    "max_pool1d": lambda nn, line: nn.max_pool1d(line, 2, 1, dilation=2),
    "max_pool3d": lambda nn, cube: nn.max_pool3d(cube, 2, 1),
    "avg_pool1d": lambda nn, line: nn.avg_pool1d(line, 3, 2, 1, count_include_pad=False),
    "avg_pool3d": lambda nn, cube: nn.avg_pool3d(cube, 2, 1),
    **_each(
        "adaptive_avg_pool1d adaptive_max_pool1d",
        lambda name: lambda nn, line: getattr(nn, name)(line, 3),
    ),
    **_each(
        "adaptive_avg_pool2d adaptive_max_pool2d adaptive_avg_pool3d adaptive_max_pool3d",
        lambda name: lambda nn, ties: getattr(nn, name)(ties, 1),
    ),
    "nearest": lambda nn, line: nn.interpolate(line, scale_factor=1.5),
    **_each(
        "circular constant reflect replicate", lambda mode: lambda nn, x: nn.pad(x, (2, -1), mode)
    ),
}
_LOSSES: Calls = {
    **_each(
        "huber_loss l1_loss mse_loss smooth_l1_loss",
        lambda name: lambda nn, x, y: getattr(nn, name)(x, y),
    ),
    "weighted": lambda nn, x, ignored, positive: nn.cross_entropy(x, ignored, positive),
    "soft": lambda nn, x, p: nn.cross_entropy(x, p, label_smoothing=0.1),
    "nll_loss": lambda nn, x, ignored: nn.nll_loss(x, ignored, reduction="none"),
    "kl_div": lambda nn, x, p: nn.kl_div(x, p, reduction="batchmean"),
}
_CAUSAL: Calls = {
    "attention": lambda nn, image: nn.scaled_dot_product_attention(*[image] * 3, is_causal=True)
}


def _calls(
    context: CaseContext, calls: Calls, inputs: Inputs, fixed: Inputs, twin: bool
) -> list[Any]:
    backend, xp = context.backend, context.backend.xp

    def apply(name: str, fixed: Any, *arrays: Array) -> Array:
        """The result, or several as one vector."""
        results, _ = ag.tree.flatten(calls[name](ag.nn, *arrays, *fixed[name]))
        return xp.concat([xp.reshape(y, (-1,)) for y in results]) if results[1:] else results[0]

    if not twin:
        return derivatives(context, apply, inputs, 1, fixed)
    others = {name: x for name, x in backend.primitives.items() if name not in TWINS}
    with mock.patch.dict(vars(backend), primitives=others):
        return derivatives(context, apply, inputs, 1, fixed)


def _initial(
    context: CaseContext, names: list[str], seed: int, shape: tuple[int, ...]
) -> list[Any]:
    def draw(key: Array) -> dict[str, Array]:
        return {x: getattr(ag.nn.init, x)(key, shape, dtype=context.dtype) for x in names}

    return [context.function(draw)(context.place(ag.random.key(seed)))]


def _case(name: str, calls: Calls, twin: bool = False, **options: Any) -> Case:
    def named(call: Callable[..., Any], arrays: dict[str, Any]) -> list[np.ndarray]:
        return [arrays[x] for x in inspect.signature(call).parameters if x in arrays]

    inputs, fixed = [{k: named(call, x) for k, call in calls.items()} for x in (ARRAYS, FIXED)]
    given = {"calls": calls, "inputs": inputs, "fixed": fixed, "twin": twin}
    return Case(f"nn/{name}", _calls, given, **options)


_RECURRENT = {name: PRIMITIVES[name] for name in ("lstm", "gru")}
_OTHERS = {name: call for name, call in PRIMITIVES.items() if name not in _RECURRENT}
_INITIALIZERS = [name for name in ag.nn.init.__all__ if name != "calculate_gain"]
# Twins and what surrounds the primitives are calls that the namespace's cases check one by one.
_ONCE: dict[str, Any] = {"dtypes": ("float32",), "modes": ("compiled",)}

CASES = [
    _case("primitives", _OTHERS, modes=("compiled",)),
    _case("primitives-eager", _OTHERS, dtypes=("float32",), modes=("eager",)),
    # In float32, cuDNN's kernels for narrow layers are off by up to 1e-5, also in `torch.nn.GRU`.
    _case("recurrent", _RECURRENT, tolerance=5e-5, modes=("compiled",)),
    _case("recurrent-eager", _RECURRENT, tolerance=5e-5, dtypes=("float32",), modes=("eager",)),
    _case("twins", PRIMITIVES, twin=True, **_ONCE),
    _case("causal", _CAUSAL, quick=True, **_ONCE),
    _case("layers", _LAYERS, **_ONCE),
    _case("windows", _WINDOWS, **_ONCE),
    _case("losses", _LOSSES, **_ONCE),
    Case("nn/init", _initial, {"names": _INITIALIZERS, "seed": 3, "shape": (3, 7)}, **_ONCE),
]
