"""Predictions against formulas that are worked out here, in float64 on NumPy."""

import gc
import math
import tracemalloc

import numpy as np
import pytest

import agnostic as ag
from agnostic.phase import DeterministicPhaseConfig, DeterministicPhaseTrainer
from phase.kit import RAW, SHAPES, drifting, drive, filled, flat, make
from snapshot.kit import assert_same

PREDICTORS = pytest.mark.parametrize("predictor", ["mean", "linear"])


def line_at(step, times, window, decay, gradient):
    times = np.array(times[-window:])
    values = np.array([flat(gradient(t)) for t in times])
    # polyfit multiplies each error by its weight before squaring it.
    weights = np.sqrt(decay ** (times[-1] - times))
    return np.polyval(np.polyfit(times, values, min(len(times) - 1, 1), w=weights), step)


def check_linear(letters, predictions, window, decay, gradient, tolerance):
    times, residual = [], 0.0
    for step, letter in enumerate(letters):
        fitted = line_at(step, times, window, decay, gradient) if times else None
        if letter == "p":
            expected = fitted + residual * 0.95 ** (step - times[-1])
            np.testing.assert_allclose(flat(predictions[step]), expected, atol=tolerance)
            continue
        if letter == "C":
            residual = 0.95 * residual + 0.05 * (flat(gradient(step)) - fitted)
        times.append(step)
    assert predictions
    assert np.abs(residual).max() > 10 * tolerance


def test_the_line_is_the_weighted_least_squares_fit(be):
    trainer = make(be, compile=True, predictor="linear", **RAW)
    letters, predictions = drive(trainer, 70, drifting, be=be)
    check_linear(letters, predictions, 8, 0.95, drifting, 1e-5)


@pytest.mark.parametrize(("window", "decay"), [(1, 0.95), (2, 1.0), (3, 0.5), (32, 0.9)])
def test_any_window_and_decay_from_the_first_gradient_on(window, decay):
    def gradient(step):
        return drifting(step, dtype="float64")

    settings = {"history_window": window, "history_decay": decay, "full_steps": 1}
    trainer = make(predictor="linear", warmup_steps=0, **settings, **RAW)
    check_linear(*drive(trainer, 60, gradient), window, decay, gradient, 1e-12)


def test_the_line_is_as_accurate_late_in_a_run():
    trainer = make(predictor="linear", **RAW)
    drive(trainer, 15, drifting)
    state = trainer.state_dict()
    state["cycle"]["predict"] = 2**30
    late = make(predictor="linear", **RAW)
    late.load_state_dict(state)
    assert_same(list(drive(late, 4)[1].values()), list(drive(trainer, 4)[1].values()))


def test_the_default_is_the_weighted_mean_times_trust(be_or_strict):
    be = be_or_strict
    trainer = make(be, compile=True, max_grad_norm=None)
    letters, predictions = drive(trainer, 60, lambda step: drifting(step, 0.3), be=be)
    seen, trust, mean = [], 0.0, None
    for step, letter in enumerate(letters):
        if letter == "p":
            np.testing.assert_allclose(flat(predictions[step]), trust * mean, atol=1e-5)
            continue
        seen.append(flat(drifting(step, 0.3)))
        weights = 0.98 ** np.arange(len(seen))[::-1]
        if mean is not None:
            deviation = np.sqrt(np.average(np.square(seen), axis=0, weights=weights))
            (factor,), *_ = np.linalg.lstsq((mean / deviation)[:, None], seen[-1] / deviation)
            trust = 0.9 * trust + 0.1 * np.clip(factor, -1, 1)
        mean = np.average(seen, axis=0, weights=weights)
    assert len(predictions) > 20
    assert trainer.get_stats().trust == pytest.approx(trust, rel=1e-5)


def test_a_decay_of_zero_repeats_the_latest_gradient():
    _, predictions = drive(make(mean_decay=0.0, **RAW), 16, drifting)
    np.testing.assert_allclose(flat(predictions[15]), flat(drifting(14)), atol=1e-6)


def test_the_error_is_relative_to_the_true_gradient():
    trainer = make()
    drive(trainer, 2, lambda step: filled([3.0, 4.0][step]))
    assert trainer.get_stats().prediction_error == pytest.approx(1 / 4)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_trust_does_not_depend_on_the_scale_of_a_tensor(scale):
    def scaled(step):
        return {**drifting(step, 1.0), "bias": drifting(step, 1.0)["bias"] * np.float32(scale)}

    plain, other = make(), make()
    assert drive(plain, 50, lambda step: drifting(step, 1.0))[0] == drive(other, 50, scaled)[0]
    assert other.get_stats().trust == pytest.approx(plain.get_stats().trust, rel=1e-4)


@PREDICTORS
@pytest.mark.parametrize(("value", "norm"), [(100.0, 2.0), (0.1, 0.1 * math.sqrt(10))])
def test_the_norm_is_capped(predictor, value, norm):
    trainer = make(predictor=predictor, guarded=False, max_grad_norm=2.0)
    _, predictions = drive(trainer, 16, lambda step: filled(value))
    np.testing.assert_allclose(flat(predictions[15]), norm / math.sqrt(10), rtol=1e-5)


@PREDICTORS
def test_zero_gradients_give_no_nan(predictor):
    trainer = make(predictor=predictor, guarded=False)
    _, predictions = drive(trainer, 25, lambda step: filled(0.0))
    assert not np.any([flat(x) for x in predictions.values()])
    assert trainer.get_stats().prediction_error is None


