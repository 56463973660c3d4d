"""Saving and resuming."""

from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.phase import DeterministicPhaseTrainer
from phase.kit import SHAPES, drifting, drive, flat, make
from snapshot.kit import assert_same
from support import BACKENDS

FIXTURE = Path(__file__).parents[1] / "fixtures" / "phase-v1.safetensors"


def run(trainer, steps, be="numpy"):
    def loss(step):
        return ag.get_backend(be).asarray(np.nan if step == 7 else 1 / (1 + step))

    return drive(trainer, steps, drifting, loss, be)


def through_a_file(trainer, folder):
    ag.snapshot.save(folder / "phases", trainer.state_dict())
    return ag.snapshot.load(folder / "phases")


def assert_close(got, expected):
    assert got[0] == expected[0]
    assert got[1]
    for step, grads in expected[1].items():
        np.testing.assert_allclose(flat(got[1][step]), flat(grads), atol=1e-5)


@pytest.mark.parametrize("predictor", ["mean", "linear"])
def test_a_resumed_trainer_gives_the_same_bits(be, predictor, tmp_path):
    first, second = (make(be, compile=True, predictor=predictor) for _ in range(2))
    assert run(first, 41, be)[0].endswith("pp")
    second.load_state_dict(through_a_file(first, tmp_path))
    assert_same(run(second, 40, be), run(first, 40, be))
    assert_same(second.state_dict(), first.state_dict())
    assert second.get_stats() == first.get_stats()


@pytest.mark.parametrize("predictor", ["mean", "linear"])
def test_resuming_on_another_backend(be, predictor):
    other = BACKENDS[BACKENDS.index(be.name) - 1]
    first, second = make(other, predictor=predictor), make(be, predictor=predictor)
    run(first, 22, other)
    second.load_state_dict(first.state_dict())
    assert_close(run(second, 20, be), run(first, 20, other))


@pytest.mark.parametrize("predictor", ["mean", "linear"])
def test_resuming_between_any_two_calls(predictor, tmp_path):
    def renewed(trainer):
        fresh = make(predictor=predictor)
        fresh.load_state_dict(through_a_file(trainer, tmp_path))
        return fresh

    trainer, predictions = make(predictor=predictor), {}
    for step in range(22):
        trainer = renewed(trainer)
        trainer.begin_step()
        trainer = renewed(trainer)
        if trainer.needs_backward():
            trainer.record_full_gradients(drifting(step))
        else:
            predictions[step] = ag.convert(trainer.get_predicted_gradients(), "numpy")
        trainer = renewed(trainer)
        trainer.end_step()
    assert_same(predictions, drive(make(predictor=predictor), 22, drifting)[1])


def test_a_state_can_be_loaded_twice_and_in_any_order_of_names():
    first, second = make(compile=True), DeterministicPhaseTrainer(SHAPES[::-1])
    run(first, 17)
    state, expected = first.state_dict(), run(first, 20)
    for _ in range(2):
        second.load_state_dict(state)
        assert_close(run(second, 20), expected)


def test_a_state_of_version_1_still_loads():
    """The fixture was written once, by the first release. Never make it anew."""
    trainer, unbroken = make(), make()
    trainer.load_state_dict(ag.snapshot.load(FIXTURE))
    run(unbroken, 22)
    assert_close(run(trainer, 30), run(unbroken, 30))


MISSING = object()


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ((), [1], "the state must be a dict"),
        (("cycle",), MISSING, "missing 'cycle'"),
        (("version",), 2, "version 2.*Upgrade"),
        ((), {"version": 2, "other": "parts"}, "version 2.*Upgrade"),
        (("config", "predictor"), "linear", "predictor was 'linear' and is now 'mean'"),
        (("config", "min_trust"), np.ones(2), "min_trust was"),
        (("shapes", "bias"), [4], r"bias was \[4\] and is now \[3\]"),
        (("shapes", "bias"), MISSING, "missing 'bias'"),
        (("shapes", "gain"), [1], "unexpected 'gain'"),
        (("cycle", "position"), -1, "counters"),
        (("cycle", "full_steps"), 0, "counters"),
        (("cycle", "warmup"), 1.5, "counters"),
        (("open",), "later", "the open step is 'later'"),
        (("recorded",), None, "recorded=None"),
        (("losses",), [np.nan], "losses must be"),
        (("history",), None, "history is missing"),
        (("history", "shared", "trust"), 0.5, r"'trust' in the measures must be float32\[\]"),
        (("history", "tensors", "bias"), MISSING, "missing 'bias'"),
        (("history", "tensors", "bias", "count"), MISSING, "missing 'count'"),
        (("history", "tensors", "bias", "estimate"), np.ones(3), r"not float64\[3\]"),
        (("history", "tensors", "scale", "estimate"), np.float32("nan"), "is not finite"),
        (("history", "dtypes", "bias"), "int32", "floating-point"),
        (("history", "dtypes"), {}, "floating-point"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(keys, value, message):
    trainer = make()
    run(trainer, 12)
    holder = {"state": trainer.state_dict()}
    run(trainer, 5)
    before, (*path, last), node = trainer.state_dict(), ("state", *keys), holder
    for key in path:
        node = node[key]
    if value is MISSING:
        del node[last]
    else:
        node[last] = value
    with pytest.raises(ag.OptimError, match=message):
        trainer.load_state_dict(holder["state"])
    assert_same(trainer.state_dict(), before)
