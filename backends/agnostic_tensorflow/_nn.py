"""The primitives of `ag.nn` on TensorFlow's own kernels."""

from collections.abc import Callable
from typing import Any

NN_PRIMITIVES: dict[str, Callable[..., Any]] = {}
