"""L-BFGS and Newton-CG, against PyTorch, optax, SciPy and dense linear algebra."""

import copy

import numpy as np
import pytest
import scipy.optimize

import agnostic as ag
from agnostic import optim
from agnostic.optim import LBFGS, NewtonCG
from support import BACKENDS

START = np.array([-1.2, 1.0, 0.5, -0.3, 0.8])
RULES = [LBFGS(max_iter=3, history_size=4), NewtonCG(history_size=2)]
TIGHT = {"tolerance_grad": 1e-9, "tolerance_change": 0.0}

_root = np.random.default_rng(0).normal(size=(5, 5))
MATRIX = _root @ _root.T + np.eye(5)


def named(rule):
    return type(rule).__name__


def rosenbrock(x):
    xp = ag.array_namespace(x)
    return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def quadratic(x):
    return x @ (MATRIX @ x) / 2 - np.ones(5) @ x


def bowl(params):
    """A smooth convex loss of a tree, whose minimum is at w = 1, b = -2."""
    xp = ag.array_namespace(params["w"])
    w, b = params["w"] - 1, params["b"] + 2
    return xp.sum(w**2 + w**4) + 3 * b**2 + (xp.sum(w) - b) ** 2


def start(be, dtype="float32"):
    return {"w": be.asarray([[0.0, 3.0], [2.0, -1.0]], dtype), "b": be.asarray(0.5, dtype)}


def host(tree):
    return ag.tree.to_paths(ag.convert(tree, "numpy"))


def assert_close(actual, expected, tolerance=0.0):
    actual, expected = host(actual), host(expected)
    assert actual.keys() == expected.keys()
    for path in actual:
        np.testing.assert_allclose(actual[path], expected[path], tolerance, tolerance, err_msg=path)


@pytest.mark.parametrize("begin", [START, 3 * START[::-1]], ids=["near", "far"])
@pytest.mark.parametrize(
    "settings",
    [
        {"line_search_fn": "strong_wolfe", "max_iter": 5, "max_eval": 50, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "max_iter": 6},
        {"line_search_fn": "strong_wolfe", "max_iter": 5, "max_eval": 50, "lr": 0.01},
        {"line_search_fn": "strong_wolfe", "max_iter": 5, "max_eval": 50, "lr": 30.0},
        {"lr": 0.2, "max_iter": 4},
    ],
    ids=["short history", "few evaluations", "lengthening", "shortening", "no search"],
)
def test_like_torch_follows_torch(settings, begin):
    import torch

    x = torch.tensor(begin.copy(), requires_grad=True)
    reference, opt = torch.optim.LBFGS([x], **settings), LBFGS(like="torch", **settings).bind(begin)

    def closure():
        reference.zero_grad()
        loss = rosenbrock(x)
        loss.backward()
        return loss

    for _ in range(4):
        reference.step(closure)
        opt.step(fn=rosenbrock)
        np.testing.assert_allclose(opt.params, x.detach().numpy(), rtol=1e-7, atol=1e-7)
    assert opt.curvature_info["iterations"] == reference.state[x]["n_iter"]


