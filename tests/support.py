"""What tests share besides fixtures."""

import os

BACKENDS = os.environ.get("AGNOSTIC_TEST_BACKENDS", "numpy,torch,jax,tensorflow").split(",")
