"""The exception classes. Each derives from `AgnosticError` and from the built-in that fits."""

__all__ = [
    "AgnosticError",
    "BackendError",
    "DataError",
    "OptimError",
    "PortError",
    "SnapshotError",
]


class AgnosticError(Exception):
    """Base class of every error that this library raises on purpose."""


class BackendError(AgnosticError, RuntimeError):
    """A backend or device is unknown or missing, or cannot do what was asked of it."""


class DataError(AgnosticError, ValueError):
    """An array, a tree, a setting or a data file is not what the call needs."""


class OptimError(AgnosticError, ValueError):
    """A hyperparameter is invalid, or gradients or state do not match the parameters."""


class PortError(AgnosticError, ValueError):
    """A run cannot be exported, or does not fit its target."""

    problems: tuple[str, ...] = ()
    """Each thing that is wrong."""
    rule: object = None
    """If the target's optimizer was at fault: a rule of `ag.optim` that continues the run."""


class SnapshotError(AgnosticError, ValueError):
    """A snapshot cannot be written or read."""
