"""What small drawn calls do not reach: tails, infinities, long sums and mixed dtypes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import agnostic as ag
from agnostic import nn

ACTIVATIONS = "relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign sigmoid"
ACTIVATIONS = [*ACTIVATIONS.split(), "logsigmoid", "tanh", "hardtanh", "hardsigmoid", "hardswish"]


def host(be, x):
    return be.to_numpy(x).astype("float64")


def with_slope(be, function, x):
    """`function(x)` and the gradient of its sum, on the host."""

    def total(x):
        return be.xp.sum(be.xp.astype(y := function(x), be.xp.float32)), y

    (_, y), slope = be.compile(be.value_and_grad(total, has_aux=True))(x)
    return host(be, y), host(be, slope)


@pytest.mark.parametrize("name", [*ACTIVATIONS, "gelu_tanh"])
def test_activations_in_their_tails(be, name):
    """Huge inputs overflow nothing on the way, and tiny results keep their digits."""
    name, _, approximate = name.partition("_tanh") if name == "gelu_tanh" else (name, "", None)
    options = {} if approximate is None else {"approximate": "tanh"}
    sizes = np.array([1e-20, 1e-6, 8, 15, 30, 60, 100, 1e4, 1e12], "float32")
    x = torch.tensor(np.concatenate([-sizes, sizes]), dtype=torch.float64, requires_grad=True)
    (y := getattr(functional, name)(x, **options)).sum().backward()
    with np.errstate(over="ignore"):
        found, slope = with_slope(
            be, lambda x: getattr(nn, name)(x, **options), be.asarray(x.detach(), "float32")
        )
    # Both of PyTorch's forms of GELU, too, lose their left tail to 1 + erf or 1 + tanh.
    assert_allclose(found, y.detach(), rtol=2e-5, atol=1e-12 if name == "gelu" else 1e-30)
    assert_allclose(slope, x.grad, rtol=2e-5, atol=1e-6)


COUNT = 3000
LABELS = np.zeros(COUNT, "int32")
LONG_SUMS = {
    "embedding": lambda be, w: nn.embedding(be.asarray(LABELS), w),
    "linear": lambda be, w: nn.linear(ones(be, w, COUNT, 2), w, w[:, 0]),
    "conv": lambda be, w: nn.conv1d(ones(be, w, 1, 2, COUNT), w[:, :, None], w[:, 0]),
    "prelu": lambda be, w: nn.prelu(-ones(be, w, COUNT, 2), w[0, :]),
    "pad": lambda be, w: nn.pad(w, (COUNT, 0), "replicate"),
    "interpolate": lambda be, w: nn.interpolate(w[None, ...], scale_factor=COUNT // 2),
    "layer_norm": lambda be, w: nn.layer_norm(ones(be, w, COUNT, 2), 2, w[0, :], w[1, :]),
    "avg_pool": lambda be, w: nn.adaptive_avg_pool1d(ones(be, w, 1, COUNT) * 100, 1) * w,
    "mse_loss": lambda be, w: nn.mse_loss(ones(be, w, COUNT) * 20, ones(be, w, COUNT)) * w,
    "softmax": lambda be, w: nn.softmax(ones(be, w, COUNT), 0)[:2] * w,
}


def ones(be, like, *shape):
    return be.xp.ones(shape, dtype=like.dtype)


@pytest.mark.parametrize("name", LONG_SUMS)
def test_half_precision_neither_stalls_nor_overflows_in_a_long_sum(be_or_mlx, name):
    """Adding ones in bfloat16 stops at 256, and in float16 at 2,048."""
    be, numpy, w = be_or_mlx, ag.get_backend("numpy"), np.array([[1, 2], [3, 4]], "float32")
    expected = with_slope(numpy, lambda w: LONG_SUMS[name](numpy, w), w)
    for dtype in ("float16", "bfloat16"):
        found = with_slope(be, lambda w: LONG_SUMS[name](be, w), be.asarray(w, dtype))
        for ours, wanted in zip(found, expected, strict=True):
            assert_allclose(ours, wanted, rtol=0.02, atol=1e-6, err_msg=dtype)


def test_a_row_masked_by_the_lowest_number_attends_to_all_alike_as_in_pytorch(be):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 3, 4), "float32")
    mask = np.array([[0, 1, 0], [1, 1, 1], [0, 0, 1]], "float32") * np.finfo("float32").min
    expected = functional.scaled_dot_product_attention(*map(torch.tensor, (q, k, v, mask)))
    found = be.compile(nn.scaled_dot_product_attention)(*ag.convert([q, k, v, mask], be))
    assert_allclose(host(be, found), expected, atol=1e-6)


def test_padding_after_a_sequence_may_hold_nan(be):
    rng = np.random.default_rng(0)
    params = {f"weight_{x}_l0": rng.standard_normal((8, 2), "float32") for x in ("ih", "hh")}
    x = np.stack([rng.standard_normal((3, 2), "float32"), np.full((3, 2), np.nan, "float32")])

    def step(params, x, lengths):
        def total(params):
            return be.xp.sum(nn.lstm(x, params, lengths=lengths)[1][1])

        return be.value_and_grad(total)(params)

    found = be.compile(step)(*ag.convert([params, x, np.array([1, 0, 1], "int32")], be))
    expected = be.compile(step)(*ag.convert([params, x[:1, ::2], None], be))
    for ours, wanted in zip(ag.tree.flatten(found)[0], ag.tree.flatten(expected)[0], strict=True):
        assert_allclose(host(be, ours), host(be, wanted), atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32"])
def test_labels_of_any_integer_dtype(be, dtype):
    """As uint8, the default `ignore_index` would be the class 156."""
    logits = np.random.default_rng(0).standard_normal((2, 200), "float32")
    labels = np.array([3, 156 if dtype != "int8" else -100])
    expected = functional.cross_entropy(torch.tensor(logits), torch.tensor(labels))
    found = be.compile(nn.cross_entropy)(be.asarray(logits), be.asarray(labels, dtype))
    assert host(be, found) == pytest.approx(expected.item(), rel=1e-6)


def test_mixed_dtypes(be):
    wide, half = (be.asarray([[1.0, 2.0], [0.0, 4.0]], x) for x in ("float32", "bfloat16"))
    found = {
        "float32": [
            nn.linear(half, wide),
            nn.mse_loss(half, wide),
            nn.softmax(half, 1, dtype="float32"),
        ],
        "bfloat16": [nn.layer_norm(half, 2, wide[0]), nn.log_softmax(wide, 1, dtype="bfloat16")],
    }
    for dtype, results in found.items():
        assert {be.to_numpy(y).dtype.name for y in results} == {dtype}
    assert_array_equal(host(be, found["float32"][2]), host(be, nn.softmax(wide, 1)))


def test_running_statistics_keep_their_dtype_and_carry_no_gradient(be):
    def total(params):
        _, mean, var = nn.batch_norm(*params, training=True)
        return be.xp.sum(mean + var), mean

    params = [be.asarray([[1.0], [4.0]], "bfloat16"), be.asarray([1e-3]), be.asarray([1.0])]
    (_, mean), grads = be.compile(be.value_and_grad(total, has_aux=True))(params)
    assert_allclose(be.to_numpy(mean), np.float32([0.2509]), rtol=1e-6, strict=True)
    assert not any(host(be, g).any() for g in grads)


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm"])
def test_equal_entries_are_normalized_to_zero_with_a_tiny_eps(be, name):
    """A mean that is off by one rounding would be divided by 1e-6."""
    rest = {"layer_norm": [768], "group_norm": [1], "batch_norm": [None, None, None, None, True]}
    y = getattr(nn, name)(be.asarray(np.full((1, 1, 768), 0.1, "float32")), *rest[name], eps=1e-12)
    # PyTorch's own group and batch norm fold the mean into a shift, which rounds.
    assert_allclose(host(be, ag.tree.leaves(y)[0]), 0, atol=0.01 if be.name == "torch" else 0)


def test_a_loss_under_autocast_is_float32():
    logits, labels = torch.zeros((10_000, 1000), dtype=torch.float16), torch.zeros(10_000).long()
    with torch.autocast("cpu", torch.float16):
        found, expected = (
            x.cross_entropy(logits, labels, reduction="sum") for x in (nn, functional)
        )
    torch.testing.assert_close(found, expected)


def test_an_lstm_runs_inside_torch_compile():
    module, x = torch.nn.LSTM(2, 3), torch.ones(2, 1, 2)
    params = dict(module.named_parameters())
    found = torch.compile(lambda x: nn.lstm(x, params)[0], backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(found, module(x)[0])


def test_batch_norm_keeps_its_digits_over_many_pixels(be):
    x = np.random.default_rng(0).normal(size=(64, 2, 112, 112)).astype("float32")
    wide = x.astype("float64") - x.mean((0, 2, 3), "float64", keepdims=True)
    expected = wide / np.sqrt(wide.var((0, 2, 3), keepdims=True) + 1e-5)
    found = nn.batch_norm(be.asarray(x), None, None, training=True)[0]
    assert_allclose(host(be, found), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_slope_of_a_saturated_sigmoid_cancels_that_of_a_logarithm(be_or_mlx, dtype):
    """PyTorch's gradient is -y, until `y` rounds to 1 and it is 0."""
    be, x = be_or_mlx, np.array([1, 12, 15, 16.5, 20, 25, 35, 40], be_or_mlx.stored_dtype(dtype))

    def loss(x):
        rest = 1 - ag.nn.sigmoid(x)
        return be.xp.sum(be.xp.log(be.xp.where(rest > 0, rest, rest + 1e-12)))

    y = be.to_numpy(ag.nn.sigmoid(be.asarray(x)))
    found = be.to_numpy(be.value_and_grad(loss)(be.asarray(x))[1])
    np.testing.assert_allclose(found, np.where(y < 1, -y, 0), rtol=1e-5)
