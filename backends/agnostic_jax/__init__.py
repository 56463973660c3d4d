"""The JAX adapter."""

from agnostic_jax._export._model import as_nnx, export_model, import_weights
from agnostic_jax._model import trainable
from agnostic_jax._optax import as_optax, eval_params
from agnostic_jax._port._moving import export_run, import_run
from agnostic_jax._port._orbax import load_run
from agnostic_jax._port._recorder import Recorder

__all__ = [
    "Recorder",
    "as_nnx",
    "as_optax",
    "eval_params",
    "export_model",
    "export_run",
    "import_run",
    "import_weights",
    "load_run",
    "trainable",
]
