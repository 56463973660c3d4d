"""NumPy's kernels for `ag.nn`, at the sizes, strides and values where they could go wrong."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

import agnostic as ag
from agnostic import nn

be = ag.get_backend("numpy")
EPS = np.finfo("float32").eps


def floats(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def flat(results):
    return ag.tree.flatten(results)[0]


def recurrent(name, gates, steps, batch, inputs, width):
    def layer(x, h, *weights):
        names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
        params = {key: w / width**0.5 for key, w in zip(names, weights, strict=False)}
        return getattr(nn, name)(x, params, (h, 2 * h) if name == "lstm" else h)

    rows = gates * width
    return (
        layer,
        (steps, batch, inputs),
        (1, batch, width),
        (rows, inputs),
        (rows, width),
        rows,
        rows,
    )


def call(name, *shapes, **options):
    return lambda *arrays: getattr(nn, name)(*arrays, **options), *shapes


def attention(*shapes, **options):
    return call("scaled_dot_product_attention", *shapes, enable_gqa=True, **options)


def batch_norm(x, weight, bias):
    first = np.ones(x.shape[1], x.dtype)
    return nn.batch_norm(x, first, first, weight, bias, training=True)


# Each is a function and the shapes of its arrays. The sizes leave remainders in every block, and
# are large enough for a second thread.
LARGE = {
    "linear": call("linear", (3, 367, 300), (77, 300), 77),
    "linear of few rows": call("linear", (2, 300), (77, 300), 77),
    "conv": call("conv2d", (3, 35, 21, 23), (37, 35, 3, 3), 37, padding=1),
    "grouped conv": call(
        "conv2d",
        (2, 6, 40, 41),
        (70, 3, 3, 4),
        70,
        stride=(3, 2),
        padding=(4, 0),
        dilation=(1, 2),
        groups=2,
    ),
    "depthwise conv": call(
        "conv2d", (4, 37, 33, 35), (37, 1, 5, 3), 37, stride=(1, 2), padding=2, groups=37
    ),
    "conv with gaps": call(
        "conv3d", (2, 5, 7, 8, 9), (18, 5, 1, 2, 2), stride=(2, 3, 4), dilation=(1, 1, 6)
    ),
    "transposed conv": call(
        "conv_transpose2d",
        (3, 34, 19, 20),
        (34, 18, 4, 3),
        36,
        stride=(2, 4),
        padding=(1, 3),
        output_padding=(1, 3),
        groups=2,
    ),
    "max_pool": call("max_pool2d", (5, 37, 41, 43), kernel_size=3, stride=2, padding=1),
    "avg_pool": call("avg_pool2d", (5, 37, 41, 43), kernel_size=3, stride=2, padding=1),
    "layer_norm": (lambda x, *rest: nn.layer_norm(x, (301,), *rest), (7, 131, 301), 301, 301),
    "rms_norm": (lambda x, w: nn.rms_norm(x, (301,), w, 1e-6), (7, 131, 301), 301),
    "group_norm": (lambda x, *rest: nn.group_norm(x, 3, *rest), (5, 39, 41, 43), 39, 39),
    "batch_norm": (batch_norm, (5, 39, 41, 43), 39, 39),
    **{name: call(name, (3, 37, 2411)) for name in ("relu", "gelu", "silu", "sigmoid")},
    "tanh gelu": call("gelu", (3, 37, 2411), approximate="tanh"),
    "softmax": call("softmax", (3, 37, 2411), dim=1),
    "log_softmax": call("log_softmax", (3, 37, 2411), dim=2),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, np.arange(9) * 5000, reduction="none"),
        (9, 50257),
    ),
    "binary_cross_entropy": call(
        "binary_cross_entropy_with_logits", (111, 2411), (111, 2411), reduction="none"
    ),
    "causal attention": attention(
        (5, 4, 300, 19), (5, 2, 270, 19), (5, 2, 270, 35), is_causal=True
    ),
    "masked attention": attention((5, 4, 140, 19), (5, 2, 270, 19), (5, 2, 270, 35), (4, 140, 270)),
    "attention with a mask of keys": attention(*[(5, 4, 270, 8)] * 3, (5, 1, 1, 270)),
    "lstm": recurrent("lstm", 4, 5, 19, 7, 261),
    "gru": recurrent("gru", 3, 5, 19, 7, 261),
}

SMALL = {
    "linear": call("linear", (9, 5), (4, 5), 4),
    "conv": call("conv1d", (2, 4, 7), (6, 2, 3), 6, stride=2, padding=1, groups=2),
    "max_pool": call("max_pool1d", (2, 3, 7), kernel_size=2),
    "batch_norm": (batch_norm, (5, 3, 4), 3, 3),
    "group_norm": (lambda x, *rest: nn.group_norm(x, 2, *rest), (3, 4, 5), 4, 4),
    "gelu": call("gelu", (3, 5)),
    "softmax": call("softmax", (3, 5), dim=0),
    "cross_entropy": (lambda x: nn.cross_entropy(x, np.arange(3)), (3, 5)),
    "attention": attention((2, 2, 3, 4), (2, 1, 5, 4), (2, 1, 5, 3), (3, 5)),
    "lstm": recurrent("lstm", 4, 3, 2, 4, 5),
}


def probed(fn):
    """A loss in which every result of `fn` counts, and those results."""

    def loss(arrays):
        results = flat(fn(*arrays))
        probes = floats(*(y.shape for y in results), seed=1)
        return sum(be.xp.sum(y * p) for y, p in zip(results, probes, strict=True)), results

    return be.value_and_grad(loss, has_aux=True)


def results_and_gradients(step, arrays):
    (_, results), gradients = step(arrays)
    return [*results, *gradients]


def wide(arrays):
    """In float64 the kernels decline, so the portable form is the reference."""
    return [x.astype("float64") for x in arrays]


def assert_close(found, expected, tolerance=5e-6):
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == "float32"
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


def scattered(x):
    """A read-only array of the same values: unaligned, reversed and in Fortran's order."""
    room = np.zeros(8 * x.size + 1, "uint8")[1:].view("float32")[::-2].reshape(x.shape[::-1]).T
    room[...] = x
    room.flags.writeable = False
    return room


