"""The pure form inside each framework's compiler, the bound form, and their input checks."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest

import agnostic as ag
from agnostic.optim import SGD, AdamW, Clip, ElementwiseRule, Groups, Lookahead, schedules
from optim_support import Signum, assert_close, draw
from support import BACKENDS

SHAPES = {"w": (3, 2), "b": (2,)}
RULE = Lookahead(Clip(AdamW(lr=schedules.Cosine(0.1, 20)), global_norm=1.0), k=3)


def eager(rule, steps):
    params = draw(SHAPES, 0)
    state = rule.init(params)
    for step in range(steps):
        params, state = rule.update(params, draw(SHAPES, step + 1), state)
    return params, state


def counted(backend, fn):
    """`fn` under the backend's own compiler, and a list that grows with each compilation."""
    traces = []
    if backend == "torch":
        import torch

        torch.compiler.reset()
        run = lambda graph, inputs: traces.append(1) or graph.forward  # noqa: E731
        return torch.compile(fn, fullgraph=True, backend=run), traces

    def traced(*args):
        traces.append(1)
        return fn(*args)

    if backend == "jax":
        import jax

        return jax.jit(traced), traces
    import tensorflow as tf

    return tf.function(traced), traces


COMPILERS = [name for name in ("torch", "jax", "tensorflow") if name in BACKENDS]


@pytest.mark.parametrize("backend", COMPILERS)
def test_twenty_scheduled_rates_compile_once(backend):
    params = ag.convert(draw(SHAPES, 0), backend)
    state = ag.convert(counted(backend, RULE.init)[0](params), backend, device="cpu")
    update, traces = counted(backend, RULE.update)
    for step in range(20):
        params, state = update(params, ag.convert(draw(SHAPES, step + 1), backend), state)
    assert len(traces) == 1
    assert_close((params, state), eager(RULE, 20))


@pytest.mark.parametrize("backend", COMPILERS)
def test_twenty_rates_given_as_arrays_compile_once(backend):
    be = ag.get_backend(backend)
    params, grads = be.asarray([0.0]), be.asarray([1.0])
    state = SGD().init(params)
    update, traces = counted(backend, lambda p, g, s, lr: SGD(lr=lr).update(p, g, s)[0])
    for lr in range(20):
        assert be.to_numpy(update(params, grads, state, be.asarray(float(lr)))) == [-lr]
    assert len(traces) == 1


@pytest.mark.skipif("tensorflow" not in BACKENDS, reason="not among this run's backends")
def test_init_and_update_in_a_function_with_an_unknown_batch_size():
    import tensorflow as tf

    def train(x):
        params = {"w": tf.ones((3, 2))}
        with tf.GradientTape() as tape:
            tape.watch(params)
            loss = tf.reduce_mean(tf.square(x @ params["w"]))
        return RULE.update(params, tape.gradient(loss, params), RULE.init(params))

    traced = tf.function(train, input_signature=[tf.TensorSpec((None, 3))])
    for rows in (1, 4):
        x = tf.constant(draw({"x": (rows, 3)}, rows)["x"])
        assert_close(traced(x), train(x))


@pytest.mark.usefixtures("float64")
def test_a_float64_rate_leaves_float32_parameters_float32(be):
    rule = AdamW(lr=be.asarray(0.1, dtype="float64"))
    params, grads = (ag.convert(draw(SHAPES, seed), be) for seed in (0, 1))
    expected = eager(AdamW(lr=0.1), 1)
    assert_close(rule.update(params, grads, rule.init(params)), expected)
    opt = rule.bind(params)
    opt.step(grads)
    assert_close((opt.params, opt.state_dict()), expected)


@pytest.mark.usefixtures("float64")
def test_mixed_dtypes_are_kept_and_fused(be):
    dtypes = ["float16", "bfloat16", "float32", "float64"]
    params = {x: be.asarray(draw({"p": (9,)}, 0)["p"], dtype=x) for x in dtypes}
    grads = {x: be.asarray(draw({"p": (9,)}, 1)["p"], dtype=x) for x in dtypes}
    grads["bfloat16"] = be.asarray(grads["bfloat16"], dtype="float32")
    rule = Clip(AdamW(lr=1e-3), global_norm=1.0)
    opt, state = rule.bind(params), rule.init(params)
    assert opt.execution == "fused"
    for _ in range(3):
        opt.step(grads)
        params, state = rule.update(params, grads, state)
    assert_close(opt.params, params)
    # A residual is the small difference of two parameters, so it carries their rounding.
    assert_close(opt.state_dict(), state, rtol=1e-3)
    assert np.abs(be.to_numpy(opt.state_dict()["leaves"]["bfloat16"]["residual"])).min() > 0


