"""Bad input is a `DataError` that names the argument, in the same words on every backend."""

import numpy as np
import pytest

import agnostic as ag
from agnostic import nn
from agnostic.backend._internal import describe_array

NUMPY = ag.get_backend("numpy")


def f(*shape):
    return np.ones(shape, "float32")


def i(*shape):
    return np.zeros(shape, "int32")


def cell(gates, **changes):
    params = {"weight_ih_l0": f(3 * gates, 2), "weight_hh_l0": f(3 * gates, 3)}
    return {"input": f(5, 4, 2), "params": params | changes}


KEY = ag.random.key(0)
IMAGE = {"input": f(2, 4, 5, 5)}
ROWS = {"input": f(4, 3)}
QKV = {"q": f(2, 4, 5, 3), "k": f(2, 4, 6, 3), "v": f(2, 4, 6, 2)}
RUNNING = IMAGE | {"running_mean": f(4), "running_var": f(4)}
ATTENTION = "scaled_dot_product_attention"

# A function, its arguments, and the arrays whose names and shapes the message must give.
MISFITS = [
    ("linear", ROWS | {"weight": f(3, 5)}, "input weight"),
    ("linear", {"input": f(), "weight": f(3, 1)}, "input weight"),
    ("linear", ROWS | {"weight": f(5, 3), "bias": f(1)}, "bias weight"),
    ("conv1d", IMAGE | {"weight": f(2, 4, 3)}, "input"),
    ("conv2d", IMAGE | {"weight": f(3, 3, 4, 8)}, "input weight"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3)}, "input weight"),
    ("conv2d", IMAGE | {"weight": f(3, 2, 3, 3), "groups": 2}, "input weight"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3, 3), "dilation": 3}, "input weight"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3, 3), "bias": f(4)}, "bias weight"),
    ("conv_transpose2d", IMAGE | {"weight": f(2, 4, 3, 3)}, "input weight"),
    ("conv_transpose2d", IMAGE | {"weight": f(4, 2, 1, 1), "padding": 3}, "input weight"),
    ("conv_transpose2d", IMAGE | {"weight": f(4, 2, 3, 3), "bias": f(4)}, "bias weight"),
    ("max_pool2d", IMAGE | {"kernel_size": 6}, "input"),
    ("avg_pool3d", ROWS | {"kernel_size": 2}, "input"),
    ("adaptive_avg_pool2d", {"input": f(2, 4, 0, 5), "output_size": 1}, "input"),
    ("interpolate", IMAGE | {"size": 3, "mode": "linear"}, "input"),
    ("interpolate", IMAGE | {"scale_factor": 0.1}, "input"),
    ("pad", ROWS | {"pad": (3, 0), "mode": "reflect"}, "input"),
    ("pad", ROWS | {"pad": (1, 1, 1)}, "input"),
    ("pad", ROWS | {"pad": (-2, -2)}, "input"),
    ("pad", {"input": i(3), "pad": (1, 1), "value": 0.5}, "input"),
    ("embedding", {"input": i(3), "weight": f(5)}, "weight"),
    ("embedding", {"input": i(3), "weight": f(5, 2), "padding_idx": 5}, "weight"),
    ("layer_norm", ROWS | {"normalized_shape": 4}, "input"),
    ("layer_norm", ROWS | {"normalized_shape": 3, "bias": f(1)}, "bias input"),
    ("rms_norm", ROWS | {"normalized_shape": (4, 3), "weight": f(3)}, "weight input"),
    ("group_norm", IMAGE | {"num_groups": 3}, "input"),
    ("group_norm", IMAGE | {"num_groups": 2, "weight": f(2)}, "weight input"),
    ("batch_norm", RUNNING | {"running_var": f(5)}, "running_var input"),
    ("batch_norm", RUNNING | {"input": f(1, 4), "training": True}, "input"),
    ("normalize", {"input": f(3)}, "input"),
    ("prelu", IMAGE | {"weight": f(5)}, "weight input"),
    ("glu", ROWS, "input"),
    ("softmax", ROWS | {"dim": 2}, "input"),
    (ATTENTION, QKV | {"k": f(2, 4, 6, 2)}, "q k"),
    (ATTENTION, QKV | {"v": f(2, 4, 5, 2)}, "k v"),
    (ATTENTION, QKV | {"k": f(2, 2, 6, 3), "v": f(2, 2, 6, 2)}, "q k v"),
    (ATTENTION, QKV | {"k": f(2, 3, 6, 3), "v": f(2, 3, 6, 2), "enable_gqa": True}, "q k v"),
    (ATTENTION, QKV | {"attn_mask": f(2, 5, 6)}, "attn_mask"),
    (ATTENTION, QKV | {"attn_mask": i(5, 6)}, "attn_mask"),
    ("lstm", cell(4, weight_ih_l0=f(12, 5)), "weight_ih_l0 input"),
    ("lstm", cell(4, bias_ih_l0=f(12), bias_hh_l0=f(3)), "bias_hh_l0 weight_hh_l0"),
    ("lstm", cell(3), "weight_hh_l0"),
    ("gru", cell(3) | {"hx": f(4, 3)}, "input"),
    ("gru", cell(3) | {"input": f(0, 4, 2)}, "input"),
    ("gru", cell(3) | {"lengths": i(5)}, "lengths input"),
    ("cross_entropy", ROWS | {"target": i(3)}, "target input"),
    ("cross_entropy", ROWS | {"target": f(4)}, "target input"),
    ("cross_entropy", {"input": f(2, 5, 3), "target": i(2, 5)}, "target input"),
    ("nll_loss", ROWS | {"target": i(4), "weight": f(4)}, "weight input"),
    ("binary_cross_entropy_with_logits", ROWS | {"target": f(4, 1)}, "target input"),
    (
        "binary_cross_entropy_with_logits",
        ROWS | {"target": f(4, 3), "weight": f(4)},
        "weight input",
    ),
    *[
        (name, {"input": f(4, 1), "target": f(4)}, "target input")
        for name in ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "kl_div")
    ],
]

