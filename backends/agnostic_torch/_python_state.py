"""What a model keeps in Python: attributes, containers, closures and globals.

A recording holds none of it, so it is right only while all of this stays as it was.
"""

from __future__ import annotations

import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import chain, islice
from operator import attrgetter, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_BASE = torch.nn.modules.module
_DEPTH = 4
"""How many objects or functions are followed from a module or the loss."""
_LENGTH = 1024
"""Of a longer container only the length is watched, and of a larger array nothing."""
_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LIBRARIES = {*sys.stdlib_module_names, "agnostic", "agnostic_torch", "numpy", "torch"}
_RECORDS = {"types", "argparse"}  # SimpleNamespace and Namespace hold users' settings
_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class PythonState:
    """All that can be reached from `model` and `loss`, as it is now."""

    def __init__(self, model: torch.nn.Module, loss: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._views: list[Iterable[Any]] = [getattr(_BASE, "_global" + x).values() for x in _HOOKS]
        self._getters: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        pending = deque([(model, 0), (loss, 0)])
        with torch._C.DisableTorchFunction():
            while pending:
                x, depth = pending.popleft()
                if not isinstance(x, _PLAIN) and id(x) not in self._seen:
                    self._seen[id(x)] = x
                    depth = 0 if isinstance(x, torch.nn.Module) else depth
                    inside = depth + (not isinstance(x, (dict, list, tuple)))
                    pending.extend((part, inside) for part in self._watch(x, depth < _DEPTH))
            self._leaves = [x for x in self.tensors if isinstance(x, torch.nn.Parameter)]
            self._values = self._read()

    def unchanged(self) -> bool:
        now, then = self._read(), self._values
        return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_same, now, then)))

    def hooked(self) -> bool:
        """Whether a module or a parameter has a hook, which may be there for what it does aside."""
        modules = [x for x in self._seen.values() if isinstance(x, torch.nn.Module)]
        tables = [getattr(part, name, None) for part in modules for name in _HOOKS]
        tables += [getattr(_BASE, "_global" + name) for name in _HOOKS]
        return any(tables) or any(map(has_hooks, self._leaves))

    def _read(self) -> list[Any]:
        flags = map(_FLAGS, self._leaves)
        return [*chain(*self._views, *flags), *[get() for get in self._getters]]

    def _watch(self, x: Any, follow: bool) -> Iterable[Any]:
        """Start to watch `x` itself, and return what it holds."""
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
        elif isinstance(x, (dict, list, tuple, set, deque)):
            view = x.values() if isinstance(x, dict) else x
            if len(x) > _LENGTH:
                self._getters.append(x.__len__)
            elif not isinstance(x, tuple):
                self._views.append(view)
            return islice(view, _LENGTH)
        elif isinstance(x, np.ndarray) and x.size <= _LENGTH:
            self._getters.append(x.tobytes)
        elif isinstance(x, _GENERATORS) and not isinstance(x, random.SystemRandom):
            self._getters.append(partial(pickle.dumps, x))
        elif not follow or isinstance(x, ModuleType):
            pass
        elif isinstance(x, MethodType):
            return x.__self__, x.__func__
        elif isinstance(x, partial):
            return x.func, x.args, x.keywords
        elif isinstance(x, FunctionType):
            return () if _is_library(x) else self._watch_function(x)
        elif isinstance(x, type):
            if not _is_library(x):
                own = {k: v for k, v in vars(x).items() if k == "__call__" or k[:2] != "__"}
                self._getters += [partial(vars(x).get, k) for k in own if not callable(own[k])]
                return *own.values(), *x.__bases__
        elif hasattr(x, "__dict__"):
            ours = isinstance(x, torch.nn.Module) or type(x).__module__ in _RECORDS
            return (vars(x), type(x)) if ours or not _is_library(type(x)) else ()
        return ()

    def _watch_function(self, fn: FunctionType) -> list[Any]:
        getters = [partial(_contents, cell) for cell in fn.__closure__ or ()]
        names = [name for name in _names(fn.__code__) if name in fn.__globals__]
        getters += [partial(fn.__globals__.get, name) for name in names]
        values = [get() for get in getters]
        for get, value in zip(getters, values, strict=True):
            if not isinstance(value, (ModuleType, type, FunctionType)):
                self._getters.append(get)
        return [*values, fn.__defaults__]


def has_hooks(p: torch.Tensor) -> bool:
    return any(_FLAGS(p)[1:])


def attributes(model: torch.nn.Module, saved: Container[str]) -> dict[str, Any]:
    """By name, something that changes with each number or tensor that a module keeps for itself.

    A tensor with a graph is a result that was put aside, which no later step can use.
    """
    found: dict[str, Any] = {}
    known = {id(x) for name, x in model.named_buffers() if name in saved}
    for prefix, part in model.named_modules():
        for name, x in (*vars(part).items(), *part._buffers.items()):
            path = f"{prefix}.{name}".lstrip(".")
            if type(x) in (int, float):
                found[path] = x
            elif isinstance(x, torch.Tensor) and x.grad_fn is None and id(x) not in known:
                found[path] = id(x), weakref.ref(x), x.is_inference() or x._version
            elif isinstance(x, _GENERATORS) and not isinstance(x, random.SystemRandom):
                found[path] = pickle.dumps(x)
    return found


def _is_library(x: Any) -> bool:
    return (getattr(x, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names(x) for x in code.co_consts if isinstance(x, CodeType)])


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _PLAIN) and bool(a == b)
