"""`x[key] = value` on the recorder gives what NumPy gives, or an error."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag

be = ag.get_backend("numpy")
X = np.arange(1.0, 10).reshape(3, 3)
MODES = {
    "gradient": be.value_and_grad,
    "compiled gradient": lambda fn: be.compile(be.value_and_grad(fn)),
    "gradient of compiled": lambda fn: be.value_and_grad(be.compile(fn)),
    "checkpoint": lambda fn: be.compile(be.value_and_grad(be.checkpoint(fn))),
}
NEW = [
    lambda xp, a, b: a + 2 * b,
    lambda xp, a, b: a,
    lambda xp, a, b: a.T,
    lambda xp, a, b: a[::-1],
    lambda xp, a, b: a[[2, 0, 0]],
    lambda xp, a, b: xp.reshape(xp.flip(a), (3, 3)),
    lambda xp, a, b: xp.asarray(a),
    lambda xp, a, b: xp.asarray(a, copy=True),
    lambda xp, a, b: xp.astype(a, a.dtype),
    lambda xp, a, b: xp.astype(a, a.dtype, copy=False),
    lambda xp, a, b: copy.copy(a),
    lambda xp, a, b: xp.ones_like(a),
    lambda xp, a, b: xp.ones((3, 3)),
]
KEYS = [(0, 1), 2, (..., slice(1, None)), ([0, 0, 1], [2, 2, 0]), np.tri(3, dtype=bool)]


def drawn_program(seed):
    """A linear function of `x` that makes views and copies, and assigns to them."""

    def loss(x):
        xp, rng = x.__array_namespace__(), np.random.default_rng(seed)
        arrays, total = [x * 1, x.T * 3], xp.sum(x)
        for _ in range(7):
            a, b = arrays[-1 - rng.integers(2)], arrays[rng.integers(len(arrays))]
            if rng.random() < 0.6:
                arrays.append(NEW[rng.integers(len(NEW))](xp, a, b))
            else:
                key = KEYS[rng.integers(len(KEYS))]
                a[key] = b[key] * 2 if rng.random() < 0.8 else -1.0
            total = total + xp.sum(a * X**2)
        return total + xp.sum(arrays[-1] * X) + xp.sum(arrays[-2] / X)

    return loss


@pytest.mark.parametrize("mode", MODES)
def test_drawn_programs_match_numpy_or_are_refused(mode):
    answered = 0
    for seed in range(60):
        loss = drawn_program(seed)
        try:
            run = MODES[mode](loss)
            run(-X)
            value, gradient = run(X)
        except ag.BackendError:
            continue
        steps = [loss(X + step.reshape(3, 3)) - loss(X) for step in np.eye(9)]
        assert_allclose([value, *gradient.flat], [loss(X), *steps], atol=1e-8, err_msg=str(seed))
        answered += 1
    assert answered > 35


@pytest.mark.parametrize("mode", MODES)
def test_a_buffer_is_a_plain_array_until_it_is_filled(mode):
    def loss(x):
        xp = x.__array_namespace__()
        out = xp.zeros(4)
        out[:2] += 1
        out *= 2
        assert (float(out[0]), out.sum(), np.cumsum(out)[-1], np.asarray(out)[1]) == (2, 4, 4, 2)
        for at in range(1, 4):
            out[at] = out[at - 1] * x[at - 1]
        return out[3]

    value, gradient = MODES[mode](loss)(X[0])
    assert (value, *gradient) == (12, 12, 6, 4)


def test_no_buffer_leaves_the_call():
    def fn(x):
        xp = x.__array_namespace__()
        return xp.sum(x), [xp.ones(2), x > 1]

    for results in (be.compile(fn)(X)[1], be.value_and_grad(fn, has_aux=True)(X)[0][1]):
        assert [type(x) for x in results] == [np.ndarray] * 2


def test_gradients_that_are_one_array_inside_compile_stay_apart():
    def fn(x):
        a, b = be.value_and_grad(lambda p: be.xp.sum((p[0] + p[1]) ** 2))([x, x])[1]
        a[0] = 0
        return b

    assert_array_equal(be.compile(fn)(X), 4 * X)


def stale_view(x):
    x = x * 1
    row = x[0]
    x[0, 0] = 0
    return row


def stale_base(x):
    x = x * 1
    x[0][0] = 0
    return x


def view_of_an_argument(x):
    x.T[0] = 0


def viewed_buffer(x):
    out = x.__array_namespace__().zeros(3)
    view = out[:2]
    out[0] = x[0, 0]
    return view


def from_outside(x):
    x = x * 1
    be.checkpoint(lambda y: x.__setitem__(0, y) or y)(x[1] * 2)


@pytest.mark.parametrize("run", [be.compile, be.value_and_grad])
@pytest.mark.parametrize(
    "fn", [stale_view, stale_base, view_of_an_argument, viewed_buffer, from_outside]
)
def test_what_would_differ_from_numpy_is_refused(fn, run):
    with pytest.raises(ag.BackendError, match="Assign to a copy"):
        run(fn)(X)
