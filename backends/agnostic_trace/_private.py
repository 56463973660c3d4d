"""Looking up a framework's private names, so that one that has moved costs only its feature."""

import pkgutil
from typing import Any, NoReturn

from agnostic.errors import BackendError


class Missing:
    """Stands for a name that is gone. It is false, and any use of it is an error that names it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BackendError(
            f"This feature needs {self._name}, which the installed version of its framework lacks. "
            "Upgrade agnostic, or install an older version of the framework."
        )

    __getattr__ = __instancecheck__ = __call__

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type("Missing", (), {"__enter__": self, "__exit__": self}),)


def private(name: str) -> Any:
    """The object with this dotted name, or else a `Missing`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name)
