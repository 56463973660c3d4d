"""`Learner(..., phases=config)`."""

import threading
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import agnostic as ag
from agnostic.optim import SGD, Clip, Groups, schedules
from agnostic.phase import DeterministicPhaseConfig
from learner_run import At, assert_same_bits, fit, make_learner

# Steps go F P P C F P P C ..., and a constant gradient is predicted exactly.
FIXED = DeterministicPhaseConfig(
    warmup_steps=0,
    full_steps=1,
    predict_steps=3,
    correct_every=3,
    adaptive_phases=False,
    guarded=False,
    max_grad_norm=None,
)
EAGER = DeterministicPhaseConfig(warmup_steps=1, full_steps=1, correct_every=2, min_trust=0.02)


def slope(params, batch, ctx):
    """Its gradient is the batch's mean for `a`, and 1 for `b`."""
    xp = ag.array_namespace(ctx.key)
    loss = params["a"] * xp.mean(batch) + params["b"]
    return loss, ag.train.Aux({"passes": ctx.buffers["passes"] + 1})


def descend(rule, rows, be="numpy", step=slope, **options):
    zero = np.zeros((), np.float32)
    params, buffers = ag.convert(({"a": zero, "b": zero}, {"passes": zero}), be)
    options = {"phases": FIXED, "compile": False, **options}
    learner = ag.train.Learner(step, params, rule, buffers, **options)
    batches = ag.train.Batches(np.float32(rows), 1, shuffle=False)
    return learner.fit(batches, renderer="silent"), learner.phase_stats


@pytest.mark.parametrize("compile", [False, True])
def test_a_predicted_step_has_no_batch_and_no_forward_pass(be, compile):
    result, stats = descend(SGD(1.0), [2] * 4, be, compile=compile)
    assert (stats.total_steps, stats.predict_steps, float(result.buffers["passes"])) == (8, 4, 4)
    assert (float(result.model["a"]), float(result.model["b"])) == (-16, -8)
    assert result.history == [{"epoch": 1, "step": 4, "loss": -5 * (3 + 4 + 7) / 4, "skipped": 0}]


def test_without_phases_there_are_no_stats():
    assert descend(SGD(1.0), [2], phases=None)[1] is None


@pytest.mark.parametrize("grouped", [False, True])
def test_a_schedule_moves_only_with_true_gradients(grouped):
    rule = SGD(schedules.Linear(4.0, steps=4))
    result, _ = descend(Groups(SGD(0.0), {"b": rule}) if grouped else rule, [1] * 4)
    assert result.model["b"] == -(4 + 3 + 3 + 3 + 2 + 1 + 1 + 1)


def test_a_prediction_stands_for_a_whole_group_of_batches():
    result, stats = descend(SGD(1.0), [2] * 7, accumulate=2)
    assert (stats.full_steps, stats.predict_steps, stats.correct_steps) == (2, 4, 2)
    assert (result.model["a"], result.model["b"]) == (-16, -8)


def test_a_prediction_is_clipped_like_any_gradient():
    result, _ = descend(Clip(SGD(1.0), value=0.5), [2] * 4)
    assert result.model["a"] == -4


def test_a_frozen_parameter_has_no_history():
    result, _ = descend(Groups(SGD(1.0), {"b": "frozen"}), [2] * 4)
    assert (result.model["a"], result.model["b"]) == (-16, 0)


def test_a_bad_batch_is_skipped_and_stops_predictions():
    result, stats = descend(SGD(1.0), [2, 2, np.nan, 2, 2])
    # F P P C, then the bad F, another F in place of a prediction, and P P C.
    assert (stats.rejected_gradients, stats.full_steps, stats.predict_steps) == (1, 3, 4)
    assert (result.model["a"], result.history[0]["skipped"]) == (-16, 1)


def test_a_step_with_its_own_optimize_gets_the_predictions():
    class Doubled(ag.train.TrainStep):
        def step(self, params, batch, ctx):
            return ag.train.TrainOutput({"a": batch[0], "b": None}, params["a"])

        def optimize(self, optimizer, lr, grads):
            super().optimize(optimizer, 2 * lr, grads)

    result, _ = descend(SGD(1.0), [2] * 4, step=Doubled())
    assert (result.model["a"], result.model["b"]) == (-32, 0)


def test_while_trust_is_low_the_run_is_the_plain_one():
    be = ag.get_backend("numpy")
    doubting = make_learner(be, phases=replace(EAGER, min_trust=1.0))
    assert_same_bits(fit(doubting), fit(make_learner(be)))


@cache
def unbroken(backend):
    learner = make_learner(ag.get_backend(backend), phases=EAGER)
    return fit(learner), learner.phase_stats


@pytest.mark.parametrize("step", range(1, 25))
def test_stopping_after_any_batch(step, tmp_path):
    be, stop = ag.get_backend("numpy"), threading.Event()
    expected, stats = unbroken("numpy")
    assert stats.predict_steps == 3
    fit(make_learner(be, tmp_path, phases=EAGER), At(step, lambda run: stop.set()), stop=stop)
    learner = make_learner(be, tmp_path, phases=EAGER)
    assert_same_bits(fit(learner, resume=True), expected)
    assert learner.phase_stats == stats


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        (None, "unexpected 'phases'"),
        (replace(EAGER, full_steps=2), "full_steps was 1 and is now 2"),
    ],
)
def test_resuming_with_other_phases_is_refused(phases, message, tmp_path):
    be = ag.get_backend("numpy")
    fit(make_learner(be, tmp_path, phases=EAGER), epochs=1)
    with pytest.raises(ag.AgnosticError, match=message):
        fit(make_learner(be, tmp_path, phases=phases), resume=True)


@pytest.mark.parametrize("phases", [True, False, {"warmup_steps": 3}, DeterministicPhaseConfig])
def test_phases_must_be_a_config(phases):
    with pytest.raises(ag.OptimError, match=r"DeterministicPhaseConfig\(\.\.\.\)"):
        descend(SGD(1.0), [1], phases=phases)
