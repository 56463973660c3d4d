"""The array class: operators, promotion, attributes, and life among TensorFlow's own objects."""

import operator

import array_api_compat
import keras
import numpy as np
import pytest
import tensorflow as tf

import agnostic as ag

be = ag.get_backend("tensorflow")
xp = be.xp

ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]


def same(got, expected, dtype=None):
    assert be.is_wrapped(got)
    np.testing.assert_array_equal(be.to_numpy(got), np.asarray(expected, dtype), strict=True)


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE)
def test_operators_on_either_side_of_each_kind_of_operand(name):
    op, dtype = getattr(operator, name), "int32" if name in BITWISE else "float32"
    x, y = np.array([1, 2, 4], dtype), np.array([4, 2, 1], dtype)
    for other, values in [(xp.asarray(y), y), (y, y), (2, 2), (np.int64(2), 2)]:
        same(op(xp.asarray(x), other), op(x, values))
        same(op(other, xp.asarray(x)), op(values, x))
    for native in (tf.constant(y), tf.Variable(y)):
        same(op(xp.asarray(x), native), op(x, y))
        same(be.wrap(op(native, xp.asarray(x))), op(y, x))


@pytest.mark.parametrize("name", [n for n in ARITHMETIC if n not in ("eq", "ne")])
def test_a_tensor_on_the_left_is_promoted_too(name):
    op, whole, real = getattr(operator, name), np.array([1, 4], "int32"), np.array([2, 0.5], "f")
    same(op(tf.constant(whole), xp.asarray(real)), op(whole.astype("f"), real))
    same(op(tf.Variable(real), xp.asarray(whole)), op(real, whole.astype("f")))


def test_unary_operators_and_matmul():
    values = np.array([[1, -2], [3, 4]], "int32")
    x = xp.asarray(values)
    for op in (operator.neg, operator.pos, operator.invert, abs):
        same(op(x), op(values))
    same(x @ x.T, values @ values.T)
    same(values @ x, values @ values)


def test_in_place_operators_rebind():
    x = before = xp.ones(2)
    x += 1
    x *= x
    same(x, [4, 4], "float32")
    same(before, [1, 1], "float32")


def test_mixed_kinds():
    x, n = xp.asarray([0.5, 2.0]), xp.asarray([1, 3])
    same(x * (x > 1), [0, 2], "float32")
    same(n * 0.5, [0.5, 1.5], "float32")
    same(x * n, [0.5, 6], "float32")
    same(n / 2, [0.5, 1.5], "float32")
    same(n / 2**40, [2.0**-40, 3 * 2.0**-40], "float32")
    same(1 - (n > 1), [1, 0], "int32")
    same((n > 1) + (n > 0), [True, True])
    same(x * 1j, [0.5j, 2j], "complex64")
    same(xp.sqrt(n * n), [1, 3], "float32")
    same(xp.sum(n > 0), 2, "int32")
    same(xp.where(n > 1, 1, 0.5), [0.5, 1], "float32")
    same(xp.clip(n, -(2**40), 2), [1, 2], "int32")
    same(xp.concat([x, n]), [0.5, 2, 1, 3], "float32")


