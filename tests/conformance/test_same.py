import numpy as np
import pytest

import agnostic as ag
from agnostic_conformance import assert_same
from support import BACKENDS

X = np.array([[0.5, -1.0, 2.0], [0.0, 3.0, 1.0]], "float32")
ALL = {"backends": BACKENDS, "compile": True}


def is_compiled(x):
    """On NumPy and without gradients, which lets a test misbehave in one of two runs."""
    return not isinstance(x, np.ndarray)


def compare(fn, *args, **options):
    assert_same(fn, *args, backends=["numpy"], compile=True, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_trees_and_gradients_on_every_backend(dtype):
    def layer(params, x, rows, options):
        xp = ag.array_namespace(x)
        y = xp.take(x, rows, axis=0) * params["w"] * options.pop()
        options.add(0.25)
        return {"p": ag.special.softmax(y), "best": xp.argmax(y), "name": "layer"}

    # The small factor keeps the softmax from saturating, where its gradient is mostly rounding.
    x = X.astype(dtype)
    assert_same(layer, {"w": x[0], "b": None}, x, np.int32([1, 1]), {0.25}, grad=True, **ALL)


def test_the_default_is_every_backend_and_the_caller_s_arrays_are_kept():
    seen, x = [], X.copy()

    def doubled(x):
        seen.append(ag.get_backend(x).name)
        x *= 2
        return x

    assert_same(doubled, x)
    assert seen == ag.available_backends()
    np.testing.assert_array_equal(x, X)


def test_a_real_difference_between_frameworks_is_named():
    """`x.std()` divides by n on NumPy, and by n - 1 on PyTorch."""
    with pytest.raises(AssertionError, match=r"torch differs from numpy: 'result.s': expected 1.3"):
        assert_same(lambda x: {"s": x.std()}, X, backends=["numpy", "torch"])


def test_a_gradient_that_a_plain_sum_would_hide():
    def softmax(x):
        be = ag.get_backend(x)
        return ag.special.softmax(be.stop_gradient(x) if be.name == "torch" else x)

    assert_same(softmax, X, backends=["numpy", "torch"])
    with pytest.raises(AssertionError, match=r"'gradient\[0\]' at \[0, 0\]: expected"):
        assert_same(softmax, X, backends=["numpy", "torch"], grad=True)


def normalized(x, b):
    xp = ag.array_namespace(x)
    return (x + b - xp.mean(x + b, axis=0)) / xp.sqrt(xp.var(x + b, axis=0) + 1e-5)


SHIFTS = {
    "batch norm": normalized,
    "softmax": lambda x, b: ag.special.softmax(x + b, axis=0),
    "variance": lambda x, b: ag.array_namespace(x).var(x + b, axis=0),
}
PAIR = {"backends": ["numpy", "torch"], "grad": True}


def rows_and_shift(dtype="float32"):
    rng = np.random.default_rng(0)
    return rng.normal(size=(64, 8)).astype(dtype), rng.normal(size=8).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SHIFTS)
def test_a_true_gradient_of_zero_passes(name, dtype):
    assert_same(SHIFTS[name], *rows_and_shift(dtype), **PAIR, compile=dtype == "float32")


def only_slope(x):
    """Zero, with a gradient of 1 on PyTorch alone."""
    be = ag.get_backend(x)
    return (x - be.stop_gradient(x)) * (be.name == "torch")


@pytest.mark.parametrize("tolerance", [None, 1e-2])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, b: normalized(x, b) + 1e-4 * only_slope(b),
        lambda x, b: x + 1e-12 * (b + 0.1 * only_slope(b)),
        lambda x, b: x + 1e-20 * only_slope(b),
    ],
    ids=["beside terms that cancel", "in a tiny gradient", "from an exact zero"],
)
def test_a_small_real_difference_is_not_taken_for_rounding(fn, tolerance):
    with pytest.raises(AssertionError, match=r"'gradient\[1\]'"):
        assert_same(fn, *rows_and_shift(), **PAIR, tolerance=tolerance)


def test_a_jump_at_a_kink_is_not_taken_for_rounding():
    def hinge(x):
        be = ag.get_backend(x)
        return be.xp.where(x > 1 if be.name == "torch" else x >= 1, x - 1, 0.0)

    with pytest.raises(AssertionError, match=r"'gradient\[0\]' at \[1, 2\]"):
        assert_same(hinge, X, **PAIR)


def test_the_tolerance_follows_the_dtype():
    def nearly(x):
        return x * (1 + 1e-6) if is_compiled(x) else x

    compare(nearly, X)
    compare(nearly, np.float64(X), tolerance=1e-5)
    with pytest.raises(AssertionError, match=r"numpy \(compiled\) differs from numpy"):
        compare(nearly, np.float64(X))
    with pytest.raises(AssertionError):
        compare(nearly, X, tolerance=0)


def test_dtypes_and_structure_must_agree():
    xp = ag.get_backend("numpy").xp
    with pytest.raises(AssertionError, match="'result': expected float32, found float64"):
        compare(lambda x: xp.astype(x, xp.float64) if is_compiled(x) else x, X)
    with pytest.raises(AssertionError, match=r"'result\[1\]': expected no value"):
        compare(lambda x: [x, x] if is_compiled(x) else [x], X)


def test_an_error_says_on_which_backend():
    with pytest.raises(ag.BackendError) as caught:
        compare(lambda x: x if x[0, 0] > 0 else -x, X)
    assert caught.value.__notes__ == ["assert_same was running the function on numpy (compiled)."]


@pytest.mark.parametrize(
    ("fn", "argument", "options", "message"),
    [
        (abs, X, {"backends": ["numpy", "numpy"]}, "needs two backends"),
        (abs, X, {"backends": [], "compile": True}, "needs two backends"),
        (abs, X, {"backends": "numpy"}, "must be a list"),
        (abs, X, {"backends": ["numpy", "nope"]}, "Unknown backend 'nope'"),
        (abs, X, {**ALL, "tolerance": float("nan")}, "tolerance must be"),
        (abs, np.int32(X), {**ALL, "grad": True}, "needs an array of floats"),
        (abs, [1.0, 2.0], ALL, "needs an array among the arguments"),
        (lambda x: x > 0, X, {**ALL, "grad": True}, "needs a result that holds floats"),
        (lambda x: None, X, ALL, "returned nothing to compare"),
    ],
)
def test_a_comparison_that_could_not_fail_is_refused(fn, argument, options, message):
    with pytest.raises(ag.AgnosticError, match=message):
        assert_same(fn, argument, **options)
