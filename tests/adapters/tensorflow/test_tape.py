"""What the tape reaches, and what happens to a value that leaves it."""

import math

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import agnostic as ag

be = ag.get_backend("tensorflow")
xp = be.xp
X = np.array([0.5, 2.0], "float32")

LEAVING = {
    "asarray": np.asarray,
    "ufunc": np.exp,
    "function": np.cumsum,
    "scipy": scipy.special.erf,
    "dlpack": np.from_dlpack,
    "numpy": lambda x: x.numpy(),
    "list": lambda x: np.array([x[0], x[1]]),
    "backend list": lambda x: be.asarray([x[0], x[1]]),
    "constant": tf.constant,
}


def gradient(fn):
    return be.to_numpy(be.value_and_grad(fn)(be.asarray(X))[1])


@pytest.mark.parametrize("name", LEAVING)
def test_leaving_the_tape_is_an_error(name):
    with pytest.raises(ag.BackendError, match="drops the gradient"):
        gradient(lambda x: xp.sum(xp.asarray(LEAVING[name](2 * x))))
    LEAVING[name](xp.asarray(X))


@pytest.mark.parametrize("name", LEAVING)
def test_a_constant_can_be_read(name):
    leave, data = LEAVING[name], xp.asarray(X)

    def loss(x):
        rank = xp.astype(xp.argsort(x), x.dtype)
        return sum(xp.sum(x * xp.asarray(leave(y))) for y in (be.stop_gradient(x), data + 0, rank))

    want = 2 * np.asarray(leave(data)) + np.asarray(leave(xp.asarray([0.0, 1.0])))
    np.testing.assert_allclose(gradient(loss), want, rtol=1e-6)


def test_a_product_with_a_plain_tensor_is_guarded_too():
    data = tf.constant([[1.0, 2.0], [3.0, 4.0]])
    assert gradient(lambda w: xp.sum(data @ w[:, None])).tolist() == [4, 6]
    with pytest.raises(ag.BackendError, match="drops the gradient"):
        gradient(lambda w: xp.sum(xp.asarray(scipy.special.erf(data @ w[:, None]))))
    assert isinstance(tf.matmul(data, b=xp.asarray(data), transpose_a=True), tf.Tensor)


def test_the_outer_tape_of_a_second_derivative_counts_too():
    def slope(x):
        grad = be.value_and_grad(lambda x: xp.sum(x**3))(x)[1]
        return xp.sum(xp.asarray(np.asarray(grad)))

    with pytest.raises(ag.BackendError, match="drops the gradient"):
        gradient(slope)


@pytest.mark.parametrize("read", [float, complex, math.fabs])
def test_a_python_number_comes_with_a_warning_as_on_pytorch(read):
    with pytest.warns(UserWarning, match="drops the gradient") as caught:
        assert gradient(lambda x: xp.sum(x * read(x[0]).real)).tolist() == [0.5, 0.5]
    assert caught[0].filename == __file__


def test_reading_on_purpose_is_silent():
    seen = []

    def loss(x):
        seen.extend([bool(x[0] > 0), int(x[1]), f"{x[0]:.1f}", be.to_numpy(x)[0], repr(x)[:5]])
        return xp.sum(x * float(be.stop_gradient(x[1])))

    assert gradient(loss).tolist() == [2, 2]
    assert seen == [True, 2, "0.5", 0.5, "Array"]


def test_a_tape_of_the_user_s_keeps_tensorflow_s_rules():
    x = xp.asarray(X)
    with tf.GradientTape() as tape:
        tape.watch(x.tensor)
        assert (2 * x).numpy().tolist() == [1, 4]


@pytest.mark.parametrize("run", [lambda fn: fn, be.compile], ids=["eager", "compiled"])
def test_an_unused_parameter_is_told_from_one_with_a_zero_gradient(run):
    found = {}

    def loss(p):
        return xp.sum(p["used"] + 0 * p["zero"] + be.stop_gradient(p["stopped"]))

    def step(params):
        grads = be.value_and_grad(loss)(params)[1]
        found.update({name: be._unreached(grad) for name, grad in grads.items()})
        return grads

    run(step)(dict.fromkeys(["used", "zero", "stopped", "unused"], xp.asarray(X)))
    assert found == {"used": False, "zero": False, "stopped": True, "unused": True}
