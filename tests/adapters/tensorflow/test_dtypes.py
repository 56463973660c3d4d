"""Promotion and the functions about dtypes and shapes, against array-api-strict."""

import itertools

import array_api_strict as strict
import numpy as np
import pytest

import agnostic as ag

xp = ag.get_backend("tensorflow").xp

NAMES = list(strict.__array_namespace_info__().dtypes())
KINDS = "bool,signed integer,unsigned integer,integral,real floating,complex floating,numeric"


def test_promotion_and_casting_follow_the_standard():
    defined = 0
    for pair in itertools.product(NAMES, repeat=2):
        ours, theirs = ([getattr(space, name) for name in pair] for space in (xp, strict))
        assert xp.can_cast(*ours) == strict.can_cast(*theirs), pair
        try:
            expected = strict.result_type(*theirs)
        except TypeError:
            continue
        defined += 1
        assert getattr(strict, xp.result_type(*ours).name) == expected, pair
        assert (xp.ones(1, dtype=ours[0]) * xp.ones(1, dtype=ours[1])).dtype == xp.result_type(
            *ours
        )
    assert defined == 73


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (xp.int64, xp.float16, xp.float16),
        (xp.bool, xp.uint8, xp.uint8),
        (xp.float16, xp.bfloat16, xp.float32),
        (xp.bfloat16, xp.complex64, xp.complex64),
        (xp.int8, 1, xp.int8),
        (xp.int64, 1.0, xp.float32),
        (xp.bfloat16, 1.0, xp.bfloat16),
        (xp.float64, 1j, xp.complex128),
    ],
)
def test_promotion_beyond_the_standard(first, second, result):
    assert xp.result_type(first, second) == xp.result_type(second, first) == result


def test_limits():
    for name in set(NAMES) - {"bool"}:
        whole = "int" in name
        fields = ["bits", "min", "max"] + ([] if whole else ["eps", "smallest_normal"])
        ours, theirs = ((s.iinfo if whole else s.finfo)(getattr(s, name)) for s in (xp, strict))
        assert [getattr(ours, f) for f in fields] == [getattr(theirs, f) for f in fields]
        assert getattr(strict, ours.dtype.name) == theirs.dtype
    assert xp.finfo(xp.bfloat16).eps == 2**-7


def test_kinds_and_namespace_info():
    ours, theirs = xp.__array_namespace_info__(), strict.__array_namespace_info__()
    for kind in [*KINDS.split(","), ("bool", "integral"), None]:
        assert set(ours.dtypes(kind=kind)) == set(theirs.dtypes(kind=kind))
        for name in NAMES if kind else ():
            assert xp.isdtype(getattr(xp, name), kind) == strict.isdtype(
                getattr(strict, name), kind
            )
    assert xp.isdtype(xp.bfloat16, "real floating")
    assert not xp.isdtype(xp.int8, (xp.int16, "bool"))
    assert set(ours.capabilities()) == set(theirs.capabilities())
    assert ours.default_device() == ours.devices()[0] == xp.ones(1).device
    made = [xp.ones(1), xp.asarray(1j), xp.arange(2), xp.argmax(xp.ones(1))]
    assert ours.default_dtypes() == {
        kind: x.dtype for kind, x in zip(theirs.default_dtypes(), made, strict=True)
    }


def test_broadcast_shapes():
    assert xp.broadcast_shapes((4, 1), (3,), ()) == strict.broadcast_shapes((4, 1), (3,), ())
    assert xp.broadcast_shapes((None, None, 1), (3, 1)) == (None, 3, 1)


def test_sets_of_dtypes_that_the_reference_refuses_or_leaves_unordered():
    for values in (np.array([2, np.nan, -0.0, 2, 0]), np.array([1 + 1j, 1j, 1 - 1j, 1j])):
        for invert in (False, True):
            ours, theirs = (s.isin(values, values[:3], invert=invert) for s in (xp, np))
            np.testing.assert_array_equal(ours, theirs)
        ours, theirs = xp.unique_counts(values), np.unique_counts(values)
        np.testing.assert_array_equal(ours.values, theirs.values)
        np.testing.assert_array_equal(ours.counts, theirs.counts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xp.result_type(xp.uint64, xp.int8), "No integer dtype"),
        (lambda: xp.result_type(1.0), "at least one"),
        (lambda: xp.zeros(2, dtype="text"), "Expected one of the dtypes"),
        (lambda: xp.isdtype(xp.int8, "whole"), "one of the kinds"),
        (lambda: xp.sum(xp.ones(2), axis=(0, -1)), "at most once"),
        (lambda: xp.squeeze(xp.ones(2), axis=0), "size 1"),
        (lambda: xp.cumulative_sum(xp.ones((2, 2))), "needs an axis"),
        (lambda: xp.sort(xp.asarray([1j])), "no order"),
        (lambda: xp.vecdot(xp.ones(2), xp.ones(1)), "must match"),
        (lambda: xp.ones(()) @ xp.ones(2), "scalar"),
        (lambda: xp.arange(0, 2, 0), "not be zero"),
        (lambda: xp.linalg.matrix_norm(xp.eye(2), ord=3), "Expected ord"),
        (lambda: xp.linalg.cross(xp.ones(2), xp.ones(3)), "size 3"),
        (lambda: xp.linalg.matrix_power(xp.ones((2, 3)), 1), "square"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ag.DataError, match=message):
        call()
