"""The cycle and both predictors as docs/phase.md describes them, keeping every gradient."""

import numpy as np
from numpy.linalg import norm

from conformance.oracles import Oracle


class Mean:
    def __init__(self, settings):
        self.decay, self.grads, self.trust = settings["mean_decay"], [], 0.0

    def average(self, values):
        return np.average(values, 0, self.decay ** np.arange(len(values))[::-1])

    def record(self, t, g, correcting):
        before, self.grads = self.grads, [*self.grads, g]
        if before:
            mean, weights = self.average(before), 1 / self.average(np.square(self.grads))
            factor = np.clip(sum(weights * mean * g) / sum(weights * mean * mean), -1, 1)
            self.trust = 0.9 * self.trust + 0.1 * factor

    def predict(self, t):
        return max(self.trust, 0) * self.average(self.grads)

    def needs_correction(self):
        return False


class Linear:
    def __init__(self, settings):
        self.settings, self.times, self.grads, self.residual = settings, [], [], np.zeros(4)

    def line(self, t):
        window = self.settings["history_window"]
        ages = self.times[-1] - np.array(self.times[-window:])
        weights = np.sqrt(self.settings["history_decay"] ** ages)
        slope, level = np.polyfit(-ages, self.grads[-window:], 1, w=weights)
        return level + slope * (t - self.times[-1])

    def record(self, t, g, correcting):
        if correcting:
            self.residual = 0.95 * self.residual + 0.05 * (g - self.line(t))
        self.times, self.grads = [*self.times, t], [*self.grads, g]

    def predict(self, t):
        return self.line(t) + self.residual * 0.95 ** (t - self.times[-1])

    def needs_correction(self):
        return norm(self.residual) > self.settings["residual_threshold"] * norm(self.grads[-1])


def adapted(full, predicted, seen, threshold):
    before, after = np.mean(seen[-100:][:10]), np.mean(seen[-10:])
    change = (after - before) / abs(before) if len(seen) >= 20 else 0
    if change > threshold:
        return min(full + 2, 30), max(predicted - 5, 5)
    return (max(full - 1, 3), min(predicted + 3, 50)) if change < -0.05 else (full, predicted)


def phases(settings, grads, losses):
    predictor = {"mean": Mean, "linear": Linear}[settings["predictor"]](settings)
    lengths, position = (settings["full_steps"], settings["predict_steps"]), 0
    seen, steps = [], []
    for t, g in enumerate(grads):
        within = position - lengths[0] + 1
        if t < settings["warmup_steps"]:
            phase = "warmup"
        elif within < 1:
            phase = "full"
        elif within % settings["correct_every"] == 0:
            phase = "correct"
        elif settings["guarded"] and (
            predictor.trust < settings["min_trust"] or np.mean(seen[-5:]) > np.mean(seen[-30:])
        ):
            phase, position = "full", 0
            lengths = adapted(*lengths, seen, settings["loss_threshold"])
        else:
            phase = "correct" if predictor.needs_correction() else "predict"
        if phase == "predict":
            g = predictor.predict(t)
            g = g * min(1, settings["max_grad_norm"] / norm(g))
        else:
            predictor.record(t, g, phase == "correct")
            seen.append(losses[t])
        steps.append({"phase": phase, "gradient": {"w": g}})
        position += phase != "warmup"
        if position >= sum(lengths):
            lengths, position = adapted(*lengths, seen, settings["loss_threshold"]), 0
    return steps


def oracle(name):
    return Oracle("a direct loop over all past gradients", phases)
