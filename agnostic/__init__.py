"""Training code written once, for NumPy, PyTorch, JAX, TensorFlow and CuPy."""

from agnostic import tree
from agnostic.backend import array_namespace, available_backends, convert, get_backend
from agnostic.errors import AgnosticError, BackendError, DataError, OptimError, SnapshotError

__version__ = "0.1.0"

__all__ = [
    "AgnosticError",
    "BackendError",
    "DataError",
    "OptimError",
    "SnapshotError",
    "array_namespace",
    "available_backends",
    "convert",
    "get_backend",
    "tree",
]