# A function, its arguments, and what the message must say.
BAD_OPTIONS = [
    ("relu", {"input": [1.0]}, "an array for 'input'"),
    ("relu", {"input": i(3)}, "floating-point numbers for 'input', but got int32[3]"),
    ("embedding", {"input": f(3), "weight": f(5, 2)}, "integers for 'input'"),
    ("nll_loss", ROWS | {"target": f(4)}, "integers for 'target'"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3, 3), "stride": 0}, "stride"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3, 3), "stride": 1.5}, "stride"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3, 3), "padding": (1, 1, 1)}, "padding"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3, 3), "padding": "SAME"}, "'same' for padding"),
    ("conv2d", IMAGE | {"weight": f(2, 4, 3, 3), "padding": "same", "stride": 2}, "stride"),
    ("conv_transpose2d", IMAGE | {"weight": f(4, 2, 3, 3), "output_padding": 1}, "output_padding"),
    ("max_pool2d", IMAGE | {"kernel_size": 2, "padding": 2}, "padding"),
    ("avg_pool2d", IMAGE | {"kernel_size": 2, "divisor_override": 0}, "divisor_override"),
    ("adaptive_max_pool2d", IMAGE | {"output_size": -1}, "output_size"),
    ("interpolate", IMAGE, "size or scale_factor"),
    ("interpolate", IMAGE | {"size": 3, "scale_factor": 2}, "size or scale_factor"),
    ("interpolate", IMAGE | {"size": 3, "align_corners": True}, "align_corners"),
    ("interpolate", IMAGE | {"size": 3, "mode": "cubic"}, "for mode"),
    ("pad", ROWS | {"pad": (1, 1), "mode": "edge"}, "for mode"),
    ("pad", ROWS | {"pad": (1, 1), "mode": "reflect", "value": 1}, "value"),
    ("one_hot", {"tensor": i(3), "num_classes": 0}, "num_classes"),
    ("layer_norm", ROWS | {"normalized_shape": 3, "eps": -1}, "eps"),
    ("batch_norm", RUNNING | {"running_mean": None, "running_var": None}, "running_mean"),
    ("batch_norm", RUNNING | {"training": True, "momentum": None}, "momentum"),
    ("gelu", ROWS | {"approximate": True}, "approximate"),
    ("hardtanh", ROWS | {"min_val": 2}, "max_val"),
    ("celu", ROWS | {"alpha": 0}, "alpha"),
    ("leaky_relu", ROWS | {"negative_slope": f(3)}, "negative_slope"),
    ("dropout", ROWS, "key="),
    ("dropout", ROWS | {"p": 1.5, "key": KEY}, "for p"),
    ("dropout", ROWS | {"key": 0}, "'key'"),
    (ATTENTION, QKV | {"dropout_p": 0.1}, "key="),
    ("lstm", cell(4, weight_ih_l1=f(12, 3)), "Missing: ['weight_hh_l1']"),
    ("lstm", cell(4, bias=f(12)), "Not expected: ['bias']"),
    ("lstm", cell(4) | {"hx": f(1, 4, 3)}, "hx"),
    ("gru", cell(3) | {"params": [f(9, 2), f(9, 3)]}, "params"),
    ("cross_entropy", ROWS | {"target": i(4), "reduction": "avg"}, "reduction"),
    ("cross_entropy", ROWS | {"target": i(4), "label_smoothing": 2}, "label_smoothing"),
    ("cross_entropy", ROWS | {"target": f(4, 3), "ignore_index": 0}, "ignore_index"),
    ("huber_loss", ROWS | {"target": f(4, 3), "delta": 0}, "delta"),
    ("mse_loss", ROWS | {"target": f(4, 3), "reduction": "batchmean"}, "reduction"),
    ("uniform", {"key": KEY, "shape": (2,), "a": 2}, "for b"),
    ("normal", {"key": KEY, "shape": (2,), "std": -1}, "std"),
    ("normal", {"key": KEY, "shape": (2,), "dtype": "int32"}, "int32"),
    ("xavier_normal", {"key": KEY, "shape": (2,)}, "shape"),
    ("kaiming_normal", {"key": KEY, "shape": (2, 2), "mode": "fan_avg"}, "mode"),
    ("kaiming_normal", {"key": KEY, "shape": (2, 2), "nonlinearity": "gelu"}, "nonlinearity"),
]


