"""The TensorFlow adapter."""

from agnostic_tensorflow._backend import TensorFlowBackend as create_backend
from agnostic_tensorflow._keras import KerasOptimizer

__all__ = ["KerasOptimizer", "create_backend"]
