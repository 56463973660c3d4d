"""The TensorFlow adapter."""

from agnostic_tensorflow._backend import TensorFlowBackend as create_backend
from agnostic_tensorflow._keras import KerasOptimizer
from agnostic_tensorflow._model import trainable
from agnostic_tensorflow._port._moving import export_run, import_run
from agnostic_tensorflow._port._recorder import Recorder

__all__ = ["KerasOptimizer", "Recorder", "create_backend", "export_run", "import_run", "trainable"]
