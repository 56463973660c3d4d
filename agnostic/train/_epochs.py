"""Telling the epoch to every part of a loader that has a `set_epoch`."""

from __future__ import annotations

import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

_CONTAINERS = (list, tuple, dict, deque)
_FEW = 100
"""A longer list may hold all the examples. It is searched only if this many show a `set_epoch`."""


def set_epoch(loader: Any, epoch: int, made_by: Any = None) -> None:
    """Call each `set_epoch` in `loader`. A wrapper comes after its parts, and has the last word.

    If the function that `loader` was `made_by` calls one itself, it decides for the inner parts.
    """
    if "set_epoch" in getattr(getattr(made_by, "__code__", None), "co_names", ()):
        parts = [loader, getattr(loader, "sampler", None)]
    else:
        parts = parts_of(loader)
    for method in dict.fromkeys(filter(None, map(_setter, parts))):
        method(epoch)


def out_of_reach(loader: Any) -> list[Any]:
    """The parts with a `set_epoch` of which persistent workers have taken their copies already."""
    return [
        part
        for x in parts_of(loader)
        if _attributes(x).get("persistent_workers") and getattr(x, "_iterator", x) is not None
        for part in parts_of([getattr(x, "dataset", None), getattr(x, "collate_fn", None)])
        if _setter(part) and not any(map(_is_shared_number, _attributes(part).values()))
    ]


def _setter(x: Any) -> Callable[[int], Any] | None:
    """The `set_epoch` of `x`. One that needs more than the epoch is for its owner to call."""
    with suppress(Exception):  # a `__getattr__` of the user's may raise anything
        inspect.signature(method := x.set_epoch).bind(0)
        return method
    return None


def parts_of(root: Any) -> list[Any]:
    """Whatever `root` is made of that could yield, hold or change examples, each after its own."""
    found: list[Any] = []

    def inside(x: Any) -> Iterator[Any]:
        if isinstance(x, MethodType):
            yield x.__self__
        elif isinstance(x, partial):
            yield from (x.func, x.args, x.keywords)
        elif isinstance(x, _CONTAINERS):
            items, start = iter(x.values() if isinstance(x, dict) else x), len(found)
            yield from islice(items, _FEW)
            if len(x) > _FEW and any(map(_setter, found[start:])):
                yield from items
        yield from _attributes(x).values()

    seen, pending = {id(root)}, [(root, inside(root))]
    while pending:
        for x in pending[-1][1]:
            kind: Any = type(x)
            if id(x) not in seen and _is_part(kind):
                seen.add(id(x))
                pending.append((x, inside(x)))
                break
        else:
            found.append(pending.pop()[0])
    return found


def _attributes(x: Any) -> dict[str, Any]:
    slots = [name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(x, name, None) for name in slots if not name.startswith("__")}
    return {**found, **getattr(x, "__dict__", {})}


@lru_cache(256)
def _is_part(kind: Any) -> bool:
    if issubclass(kind, (str, bytes, type, FunctionType, ModuleType)):
        return False
    array = hasattr(kind, "shape") and hasattr(kind, "dtype") and not hasattr(kind, "set_epoch")
    uses = ("set_epoch", "__iter__", "__getitem__", "__call__")
    return not array and any(name in dir(kind) for name in uses)


def _is_shared_number(x: Any) -> bool:
    """Whether `x` could hold the epoch in memory that worker processes see too."""
    if hasattr(type(x), "is_shared"):
        return math.prod(x.shape) == 1 and bool(x.is_shared())
    return type(x).__module__.startswith("multiprocessing.sharedctypes")