@pytest.mark.parametrize(("lr", "searches"), [(0.01, 1), (40.0, 1), (0.1, 0)])
def test_like_optax_follows_optax(lr, searches):
    import jax
    import optax

    tx = optax.lbfgs(lr, memory_size=4, **({} if searches else {"linesearch": None}))
    search = "strong_wolfe" if searches else None
    opt = LBFGS(lr, history_size=4, line_search_fn=search, like="optax").bind(START)

    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(rosenbrock)(x)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=rosenbrock)
        return x + updates, state

    with jax.enable_x64():
        x = jax.numpy.asarray(START)
        state = tx.init(x)
        for _ in range(15):
            x, state = step(x, state)
            if searches:
                opt.step(fn=rosenbrock)
            else:
                opt.step(scipy.optimize.rosen_der(opt.params))
            np.testing.assert_allclose(opt.params, np.asarray(x), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    ("rule", "method"),
    [
        (LBFGS(max_iter=200, **TIGHT), "L-BFGS-B"),
        (NewtonCG(max_iter=200, **TIGHT), "Newton-CG"),
        (NewtonCG(max_iter=200, history_size=5, **TIGHT), "Newton-CG"),
    ],
)
def test_reaches_the_minimum_that_scipy_reaches_about_as_soon(rule, method):
    begin = np.array([1.3, 0.7, 0.8, 1.9, 1.2])
    derivatives = {"hessp": scipy.optimize.rosen_hess_prod} if method == "Newton-CG" else {}
    result = scipy.optimize.minimize(
        scipy.optimize.rosen, begin, (), method, scipy.optimize.rosen_der, tol=1e-12, **derivatives
    )
    opt = rule.bind(begin)
    opt.step(fn=rosenbrock)
    info = opt.curvature_info
    np.testing.assert_allclose(opt.params, result.x, atol=1e-5)
    assert (info["reason"], info["converged"]) == ("tolerance_grad", True)
    assert info["gradient"] == pytest.approx(abs(scipy.optimize.rosen_der(opt.params)).max(), 0.01)
    assert info["iterations"] <= 1.5 * result.nit


