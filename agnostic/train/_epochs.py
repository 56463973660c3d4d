"""Telling a loader the epoch: its samplers, data sets, transforms and collate function alike."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from agnostic.backend._arrays import is_array

_CONTAINERS = (list, tuple, dict)
_FEW = 100
"""A longer list is searched only if it starts with a part, since it may hold all the examples."""


def set_epoch(loader: Any, epoch: int) -> None:
    """Call each `set_epoch` in `loader`. A wrapper comes after its parts, and has the last word."""
    for method in dict.fromkeys([part.set_epoch for part in _listeners(loader)]):
        method(epoch)


def out_of_reach(loader: Any) -> list[Any]:
    """The parts with a `set_epoch` of which persistent workers have taken their copies already."""
    return [
        part
        for x in _parts(loader, {})
        if _attributes(x).get("persistent_workers") and getattr(x, "_iterator", x) is not None
        for part in _listeners([getattr(x, "dataset", None), getattr(x, "collate_fn", None)])
        if not any(map(_is_shared, _attributes(part).values()))
    ]


def _listeners(root: Any) -> list[Any]:
    return [x for x in _parts(root, {}) if callable(getattr(x, "set_epoch", None))]


def _parts(x: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Whatever `x` is made of that could yield, hold or change examples, and last `x` itself."""
    if id(x) not in seen:
        seen[id(x)] = x
        for inner in _inside(x):
            if type(inner) in _CONTAINERS or _is_part(inner):
                yield from _parts(inner, seen)
        yield x


def _inside(x: Any) -> Iterable[Any]:
    if isinstance(x, MethodType):
        return [x.__self__]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if type(x) in _CONTAINERS:
        items = x.values() if isinstance(x, dict) else x
        return items if len(x) <= _FEW or any(map(_is_part, islice(items, 1))) else ()
    return _attributes(x).values()


def _attributes(x: Any) -> dict[str, Any]:
    slots = [name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(x, name, None) for name in slots if not name.startswith("__")}
    return {**found, **getattr(x, "__dict__", {})}


def _is_part(x: Any) -> bool:
    if type(x) in _CONTAINERS or isinstance(x, (str, bytes, type, FunctionType, ModuleType)):
        return False
    uses = ("set_epoch", "__iter__", "__getitem__", "__call__")
    return not is_array(x) and any(hasattr(type(x), name) for name in uses)


def _is_shared(x: Any) -> bool:
    """Whether `x` lies in memory that worker processes see too."""
    if is_array(x):
        return hasattr(x, "is_shared") and bool(x.is_shared())
    return type(x).__module__.startswith("multiprocessing.sharedctypes")
