import math

import numpy as np
import pytest
import scipy.special as sp
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag
from agnostic import special
from agnostic.backend._arrays import dtype_name
from agnostic.special._internal import portable_lgamma

INF, NAN = math.inf, math.nan
WIDE = np.concatenate([np.linspace(-30, 30, 121), [-1e30, -1000, -80, 1e-20, 1000, 1e30]])
GAMMA = np.concatenate(
    [np.geomspace(1e-30, 1e30, 61), np.arange(1, 200) / 16, 0.0625 - np.arange(1, 60) / 4]
)


def twin_lgamma(x):
    be = ag.get_backend(x)
    return portable_lgamma(be.xp, be.wrap(x))


# The function, then its value and first two derivatives by SciPy, and where to compare them.
GAMMAS = (sp.gammaln, sp.digamma, lambda x: sp.polygamma(1, x))
SIGMOIDS = (
    sp.expit,
    lambda x: sp.expit(x) * sp.expit(-x),
    lambda x: -SIGMOIDS[1](x) * np.tanh(x / 2),
)
ELEMENTWISE = {
    "lgamma": (special.lgamma, GAMMAS, GAMMA),
    "twin_lgamma": (twin_lgamma, GAMMAS, GAMMA),
    "sigmoid": (special.sigmoid, SIGMOIDS, WIDE),
    "softplus": (special.softplus, (sp.softplus, *SIGMOIDS[:2]), WIDE),
}


def run(be, fn, x, *args, **options):
    return be.to_numpy(fn(be.asarray(x), *args, **options))


def test_known_values(be_or_strict):
    assert run(be_or_strict, special.lgamma, 0.5) == pytest.approx(0.572365, abs=1e-6)
    assert run(be_or_strict, special.logsumexp, [1000, 1000]) == pytest.approx(
        1000.693147, rel=1e-7
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_match_scipy(be_or_strict, name, dtype, float64):
    fn, (reference, *_), x = ELEMENTWISE[name]
    x, eps = x.astype(dtype), np.finfo(dtype).eps
    got = run(be_or_strict, fn, x)
    assert got.dtype == dtype
    # lgamma crosses zero, where only an absolute error can be small.
    floor = 32 * eps if "lgamma" in name else np.finfo(dtype).tiny
    assert_allclose(got, reference(x.astype("float64")), rtol=16 * eps, atol=floor)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_two_derivatives_match_scipy(be, name, float64):
    fn, (_, first, second), x = ELEMENTWISE[name]

    def derivatives(x):
        def loss(x):
            return be.xp.sum(fn(x))

        return be.value_and_grad(loss)(x)[1], be.hvp(loss, x, be.xp.ones_like(x))

    slope, curvature = ag.convert(be.compile(derivatives)(be.asarray(x)), "numpy")
    assert_allclose(slope, first(x), rtol=1e-11, atol=1e-15)
    # PyTorch's own trigamma is good to nine digits.
    assert_allclose(curvature, second(x), rtol=1e-8 if name == "lgamma" else 1e-11, atol=1e-15)


def test_infinities_poles_and_nan(be_or_strict):
    be = be_or_strict
    for fn in (special.lgamma, twin_lgamma):
        assert_array_equal(run(be, fn, [0.0, -1, -1e20, INF, NAN]), [INF] * 4 + [NAN])
    assert_array_equal(run(be, special.sigmoid, [-INF, INF, NAN]), [0, 1, NAN])
    assert_array_equal(run(be, special.softplus, [-INF, INF, NAN]), [0, INF, NAN])
    rows = [[-INF, -INF], [-INF, 3], [INF, 1000], [INF, INF], [NAN, 0]]
    assert_array_equal(run(be, special.logsumexp, rows, 1), [-INF, 3, INF, INF, NAN])
    assert_array_equal(run(be, special.logsumexp, [[], []], 1), [-INF, -INF])
    assert_array_equal(run(be, special.softmax, [[-INF, 3], [-1e30, 1e30]]), [[0, 1]] * 2)
    assert_array_equal(
        run(be, special.log_softmax, [[-INF, 3], [0, 1000]]), [[-INF, 0], [-1000, 0]]
    )


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
def test_reductions_match_scipy(be_or_strict, name, axis, float64):
    x = np.random.default_rng(0).normal(1000, 10, (2, 3, 4))
    for options in [{}, {"keepdims": True}] if name == "logsumexp" else [{}]:
        got = run(be_or_strict, getattr(special, name), x, axis, **options)
        expected = getattr(sp, name)(x, axis, **options)
        assert_allclose(got, expected, rtol=1e-13, atol=1e-15, strict=True)


def test_derivatives_of_reductions_with_ties_and_masks(be):
    x, v = np.float32([1000, 1000, -INF, 999]), np.float32([1, -2, 3, 0.5])
    p = sp.softmax(x)
    hessian = np.diag(p) - np.outer(p, p)
    x, direction = ag.convert((x, v), be)
    for got, expected in [
        (be.value_and_grad(special.logsumexp)(x)[1], p),
        (be.hvp(special.logsumexp, x, direction), hessian @ v),
        (be.value_and_grad(lambda x: special.softmax(x)[0])(x)[1], hessian[0]),
        (be.value_and_grad(lambda x: special.log_softmax(x)[0])(x)[1], [1, 0, 0, 0] - p),
        (be.hvp(lambda x: special.log_softmax(x)[0], x, direction), -hessian @ v),
        (be.value_and_grad(special.logsumexp)(be.asarray([-INF] * 4))[1], 0),
    ]:
        assert_allclose(be.to_numpy(got), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("given", "returned"), [("float16",) * 2, ("bfloat16",) * 2, ("int32", "float32")]
)
def test_half_precision_and_integers_are_computed_in_float32(be, given, returned):
    result = special.logsumexp(be.asarray(np.zeros(70_000), given))
    assert dtype_name(result.dtype) == returned
    assert float(be.to_numpy(result)) == pytest.approx(math.log(70_000), rel=2**-8)


def test_results_are_wrapped_only_if_the_argument_was(be):
    x = be.asarray([1.0])
    assert type(special.softmax(x)) is type(x)
    assert type(special.softmax(be.wrap(x))) is type(be.wrap(x))


def test_bad_arguments_are_named(be):
    with pytest.raises(ag.DataError, match="an array for 'x', but got a list"):
        special.sigmoid([1.0])
    with pytest.raises(ag.DataError, match=r"real numbers, but got complex64\[\]"):
        special.lgamma(be.asarray(1j))
    for axis in (1, -2, (0, -1), 0.0):
        with pytest.raises(ag.DataError, match=r"distinct axes of float32\[2\]"):
            special.softmax(be.asarray([1.0, 2.0]), axis)
