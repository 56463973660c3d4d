"""The draws with parameters, against SciPy and against the stream in Python integers."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import agnostic as ag
from agnostic import random
from agnostic.random._internal import Draw, Window
from conformance.oracles.random import wide_words

INF, NAN, LOWEST = math.inf, math.nan, -(2**31)
KEY = random.key(7)
WORDS = wide_words((0, 7), 200)


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (-3, 4), (0, 2**31), (LOWEST, 2**31 - 1), (-(10**9), 2 * 10**9)]
)
def test_randint_scales_all_64_bits(low, high):
    expected = [low + ((high - low) * word >> 64) for word in WORDS]
    assert random.randint(KEY, 200, low, high).tolist() == expected
    assert random.randint(KEY, (), low, high) == expected[0]
    if high < 2**31:
        assert random.randint(KEY, 200, np.array([low]), np.array(high)).tolist() == expected


def test_frequencies():
    n, logits = 40_000, np.array([1003, 1000, -INF, 1001, 997], "float32")
    counts = np.bincount(random.randint(KEY, n, -2, 5) + 2)
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 0.01
    assert stats.binomtest(int(random.bernoulli(KEY, 0.3, n).sum()), n, 0.3).pvalue > 0.01
    counts, possible = np.bincount(random.categorical(KEY, logits, shape=n)), logits > -INF
    expected = n * special.softmax(logits[possible].astype("float64"))
    assert stats.chisquare(counts[possible], expected).pvalue > 0.01
    for lower, upper in [(-2, 2), (0.5, INF), (-31, -30)]:
        drawn = random.truncated_normal(KEY, lower, upper, 2000)
        assert stats.kstest(drawn, stats.truncnorm(lower, upper).cdf).pvalue > 0.01


def test_bernoulli_compares_48_bits():
    u = np.array([word >> 40 << 24 | word >> 8 & 0xFFFFFF for word in WORDS]) / 2**48
    assert not random.bernoulli(KEY, u).any()
    assert random.bernoulli(KEY, u + 2**-52).all()
    assert [bool(random.bernoulli(KEY, p)) for p in (0, u[0], u[0] + 2**-52, 1)] == [0, 0, 1, 1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "bounds", [(-2, 2), (-INF, INF), (0, INF), (0.5, 0.75), (-INF, -8), (100, 101), (3e4, INF)]
)
def test_truncated_normal_is_the_quantile_of_its_uniform(bounds, dtype):
    got = random.truncated_normal(KEY, *bounds, 200, dtype)
    expected = stats.truncnorm.ppf(random.uniform(KEY, 200, "float64") + 2**-54, *bounds)
    assert got.dtype == dtype
    assert bounds[0] <= got.min() < got.max() <= bounds[1] or bounds[0] > 1e4
    # SciPy's own error reaches 1e-14.
    tolerance = 5e-7 if dtype == "float32" else 5e-14
    assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def test_truncated_normal_on_extreme_intervals():
    narrow = random.truncated_normal(KEY, 0, 1e-20, 200)
    assert_allclose(narrow, 1e-20 * random.uniform(KEY, 200, "float64"), rtol=1e-6)
    assert_array_equal(random.truncated_normal(KEY, -INF, -1e30, 2), np.float32([-1e30] * 2))


def test_gradients_reach_the_bounds_of_a_truncated_normal():
    be, lower, upper = ag.get_backend("numpy"), np.array([0.0, -1, 3]), np.array([0.5, INF, 4])
    u = random.uniform(KEY, 3, "float64")

    def total(bounds):
        return be.xp.sum(random.truncated_normal(KEY, *bounds, dtype="float64"))

    density = stats.norm.pdf(stats.truncnorm.ppf(u, lower, upper))
    expected = np.array([(1 - u) * stats.norm.pdf(lower), u * stats.norm.pdf(upper)]) / density
    assert_allclose(be.value_and_grad(total)([lower, upper])[1], expected, rtol=1e-9)


DRAWS = {
    "randint": lambda key, x: random.randint(key, x.shape, 0, 1000),
    "bernoulli": lambda key, x: random.bernoulli(key, x),
    "categorical": lambda key, x: random.categorical(key, x),
    "truncated_normal": lambda key, x: random.truncated_normal(key, x, 2.0),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_share_of_the_rows_draws_its_part_of_the_whole(name):
    x = np.linspace(0, 1, 42, dtype="float32").reshape(6, 7)
    with Window([1, 4, 5], 6, [Draw((1, 7), 0)]).opened():
        share = DRAWS[name](KEY, x[[1, 4, 5]])
    assert_array_equal(share, DRAWS[name](KEY, x)[[1, 4, 5]])


def test_only_the_standard_is_needed():
    import array_api_strict

    x = np.linspace(0, 1, 6, dtype="float32").reshape(2, 3)
    for draw in DRAWS.values():
        got = draw(array_api_strict.asarray(KEY), array_api_strict.asarray(x))
        assert_allclose(np.from_dlpack(got), draw(KEY, x), rtol=1e-6)


def test_classes_may_lie_on_any_axis():
    logits = np.where(np.eye(3, 2) > 0, 0, -INF)
    assert random.categorical(KEY, logits, 0, (4, 2)).tolist() == [[0, 1]] * 4
    assert random.categorical(KEY, logits[:0], -1).shape == (0,)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("randint", (3, 2, 2), "low=2 and high=2"),
        ("randint", (3, 0, 2.0), "Expected integers"),
        ("randint", (3, 0, 2**31 + 1), "high <= 2**31"),
        ("randint", (3, LOWEST, 2**31), "less than 2**32 apart"),
        ("randint", (2, 0, np.array([1, 2**32 + 5])), "bounds that fit int32"),
        ("randint", (3, 0, np.array([1, 2])), "to the shape [3], but got [2] for high"),
        ("bernoulli", (NAN,), "from 0 to 1, but got p=nan"),
        ("bernoulli", (np.array([0.5, 1.5]),), "from 0 to 1, but got p=float64[2]"),
        ("bernoulli", ([0.5],), "p=a list"),
        ("bernoulli", (np.zeros((2, 1)), 2), "to the shape [2], but got [2, 1] for p"),
        ("categorical", (np.array([-INF, -INF]),), "a finite logit"),
        ("categorical", (np.zeros(2), 1), "logits=float64[2] and axis=1"),
        ("categorical", (np.zeros((3, 2)), -1, 2), "to the shape [2], but got [3] for logits"),
        ("truncated_normal", (1.0, 1.0), "lower < upper, but got lower=1.0 and upper=1.0"),
        ("truncated_normal", (np.zeros(2), np.ones(3)), "[2] for lower and [3] for upper"),
    ],
)
def test_bad_parameters_are_named(name, arguments, message):
    with pytest.raises(ag.DataError, match=re.escape(message)):
        getattr(random, name)(KEY, *arguments)


def test_compiled_code_marks_the_elements_with_bad_parameters(be):
    def draw(key, x, high):
        return random.randint(key, 2, 0, high), random.categorical(key, x)

    run, key = be.compile(draw), random.key(7, be)
    good, bad = [[[0, -INF], [-INF, 0]], [1, 1]], [[[0, -INF], [NAN, 0]], [1, 0]]
    for arguments, expected in [(good, [[0, 0], [0, 1]]), (bad, [[0, LOWEST]] * 2)]:
        got = run(key, *map(be.asarray, arguments))
        assert [be.to_numpy(x).tolist() for x in got] == expected
    with pytest.raises(ag.DataError, match="low < high"):
        draw(key, *map(be.asarray, bad))
