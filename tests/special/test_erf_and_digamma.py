import math
from functools import cache

import mpmath
import numpy as np
import pytest
import scipy.special as sp
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag
from agnostic import special

INF, NAN = math.inf, math.nan
NAMES = ["erf", "erfc", "digamma"]
ZERO = 1.4616321449683623
POINTS = {
    "erf": np.r_[np.linspace(-6.01, 6, 60), np.geomspace(1e-30, 0.51, 20)],
    "erfc": np.r_[np.linspace(-3.01, 9, 70), np.linspace(9.1, 26, 10)],
    "digamma": np.r_[
        np.linspace(0.01, 13, 40),
        np.geomspace(1e-30, 1e30, 13),
        ZERO + np.array([-1e-4, 0, 1e-6]),
        -np.geomspace(1e-5, 300.3, 22),
        [-3.0001, -2.9999],
    ],
}


@cache
def exact(name, dtype):
    x = POINTS[name].astype(dtype)
    with mpmath.workdps(40):
        return x, np.array([float(getattr(mpmath, name)(float(each))) for each in x])


def units(be, name, dtype):
    """The errors in units of ε, relative to the values, and the points and values themselves."""
    x, expected = exact(name, dtype)
    got = be.to_numpy(getattr(special, name)(be.asarray(x)))
    assert got.dtype == dtype
    info = np.finfo(dtype)
    # Between its poles digamma crosses zero as the difference of two terms of about this size.
    floor = np.where(x < 0, np.log(3 + abs(x)), 0) if name == "digamma" else info.tiny / info.eps
    return abs(got - expected) / np.maximum(abs(expected), floor) / info.eps, x, expected


@pytest.fixture
def twins(monkeypatch):
    be = ag.get_backend("numpy")
    monkeypatch.setattr(be, "primitives", {})
    return be


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_twins_are_within_four_units_everywhere(twins, name, dtype):
    assert units(twins, name, dtype)[0].max() <= 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_values_on_each_backend(be_or_strict, name, dtype, float64):
    errors, x, expected = units(be_or_strict, name, dtype)
    # Most libraries round the x² in erfc, and give digamma an absolute error at its zero.
    # SciPy and PyTorch also round the πx in its reflection.
    allowed = 4 + x * x if name == "erfc" else 4
    if name == "digamma":
        allowed = 16 + 16 / abs(expected)
        allowed[x < 0] += abs(x[x < 0] / (x - x.round())[x < 0])
    assert (errors <= allowed).all()


def check_edges(be):
    def run(fn, *x):
        return be.to_numpy(fn(be.asarray(list(x))))

    assert_array_equal(run(special.erf, -INF, -1e30, 0.0, 1e30, INF, NAN), [-1, -1, 0, 1, 1, NAN])
    assert_array_equal(run(special.erfc, -INF, -1e30, 0.0, 1e30, INF, NAN), [2, 2, 1, 0, 0, NAN])
    got = run(special.digamma, 0.0, -0.0, -2.0, -INF, INF, NAN)
    assert_array_equal(got, [-INF, INF, NAN, NAN, INF, NAN])


def test_poles_infinities_and_nan(be_or_mlx):
    check_edges(be_or_mlx)


def test_poles_infinities_and_nan_of_the_twins(twins):
    check_edges(twins)


def check_derivatives(be):
    x = np.array([-100.6, -7.3, -0.5, 0, 1e-9, 0.499, 0.5, 1.5, 11.9, 12, 20, 1e30])
    bell, away = 2 / math.sqrt(math.pi) * np.exp(-x * x), np.where(x == 0, 1, x)
    expected = [
        [bell, -2 * x * bell],
        [-bell, 2 * x * bell],
        [sp.polygamma(1, away), sp.polygamma(2, away)],
        [sp.digamma(away), sp.polygamma(1, away)],
    ]
    for name, (first, second) in zip([*NAMES, "lgamma"], expected, strict=True):
        at = be.asarray(x if "erf" in name else away)

        def loss(x, fn=getattr(special, name)):  # noqa: B008
            return be.xp.sum(fn(x))

        # PyTorch's own trigamma is good to nine digits.
        assert_allclose(be.to_numpy(be.value_and_grad(loss)(at)[1]), first, rtol=1e-8)
        assert_allclose(be.to_numpy(be.hvp(loss, at, be.xp.ones_like(at))), second, rtol=1e-8)


def test_two_derivatives(be, float64):
    check_derivatives(be)


def test_two_derivatives_of_the_twins(twins):
    check_derivatives(twins)
