"""The algorithms that no framework has, as their papers print them.

Each takes one tensor and all its gradients, and returns the last point, then the one to evaluate
if that is another.
"""

import numpy as np
from numpy.linalg import norm


def ftrl(w, grads, alpha=0.1, beta=1.0, l1=0.05, l2=0.3):
    z = n = 0
    for g in grads:
        z = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / alpha * w
        n = n + g**2
        w = np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2))
    return [w]


def lars(w, grads, gamma=0.5, eta=1e-3, beta=0.8):
    v = 0
    for g in grads:
        v = 0.9 * v + gamma * eta * norm(w) / (norm(g) + beta * norm(w)) * (g + beta * w)
        w = w - v
    return [w]


def adabelief(w, grads, eps=1e-8):
    m = s = 0
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        s = 0.999 * s + 0.001 * (g - m) ** 2 + eps
        w = w - 1e-3 * m / (1 - 0.9**t) / (np.sqrt(s / (1 - 0.999**t)) + eps)
    return [w]


def adan(w, grads, eta=0.01, decay=0.5, b1=0.02, b2=0.08, b3=0.01):
    m = v = n = 0
    for t, (g, before) in enumerate(zip(grads, [grads[0], *grads], strict=False), 1):
        m = (1 - b1) * m + b1 * g
        v = (1 - b2) * v + b2 * (g - before)
        n = (1 - b3) * n + b3 * (g + (1 - b2) * (g - before)) ** 2
        rate = eta / (np.sqrt(n / (1 - (1 - b3) ** t)) + 1e-8)
        direction = m / (1 - (1 - b1) ** t) + (1 - b2) * v / (1 - (1 - b2) ** t)
        w = (w - rate * direction) / (1 + decay * eta)
    return [w]


def ademamix(w, grads, span=60, decay=0.1):
    m1 = m2 = v = 0
    start, end = np.log(0.9), np.log(0.9999)
    for t, g in enumerate(grads, 1):
        x = min(t / span, 1)
        b3 = np.exp(start * end / ((1 - x) * end + x * start))
        m1, m2, v = 0.9 * m1 + 0.1 * g, b3 * m2 + (1 - b3) * g, 0.999 * v + 0.001 * g**2
        mixture = m1 / (1 - 0.9**t) + 5 * x * m2
        w = w - 1e-3 * (mixture / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + decay * w)
    return [w]


def schedule_free(w, grads, warmup=20, decay=0.1):
    x = y = z = w
    v = total = 0
    for t, g in enumerate(grads, 1):
        gamma = 0.0025 * min(1, t / warmup)
        v = 0.999 * v + 0.001 * g**2
        z = z - gamma * g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) - gamma * decay * y
        total += gamma**2
        x = x + gamma**2 / total * (z - x)
        y = 0.1 * z + 0.9 * x
    return [y, x]