@pytest.mark.parametrize("lr", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("like", [None, "optax"])
def test_each_move_meets_the_strong_wolfe_conditions(like, lr):
    opt = LBFGS(lr, max_iter=1, like=like).bind(START)
    for _ in range(12):
        before = opt.params.copy()
        opt.step(fn=rosenbrock)
        slopes = [scipy.optimize.rosen_der(x) @ (opt.params - before) for x in (before, opt.params)]
        assert rosenbrock(opt.params) <= rosenbrock(before) + 1e-4 * slopes[0] < rosenbrock(before)
        assert abs(slopes[1]) <= -0.9 * slopes[0]


def test_newton_solves_a_quadratic_in_one_iteration():
    opt = NewtonCG(cg_tolerance=1e-12).bind(START)
    opt.step(fn=quadratic)
    np.testing.assert_allclose(opt.params, np.linalg.solve(MATRIX, np.ones(5)), rtol=1e-9)


def test_newton_descends_where_the_curvature_is_negative():
    opt = NewtonCG(max_iter=20).bind(np.array([0.1]))
    opt.step(fn=lambda x: (x**4 - 2 * x**2)[0])
    assert opt.params == pytest.approx([1.0])


@pytest.mark.parametrize("rule", RULES, ids=named)
def test_pure_and_bound_forms_agree_with_numpy(rule, be):
    reference = rule.bind(start(ag.get_backend("numpy")))
    params = start(be)
    opt, state = rule.bind(params), rule.init(params)
    for _ in range(2):
        reference.step(fn=bowl)
        opt.step(be.value_and_grad(bowl)(opt.params)[1], fn=bowl)
        params, state = rule.update(params, None, state, fn=bowl)
    assert_close((params, state), (opt.params, opt.state))
    assert_close(params, reference.params, 1e-3)
    assert rule.curvature_info(state) == opt.curvature_info
    assert type(params["w"]) is type(start(be)["w"])
    assert {x.dtype.name for x in host(params).values()} == {"float32"}
    assert (opt.execution, opt.execution.reason) == ("plain", "the rule reads values back")


@pytest.mark.parametrize("rule", [*RULES, NewtonCG()], ids=named)
def test_resumes_on_another_backend(rule, be):
    unbroken = rule.bind(start(ag.get_backend("numpy")))
    unbroken.step(fn=bowl)
    data = unbroken.serialize()
    same, other = [optim.SerializableOptimizer.deserialize(data, x) for x in ("numpy", be)]
    for opt in (unbroken, same, other):
        opt.step(fn=bowl)
    assert_close((same.params, same.state), (unbroken.params, unbroken.state))
    assert_close(other.params, unbroken.params, 1e-3)
    assert other.curvature_info["pairs"] == unbroken.curvature_info["pairs"]


def run(rule, params, fn, steps, form):
    """The parameters and the `curvature_info` after some steps."""
    if form == "bound":
        opt = rule.bind(params)
        for _ in range(steps):
            opt.step(fn=fn)
        return ag.convert(opt.params, "numpy"), opt.curvature_info
    state = rule.init(params)
    for _ in range(steps):
        params, state = rule.update(params, None, state, fn=fn)
    return ag.convert(params, "numpy"), rule.curvature_info(state)


@pytest.mark.parametrize("form", ["pure", "bound"])
@pytest.mark.parametrize("rule", [LBFGS(), NewtonCG(max_iter=20)], ids=named)
class TestHardPoints:
    def test_at_the_optimum(self, rule, form, be):
        x, info = run(rule, be.asarray([2.0]), lambda x: ((x - 2) ** 2)[0], 2, form)
        assert x == [2.0]
        assert (info["reason"], info["loss"], info["iterations"]) == ("tolerance_grad", 0.0, 0)

    def test_at_a_kink(self, rule, form, be):
        x, info = run(rule.replace(max_iter=3), be.asarray([0.7]), lambda x: abs(x)[0], 1, form)
        assert abs(x[0]) < 1e-4
        assert info["loss"] == abs(x[0])
        assert info["reason"] is not None

    def test_with_a_trial_outside_the_domain(self, rule, form, be):
        trials = []

        def fn(x):
            trials.append(bool(x[0] < 0))
            return (x - be.xp.log(x))[0]

        x, info = run(rule, be.asarray([5.0]), fn, 1, form)
        assert True in trials
        assert x == pytest.approx([1.0], abs=1e-3)
        assert info["converged"]

    def test_from_a_loss_that_is_not_finite(self, rule, form, be):
        x, info = run(rule, be.asarray([-1.0]), lambda x: be.xp.log(x)[0], 1, form)
        assert (x, info["reason"], info["converged"]) == ([-1.0], "not_finite", False)


def test_without_a_search_it_stays_at_the_last_finite_point():
    x, info = run(LBFGS(like="torch"), np.array([5.0]), lambda x: (x - log(x))[0], 1, "bound")
    assert (x, info["reason"]) == (pytest.approx([4.2]), "not_finite")


def log(x):
    return ag.array_namespace(x).log(x)


@pytest.mark.parametrize("seed", range(8))
def test_reaching_the_rounding_of_float32_is_converging(seed):
    x = np.random.default_rng(seed).uniform(0, 3, size=3).astype("float32")
    x, info = run(
        LBFGS(max_iter=50), x, lambda x: ((x - 2) ** 4 + x**2) @ np.ones(3, "f4"), 1, "pure"
    )
    best = scipy.optimize.brentq(lambda x: 4 * (x - 2) ** 3 + 2 * x, 0, 2)
    assert (x, info["converged"]) == (pytest.approx([best] * 3, abs=1e-3), True)


def test_a_wrong_gradient_ends_the_search_where_it_began():
    opt = LBFGS().bind(np.array([1.0]))
    opt.step(value_and_grad=lambda x: (float(x[0] ** 2), -2 * x))
    assert (opt.params, opt.curvature_info["reason"]) == ([1.0], "line_search")


def test_limits_are_given_as_reasons():
    assert LBFGS().bind(START).curvature_info["reason"] is None
    assert run(LBFGS(max_iter=2), START, rosenbrock, 1, "pure")[1]["reason"] == "max_iter"
    info = run(LBFGS(max_eval=7), START, rosenbrock, 1, "pure")[1]
    assert (info["reason"], info["evaluations"]) == ("max_eval", 7)
    info = run(LBFGS(max_iter=99, tolerance_change=1e-3), START, quadratic, 1, "pure")[1]
    assert info["reason"] == "tolerance_change"


@pytest.mark.parametrize("rule", [LBFGS(), NewtonCG(max_iter=12)], ids=named)
def test_a_function_that_gives_the_gradients_too(rule, be):
    def with_gradients(params):
        assert type(params["w"]) is type(start(be)["w"])
        loss, grads = be.value_and_grad(bowl)(params)
        return loss, {**grads, "unused": None}

    opt = rule.bind({**start(be), "unused": be.asarray([7.0])})
    opt.step(value_and_grad=with_gradients)
    assert_close(
        opt.params, {"w": np.ones((2, 2)), "b": np.array(-2), "unused": np.array([7])}, 1e-3
    )


@pytest.mark.parametrize("rule", [LBFGS(), NewtonCG(max_iter=12)], ids=named)
def test_frozen_parameters_and_gradients_of_none_are_held(rule, be):
    frozen = optim.Groups(rule, {"b": "frozen"}).bind(start(be))
    frozen.step(fn=bowl)
    held = rule.bind(start(be))
    before = held.state_dict()["leaves"]["b"]
    held.step({"w": be.value_and_grad(bowl)(held.params)[1]["w"], "b": None}, fn=bowl)
    w = 1 + scipy.optimize.brentq(lambda w: 2 * w + 4 * w**3 + 2 * (4 * w - 2.5), 0, 1)
    for opt in (frozen, held):
        assert_close(opt.params, {"w": np.full((2, 2), w), "b": np.array(0.5)}, 1e-3)
    assert_close(held.state["leaves"]["b"], before)
    assert frozen.base_optimizer.curvature_info["iterations"] > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_its_dtype(dtype):
    be = ag.get_backend("torch" if "torch" in BACKENDS else "numpy")
    opt = LBFGS().bind(start(be, dtype))
    opt.step(fn=bowl)
    assert {x.dtype.name for x in host(opt.params).values()} == {dtype}
    assert opt.curvature_info["loss"] < 0.05


def test_followers_may_wrap_it_and_a_schedule_sets_its_rate():
    rule = LBFGS(optim.schedules.Linear(1.0, steps=4), max_iter=1)
    inner, opt = rule.bind(START), optim.Lookahead(optim.Average(rule), k=2, alpha=0.5).bind(START)
    for _ in range(2):
        inner.step(fn=quadratic)
        opt.step(fn=quadratic)
    np.testing.assert_allclose(opt.params, (START + inner.params) / 2)
    assert inner.current_lr == 0.5


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rule: optim.Clip(rule, global_norm=1.0),
        lambda rule: optim.Clip(optim.Lookahead(rule)),
        lambda rule: optim.Accumulate(rule, every=2),
        lambda rule: optim.Composite([optim.SGD(), rule]),
        lambda rule: optim.Groups(rule, {"w": {"lr": 0.1}}),
        lambda rule: optim.Groups(optim.SGD(), {"w": rule}),
    ],
)
@pytest.mark.parametrize("rule", RULES, ids=named)
def test_wrappers_that_cannot_work_are_refused(rule, wrap):
    with pytest.raises(ag.OptimError, match=f"cannot hold {named(rule)}"):
        wrap(rule)


