"""What an adapter, an optimizer rule or a wrapper is written with, ours included."""

from agnostic.backend._arrays import Array, Namespace, dtype_name, numpy_dtype
from agnostic.backend._protocol import FlatFunction
from agnostic.backend._stepper import Leaf, Slots, Stepper, StepSpec
from agnostic.backend._transforms import branch_error
from agnostic.optim._elementwise import TensorRule
from agnostic.optim._settings import DECAY, FLAG, NON_NEGATIVE, POSITIVE, Check, integer, setting
from agnostic.optim._step import StepContext, with_gradient, with_state
from agnostic.optim._wrappers._wrapper import Wrapper
from agnostic.tree._structure import Tree

__all__ = [
    "DECAY",
    "FLAG",
    "NON_NEGATIVE",
    "POSITIVE",
    "Array",
    "Check",
    "FlatFunction",
    "Leaf",
    "Namespace",
    "Slots",
    "StepContext",
    "StepSpec",
    "Stepper",
    "TensorRule",
    "Tree",
    "Wrapper",
    "branch_error",
    "dtype_name",
    "integer",
    "numpy_dtype",
    "setting",
    "with_gradient",
    "with_state",
]