@pytest.mark.parametrize("compile", [True, False])
def test_the_callers_arrays_stay_the_callers(be, compile):
    given = be.asarray([1.0, 2.0])
    opt = AdamW(lr=0.1).bind({"a": given, "b": given}, compile=compile)
    opt.step({"a": given, "b": None})
    saved = opt.state_dict()
    before = ag.convert(saved, "numpy")
    opt.step({"a": given, "b": None})
    assert be.to_numpy(given).tolist() == be.to_numpy(opt.params["b"]).tolist() == [1, 2]
    assert be.to_numpy(opt.params["a"])[0] < 0.9
    assert_close(saved, before, rtol=0)
    opt.load_state_dict(saved)
    opt.params = {"b": given, "a": given}
    opt.step({"a": given, "b": given})
    assert_close(saved, before, rtol=0)
    assert be.to_numpy(given).tolist() == [1, 2]


def test_one_donated_array_at_two_paths_is_two_parameters(be):
    shared = be.asarray([1.0])
    opt = SGD(lr=0.5).bind([shared, shared], donate=True)
    opt.step([be.asarray([1.0]), be.asarray([2.0])])
    assert opt.execution == "fused"
    assert [be.to_numpy(p).item() for p in opt.params] == [0.5, 0.0]


def test_gradients_may_be_the_parameters_themselves(be):
    opt = SGD(lr=0.5).bind([be.asarray([2.0]), be.asarray([8.0])])
    for _ in range(2):
        opt.step(opt.params[::-1])
    assert [be.to_numpy(p).item() for p in opt.params] == [-5.5, 8.0]


def test_gradients_are_matched_by_path_in_any_container(be):
    Layer = namedtuple("Layer", ["w", "b"])
    one, two = be.asarray([1.0]), be.asarray([2.0])
    opt = SGD(lr=1.0).bind({"layer": Layer(one, one), "unused": None})
    forms = [
        {"layer": Layer(one, two), "unused": None},
        {"unused": None, "layer": {"b": two, "w": one}},
        {"layer.b": two, "layer.w": one, "unused": None},
    ]
    for grads in forms:
        opt.step(grads)
        opt.step(grads)
    assert type(opt.params["layer"]) is Layer
    assert [be.to_numpy(p).item() for p in opt.params["layer"]] == [-5, -11]


def test_stacked_tensors_may_take_turns_to_have_no_gradient(be):
    shapes = dict.fromkeys("abcd", (3,))
    rule, params = Clip(AdamW(lr=0.1), global_norm=1.0), draw(shapes, 0)
    opt, state = rule.bind(ag.convert(params, be)), rule.init(params)
    for step, idle in enumerate(["", "a", "bc", "a", "abcd", ""]):
        grads = {**draw(shapes, step + 1), **dict.fromkeys(idle)}
        opt.step(ag.convert(grads, be))
        params, state = rule.update(params, grads, state)
    assert_close((opt.params, opt.state_dict()), (params, state))


def bad_gradients(be):
    w, b = be.asarray(np.ones((3, 2), "float32")), be.asarray([1.0, 1.0])
    yield {"w": w}, "missing 'b'"
    yield {"w": w, "b": b, "c": b}, "unexpected 'c'"
    yield {"w": b, "b": b}, r"'w' must be float32\[3, 2\].* float32\[2\]"
    yield {"w": be.asarray(np.ones((2, 3), "float32")), "b": b}, r"float32\[2, 3\]"
    yield {"w": w, "b": be.asarray([1, 1])}, r"int32\[2\]"
    yield {"w": w, "b": 1.0}, "a float"
    yield {"w": w, "b": [b]}, r"unexpected 'b\[0\]'"
    for other in set(BACKENDS) - {be.name}:
        yield {"w": w, "b": ag.convert(b, other)}, f"gradient is a {other} array"


def test_gradients_that_do_not_match_are_named_and_change_nothing(be):
    params = ag.convert(draw(SHAPES, 0), be)
    opt = AdamW().bind(params)
    opt.step(params)
    before = ag.convert((opt.params, opt.state_dict()), "numpy")
    for grads, message in bad_gradients(be):
        with pytest.raises(ag.AgnosticError, match=message):
            opt.step(grads)
        with pytest.raises(ag.AgnosticError, match=message):
            AdamW().update(params, grads, AdamW().init(params))
    assert_close((opt.params, opt.state_dict()), before, rtol=0)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (SGD(momentum=0.9).init(draw(SHAPES, 0)), "missing 'v'"),
        (AdamW(amsgrad=True).init(draw(SHAPES, 0)), "unexpected 'v_max'"),
        (AdamW().init(draw({"w": (3, 2), "c": (2,)}, 0)), "missing 'b'; unexpected 'c'"),
        (AdamW().init(draw({"w": (3, 2), "b": (1,)}, 0)), r"'m' of 'b' must be float32\[2\]"),
        (AdamW().init(draw(SHAPES, 0, "float64")), "float64"),
        ((), "expected a dict"),
    ],
)
def test_a_state_that_does_not_match_is_named(state, message):
    params = draw(SHAPES, 0)
    with pytest.raises(ag.OptimError, match=message):
        AdamW().update(params, params, state)
    opt = AdamW().bind(params)
    with pytest.raises(ag.OptimError, match=message):
        opt.load_state_dict(state)
    assert_close(opt.state_dict(), AdamW().init(params), rtol=0)