def check_against_float64(name):
    fn, *shapes = LARGE[name]
    arrays, step = floats(*shapes), probed(fn)
    found = results_and_gradients(step, arrays)
    assert_close(found, results_and_gradients(step, wide(arrays)))
    return arrays, step, found


@pytest.mark.parametrize("name", LARGE)
def test_large_arrays_at_any_strides_and_on_any_number_of_threads(name, monkeypatch):
    monkeypatch.setenv("AGNOSTIC_NUM_THREADS", "3")
    arrays, step, found = check_against_float64(name)
    assert_close(results_and_gradients(step, [scattered(x) for x in arrays]), found)
    monkeypatch.setenv("AGNOSTIC_NUM_THREADS", "1")
    np.testing.assert_equal(results_and_gradients(be.compile(step), arrays), found)
    np.testing.assert_equal(arrays, floats(*(x.shape for x in arrays)))


@pytest.mark.parametrize("name", SMALL)
def test_second_derivatives(name):
    fn, *shapes = SMALL[name]
    gradient = be.value_and_grad(
        lambda arrays: sum(be.xp.sum(be.xp.sin(y)) for y in flat(fn(*arrays)))
    )
    step, arrays = probed(lambda *arrays: tuple(gradient(list(arrays))[1])), floats(*shapes)
    expected = results_and_gradients(step, wide(arrays))
    assert_close(results_and_gradients(step, arrays), expected, 2e-5)
    assert_close(results_and_gradients(be.compile(step), arrays), expected, 2e-5)


def test_float32_runs_on_the_kernels_and_float64_on_the_reference():
    (x,) = floats((2, 3))
    np.testing.assert_array_equal(be.primitives["relu"](x), np.maximum(x, 0))
    assert be.primitives["relu"](x.astype("float64")) is NotImplemented


def test_a_processor_with_narrow_registers(tmp_path):
    """It has another tile, and leaves `linear` to BLAS. Its process also shows what loads when."""
    code = f"""
import runpy, sys
import agnostic as ag
ag.get_backend("numpy")
assert not {{"numba", "scipy"}} & set(sys.modules)
tests = runpy.run_path({__file__!r})
for name in "linear", "grouped conv", "depthwise conv", "gru":
    tests["check_against_float64"](name)
"""
    generic = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    subprocess.run([sys.executable, "-c", code], env=os.environ | generic, check=True)


def test_callers_on_several_threads():
    fn, *shapes = LARGE["depthwise conv"]
    inputs, step = [floats(*shapes, seed=seed) for seed in range(12)], probed(fn)
    expected = [results_and_gradients(step, arrays) for arrays in inputs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda arrays: results_and_gradients(step, arrays), inputs))
    np.testing.assert_equal(found, expected)


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    (x,) = floats(1 << 19)
    view = nn.relu(x)[5::7]
    address = nn.relu(-x).ctypes.data
    assert nn.relu(-x).ctypes.data == address
    np.testing.assert_array_equal(view, np.maximum(x, 0)[5::7])


@pytest.mark.parametrize(
    "case",
    [
        attention(*[(1, 2, 4096, 8)] * 3, is_causal=True),  # its scores take 128 MiB
        call("conv2d", (2, 16, 128, 128), (8, 16, 9, 9), padding=4),  # its windows take 162 MiB
    ],
    ids=["attention", "conv"],
)
def test_scratch_memory_is_bounded(case):
    fn, *shapes = case
    step = probed(fn)
    step(floats(*[(*shape[:2], 9, 9) for shape in shapes]))
    tracemalloc.start()
    try:
        for _ in range(2):
            step(floats(*shapes))
        assert tracemalloc.get_traced_memory()[1] < 90 * 2**20  # 64 MiB may lie spare
    finally:
        tracemalloc.stop()


