"""The TensorFlow adapter."""

# Before anything is traced, this gives tensors their operators and keeps AutoGraph out of our code.
from agnostic_tensorflow import _backend  # noqa: F401
from agnostic_tensorflow._keras import KerasOptimizer
from agnostic_tensorflow._model import trainable
from agnostic_tensorflow._port._keras_file import load_run
from agnostic_tensorflow._port._runs import Recorder, export_run, import_run

__all__ = ["KerasOptimizer", "Recorder", "export_run", "import_run", "load_run", "trainable"]
