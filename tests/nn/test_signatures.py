"""The names, order and defaults of the arguments are PyTorch's."""

import inspect
import re

import pytest
import torch
from torch.nn import functional

import agnostic as ag

DROPPED = {"inplace", "size_average", "reduce", "out", "_stacklevel", "generator"}
DROPPED |= {"max_norm", "norm_type", "scale_grad_by_freq", "sparse"}
ADDED = {"key"}
SHARED = sorted(set(ag.nn.__all__) - {"init", "lstm", "gru"})


def parameters_of(function):
    """Those of a function in Python, or of one in C++ as its documentation begins."""
    hidden = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    function = hidden.get("if_false", function)  # a pooling that may return indices
    if inspect.isbuiltin(function):
        listed = re.search(r"\((.*?)\) ->", " ".join(function.__doc__.split()))[1]
        function = eval(f"lambda {listed}: None")
    return list(inspect.signature(function).parameters.values())


def assert_alike(ours, theirs):
    kept = [x for x in theirs if x.name not in DROPPED]
    assert [(x.name, x.default) for x in ours] == [(x.name, x.default) for x in kept]
    # A call by position means the same in both, or is refused.
    positional = [x.name for x in ours if x.kind is not x.KEYWORD_ONLY]
    assert positional == [x.name for x in theirs][: len(positional)]


@pytest.mark.parametrize("name", SHARED)
def test_functions(name):
    ours = [x for x in parameters_of(getattr(ag.nn, name)) if x.name not in ADDED]
    theirs = parameters_of(getattr(functional, name))
    if name == "scaled_dot_product_attention":  # `key` is the random key, so these have no names.
        assert {x.kind for x in ours[:3]} == {inspect.Parameter.POSITIONAL_ONLY}
        ours, theirs = ours[3:], theirs[3:]
    if name.endswith("softmax"):  # PyTorch has deprecated its guess at the axis.
        theirs[1] = theirs[1].replace(default=inspect.Parameter.empty)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("name", sorted(set(ag.nn.init.__all__) - {"calculate_gain"}))
def test_initializers(name):
    key, shape, *ours, dtype = parameters_of(getattr(ag.nn.init, name))
    assert [key.name, shape.name, dtype.name, dtype.default] == ["key", "shape", "dtype", "float32"]
    assert_alike(ours, parameters_of(getattr(torch.nn.init, f"{name}_"))[1:])
