"""What draws random numbers: initial weights against PyTorch's distributions, and dropout."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import agnostic as ag
from nn.kit import Call

KEY = ag.random.key(7)
SHAPE = (96, 20, 3, 3)
INITIALIZERS = [
    ("uniform", {}),
    ("uniform", {"a": -3, "b": 0.5}),
    ("normal", {}),
    ("normal", {"mean": 2, "std": 0.1}),
    ("trunc_normal", {}),
    ("trunc_normal", {"std": 0.02}),
    ("trunc_normal", {"mean": 1, "std": 2, "a": 2, "b": 7}),
    ("xavier_uniform", {}),
    ("xavier_uniform", {"gain": 3}),
    ("xavier_normal", {"gain": 0.5}),
    ("kaiming_uniform", {}),
    ("kaiming_uniform", {"a": 5**0.5}),
    ("kaiming_normal", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ("orthogonal", {"gain": 2}),
]
NAMES = sorted(set(ag.nn.init.__all__) - {"calculate_gain"})


def test_every_initializer_is_compared():
    assert sorted({name for name, _ in INITIALIZERS}) == NAMES


@pytest.mark.parametrize(("name", "options"), INITIALIZERS)
def test_the_distribution_is_pytorchs(name, options):
    ours = getattr(ag.nn.init, name)(KEY, SHAPE, **options)
    fill, generator = getattr(torch.nn.init, f"{name}_"), torch.Generator().manual_seed(0)
    theirs = fill(torch.empty(SHAPE), **options, generator=generator).numpy()
    assert (ours.shape, ours.dtype) == (SHAPE, "float32")
    assert stats.ks_2samp(ours.ravel(), theirs.ravel()).pvalue > 1e-3
    assert ours.std() == pytest.approx(theirs.std(), rel=0.02)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_initial_weights_have_the_dtype_asked_for(name, dtype):
    draw = getattr(ag.nn.init, name)
    found = draw(KEY, (3, 4), dtype=dtype)
    assert found.dtype.name == dtype
    assert_allclose(found.astype("float32"), draw(KEY, (3, 4)), atol=0.01)


@pytest.mark.parametrize("shape", [(5, 5), (7, 3), (3, 2, 4)])
def test_orthogonal_weights_are_orthogonal_and_favour_no_sign(shape):
    keys = [ag.random.fold(KEY, at) for at in range(100)]
    drawn = np.stack([ag.nn.init.orthogonal(key, shape, 2.0) for key in keys])
    assert_allclose(np.linalg.svdvals(drawn.reshape(100, shape[0], -1)), 2, rtol=1e-5)
    assert abs(drawn.mean(0)).max() < 0.4


@pytest.mark.parametrize("param", [None, 0.2])
def test_gains(param):
    for name in ("linear", "conv_transpose3d", "sigmoid", "tanh", "relu", "selu", "leaky_relu"):
        expected = torch.nn.init.calculate_gain(name, param)
        assert ag.nn.init.calculate_gain(name, param) == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_keeps_the_mean_and_follows_the_key(p):
    x = np.full((300, 200), 3, "float32")
    y, other = (ag.nn.dropout(x, p, key=ag.random.fold(KEY, at)) for at in range(2))
    assert_allclose(np.unique(y), [0, 3 / (1 - p)], rtol=1e-6)
    assert np.mean(y == 0) == pytest.approx(p, abs=0.01)
    assert np.mean((y == 0) & (other == 0)) == pytest.approx(p * p, abs=0.01)
    assert_array_equal(y, ag.nn.dropout(x, p, key=ag.random.fold(KEY, 0)))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_recurrent_dropout_acts_between_layers_only(name):
    calls = (Call(name, seed).arguments for seed in range(100))
    given = next(x for x in calls if "weight_ih_l2" in x["params"] and x["input"].size > 20)
    run, x, params = getattr(ag.nn, name), given["input"], given["params"]
    found, _ = run(x, params, dropout=0.4, key=KEY)
    for layer in range(3):
        own = {k.replace(f"_l{layer}", "_l0"): w for k, w in params.items() if f"_l{layer}" in k}
        x, _ = run(ag.nn.dropout(x, 0.4, layer > 0, key=ag.random.fold(KEY, layer)), own)
    assert_allclose(found, x, rtol=1e-12)
