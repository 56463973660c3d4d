"""Keras's schedules: their formulas where we have them, and their rates otherwise."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import tensorflow as tf
from keras.optimizers import schedules as native

from agnostic.errors import OptimError
from agnostic.optim import schedules
from agnostic.port._optimizer import Sample, number


def rate_of(optimizer: Any) -> tuple[Any, Sample | None]:
    """The `lr` for a rule, and the optimizer's own rates if that is not their formula."""
    given = optimizer._learning_rate
    if not isinstance(given, native.LearningRateSchedule):
        return number(tf.convert_to_tensor(optimizer.learning_rate)), None
    with contextlib.suppress(OptimError):  # settings that our schedules do not take
        if (formula := _formula(given)) is not None:
            return formula, None

    @functools.cache
    def sample(start: int, length: int) -> np.ndarray:
        def at(step: tf.Tensor) -> tf.Tensor:
            return tf.cast(given(step), tf.float64)

        steps = tf.range(start, start + length, dtype=tf.int64)
        return tf.function(lambda: tf.map_fn(at, steps, fn_output_signature=tf.float64))().numpy()

    return 0.0, sample


def _formula(s: Any) -> Any:
    if type(s) is native.PiecewiseConstantDecay:
        return schedules.Joined(tuple(s.values), tuple(s.boundaries), like="keras")
    lr: Any = getattr(s, "initial_learning_rate", None)
    match type(s):
        case native.CosineDecay if s.warmup_target is None:
            return schedules.Cosine(lr, s.decay_steps, s.alpha * lr, like="keras")
        case native.CosineDecay if s.warmup_target:
            peak = s.warmup_target
            decay = schedules.Cosine(peak, s.decay_steps, s.alpha * peak, like="keras")
            return schedules.Warmup(decay, s.warmup_steps, lr / peak, like="keras")
        case native.CosineDecayRestarts:
            steps, final = s.first_decay_steps, s.alpha * lr
            return schedules.Restarts(lr, steps, s._t_mul, final, s._m_mul, like="keras")
        case native.ExponentialDecay if s.staircase:
            return schedules.Step(lr, s.decay_steps, s.decay_rate, like="keras")
        case native.ExponentialDecay:
            return schedules.Exponential(lr, s.decay_rate, s.decay_steps, like="keras")
        case native.PolynomialDecay if not s.cycle:
            final = s.end_learning_rate
            return schedules.Polynomial(lr, s.decay_steps, final, power=s.power, like="keras")
    return None
