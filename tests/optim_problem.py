"""The run on which rules are compared with their references: 100 steps of given gradients."""

import numpy as np

import agnostic as ag

STEPS = 100
SHAPES = {"cube": (2, 4, 3), "tall": (6, 4), "vector": (7,), "wide": (3, 5)}


def _drawn():
    """Small parameters, so that short steps show, and gradients of every size from 1e-6 to 1."""
    rng = np.random.default_rng(0)
    params, grads = {}, {}
    for name, shape in SHAPES.items():
        sizes = rng.permutation(np.logspace(-6, 0, np.prod(shape))).reshape(shape)
        params[name] = np.float32(0.05 * rng.normal(size=shape))
        grads[name] = np.float32(sizes * rng.normal(0.3, 1.0, size=(STEPS, *shape)))
    return params, grads


PARAMS, GRADS = _drawn()


def gradients(names=SHAPES):
    """The gradients of each step in turn."""
    return [{name: GRADS[name][t] for name in names} for t in range(STEPS)]


def run(rule, backend="numpy", names=SHAPES, dtype="float32"):
    """The final parameters under `rule`, and then those to evaluate, as NumPy arrays."""
    be = ag.get_backend(backend)

    def moved(tree):
        return {name: be.asarray(tree[name].astype(dtype)) for name in names}

    update = be.compile(rule.update) if be.compiles_to_kernels else rule.update
    params = moved(PARAMS)
    state = rule.init(params)
    for grads in gradients(names):
        params, state = update(params, moved(grads), state)
    return [ag.convert(tree, "numpy") for tree in (params, rule.eval_params(params, state))]


def gap(ours, reference):
    """The largest distance between two results for a tensor, over the distance it travelled."""
    gaps = [
        np.linalg.norm(ours[name] - x) / np.linalg.norm(x - PARAMS[name])
        for name, x in reference.items()
    ]
    return float(np.max(gaps))
