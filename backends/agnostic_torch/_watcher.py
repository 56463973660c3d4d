"""Noticing changes to a module, its own or a callback's, that a replay or a run would miss.

A recording holds nothing of what a model keeps in Python: attributes, containers, closures and
globals. So it is right only while all of this stays as it was.
"""

from __future__ import annotations

import pickle
import random
import sys
import weakref
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, count, islice
from operator import attrgetter, is_, length_hint
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from agnostic._internal import digest
from agnostic.train._internal import Effects, OwnValues, current_effects, is_probing, model_fallback
from agnostic_torch._fsdp import fsdp_modules, local_part, reshard
from agnostic_torch._host import to_numpy
from agnostic_torch._internals import (
    function_mode,
    memory_of,
    no_dispatch_modes,
    no_function_modes,
    without_function_mode,
)
from agnostic_torch._recording import ReadGuard, Recording, is_subclass
from agnostic_torch._replay import host_random_state

Tensors = dict[str, torch.Tensor]
_BASE = torch.nn.modules.module
_DEPTH = 8
"""How many objects or functions are followed from a module or the loss."""
_OWN_DEPTH = 3
"""The same for the code of an installed package, which is seldom what a user changes."""
_LENGTH = 4096
"""Of a longer container only the length is watched, and of a larger array nothing."""
_PLAIN = (bool, int, float, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LIBRARIES = {*sys.stdlib_module_names, "agnostic", "agnostic_torch", "numpy", "torch"}
_RECORDS = (torch.nn.Module, torch.optim.Optimizer, SimpleNamespace, Namespace, UserDict, UserList)
"""Classes of those libraries that hold what is the user's."""
_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Watcher:
    """Watches `model` and `loss`. The buffers in `caches` are the module's own to change."""

    def __init__(self, model: torch.nn.Module, loss: Any, caches: Container[str]) -> None:
        self._model, self._loss = model, loss
        self._replays: weakref.WeakSet[Any] = weakref.WeakSet()
        self.own = OwnValues(partial(_digests, model, caches))
        self._steps = 0

    def guard(self, recording: Recording) -> None:
        """Allow replays only while the model and the loss are as they are now."""
        fallback, state = model_fallback(), PythonState(self._model, self._loss)
        recording.report = fallback.run_eagerly if fallback else lambda reason: None
        recording.guards.append(state.unchanged)
        recording.replays = self._replays
        if state.hooked():
            recording.give_up("it has hooks")
        elif any(isinstance(x, torch.jit.ScriptModule) for x in self._model.modules()):
            recording.give_up("it holds TorchScript")

    @contextmanager
    def step(self, recording: Recording | None, values: Tensors, train: bool) -> Iterator[None]:
        """Around one call of the loss on `values`, from training mode."""
        effects = None if is_probing() else current_effects()
        with ExitStack() as stack:
            if recording is not None:
                stack.enter_context(self._recorded(recording, train))
            if effects is not None and train:
                if self._distrust not in effects.reviews:  # another learner
                    effects.reviews.append(self._distrust)
                    trained = {memory_of(local_part(x)) for x in values.values()}
                    own = _own_values(self._model)
                    self.own.watch(effects, [k for k, x in own.items() if memory_of(x) in trained])
                    self._steps = 0
                if self._steps < 2:
                    stack.enter_context(self._noting_unsaved(effects, values))
            yield
        self._steps += effects is not None and train

    @contextmanager
    def _recorded(self, recording: Recording, train: bool) -> Iterator[None]:
        attention = [x for x in self._model.modules() if isinstance(x, torch.nn.MultiheadAttention)]
        if any(x.batch_first and not (train and x.training) for x in attention):
            recording.give_up("a recording would turn off the fast path of its attention")
        if recording.abandoned and isinstance(function_mode(), ReadGuard):
            with without_function_mode():
                yield
            return
        state = PythonState(self._model, self._loss)
        yield
        if not state.unchanged():
            recording.flaw = "each step changes a Python attribute or variable"

    @contextmanager
    def _noting_unsaved(self, effects: Effects, saved: Container[str]) -> Iterator[None]:
        """A first step may fill caches, but a flag that it sets will be unset in a resumed run."""
        before, drawn = _attributes(self._model, saved), host_random_state()
        state = PythonState(self._model, None) if self._steps else None
        yield
        now = _attributes(self._model, saved)
        names = [k for k, x in now.items() if before.get(k, x) != x and (state or type(x) is bool)]
        if state and not names and not state.unchanged(but_for_results=True):
            names.append("a Python object")
        if host_random_state() != drawn:
            names.append("the random state of NumPy or Python")
        effects.unsaved += names

    def _distrust(self) -> None:
        """Code of the user's has run between steps. It may have changed anything."""
        for replay in self._replays:
            replay.trusted = False


def _digests(model: torch.nn.Module, caches: Container[str]) -> dict[str, str]:
    """Of the values, since a write through `data` leaves no other trace."""
    named = _own_values(model).items()
    with no_function_modes(), no_dispatch_modes():
        return {k: digest(to_numpy(x)) for k, x in named if k not in caches and not is_subclass(x)}


def _own_values(model: torch.nn.Module) -> Tensors:
    reshard(fsdp_modules(model))
    return {name: local_part(x) for name, x in named_tensors(model).items()}


class PythonState:
    """All that can be reached from `model` and `loss`, as it is now."""

    def __init__(self, model: torch.nn.Module, loss: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._views: list[Iterable[Any]] = [getattr(_BASE, "_global" + x).values() for x in _HOOKS]
        self._getters: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        pending = deque([(model, 0), (loss, 0)])
        with no_function_modes():
            while pending:
                x, depth = pending.popleft()
                if not isinstance(x, _PLAIN) and id(x) not in self._seen:
                    self._seen[id(x)] = x
                    depth = 0 if isinstance(x, torch.nn.Module) else depth
                    inside = depth + (not isinstance(x, (dict, list, tuple)))
                    pending.extend((part, inside) for part in self._watch(x, depth))
            self._leaves = [x for x in self.tensors if isinstance(x, torch.nn.Parameter)]
            self._values = self._read()

    def unchanged(self, *, but_for_results: bool = False) -> bool:
        """A result is a tensor with a graph, which was put aside and no later step can use."""
        now, then = self._read(), self._values
        if but_for_results:
            now, then = ([x for x in xs if not _is_result(x)] for xs in (now, then))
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

    def _watch(self, x: Any, depth: int) -> Iterable[Any]:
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
        elif isinstance(x, count):
            self._getters.append(x.__repr__)
        elif hasattr(type(x), "__length_hint__"):  # an iterator
            self._getters.append(partial(length_hint, x))
        elif depth >= _DEPTH or isinstance(x, ModuleType):
            pass
        elif isinstance(x, MethodType):
            return x.__self__, x.__func__
        elif isinstance(x, partial):
            return x.func, x.args, x.keywords
        elif isinstance(x, FunctionType):
            installed = "site-packages" in x.__code__.co_filename and depth >= _OWN_DEPTH
            return () if installed or _is_library(x) else self._watch_function(x)
        elif isinstance(x, type):
            if not _is_library(x):
                own = {k: v for k, v in vars(x).items() if k == "__call__" or k[:2] != "__"}
                self._getters += [partial(vars(x).get, k) for k in own if not callable(own[k])]
                return *own.values(), *x.__bases__
        elif isinstance(x, _RECORDS) or not _is_library(type(x)):
            members = [item for cls in type(x).__mro__ for item in vars(cls).items()]
            slots = [k for k, v in members if type(v) is MemberDescriptorType and k[:2] != "__"]
            self._getters += [partial(getattr, x, name, None) for name in slots]
            return getattr(x, "__dict__", None), type(x), *[getattr(x, k, None) for k in slots]
        return ()

    def _watch_function(self, fn: FunctionType) -> list[Any]:
        getters = [partial(_contents, cell) for cell in fn.__closure__ or ()]
        names, done = _names(fn.__code__), set(_LIBRARIES)
        getters += [partial(fn.__globals__.get, name) for name in names & fn.__globals__.keys()]
        for get in getters:  # which grows by what the function names in a module of settings
            if isinstance(x := get(), ModuleType) and done.isdisjoint(
                (x.__name__, _root(x.__name__))
            ):
                done.add(x.__name__)
                getters += [partial(vars(x).get, name) for name in names & vars(x).keys()]
        values = [get() for get in getters]
        for get, value in zip(getters, values, strict=True):
            if not isinstance(value, (ModuleType, type, FunctionType)):
                self._getters.append(get)
        return [*values, fn.__defaults__, vars(fn) or None]


def named_tensors(model: torch.nn.Module, *, every_name: bool = False) -> Tensors:
    buffers = model.named_buffers(remove_duplicate=not every_name)
    return {**dict(model.named_parameters()), **dict(buffers)}


def has_hooks(p: torch.Tensor) -> bool:
    return any(_FLAGS(p)[1:])


def _attributes(model: torch.nn.Module, saved: Container[str]) -> dict[str, Any]:
    """By name, something that changes with each number or tensor that a module keeps for itself."""
    found: dict[str, Any] = {}
    known = {id(x) for name, x in model.named_buffers() if name in saved}
    for prefix, part in model.named_modules():
        for name, x in (*vars(part).items(), *part._buffers.items()):
            path = f"{prefix}.{name}".lstrip(".")
            if type(x) in (bool, int, float):
                found[path] = x
            elif isinstance(x, torch.Tensor) and x.grad_fn is None and id(x) not in known:
                found[path] = id(x), weakref.ref(x), x.is_inference() or x._version
            elif isinstance(x, _GENERATORS) and not isinstance(x, random.SystemRandom):
                found[path] = pickle.dumps(x)
    return found


def _is_result(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.grad_fn is not None


def _is_library(x: Any) -> bool:
    return _root(getattr(x, "__module__", None) or "") in _LIBRARIES


def _root(module: str) -> str:
    return module.partition(".")[0]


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
