"""Noticing changes to a module, its own or a callback's, that a replay or a run would miss."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from agnostic._fingerprint import digest
from agnostic.train._compiling import model_fallback
from agnostic.train._effects import Effects, current_effects
from agnostic.train._trainable import OwnValues, is_probing
from agnostic_torch._host import to_numpy
from agnostic_torch._lending import Tensors, named_tensors
from agnostic_torch._python_state import PythonState, attributes
from agnostic_torch._recording import ReadGuard, Recording, is_subclass, memory_of
from agnostic_torch._replay import host_random_state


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
                    trained, own = set(map(memory_of, values.values())), named_tensors(self._model)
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
        if recording.abandoned and isinstance(_get_current_function_mode(), ReadGuard):
            with _pop_mode_temporarily():
                yield
            return
        state = PythonState(self._model, self._loss)
        yield
        if not state.unchanged():
            recording.flaw = "each step changes a Python attribute or variable"

    @contextmanager
    def _noting_unsaved(self, effects: Effects, saved: Container[str]) -> Iterator[None]:
        """A first step may fill caches, but a flag that it sets will be unset in a resumed run."""
        before, drawn = attributes(self._model, saved), host_random_state()
        state = PythonState(self._model, None) if self._steps else None
        yield
        now = attributes(self._model, saved)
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
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        named = named_tensors(model).items()
        return {k: digest(to_numpy(x)) for k, x in named if k not in caches and not is_subclass(x)}