def test_the_other_order_of_bytes():
    x, weight = floats((9, 5), (4, 5))
    swapped = weight.astype(weight.dtype.newbyteorder())
    np.testing.assert_array_equal(nn.linear(x, swapped), nn.linear(x, weight))


def test_an_index_out_of_range_raises_when_compiled():
    (weight,), lookup = floats((4, 3)), be.compile(nn.embedding)
    np.testing.assert_array_equal(lookup(np.array([3, 0]), weight), weight[[3, 0]])
    for index in -1, 4:
        with pytest.raises(ag.DataError, match=rf"below 4, but input\[1\] is {index}"):
            lookup(np.array([3, index]), weight)


def softplus(x):
    return nn.binary_cross_entropy_with_logits(x, be.xp.zeros_like(x), reduction="none")


def tanh_of_a_gru(x):
    """With the update gate shut and no state, one step gives the tanh of its input."""
    params = {
        "weight_ih_l0": np.array([[0], [0], [1]], x.dtype),
        "weight_hh_l0": np.zeros((3, 1), x.dtype),
        "bias_ih_l0": np.array([0, -200, 0], x.dtype),
        "bias_hh_l0": np.zeros(3, x.dtype),
    }
    return nn.gru(x.reshape(1, -1, 1), params)[0].ravel()


@pytest.mark.parametrize(
    ("fn", "exact"),
    [
        (nn.sigmoid, special.expit),
        (nn.silu, lambda x: x * special.expit(x)),
        (nn.gelu, lambda x: x * special.ndtr(x)),
        (softplus, lambda x: np.logaddexp(0, x)),
        (tanh_of_a_gru, np.tanh),
    ],
)
def test_polynomials_are_good_to_a_few_units_in_the_last_place(fn, exact):
    tiny = np.geomspace(1e-30, 1, 2000)
    x = np.concatenate([np.linspace(-80, 80, 200_000), tiny, -tiny]).astype("float32")
    expected = exact(x.astype("float64"))
    # GELU's tail is exp(-x²/2), which magnifies the rounding of x².
    units = 4 + (np.minimum(x, 0) ** 2 if fn is nn.gelu else 0)
    assert (np.abs(fn(x) - expected) <= units * EPS * np.abs(expected) + 1e-37).all()


@pytest.mark.parametrize("name", ["relu", "gelu", "tanh gelu", "silu", "sigmoid", "softplus"])
def test_extreme_numbers(name):
    sizes = [0, 1e-40, 87, 89, 104, 1e10, 1e20, 3e38]
    x = np.array([*sizes, *np.negative(sizes), np.nan, np.inf, -np.inf], "float32")
    step = probed(softplus if name == "softplus" else LARGE[name][0])
    with np.errstate(all="ignore"):
        (y, slope), (exact, exact_slope) = (
            results_and_gradients(step, a) for a in ([x], wide([x]))
        )
    np.testing.assert_allclose(y, exact, rtol=1e-6, atol=1e-35)
    np.testing.assert_allclose(slope[:-2], exact_slope[:-2], rtol=1e-6, atol=1e-35)


def test_softmax_of_rows_that_are_not_finite():
    inf, nan = np.inf, np.nan
    x = np.array([[0, -inf, 0], [3e38, -3e38, 0], [-inf] * 3, [inf, 0, 0], [0, nan, 0]], "float32")
    expected = [[0.5, 0, 0.5], [1, 0, 0], *[[nan] * 3] * 3]
    np.testing.assert_array_equal(nn.softmax(x, 1), expected)
    np.testing.assert_allclose(np.exp(nn.log_softmax(x, 1)), expected, rtol=1e-6)


def test_attention_tells_a_masked_row_from_a_row_of_nan():
    q, k, v = floats(*[(1, 1, 3, 4)] * 3)
    q[0, 0, 1, 0], mask = np.nan, np.arange(3)[:, None] > np.zeros(3)
    y = nn.scaled_dot_product_attention(q, k, v, mask)[0, 0]
    assert (y[0] == 0).all()
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[2]).all()


def test_norms_of_numbers_that_are_far_from_zero():
    (x,) = floats((3, 4, 500))
    for fn in (lambda x: nn.layer_norm(x, (500,)), lambda x: nn.group_norm(x, 2)):
        assert_close([fn(x + 1000)], [fn(*wide([x + 1000]))], 1e-4)  # the mean rounds by 6e-5
    assert_close([nn.layer_norm(x * 1e25, (500,))], [nn.layer_norm(*wide([x * 1e25]), (500,))])
    assert np.isnan(nn.group_norm(x * 1e25, 2)).all()
