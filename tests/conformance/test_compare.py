import numpy as np
import pytest

from agnostic_conformance import _compare
from agnostic_conformance._case import Broken
from agnostic_conformance._compare import first_difference

NAN, INF = float("nan"), float("inf")


def told(expected, found, tolerance=1e-5, dtype=None):
    difference = first_difference([{"x": expected}], [{"x": found}], tolerance, dtype)
    return difference and str(difference).removeprefix("step 1, 'x'")


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ([1.0, 2.0], np.float32([1.000009, 2.0])),
        ([1.0, 0.0], [1.0, 4e-6]),
        ([NAN, INF, -INF], [NAN, INF, -INF]),
        ([1e308, 1e308], [1e308, 1e308]),
        ([1, 2], np.int8([1, 2])),
        ("predict", "predict"),
        (None, None),
        (np.zeros(0), np.zeros(0)),
        ([1j], [1.000001j]),
    ],
)
def test_the_same(expected, found):
    assert told(expected, found) is None


@pytest.mark.parametrize(
    ("expected", "found", "message"),
    [
        ([1.0, 2.0], [1.0, 2.0001], " at [1]: expected 2.0 ± 2e-05, found 2.0001"),
        ([0.0], [1e-30], " at [0]: expected 0.0, found 1e-30"),
        (1.0, NAN, ": expected 1.0 ± 1e-05, found nan"),
        (NAN, 1.0, ": expected nan, found 1.0"),
        ([INF, 1.0], [1e308, 1.0], " at [0]: expected inf, found 1e+308"),
        ([INF, 1.0], [INF, 2.0], " at [1]: expected 1.0 ± 1e-05, found 2.0"),
        ([1e308] * 2, [1e308, 1.0], " at [1]: expected 1e+308 ± 1e+303, found 1.0"),
        ([1e30, 1.0], [1e30, 2.0], " at [1]: expected 1.0 ± 1e-05, found 2.0"),
        (INF, -INF, ": expected inf, found -inf"),
        (2**31 - 1, 2**31 - 2, ": expected 2147483647, found 2147483646"),
        ([1.0, 1.0], 1.0, ": expected shape [2], found shape []"),
        (1, 1.0, ": expected integers, found floats"),
        (True, 1, ": expected booleans, found integers"),
        ("full", "predict", ": expected 'full', found 'predict'"),
    ],
)
def test_not_the_same(expected, found, message):
    assert told(expected, found) == message


def test_a_tolerance_of_zero_allows_nothing():
    assert told(1.0, np.nextafter(1.0, 2), tolerance=0)


def test_arrays_of_floats_must_keep_the_dtype():
    assert told(1.0, np.float16(1), dtype="float32") == ": expected float32, found float16"
    assert told(1.0, 1.0, dtype="float32") is None


def test_the_first_step_comes_before_the_first_path():
    expected = [{"a": 1, "b": 1}] * 3
    difference = first_difference(expected, [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 3}], 0)
    assert (difference.step, difference.path) == (2, "b")


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ([], "step 1, the root: expected 1 steps, found 0 steps"),
        ([{"a": 1}] * 2, "step 2, the root: expected 1 steps, found 2 steps"),
        ([{}], "step 1, 'a': expected a value, found none"),
        ([{"a": 1, "b": 1}], "step 1, 'b': expected no value, found one"),
    ],
)
def test_nothing_may_be_missing_or_added(found, message):
    assert str(first_difference([{"a": 1}], found, 0)) == message


def test_tolerances_are_capped():
    with pytest.raises(Broken, match="from 0 to"):
        _compare.Trace([], 1e-3, "")
    assert _compare.Trace([], 1e-4, "").tolerance_for("float64") == 1e-9
    assert _compare.Trace([], 0, "").tolerance_for("float64") == 0