def refusal(be, name, arguments, compiled=False):
    def call(given):
        positional = [given.pop(x) for x in "qkv" if x in given]
        return getattr(nn if hasattr(nn, name) else nn.init, name)(*positional, **given)

    with pytest.raises(ag.DataError) as caught:
        (be.compile(call) if compiled else call)(ag.convert(arguments, be))
    return str(caught.value)


def test_shapes_that_do_not_fit(be_or_mlx):
    for name, arguments, named in MISFITS:
        message, arrays = (
            refusal(be_or_mlx, name, arguments),
            arguments | arguments.get("params", {}),
        )
        for each in named.split():
            assert f"{each} is {describe_array(arrays[each])}" in message, name
        assert message == refusal(NUMPY, name, arguments)
        assert message == refusal(be_or_mlx, name, arguments, compiled=True)


def test_bad_options(be_or_mlx):
    for name, arguments, words in BAD_OPTIONS:
        assert words in (message := refusal(be_or_mlx, name, arguments)), name
        assert message == refusal(NUMPY, name, arguments)


def test_arrays_of_two_frameworks_are_named(mlx):
    with pytest.raises(ag.BackendError, match=r"'input' is a numpy array and 'weight' is a mlx"):
        nn.linear(f(3), mlx.asarray(f(2, 3)))


# For each use of indices: their name, and a function of them and of an array [4, 3].
INDEXED = {
    "embedding": ("input", lambda x, at: nn.embedding(at, x[:3, :])),
    "cross_entropy": ("target", nn.cross_entropy),
    "smoothed": ("target", lambda x, at: nn.cross_entropy(x, at, x[0, :], label_smoothing=0.1)),
    "nll_loss": ("target", lambda x, at: nn.nll_loss(x, at, reduction="none")),
    "gru": (
        "lengths",
        lambda x, at: nn.gru(
            ag.array_namespace(x).stack([x, x]),
            {"weight_ih_l0": x[:3, :], "weight_hh_l0": x[:3, :1]},
            lengths=at,
        )[1],
    ),
}


def check_out_of_range(be, use):
    name, function = INDEXED[use]
    step = be.value_and_grad(lambda x, at: be.xp.sum(function(x, at)))
    x, compiled = be.asarray(f(4, 3)), be.compile(step)
    assert np.isfinite(be.to_numpy(compiled(x, be.asarray([2, 1, 2, 1]))[0]))
    for bad in (3, -1, 2**31 - 1):
        at = be.asarray([2, 1, bad, 1])
        for run in [function, step] + [compiled] * (be.name in ("numpy", "torch")):
            with pytest.raises(ag.DataError, match=rf"below 3, but {name}\[2\] is {bad}\."):
                run(x, at)
        if be.name not in ("numpy", "torch"):
            loss, gradient = map(be.to_numpy, compiled(x, at))
            assert np.isnan(loss) and np.isnan(gradient).any()


@pytest.mark.parametrize("use", INDEXED)
def test_an_index_out_of_range_raises_or_in_xla_gives_nan(be, use):
    check_out_of_range(be, use)


@pytest.mark.compiler
def test_an_index_out_of_range_gives_nan_in_compiled_mlx():
    check_out_of_range(ag.get_backend("mlx"), "embedding")


def test_one_hot_of_an_index_out_of_range_is_never_a_valid_row(be):
    at = be.asarray([0, 3])
    with pytest.raises(ag.DataError, match=r"below 3, but tensor\[1\] is 3\."):
        nn.one_hot(at, 3)
    compiled = be.compile(lambda at: nn.one_hot(at, 3))
    compiled(be.asarray([0, 2]))
    if be.name in ("numpy", "torch"):
        with pytest.raises(ag.DataError, match=r"tensor\[1\] is 3\."):
            compiled(at)
    else:
        assert not np.isin(be.to_numpy(compiled(at)), [0, 1]).any()
    with pytest.raises(ag.BackendError, match="cannot branch"):
        be.compile(nn.one_hot)(at)
