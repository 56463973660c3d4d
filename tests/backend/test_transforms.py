import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import agnostic as ag
from agnostic.backend._arrays import dtype_name
from support import BACKENDS


def values(tree):
    return ag.tree.map(
        lambda x: x.tolist() if hasattr(x, "tolist") else x, ag.convert(tree, "numpy")
    )


def cubes(x):
    return ag.array_namespace(x).sum(x**3)


def test_gradients_have_the_parameters_layout_and_zeros_for_unused_ones(be):
    params = {"w": [be.asarray([1.0, 2.0])], "unused": be.asarray([[5.0]], "float16"), "no": None}

    def loss(params, x, *, scale):
        return scale * cubes(params["w"][0] * x)

    value, grads = be.value_and_grad(loss)(params, be.asarray([1.0, -1.0]), scale=2)
    assert values((value, grads)) == (-14, {"w": [[6, -24]], "unused": [[0]], "no": None})
    assert dtype_name(grads["unused"].dtype) == "float16"
    assert not be.is_wrapped(value)


def test_a_constant_loss_and_no_parameters_are_fine(be):
    constant = be.value_and_grad(lambda params, x: cubes(x))
    assert values(constant(be.asarray([1.0]), be.asarray(2.0))) == (8, [0])
    assert values(constant({}, be.asarray(2.0))) == (8, {})


def test_two_paths_to_one_array_are_two_parameters(be):
    x = be.asarray(2.0)
    gradient = be.value_and_grad(lambda p, y: p[0] + 10 * p[1] + 100 * y)
    for fn in (gradient, be.compile(gradient)):
        assert values(fn([x, x], x)[1]) == [1, 10]


def test_aux_is_a_tree_of_plain_results(be):
    fn = be.value_and_grad(
        lambda x: (cubes(x), {"twice": 2 * x, "big": x > 1, "n": 3}), has_aux=True
    )
    for run in (fn, be.compile(fn)):
        assert values(run(be.asarray([2.0]))) == ((8, {"twice": [4], "big": [True], "n": 3}), [12])


def test_stop_gradient_holds_through_compile_and_second_derivatives(be):
    def loss(x):
        return be.xp.sum(x * x * be.stop_gradient(x))

    x = be.asarray([3.0])
    for fn in (loss, *[be.compile(loss)] * 2):
        assert values(be.value_and_grad(fn)(x)) == (27, [18])
        assert values(be.hvp(fn, x, be.asarray([1.0]))) == [6]


def test_hvp_matches_the_hessian(be, float64):
    a, x, v = (np.random.default_rng(0).normal(size=shape) for shape in ((4, 3), 3, 3))
    expected = a.T @ (np.exp(a @ x) * (a @ v))

    def product(x, v, a):
        return be.hvp(lambda p, a: be.xp.sum(be.xp.exp(a @ p["x"])), {"x": x}, {"x": v}, a)["x"]

    for fn in (product, *[be.compile(product)] * 2):
        assert_allclose(be.to_numpy(fn(*ag.convert((x, v, a), be))), expected, rtol=1e-12)


def test_hvp_of_a_linear_loss_is_zero(be):
    x = be.asarray([1.0, 2.0])
    assert values(be.hvp(be.xp.sum, x, x)) == [0, 0]
    with pytest.raises(ag.BackendError, match=r"at 'w' it is float32\[1\] .* is float32\[2\]"):
        be.hvp(cubes, {"w": x}, {"w": x[:1]})


def test_an_inner_gradient_may_depend_on_the_outer_parameter_by_closure(be):
    def outer(x):
        return x * be.value_and_grad(lambda y: x * y * y)(be.asarray(3.0))[1]

    assert values(be.value_and_grad(outer)(be.asarray(2.0))) == (24, 24)


def test_eager_gradients_may_branch_on_values(be):
    fn = be.value_and_grad(lambda x: x * x if x > 0 else -x)
    assert [values(fn(be.asarray(x))[1]) for x in (3.0, -3.0)] == [6, -1]


def test_asarray_lets_gradients_through(be):
    fn = be.value_and_grad(lambda x: cubes(be.xp.asarray(be.asarray(x))))
    assert values(fn(be.asarray([2.0]))) == (8, [12])


@pytest.mark.parametrize(
    ("fn", "data", "has_aux", "message"),
    [
        (lambda x: x, [1.0, 2.0], False, r"it is float32\[2\]. Reduce it"),
        (lambda x: (x, x), 1.0, False, "a tuple. Pass has_aux=True"),
        (lambda x: 1.0, 1.0, False, "a float"),
        (lambda x: x, 1.0, True, r"must return \(loss, aux\)"),
        (cubes, [1], False, r"real floating-point arrays, but the root is int32\[1\]"),
        (cubes, [1j], False, r"complex64\[1\]"),
    ],
)
def test_what_has_no_gradient_is_refused(be, fn, data, has_aux, message):
    with pytest.raises(ag.BackendError, match=message):
        be.value_and_grad(fn, has_aux=has_aux)(be.asarray(data))


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.pairwise(BACKENDS)))
def test_another_frameworks_array_is_named(ours, theirs):
    be, tree = ag.get_backend(ours), {"w": ag.get_backend(theirs).asarray(1.0)}
    for transform in (be.value_and_grad, be.compile):
        with pytest.raises(ag.BackendError, match=f"w' is a {theirs} array. Use ag.convert"):
            transform(cubes)(tree)
