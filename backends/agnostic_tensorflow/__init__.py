"""The TensorFlow adapter."""

# Before anything is traced, this gives tensors their operators and keeps AutoGraph out of our code.
from agnostic_tensorflow import _backend  # noqa: F401
from agnostic_tensorflow._export._model import export_model, import_weights
from agnostic_tensorflow._export._wrapper import as_keras
from agnostic_tensorflow._keras import KerasOptimizer
from agnostic_tensorflow._model import trainable
from agnostic_tensorflow._port._keras_file import load_run
from agnostic_tensorflow._port._runs import Recorder, export_run, import_run

__all__ = [
    "KerasOptimizer",
    "Recorder",
    "as_keras",
    "export_model",
    "export_run",
    "import_run",
    "import_weights",
    "load_run",
    "trainable",
]
