"""The input `finite` of `Clip`, which must act exactly as a gradient that is not finite does."""

import numpy as np
import pytest

import agnostic as ag
from agnostic.optim import Adam, Clip
from agnostic.optim._binding import Binding

RULE = Clip(Clip(Adam(0.1), global_norm=1.0))
FLAGS = [True, False, False, True, False, True]
START = np.array([1.0, -2.0, 3.0], "f4")


def gradient(step):
    return START * (step + 1)


def by_nan():
    """The parameters and state after each step, with NaN in the gradient in place of the flag."""
    params, state = START, RULE.init(START)
    for step, finite in enumerate(FLAGS):
        params, state = RULE.update(params, gradient(step) + (0 if finite else np.nan), state)
        yield params, state


def assert_same(ours, expected):
    ours, expected = ag.tree.to_paths(ag.convert(ours, "numpy")), ag.tree.to_paths(expected)
    assert ours.keys() == expected.keys()
    for path, x in expected.items():
        np.testing.assert_allclose(ours[path], x, rtol=1e-5, err_msg=path)


@pytest.mark.parametrize("compile", [True, False])
def test_a_bound_step_takes_the_flag_as_a_bool_or_an_array(be, compile):
    binding = Binding(RULE, be.asarray(START), compile=compile)
    for step, (finite, expected) in enumerate(zip(FLAGS, by_nan(), strict=True)):
        flag = finite if step in (0, 2) else be.asarray(finite)
        binding.step_leaves([be.asarray(gradient(step))], {"finite": flag})
        assert_same((binding.params(), binding.state()), expected)
        assert be.to_numpy(RULE._applied(ag.tree.map(be.wrap, binding.shared()))) == finite


def test_a_compiled_pure_step_takes_the_flag(be):
    @be.compile
    def update(params, grads, state, finite):
        params, state = RULE.update(params, grads, state, finite=finite)
        return params, state, RULE._applied(state["shared"])

    params = be.asarray(START)
    state = RULE.init(params)
    for step, (finite, expected) in enumerate(zip(FLAGS, by_nan(), strict=True)):
        grads = be.asarray(gradient(step))
        params, state, applied = update(params, grads, state, be.asarray(finite))
        assert_same((params, state), expected)
        assert be.to_numpy(applied) == finite


def test_the_flag_is_not_copied_to_the_host(be, monkeypatch):
    opt, grads, flag = RULE.bind(be.asarray(START)), be.asarray(START), be.asarray(False)
    opt.step(grads, finite=flag)
    with monkeypatch.context() as patch:
        patch.setattr(type(be), "to_host", None)
        opt.step(grads, finite=flag)
    assert be.to_numpy(opt.state["shared"]["skipped_2"]) == 2


def test_a_flag_for_each_row_is_refused(be):
    with pytest.raises(ag.OptimError, match="finite to be one"):
        RULE.bind(be.asarray(START)).step(be.asarray(START), finite=be.asarray([True, True]))
