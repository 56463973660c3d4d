"""These cases report on promises, so the reference is that each is kept."""

import numpy as np

from conformance.oracles import Oracle

ARRAYS = ["array", "key", "value", "gradient", "draw", "params", "state"]
BOUNDS = ["whole bytes", "array <= used <= peak", "used <= total", "free + array <= total"]
PROMISES = {
    "placement": dict.fromkeys(ARRAYS, "in place"),
    "transfers": {"values": np.arange(4.0), "arrived": True, "intact": True},
    "listing": {"distinct": True, "first is the default": True, "unknown device": "BackendError"},
    "memory": dict.fromkeys(BOUNDS, True),
}


def oracle(name):
    return Oracle("the documented contract", lambda **given: [PROMISES[name]])
