"""A small network whose rows are shared unevenly among the ranks."""

import numpy as np

import agnostic as ag

ROWS = 12
BOUNDS = {1: [0, 12], 2: [0, 9, 12], 3: [0, 7, 8, 12]}
SHAPES = {"w1": (6, 8), "b1": (8,), "w2": (8, 5), "gain": ()}


def drawn(seed, dtype="float32"):
    """A tree like the parameters."""
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.uniform(-1, 1, shape), dtype) for name, shape in SHAPES.items()}


def batch(step, rank=0, ranks=1, dtype="float32"):
    rng, rows = np.random.default_rng(100 + step), slice(*BOUNDS[ranks][rank : rank + 2])
    return [rng.normal(size=(ROWS, width)).astype(dtype)[rows] for width in (6, 5)]


def loss(params, x, y):
    xp = ag.array_namespace(params)
    error = params["gain"] * xp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] - y
    return xp.mean(error * error)


def alone(rule, steps, dtype="float32"):
    """The optimizer of one NumPy process that saw every row."""
    opt, gradient = rule.bind(drawn(0, dtype), compile=False), ag.get_backend("numpy")
    for step in range(steps):
        opt.step(gradient.value_and_grad(loss)(opt.params, *batch(step, dtype=dtype))[1])
    return opt


def host(tree):
    return ag.tree.to_paths(ag.convert(tree, "numpy"))


def assert_close(got, expected, tolerance=1e-5):
    got, expected = host(got), host(expected)
    assert got.keys() == expected.keys()
    for path, x in expected.items():
        if isinstance(x, np.ndarray):
            assert (got[path].shape, got[path].dtype) == (x.shape, x.dtype), path
            np.testing.assert_allclose(
                got[path].astype(float), x.astype(float), tolerance, tolerance, err_msg=path
            )
        else:
            assert got[path] == x, path


def assert_equal(got, expected):
    assert_close(got, expected, 0)