@pytest.mark.parametrize("compiled", [False, True])
def test_python_numbers_keep_their_precision_and_sign(compiled):
    def compute(x):
        return x * 0.1, 1 / (x * 0.0), 1 / (x * -0.0), x + 1e300, xp.full_like(x, 1 / 3)

    results = (be.compile(compute) if compiled else compute)(xp.ones((), dtype=xp.float64))
    assert [float(x) for x in results] == [0.1, np.inf, -np.inf, 1e300, 1 / 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_int32_wraps_and_sorts_at_its_limits(compiled):
    limits = [-(2**31), -(2**31) + 1, -1, 0, 1, 2**24, 2**24 + 1, 2**31 - 2, 2**31 - 1]
    values = np.random.default_rng(0).choice(limits, 3000).astype("int32")

    def compute(x):
        orders = xp.argsort(x), xp.argsort(x, descending=True)
        return x + (2**31 - 1), x * x, -x, x << 13, x >> 19, x + 1 > x, *orders

    got = (be.compile(compute) if compiled else compute)(xp.asarray(values))
    x, wide = values, values.astype("int64")
    orders = (np.argsort(keys, stable=True).astype("int32") for keys in (wide, -wide))
    expected = x + (2**31 - 1), x * x, -x, x << 13, x >> 19, x + 1 > x, *orders
    for ours, theirs in zip(got, expected, strict=True):
        same(ours, theirs)


def test_a_number_that_does_not_fit_is_refused():
    with pytest.raises(ag.DataError, match="4294967295 does not fit int32"):
        xp.asarray([1]) & 0xFFFFFFFF


def test_other_objects_are_left_to_python():
    assert operator.eq(xp.ones(2), None) is False
    with pytest.raises(TypeError):
        xp.ones(2) + "1"


def test_attributes():
    x = xp.reshape(xp.arange(24), (2, 3, 4))
    assert (x.shape, x.ndim, x.size, x.dtype, len(x)) == ((2, 3, 4), 3, 24, xp.int32, 2)
    assert x.mT.shape == (2, 4, 3)
    assert [row.shape for row in x] == [(3, 4)] * 2
    assert x.to_device("cpu").device == "cpu"
    assert array_api_compat.array_namespace(x) is x.__array_namespace__() is xp
    with pytest.raises(ag.BackendError, match="no device 'tpu:9'"):
        x.to_device("tpu:9")
    with pytest.raises(ag.DataError, match="api_version"):
        x.__array_namespace__(api_version="2020.1")


def test_values_read_as_python_numbers():
    x = xp.asarray(2.5)
    assert (float(x), int(x), bool(x), complex(x), f"{x:.2f}") == (2.5, 2, True, 2.5, "2.50")
    assert "abc"[xp.asarray(1)] == "b"
    assert repr(xp.asarray([1, 2])) == "Array([1, 2], dtype=int32)"
    with pytest.raises(TypeError):
        operator.index(x)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(xp.ones(2))


def test_dlpack_both_ways():
    values = np.arange(7, dtype="float32")[1:]  # not aligned as TensorFlow would have it
    same(xp.from_dlpack(values) + 0, values)
    np.testing.assert_array_equal(np.from_dlpack(xp.asarray(values)), values, strict=True)


def test_asarray_defaults_and_copies():
    x = xp.ones(2)
    assert xp.asarray(x) is xp.asarray(x, copy=False) is x
    assert xp.asarray(x, copy=True) is not x
    dtypes = [xp.asarray(v).dtype for v in (True, 1, 2**31, 1.0, 1j, np.ones(1))]
    assert dtypes == [xp.bool, xp.int32, xp.int64, xp.float32, xp.complex64, xp.float64]
    same(xp.asarray([[x[0], 2], [3, x[1]]]), [[1, 2], [3, 1]], "float32")
    same(xp.arange(xp.asarray(3)), [0, 1, 2], "int32")
    for data in ([1.0], x):
        with pytest.raises(ag.DataError, match="without a copy"):
            xp.asarray(data, dtype=xp.float64, copy=False)


def test_functions_take_tensors_and_variables():
    for x in (tf.constant([1.0, 4.0]), tf.Variable([1.0, 4.0]), keras.Variable([1.0, 4.0])):
        same(xp.sqrt(x), [1, 2], "float32")
        same(xp.asarray(x, copy=False) + x, [2, 8], "float32")
        same(xp.sum(x), 5, "float32")
        assert xp.finfo(x).bits == 32


def test_tensorflow_takes_arrays():
    x = xp.asarray([[1.0, -2.0]])
    assert tf.nn.relu(x).numpy().tolist() == [[1, 0]]
    assert tf.concat([x, x], 0).shape == (2, 2)
    same(tf.function(lambda x: x.T)(x), [[1], [-2]], "float32")

    @tf.function
    def doubled(x, times):
        for _ in tf.range(times):
            x = x * 2
        return x

    same(doubled(x, tf.constant(3)), [[8, -16]], "float32")


def test_keras_layers_take_arrays_and_pass_gradients():
    model = keras.Sequential([keras.Input((2, 1)), keras.layers.Flatten(), keras.layers.Dense(1)])
    kernel = model.layers[-1].kernel.numpy()
    _, grad = be.value_and_grad(lambda x: xp.sum(model(x)))(tf.ones((1, 2, 1)))
    np.testing.assert_allclose(grad[0], kernel)
    assert keras.layers.Dense(3)(xp.ones((1, 2))).shape == (1, 3)


def test_a_users_own_tape():
    weights, x = tf.Variable([1.0, 2.0]), xp.asarray([3.0, 4.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = xp.sum(x * weights)
    by_weights, by_x = tape.gradient(loss, [weights, x])
    assert by_weights.numpy().tolist() == [3, 4]
    same(by_x, [1, 2], "float32")


def test_unknown_sizes():
    @tf.function(input_signature=[tf.TensorSpec([None, 2, 3])])
    def traced(tensor):
        x = xp.asarray(tensor)
        assert (x.shape, x.size, x.ndim) == ((None, 2, 3), None, 3)
        with pytest.raises(ag.BackendError, match="zeros_like"):
            xp.zeros(x.shape)
        return (
            xp.reshape(x, (x.shape[0], 6))
            + xp.ones((tf.shape(x)[0], 1))
            + xp.ones(tf.shape(x)[:1])[:, None]
        )

    same(traced(tf.zeros((4, 2, 3))), np.full((4, 6), 2), "float32")


def test_an_unknown_rank_is_refused():
    with pytest.raises(ag.BackendError, match="known number of axes"):
        tf.function(xp.sum, autograph=False).get_concrete_function(tf.TensorSpec(None))


def test_a_consumer_of_old_dlpack_gets_a_copy():
    x = xp.ones(3)
    assert tf.experimental.dlpack.from_dlpack(x.__dlpack__()).numpy().tolist() == [1, 1, 1]
    with pytest.raises(BufferError):
        x.__dlpack__(copy=False)


def test_an_empty_mask_selects_nothing():
    assert xp.ones((2, 3))[xp.zeros(0, dtype=xp.bool)].shape == (0, 3)
    assert xp.ones((2, 3))[xp.zeros((2, 0), dtype=xp.bool)].shape == (0,)
    with pytest.raises(IndexError, match="a mask of shape"):
        xp.ones((2, 3))[xp.zeros((1, 0), dtype=xp.bool)]


@pytest.mark.parametrize("k", [2**63, -(2**40)])
def test_a_diagonal_may_lie_far_outside(k):
    x = xp.ones((2, 2))
    sums = [float(xp.sum(y)) for y in (xp.eye(2, k=k), xp.tril(x, k=k), xp.triu(x, k=k))]
    assert sums == [0, 4 * (k > 0), 4 * (k < 0)]