@pytest.mark.parametrize(
    ("grads", "inputs", "message"),
    [
        (START, {}, "needs the loss as a function"),
        (None, {}, "needs the loss as a function"),
        (None, {"fn": 3.0}, "one function of the parameters"),
        (None, {"fn": quadratic, "value_and_grad": quadratic}, "one function of the parameters"),
        (None, {"value_and_grad": quadratic}, r"must return \(loss, grads\)"),
        (None, {"value_and_grad": lambda x: (1.0, x[:2])}, r"must be float64\[5\]"),
        (None, {"f": quadratic}, "Did you mean 'fn'"),
    ],
)
@pytest.mark.parametrize("rule", RULES, ids=named)
def test_bad_inputs_change_nothing(rule, grads, inputs, message):
    opt = rule.bind(START)
    with pytest.raises(ag.OptimError, match=message):
        opt.step(grads, **inputs)
    assert_close((opt.params, opt.state), (START, rule.init(START)))


def test_a_loss_that_raises_part_way_changes_nothing():
    calls = iter(range(3))
    opt = LBFGS().bind(START)
    with pytest.raises(StopIteration):
        opt.step(fn=lambda x: rosenbrock(x) + 0 * next(calls))
    assert_close((opt.params, opt.state), (START, LBFGS().init(START)))


