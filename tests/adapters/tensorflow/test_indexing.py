"""Reading and writing by index, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

import agnostic as ag

be = ag.get_backend("tensorflow")
xp = be.xp

X = np.arange(60, dtype="float32").reshape(3, 4, 5)
I, J = np.array([2, -1, 0]), np.array([[1], [-3]], "int8")  # noqa: E741
s = np.s_
STATIC = [
    (),
    ...,
    -1,
    s[::-1, None, 1, 4:0:-2],
    s[..., None, -2:],
    s[5:, -(10**12) : 10**12],
    s[np.int64(1), np.int32(1) :],
    I,
    [0, 2],
    np.array(1),
    s[:, J],
    s[I, J],
    s[I, J, I],
    s[:, I, J],
    s[I, :, J],
    s[1, :, I],
    s[:, 1, I],
    s[None, ::-1, I, None, J],
    s[:, I, ..., J],
    s[..., np.array([1, 1], "uint8")],
    s[:, []],
]
MASKS = [
    X > 30,
    X[:, 0, 0] > 10,
    s[:, X[0] % 3 == 0],
    s[I[:2], X[0, :, 0] > 7],
    True,
    np.array(False),
]


def wrapped(key):
    if isinstance(key, tuple):
        return tuple(map(wrapped, key))
    return xp.asarray(key) if isinstance(key, np.ndarray) else key


@given(key=basic_indices(X.shape, allow_newaxis=True, max_dims=6))
def test_basic_indices(key):
    np.testing.assert_array_equal(xp.asarray(X)[key].numpy(), X[key], strict=True)


@pytest.mark.parametrize("mode", ["eager", "unknown batch size", "xla"])
def test_reading(mode):
    keys = STATIC if mode == "xla" else STATIC + MASKS

    def read(x):
        return [xp.asarray(x)[wrapped(key)] for key in keys]

    graph = tf.function(read, [tf.TensorSpec([None, 4, 5])], autograph=False)
    results = {"eager": read, "xla": be.compile(read)}.get(mode, graph)(tf.constant(X))
    for key, got in zip(keys, results, strict=True):
        np.testing.assert_array_equal(got.numpy(), X[key], str(key), strict=True)


def test_gradients_count_how_often_an_element_is_read():
    for key in STATIC + MASKS:
        _, grad = be.value_and_grad(lambda x, key=key: xp.sum(x[wrapped(key)]))(tf.constant(X))
        expected = np.zeros_like(X)
        np.add.at(expected, key, 1)
        assert isinstance(grad, tf.Tensor)
        np.testing.assert_array_equal(grad, expected, str(key))


def test_traced_integers_as_index_and_bound():
    assert be.compile(lambda x, i: x[i, 0, 0])(tf.constant(X), tf.constant(-1)) == 40
    tail = tf.function(lambda x, i: xp.asarray(x)[xp.asarray(i) :, 0, 0])
    assert tail(tf.constant(X), tf.constant(1)).numpy().tolist() == [20, 40]


def test_writing_changes_only_that_array():
    original = tf.constant(X)
    for key in STATIC + MASKS:
        for value in (-1, -X[key]):
            x, expected = xp.asarray(original), X.copy()
            x[wrapped(key)] = wrapped(value)
            expected[key] = value
            np.testing.assert_array_equal(x.numpy(), expected, str(key), strict=True)
    np.testing.assert_array_equal(original, X)


@pytest.mark.parametrize(
    "key", [3, -4, s[0, 0, 0, 0], s[..., ...], s[I, 4], np.ones(2), np.ones(2, bool), 0.5]
)
def test_bad_indices(key):
    with pytest.raises(IndexError):
        xp.asarray(X)[wrapped(key)]
