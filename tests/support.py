"""What tests share besides fixtures."""

import os
import warnings

BACKENDS = os.environ.get("AGNOSTIC_TEST_BACKENDS", "numpy,torch,jax,tensorflow").split(",")

LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
"""Whether sweeps run whole. Otherwise each has only a case of every kind."""

HALF_WRITTEN = "Error reading persistent compilation cache"
"""JAX's warning, after which it compiles for itself."""


def fail_on_warnings():
    """For a test's own process. Another may be half-way through writing to JAX's shared cache."""
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", HALF_WRITTEN)


def only_if_long(test):
    """For a slow test of a kind that others show. Without `LONG`, it is not collected."""
    return test if LONG else None
