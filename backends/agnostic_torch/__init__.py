"""The PyTorch adapter."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agnostic_torch._model import trainable
    from agnostic_torch._optimizer import Optimizer
    from agnostic_torch._port._moving import export_run, import_run
    from agnostic_torch._port._recorder import Recorder

__all__ = ["Optimizer", "Recorder", "export_run", "import_run", "trainable"]


if not TYPE_CHECKING:  # so that a type checker reports a misspelt name

    def __getattr__(name: str) -> Any:
        # PyTorch's optimizers import its compiler, which takes a second that other uses are spared.
        if name == "Optimizer":
            from agnostic_torch._optimizer import Optimizer

            return Optimizer
        if name == "trainable":
            from agnostic_torch._model import trainable

            return trainable
        if name in ("export_run", "import_run"):
            from agnostic_torch._port import _moving

            return getattr(_moving, name)
        if name == "Recorder":
            from agnostic_torch._port._recorder import Recorder

            return Recorder
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
