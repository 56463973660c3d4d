"""What an adapter, an optimizer rule or a wrapper is written with, ours included."""

from agnostic.backend._arrays import Array, Namespace, dtype_name, numpy_dtype
from agnostic.backend._protocol import FlatFunction
from agnostic.backend._transforms import branch_error
from agnostic.tree._structure import Tree

__all__ = [
    "Array",
    "FlatFunction",
    "Namespace",
    "Tree",
    "branch_error",
    "dtype_name",
    "numpy_dtype",
]
