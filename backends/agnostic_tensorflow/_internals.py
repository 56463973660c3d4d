"""Every use of a private part of TensorFlow, in one place."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config
from tensorflow.python.eager import record
from tensorflow.python.framework import composite_tensor_gradient, op_callbacks
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import gradients_util

__all__ = ["get_read_write_resource_inputs", "gradients_util", "op_callbacks", "record"]

CompositeGradient: Any = composite_tensor_gradient.CompositeTensorGradient

_PACKAGES = ("agnostic", "agnostic_conformance", "agnostic_tensorflow", "agnostic_trace")


def exempt_from_autograph() -> None:
    """List our packages beside NumPy and Keras as libraries that AutoGraph calls as they are."""
    config.CONVERSION_RULES = (*config.CONVERSION_RULES, *map(config.DoNotConvert, _PACKAGES))


def may_differentiate() -> bool:
    """Whether the next operation could be differentiated: a tape is on, or a graph is built."""
    return record.could_possibly_record() or not tf.executing_eagerly()


def is_watched(tensor: Any) -> bool:
    """Whether a gradient could flow from `tensor` to something that a running tape watches."""
    return record.should_record_backprop([tensor])


def flat_call(concrete: Any) -> Callable[[list[Any]], Any]:
    """A concrete function as one of a list of tensors, less the matching of its signature."""
    return lambda tensors: concrete._call_flat(tensors, concrete.captured_inputs)


def eager_shapes(tensors: Any) -> list[tuple[int, ...]] | None:
    """The shapes of eager tensors, without a `TensorShape` for each; `None` if one is no such."""
    if not {EagerTensor}.issuperset(map(type, tensors)):
        return None
    return [x._shape_tuple() for x in tensors]
