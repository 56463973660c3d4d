"""The primitives of `ag.nn` on PyTorch's own kernels."""

from collections.abc import Callable
from typing import Any

NN_PRIMITIVES: dict[str, Callable[..., Any]] = {}
