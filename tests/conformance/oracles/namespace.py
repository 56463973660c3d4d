"""The same calls on array-api-strict, the standard's reference implementation."""

import array_api_strict as xp
import numpy as np

from conformance.oracles import Oracle


def values(calls, inputs):
    results = {name: call(xp, *map(xp.asarray, inputs[name])) for name, call in calls.items()}
    return [{name: np.from_dlpack(x) if hasattr(x, "shape") else x for name, x in results.items()}]


def oracle(name):
    return Oracle(f"array-api-strict {xp.__version__}", values)
