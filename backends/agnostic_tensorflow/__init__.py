"""The TensorFlow adapter."""

from agnostic_tensorflow._backend import TensorFlowBackend as create_backend
from agnostic_tensorflow._keras import KerasOptimizer
from agnostic_tensorflow._model import trainable

__all__ = ["KerasOptimizer", "create_backend", "trainable"]
