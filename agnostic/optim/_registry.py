"""The names of rules and schedules: the public classes, and those that users register."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from agnostic.errors import OptimError
from agnostic.optim._rule import Rule
from agnostic.optim._schedule import Schedule
from agnostic.optim._settings import suggest

_REGISTERED: dict[str, type] = {}


def _key(name: str) -> str:
    """The spelling that is looked up: ``"Newton-CG"`` and ``"newton_cg"`` are ``"newtoncg"``."""
    return name.lower().replace("_", "").replace("-", "")


def _qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


@functools.cache
def _built_in() -> dict[str, type]:
    from agnostic import optim

    public = [
        getattr(module, name) for module in (optim, optim.schedules) for name in module.__all__
    ]
    # The base classes are those without settings.
    return {_key(x.__name__): x for x in public if _is_recipe(x) and dataclasses.fields(x)}


def _is_recipe(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, (Rule, Schedule))


def known(base: type | tuple[type, ...] = (Rule, Schedule)) -> dict[str, type]:
    """The subclasses of `base` that have a name."""
    classes = {**_built_in(), **_REGISTERED}
    return {name: classes[name] for name in sorted(classes) if issubclass(classes[name], base)}


def register(cls: type, name: str | None) -> None:
    """Give `cls` a name. Defining a class again, as a notebook does, replaces it."""
    if not _is_recipe(cls):
        raise OptimError(
            f"Only a subclass of ag.optim.Rule or Schedule can be registered, but got {cls!r}. "
            "Pass the class first, then its name if it needs another."
        )
    name = cls.__name__ if name is None else name
    if not isinstance(name, str) or not _key(name):
        raise OptimError(f"The name of a rule must be text that is not empty, but got {name!r}.")
    holder = known().get(_key(name), cls)
    if _qualified(holder) != _qualified(cls):
        raise OptimError(
            f"The name {name!r} belongs to {_qualified(holder)}. Choose another, as in "
            f"register({cls.__name__}, name='my_{name}')."
        )
    _REGISTERED[_key(name)] = cls


def name_of(cls: type) -> str:
    """The name that `find` gives `cls` for, at the latest once it is registered."""
    classes = known()
    for name, holder in classes.items():
        if holder is cls:
            return name
    holder = classes.get(_key(cls.__name__), cls)
    return _key(cls.__name__) if _qualified(holder) == _qualified(cls) else _qualified(cls)


def find(name: Any, base: type, extra: Iterable[type] = ()) -> type:
    """The subclass of `base` with this name. Those in `extra` need not be registered."""
    what = base.__name__.lower()
    if not isinstance(name, str):
        raise OptimError(f"The name of a {what} must be text, but got a {type(name).__name__}.")
    classes = known(base)
    unnamed = {name_of(cls): cls for cls in extra if issubclass(cls, base)}
    for spelling, cls in [*unnamed.items(), *classes.items()]:
        if _key(spelling) == _key(name) or _qualified(cls) == name:
            return cls
    raise OptimError(
        f"There is no {what} named {name[:100]!r}. {suggest(name[:100], classes)} A {what} of "
        "your own must first be given to ag.optim.OptimizerFactory.register."
    )