def test_a_state_with_another_history_size_is_refused():
    with pytest.raises(ag.OptimError, match=r"must be float64\[10, 5\]"):
        LBFGS().update(START, None, LBFGS(history_size=3).init(START), fn=quadratic)


def test_a_compiled_step_is_refused(be):
    rule, x = LBFGS(), be.asarray([1.0])
    step = be.compile(lambda x, state: rule.update(x, None, state, fn=lambda x: (x * x)[0]))
    with pytest.raises(ag.BackendError, match="cannot branch"):
        step(x, rule.init(x))


def dense_bfgs(points):
    """The inverse Hessian that BFGS estimates from the quadratic's gradients at `points`."""
    moves = np.diff(points, axis=0)
    last = MATRIX @ moves[-1]
    inverse = np.eye(5) * (moves[-1] @ last) / (last @ last)
    for s in moves:
        left = np.eye(5) - np.outer(s, MATRIX @ s) / (s @ MATRIX @ s)
        inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ MATRIX @ s)
    return inverse


def test_the_estimate_is_that_of_dense_bfgs_as_the_history_changes(be):
    def tree(x):
        return {"a": be.asarray(x[:2], "float32"), "b": be.asarray(x[2:], "float32")}

    points = np.random.default_rng(1).normal(size=(6, 5))
    opt = LBFGS(history_size=3).bind(tree(START))
    for x in points[:5]:
        opt.update_curvature(tree(x), tree(MATRIX @ x))
    assert_close(
        opt.apply_inverse_hessian(tree(START)), tree(dense_bfgs(points[1:5]) @ START), 1e-4
    )
    opt.history_size = 2
    assert_close(
        opt.apply_inverse_hessian(tree(START)), tree(dense_bfgs(points[2:5]) @ START), 1e-4
    )
    opt.history_size = 5
    opt = copy.deepcopy(opt)
    opt.update_curvature(tree(points[5]), tree(MATRIX @ points[5]))
    assert_close(opt.apply_inverse_hessian(tree(START)), tree(dense_bfgs(points[2:]) @ START), 1e-4)
    assert (opt.history_size, opt.curvature_info["pairs"]) == (5, 3)
    assert_close(opt.params, tree(START))


def test_curvature_that_is_negative_or_not_finite_is_not_kept():
    opt = LBFGS().bind(START)
    opt.update_curvature(START, START)
    opt.update_curvature(2 * START, -START)
    for grads, message in [(START * np.nan, "finite"), (None, "is None")]:
        with pytest.raises(ag.OptimError, match=message):
            opt.update_curvature(START, grads)
    with pytest.raises(ag.OptimError, match="history_size"):
        opt.history_size = 0
    assert (opt.curvature_info["pairs"], opt.history_size) == (0, 10)


def test_newton_applies_the_inverse_of_the_real_hessian():
    opt = NewtonCG(damping=0.5).bind(START)
    expected = np.linalg.solve(MATRIX + 0.5 * np.eye(5), START)
    np.testing.assert_allclose(opt.apply_inverse_hessian(START, fn=quadratic), expected, rtol=1e-9)
    assert not opt.apply_inverse_hessian(0 * START, fn=quadratic).any()
    with pytest.raises(ag.OptimError, match="needs the loss"):
        opt.apply_inverse_hessian(START)
