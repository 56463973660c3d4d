"""Each refusal says what is wrong, and changes nothing."""

from contextlib import contextmanager

import array_api_strict
import numpy as np
import pytest
from scipy import sparse

import agnostic as ag
from agnostic.phase import DeterministicPhaseConfig, DeterministicPhaseTrainer
from phase.kit import SHAPES, drive, filled, make
from snapshot.kit import assert_same

CALLS = {
    "begin": lambda trainer: trainer.begin_step(),
    "record": lambda trainer: trainer.record_full_gradients(filled(1.0)),
    "get": lambda trainer: trainer.get_predicted_gradients(),
    "end": lambda trainer: trainer.end_step(1.0),
}


@contextmanager
def refused(trainer, message, error=ag.OptimError):
    before = trainer.state_dict()
    with pytest.raises(error, match=message):
        yield
    assert_same(trainer.state_dict(), before)


@pytest.mark.parametrize(
    ("steps", "calls", "message"),
    [
        (0, "record", r"outside a step. Call begin_step\(\)"),
        (0, "end", "outside a step"),
        (16, "get", "outside a step"),
        (3, "begin begin", "step 3 has not ended"),
        (3, "begin get", "Step 3 is a WARMUP step, so it has no prediction"),
        (19, "begin record get", "CORRECT step, so it has no prediction"),
        (12, "begin end", "FULL step, and cannot end without its true gradients"),
        (12, "begin record record", "has its gradients already"),
        (12, "begin record end end", "outside a step"),
        (15, "begin record", "Step 15 is predicted"),
    ],
)
def test_calls_out_of_order(steps, calls, message):
    trainer, (*right, wrong) = make(), calls.split()
    drive(trainer, steps)
    for call in right:
        CALLS[call](trainer)
    with refused(trainer, message):
        CALLS[wrong](trainer)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"layer.weight": np.ones((2, 3)), "bias": np.ones(3)}, "parameters: missing 'scale'\\."),
        ({**filled(1.0), "gain": np.ones(1)}, "parameters: unexpected 'gain'\\."),
        (list(filled(1.0).values()), "must be a dict with the names"),
        (None, "must be a dict with the names"),
        ({**filled(1.0), "bias": np.ones(1)}, r"'bias' .* shape \[3\], but it is float64\[1\]"),
        ({**filled(1.0), "bias": np.ones(3, int)}, r"it is int64\[3\]"),
        ({**filled(1.0), "bias": np.ones(3, complex)}, r"it is complex128\[3\]"),
        ({**filled(1.0), "bias": [1.0, 2.0, 3.0]}, "it is a list"),
        ({**filled(1.0), "layer.weight": sparse.eye_array(2, 3)}, "must be a dense"),
        (dict.fromkeys(dict(SHAPES)), "Every gradient is None"),
    ],
)
def test_other_gradients(steps, grads, message):
    trainer = make()
    drive(trainer, steps)
    trainer.begin_step()
    with refused(trainer, message):
        trainer.record_full_gradients(grads)
    trainer.record_full_gradients(filled(1.0))


def test_gradients_of_another_backend(be):
    trainer = make(ag.get_backend(array_api_strict.asarray(0)))
    trainer.begin_step()
    with refused(trainer, f"Make the trainer with backend='{be.name}'", ag.BackendError):
        trainer.record_full_gradients(ag.convert(filled(1.0), be))


@pytest.mark.parametrize("loss", [np.ones(2), np.ones(1), [1.0], "1.0", True, 1j, np.array(1j)])
def test_a_loss_that_is_not_one_real_number(loss):
    trainer = make()
    trainer.begin_step()
    trainer.record_full_gradients(filled(1.0))
    with refused(trainer, "one real number", ag.DataError):
        trainer.end_step(loss)


def test_losses_of_every_kind(be):
    halves = [be.asarray(2.0, dtype) for dtype in ("float16", "bfloat16")]
    losses = [2, 2.0, np.float32(2), np.int64(2), np.array(2.0), be.asarray(2.0), *halves]
    trainer = make()
    drive(trainer, len(losses), loss=losses.__getitem__)
    assert_same(trainer.state_dict()["losses"], [2.0] * len(losses))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("warmup_steps", -1),
        ("warmup_steps", 2.5),
        ("full_steps", 0),
        ("predict_steps", 0),
        ("correct_every", 0),
        ("correct_every", True),
        ("adaptive_phases", "no"),
        ("loss_threshold", -0.1),
        ("max_grad_norm", 0),
        ("max_grad_norm", np.nan),
        ("min_trust", 1.5),
        ("predictor", "cubic"),
        ("mean_decay", 1.0),
        ("history_window", 0),
        ("history_window", 10**6),
        ("history_decay", 0.0),
        ("residual_threshold", -1),
    ],
)
def test_an_invalid_setting(name, value):
    with pytest.raises(ag.OptimError, match=f"needs {name} to be .*but got {value!r}"):
        DeterministicPhaseConfig(**{name: value})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], "it is empty"),
        (None, "it is None"),
        ("w", "it is a str"),
        ([(3, 2)], "entry 0 is not a name and a shape"),
        (("w", (3,)), "entry 0 is not a name and a shape"),
        ([("w", 3)], "the shape of 'w' is 3"),
        ([("w", (3, -1))], r"the shape of 'w' is \(3, -1\)"),
        ([("w", (None, 2))], "the shape of 'w'"),
        ({"w": np.ones(2, int)}, r"the shape of 'w' is int64\[2\]"),
        ([("w", (1,)), ("w", (1,))], "Two parameters are named 'w'"),
    ],
)
def test_invalid_shapes(shapes, message):
    with pytest.raises(ag.OptimError, match=message):
        DeterministicPhaseTrainer(shapes)


def test_the_shapes_of_each_framework(be):
    trainer = DeterministicPhaseTrainer((x, be.asarray(np.ones((2, 3), "f")).shape) for x in "ab")
    assert trainer.state_dict()["shapes"] == {"a": [2, 3], "b": [2, 3]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"warmup_steps": 1}}, "DeterministicPhaseConfig"),
        ({"backend": "caffe"}, "caffe"),
        ({"device": "gpu:3"}, "no device 'gpu:3'"),
        ({"compile": "no"}, "compile to be True or False"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(ag.AgnosticError, match=message):
        DeterministicPhaseTrainer(SHAPES, **options)
