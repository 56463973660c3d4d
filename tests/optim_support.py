"""What the tests of optimizers and of their fused steps share."""

from dataclasses import dataclass

import numpy as np

import agnostic as ag


@dataclass(frozen=True)
class Signum(ag.optim.ElementwiseRule):
    """A rule as a user would write it."""

    lr: float = 1e-3
    momentum: float = 0.9
    slots = ("m",)

    def update_leaf(self, xp, p, g, state, step):
        m = self.momentum * state["m"] + (1 - self.momentum) * g
        return p - self.lr * xp.sign(m), {"m": m}


def draw(shapes, seed, dtype="float32"):
    """Normal NumPy arrays of these shapes, by name."""
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.normal(size=shape), dtype) for name, shape in shapes.items()}


def assert_close(actual, expected, rtol=1e-5):
    """Trees of any backends agree in paths and dtypes, and to `rtol` of each array's largest."""
    actual, expected = (ag.tree.to_paths(ag.convert(x, "numpy")) for x in (actual, expected))
    assert actual.keys() == expected.keys()
    for path, wanted in expected.items():
        if wanted is None:
            assert actual[path] is None
            continue
        assert (actual[path].dtype, actual[path].shape) == (wanted.dtype, wanted.shape), path
        got, wanted = actual[path].astype("float64"), wanted.astype("float64")
        atol = rtol * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=atol, err_msg=path)
