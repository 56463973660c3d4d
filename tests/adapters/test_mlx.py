"""The MLX adapter. `make mlx-check` runs all of conformance with `mx.compile` on."""

import array_api_strict as strict
import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx import optimizers as mx_optimizers

import agnostic as ag
from agnostic_conformance._runner import select

NEEDS_COMPILE = "gradients/branching"


def test_conformance_without_compiling(mlx):
    results = [run.on(mlx) for run in select() if run.case.name != NEEDS_COMPILE]
    assert len(results) > 500
    assert {x.run.case.name: x.message for x in results if x.status != "passed"} == {
        "namespace/shaped-by-values": "the framework has no results whose shapes depend on values"
    }
    with pytest.raises(ValueError, match="boolean indices"):  # or else that skip is out of date
        mx.ones(2)[mx.array([True, False])]


@pytest.mark.compiler
def test_some_conformance_compiled():
    runs = select([NEEDS_COMPILE]) + select(["rules/Lion-usual"], dtype="float32", mode="bound")
    results = [run.on(ag.get_backend("mlx")) for run in runs]
    assert [str(x) for x in results if x.status != "passed"] == []


def test_a_model_of_mlx_trains_as_under_its_own_optimizer(mlx_model, mlx):
    model, x = mlx_model
    own = mx_optimizers.AdamW(0.01, weight_decay=0.1, bias_correction=True)
    ours = ag.optim.AdamW(lr=0.01, weight_decay=0.1).bind(model.parameters())

    def loss(params):
        model.update(params)
        return mx.mean(model(x) ** 2)

    params = model.parameters()
    for _ in range(50):
        params = own.apply_gradients(mx.grad(loss)(params), params)
        ours.step(mlx.value_and_grad(loss)(ours.params)[1])
    assert ours.execution == "fused"
    expected, found = ag.tree.to_paths(params), ag.tree.to_paths(ours.params)
    assert len(expected) == 4
    for path, p in expected.items():
        np.testing.assert_allclose(found[path], p, atol=1e-5)


@pytest.fixture
def mlx_model():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), mx.random.normal((16, 3))


@pytest.mark.parametrize("compile", [True, False])
def test_state_that_is_never_read_keeps_no_old_steps(mlx, compile):
    grads = mx.ones(2**16)
    opt = ag.optim.Average(ag.optim.SGD(lr=0.1)).bind(grads, compile=compile)
    before = mx.get_active_memory()
    for _ in range(100):
        opt.step(grads)
        mx.eval(opt.params)
    mx.synchronize()
    assert mx.get_active_memory() - before < 10 * grads.nbytes


def test_a_bound_optimizer_refuses_traced_gradients(mlx):
    opt = ag.optim.SGD(lr=1.0).bind(mx.ones(2))
    with pytest.raises(ag.OptimError, match="cannot step inside"):
        mx.vmap(lambda g: (opt.step(g), g)[1])(mx.ones((3, 2)))
    assert opt.params.tolist() == [1, 1]


X = np.array([[0.0, -0.0, 2.5, -1e-30], [np.inf, 3.0, 3.0, -7.0]])


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x: xp.argmin(x, axis=0) - 1,
        lambda xp, x: xp.argsort(x, descending=True, stable=True) - 2,
        lambda xp, x: xp.cumulative_sum(x, axis=-1, include_initial=True),
        lambda xp, x: xp.nextafter(x, xp.flip(x, axis=1)),
        lambda xp, x: xp.hypot(x, 1e200 * xp.flip(x, axis=0)),
        lambda xp, x: xp.copysign(xp.ones_like(x), x),
        lambda xp, x: xp.asarray(np.array([0.1])) + x[0, 0],
        lambda xp, x: xp.linalg.svdvals(xp.clip(x, -9.0, 9.0)),
        lambda xp, x: xp.abs(xp.linalg.svd(xp.clip(x, -9.0, 9.0), full_matrices=False)[2][:, 2]),
        lambda xp, x: xp.linalg.trace(xp.reshape(x, (2, 2, 2)), offset=1),
        lambda xp, x: xp.linalg.vector_norm(x, axis=1, ord=0),
    ],
)
def test_the_namespace_follows_the_standard_where_mlx_does_not(mlx, call):
    expected = np.asarray(call(strict, strict.asarray(X)))
    np.testing.assert_allclose(call(mlx.xp, mlx.asarray(X)), expected, rtol=1e-13)


def test_its_own_derivative_of_a_power_is_left_alone(mlx):
    def loss(x):
        return mx.sum(x**0.0)

    assert mlx.value_and_grad(loss)(mx.zeros(1))[1].tolist() == [0]
    assert np.isnan(mx.grad(loss)(mx.zeros(1))).all()


def test_running_sums_of_narrow_integers_do_not_overflow(mlx):
    for dtype in ("int8", "uint8"):
        assert mlx.xp.cumulative_sum(mlx.asarray([100] * 3, dtype)).tolist() == [100, 200, 300]


@pytest.mark.compiler
def test_a_compiled_function_draws_from_mlxs_generator_as_it_does_uncompiled():
    be = ag.get_backend("mlx")
    gradient, found = be.value_and_grad(lambda w: mx.sum(nn.Dropout(0.5)(w))), []
    for fn in (gradient, be.compile(gradient), be.compile(be.compile(gradient))):
        mx.random.seed(0)
        found.append([fn(mx.ones(32))[1].tolist() for _ in range(3)])
    assert found[0] == found[1] == found[2]
    assert found[0][0] != found[0][1]


def test_a_module_is_refused_as_a_tree_and_not_made_anew(mlx):
    class Model(nn.Module):
        def __init__(self, config=None):
            super().__init__()
            self.w = mx.random.normal((2,))

    for model in (Model(), nn.Linear(2, 2)):
        with pytest.raises(ag.DataError, match=r"trainable_parameters\(\)"):
            ag.tree.map(mx.zeros_like, model)


@pytest.mark.parametrize("read", [bool, float, "item", "to_numpy", "wait", "compile"])
def test_reading_a_value_between_inner_gradients_keeps_the_outer_one(mlx, read):
    """Two steps of MAML on `w⁴`, whose gradient MLX itself loses at the read."""
    named = {"item": lambda x: x.item(), "to_numpy": mlx.to_numpy, "wait": mlx.wait}
    read = (named | {"compile": mlx.compile(lambda x: x + 1)}).get(read, read)

    def adapted(w):
        for _ in range(2):
            loss, slope = mlx.value_and_grad(lambda w: w * w * w * w)(w)
            w = w - 0.1 * slope
            read(loss), read(w)
        return w

    slope = mlx.value_and_grad(adapted)(mlx.asarray(0.5))[1]
    assert float(slope) == pytest.approx((1 - 1.2 * 0.5**2) * (1 - 1.2 * 0.45**2))