@PREDICTORS
def test_a_gradient_that_is_not_finite_never_enters_the_history(be, predictor):
    trainer = make(be, compile=predictor == "mean", predictor=predictor, guarded=False)
    drive(trainer, 19, drifting, be=be)
    before = trainer.state_dict()["history"]
    for count, bad in enumerate([np.nan, np.inf, -np.inf, 1e25, np.nan, np.nan], 1):
        spoiled = drifting(19)
        spoiled["bias"][1] = bad
        assert "p" not in drive(trainer, 1, lambda step, g=spoiled: g, be=be)[0]
        after = trainer.state_dict()["history"]
        assert trainer.get_stats().rejected_gradients == count
        for counter in ("rejected", "standing", "steps_missed", "scale"):
            after["shared"].pop(counter, None)
            before["shared"].pop(counter, None)
        assert_same(after, before)
    letters, predictions = drive(trainer, 7, drifting, be=be)
    assert letters == "FFFFFpp"
    assert np.isfinite(flat(predictions[30])).all()


def test_the_line_counts_the_steps_of_refused_gradients():
    def ramp(step):
        return filled(np.nan if step in (11, 12) else step / 8)

    _, predictions = drive(make(predictor="linear", **RAW), 17, ramp)
    np.testing.assert_allclose(flat(predictions[16]), 2, rtol=1e-5)


@PREDICTORS
def test_none_is_not_zero(be, predictor):
    def gradient(step):
        return {**filled(0.5), "bias": None} if step in (0, 3, 14) else filled(0.5)

    _, predictions = drive(make(be, predictor=predictor, **RAW), 21, gradient, be=be)
    assert predictions[15]["bias"] is None
    np.testing.assert_allclose(flat(predictions[20]), 0.5, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_predictions_have_the_gradients_dtype(be, dtype, float64):
    def gradient(step):
        return {**ag.convert(filled(0.5), "numpy", dtype=dtype), "scale": np.float32(0.5)}

    trainer = make(be, **RAW)
    _, predictions = drive(trainer, 16, gradient, be=be)
    assert [x.dtype.name for x in predictions[15].values()] == [dtype, dtype, "float32"]
    assert (flat(predictions[15]) == 0.5).all()
    held = be.to_numpy(trainer.state_dict()["history"]["tensors"]["bias"]["estimate"])
    assert held.dtype == ("float64" if dtype == "float64" else "float32")


def test_the_callers_arrays_stay_the_callers(be):
    trainer, grads = make(be, compile=True, **RAW), ag.convert(drifting(0), be)
    for _ in range(15):
        trainer.begin_step()
        trainer.record_full_gradients(grads)
        trainer.end_step()
    trainer.begin_step()
    kept, state = trainer.get_predicted_gradients(), trainer.state_dict()
    assert {type(x) for x in kept.values()} == {type(grads["bias"])}
    copies = ag.convert((kept, state), be)
    trainer.get_predicted_gradients().clear()
    assert_same(trainer.get_predicted_gradients(), kept)
    trainer.end_step()
    drive(trainer, 10, drifting, be=be)
    assert_same((kept, state), copies)
    assert_same(ag.convert(grads, "numpy"), drifting(0))


def test_a_numpy_prediction_cannot_be_spoiled_for_the_next_step():
    trainer = make()
    drive(trainer, 15)
    trainer.begin_step()
    with pytest.raises(ValueError, match="read-only"):
        trainer.get_predicted_gradients()["bias"] *= 0


def test_gradients_may_be_a_tree_with_the_names_as_paths():
    def nested(step):
        grads = drifting(step)
        return {"layer": {"weight": grads.pop("layer.weight")}, **grads}

    assert_same(drive(make(), 20, nested), drive(make(), 20, drifting))


def test_the_order_of_the_names_does_not_matter():
    backwards = DeterministicPhaseTrainer(dict(SHAPES[::-1]), compile=False)
    got, expected = drive(backwards, 30, drifting)[1], drive(make(), 30, drifting)[1]
    assert_same(list(map(flat, got.values())), list(map(flat, expected.values())))


def test_a_tensor_without_elements(be):
    trainer = DeterministicPhaseTrainer([("none", (0, 2)), ("w", (1,))], backend=be)
    grads = {"none": np.ones((0, 2), np.float32), "w": np.ones(1, np.float32)}
    assert drive(trainer, 16, lambda step: grads, be=be)[1][15]["none"].shape == (0, 2)


@PREDICTORS
def test_taking_in_a_gradient_is_fused(predictor):
    trainer = make(compile=True, predictor=predictor)
    drive(trainer, 1)
    assert trainer._history._binding.execution == "fused"


class TestMemory:
    SIZE = 500_000

    def run(self, **settings):
        config = DeterministicPhaseConfig(**settings)
        trainer = DeterministicPhaseTrainer([("w", (self.SIZE,))], config)
        grads = {"w": np.ones(self.SIZE, np.float32)}
        assert "ppppCp" in drive(trainer, 26, lambda step: grads)[0]
        return trainer

    @pytest.mark.parametrize(("predictor", "copies"), [("mean", 2), ("linear", 10)])
    def test_copies_in_the_state(self, predictor, copies):
        leaves = ag.tree.leaves(self.run(predictor=predictor).state_dict())
        assert sum(np.size(x) for x in leaves) // self.SIZE == copies

    def test_the_default_holds_three_copies_with_its_prediction(self):
        self.run()  # loads the compiler
        tracemalloc.start()
        try:
            trainer = self.run()
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert trainer.current_phase() == "predict"
        assert 3 <= held / (4 * self.SIZE) < 3.2