@pytest.mark.parametrize(
    ("params", "message"),
    [({}, "no parameters"), ({"n": np.arange(2)}, r"'n' is int64\[2\]"), ([0.5], "a float")],
)
def test_what_cannot_be_trained_is_named(params, message):
    with pytest.raises(ag.OptimError, match=message):
        AdamW().bind(params)


def test_a_numpy_scalar_among_the_parameters_joins_their_backend(be):
    opt = SGD(lr=1.0).bind([be.asarray([1.0]), np.float32(1.0)])
    opt.step([be.asarray([1.0]), be.asarray(3.0)])
    assert ag.get_backend(opt.params[1]) is be
    assert be.to_numpy(opt.params[1]) == -2


def test_an_overwritten_half_precision_entry_loses_its_residual(be):
    opt = SGD(lr=0.02).bind(be.asarray([100.0, 100.0], dtype="float16"))
    opt.step(be.asarray([1.0, 1.0]))
    opt.params = be.asarray([0.0, 100.0], dtype="float16")
    opt.step(be.asarray([0.0, 1.0]))
    assert be.to_numpy(opt.params).tolist() == [0, 99.9375]


def test_the_class_of_a_schedule_is_no_rate():
    with pytest.raises(ag.OptimError, match="needs lr to be"):
        SGD(lr=schedules.Cosine)


def test_a_frozen_leaf_may_be_anything():
    opt = Groups(SGD(lr=1.0), {"n": "frozen"}).bind({"n": np.arange(2), "w": np.ones(1)})
    opt.step({"n": None, "w": np.ones(1)})
    assert opt.params["n"].tolist() == [0, 1]
    assert opt.params["w"].tolist() == [0]


def rule_of(update, slots=()):
    """A user's rule whose step is `update(xp, p, g, state, step)`."""
    members = {"slots": slots, "update_leaf": lambda self, *args: update(*args)}
    return dataclasses.make_dataclass(
        "Custom", [], bases=(ElementwiseRule,), namespace=members, frozen=True
    )()


def test_a_users_own_rule_is_fused(be):
    opt = Signum(lr=0.5).bind(be.asarray([1.0, 1.0]))
    opt.step(be.asarray([3.0, -0.1]))
    assert opt.execution == "fused"
    assert be.to_numpy(opt.params).tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("update", "fused"),
    [
        (lambda xp, p, g, *_: p - g / p.size - (0.5 if p.ndim > 1 else 0.0), True),
        (lambda xp, p, g, *_: p - (g - xp.mean(g)) / xp.max(xp.abs(g - xp.mean(g))), True),
        (lambda xp, p, g, *_: xp.where(xp.any(g > 1), p + xp.min(g), xp.ones_like(p)), True),
        (lambda xp, p, g, *_: p - xp.sum(xp.astype(g > 0, p.dtype) + xp.ones_like(p)), True),
        (lambda xp, p, g, *_: p - xp.mean(g, axis=0), False),
        (lambda xp, p, g, *_: p - xp.flip(g), False),
        (lambda xp, p, g, *_: p - xp.ones(p.shape, dtype=p.dtype), False),
        (lambda xp, p, g, _, step: p - g if step > 1 else p + g, False),
    ],
)
def test_a_rule_gives_the_same_result_whether_or_not_it_fuses(be, update, fused):
    shapes = {"a": (2,), "b": (2, 3), "c": (2, 3), "d": (3, 2)}
    rule = rule_of(lambda *args: (update(*args), {}))
    opt, expected = rule.bind(ag.convert(draw(shapes, 0), be)), draw(shapes, 0)
    for step in (1, 2):
        grads = draw(shapes, step)
        opt.step(ag.convert(grads, be))
        expected = {x: update(np, expected[x], grads[x], {}, step) for x in shapes}
    assert (opt.execution == "fused", opt.execution.reason is None) == (fused, fused)
    assert_close(opt.params, expected)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda xp, p, g, *_: p - g, r"must return \(p, slots\)"),
        (lambda xp, p, g, *_: (p, {"typo": g}), "'typo'"),
        (lambda xp, p, g, *_: (xp.sum(p), {}), "must return the parameter as float32"),
        (lambda xp, p, g, *_: (p, {"m": xp.astype(g, xp.float64)}), "slot 'm' as float32"),
    ],
)
def test_a_faulty_rule_is_told_what_is_wrong(update, message):
    params = draw(SHAPES, 0)
    with pytest.raises(ag.OptimError, match=message):
        rule_of(update, ("m",)).bind(params).step(params)
