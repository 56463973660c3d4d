"""Every convention follows the real optimizer, on another framework's arrays."""

import dataclasses

import numpy as np
import pytest

import agnostic as ag
from optim_natives import CASES, DEFAULTS, PAIRS, gap_to, native, run_native
from support import BACKENDS

# One of the parameters has three axes, to test what Muon does with those.
pytestmark = pytest.mark.filterwarnings("ignore:Muon orthogonalizes matrices only")

HOME = {"torch": "torch", "optax": "jax", "keras": "tensorflow"}
ABROAD = {"torch": "jax", "optax": "torch", "keras": "torch"}
RULES = {
    name: x
    for name, x in vars(ag.optim).items()
    if isinstance(x, type)
    and issubclass(x, ag.optim.ElementwiseRule.__base__)
    and "like" in [field.name for field in dataclasses.fields(x)]
}


def in_half_precision(case):
    return (case.name, case.like) == ("Muon", "torch")


def tolerance(case):
    # bfloat16 has 8 bits. The test below holds the same cases to 1e-4 without it.
    return 1e-2 if in_half_precision(case) else 1e-4


@pytest.mark.parametrize("case", [x for x in CASES if HOME[x.like] in BACKENDS], ids=str)
def test_on_numpy(case):
    assert gap_to(native(case), case) <= tolerance(case)


@pytest.mark.parametrize(
    "case", [x for x in DEFAULTS if {HOME[x.like], ABROAD[x.like]} <= set(BACKENDS)], ids=str
)
def test_on_another_framework(case):
    assert gap_to(native(case), case, ABROAD[case.like]) <= tolerance(case)


@pytest.mark.parametrize("case", [x for x in CASES if in_half_precision(x)], ids=str)
def test_muon_differs_from_pytorch_only_in_precision(case, monkeypatch):
    import torch

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert gap_to(run_native(case), case) <= 1e-4


def accepts(rule, like):
    try:
        rule(like=like)
    except ag.OptimError as error:
        assert "the frameworks that have it" in str(error)
        return False
    return True


def test_every_pair_has_a_case():
    offered = [(name, like) for name, rule in RULES.items() for like in HOME if accepts(rule, like)]
    assert sorted(offered) == PAIRS


@pytest.mark.parametrize("like", [like for like, home in HOME.items() if home in BACKENDS])
def test_like_is_offered_exactly_where_the_framework_has_the_optimizer(like):
    framework = __import__(like)
    if like == "optax":
        names = dir(framework) + dir(framework.contrib)
    else:
        names = dir(framework.optim if like == "torch" else framework.optimizers)
    known = {name.lower().replace("_", "") for name in names}
    assert {name: accepts(rule, like) for name, rule in RULES.items()} == {
        name: name.lower() in known for name in RULES
    }


def stepped(rule, gradients, rates=None):
    params = {"p": np.zeros(1, np.float32)}
    state = rule.init(params)
    for g, lr in zip(gradients, rates or [1.0] * len(gradients), strict=True):
        params, state = rule.replace(lr=lr).update(params, {"p": np.float32([g])}, state)
    return params["p"][0]


@pytest.mark.parametrize(
    ("name", "options", "gradients", "rates", "measured"),
    [
        ("Adam", {"eps": 1e-7}, [1e-6], None, (-0.909091, -0.909085, -0.240251)),
        ("Adam", {"amsgrad": True}, [1, 0], None, (-1.669723, -1.473674, -1.669704)),
        ("NAdam", {"eps": 0}, [1], None, (-1.056452, -1.473674, -1.062788)),
        ("RMSprop", {"alpha": 0.9, "eps": 0.01}, [1], None, (-3.065343, -3.015113, -3.015113)),
        ("Adagrad", {}, [0.1], None, (-1.0, -0.301511, -0.301511)),
        ("SGD", {"momentum": 0.9}, [1, 1], [1.0, 0.1], (-1.19, -1.19, -2.0)),
    ],
)
def test_values_measured_in_the_frameworks(name, options, gradients, rates, measured):
    for like, value in zip(HOME, measured, strict=True):
        # optax and Keras form their bias corrections from a rounded β.
        error = 1e-6 if like == "torch" else 2e-5
        result = stepped(RULES[name](**options, like=like), gradients, rates)
        assert result == pytest.approx(value, rel=error), like
