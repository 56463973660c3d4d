"""The PyTorch adapter."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agnostic_torch._checkpoints._trainer import load_run
    from agnostic_torch._model import trainable
    from agnostic_torch._optimizer import Optimizer
    from agnostic_torch._port._runs import Recorder, export_run, import_run

__all__ = ["Optimizer", "Recorder", "export_run", "import_run", "load_run", "trainable"]


if not TYPE_CHECKING:  # so that a type checker reports a misspelt name

    def __getattr__(name: str) -> Any:
        # PyTorch's optimizers import its compiler, which takes a second that other uses are spared.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {
            "Optimizer": "_optimizer",
            "load_run": "_checkpoints._trainer",
            "trainable": "_model",
        }.get(name, "_port._runs")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
