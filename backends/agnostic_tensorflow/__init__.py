"""The TensorFlow adapter."""

from agnostic_tensorflow._backend import TensorFlowBackend as create_backend

__all__ = ["create_backend"]
