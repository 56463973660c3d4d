"""Driving a phase trainer with made-up gradients."""

import numpy as np

import agnostic as ag
from agnostic.phase import DeterministicPhaseConfig, DeterministicPhaseTrainer

SHAPES = [("layer.weight", (2, 3)), ("bias", (3,)), ("scale", ())]
LETTERS = {"warmup": "W", "full": "F", "predict": "p", "correct": "C"}
RAW = {"guarded": False, "max_grad_norm": None, "adaptive_phases": False}


def make(be="numpy", compile=False, **settings):
    config = DeterministicPhaseConfig(**settings)
    return DeterministicPhaseTrainer(SHAPES, config, be, compile=compile)


def filled(value, dtype="float32"):
    return {name: np.full(shape, value, dtype) for name, shape in SHAPES}


def constant(step):
    return filled(0.25)


def drifting(step, noise=0.05, dtype="float32"):
    """A smooth curve in every element, and noise."""
    fixed, fresh = np.random.default_rng(0), np.random.default_rng([1, step])
    return {
        name: np.asarray(
            np.cos(step / 60 + fixed.normal(size=shape)) + fresh.normal(0, noise, shape), dtype
        )
        for name, shape in SHAPES
    }


def drive(trainer, steps, gradient=constant, loss=lambda step: None, be="numpy"):
    """Take steps. Returns a letter for each, and the predictions on NumPy by step."""
    letters, predictions = "", {}
    for _ in range(steps):
        info = trainer.begin_step()
        if info.needs_backward:
            trainer.record_full_gradients(ag.convert(gradient(info.step), be))
        else:
            predictions[info.step] = ag.convert(trainer.get_predicted_gradients(), "numpy")
        trainer.end_step(loss(info.step))
        letters += LETTERS[info.phase]
    return letters, predictions


def flat(grads):
    return np.concatenate([np.ravel(grads[name]) for name, _ in SHAPES]).astype(np.float64)
