"""PyTorch's autograd, called directly."""

from functools import partial

import array_api_compat.torch as xp

from conformance.oracles import Oracle, autograd


def at_kinks(calls, inputs, order):
    functions = {name: partial(call, xp) for name, call in calls.items()}
    return autograd.derivatives(functions, inputs, order)


def oracle(name):
    # These traces are computed in float32.
    return Oracle(f"the autograd of {autograd.SOURCE}", at_kinks, 2e-6)
