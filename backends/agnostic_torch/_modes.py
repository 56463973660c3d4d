"""Switching a module between training and evaluation, and undoing what that does to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_ABSENT = object()


class Attributes:
    """The attributes of a model's modules, and which of its parameters require gradients."""

    def __init__(self, model: torch.nn.Module) -> None:
        parts = list(model.modules())
        tables = [x for part in parts for x in (vars(part), part._buffers) if type(x) is dict]
        self._tables = [(table, table.copy()) for table in tables]
        self._flags = [(setattr, x, "training", x.training) for x in parts]
        self._flags += [
            (setattr, p, "requires_grad", p.requires_grad)
            for part in parts
            for p in part._parameters.values()
            if p is not None
        ]

    def restore(self) -> list[Any]:
        """Put them back as they were. Returns the edits that this undid, for `swap`."""
        entries = [
            (_set_item, table, key, before.get(key, _ABSENT))
            for table, before in self._tables
            for key in table.keys() | before.keys()
            if key != "training"
        ]
        return swap([x for x in entries + self._flags if _get(*x[:3]) is not x[3]])


def swap(edits: list[Any]) -> list[Any]:
    """Make `edits`, and return those that undo them."""
    undo = [(put, target, key, _get(put, target, key)) for put, target, key, _ in edits]
    for put, *arguments in edits:
        put(*arguments)
    return undo


def _get(put: Any, target: Any, key: str) -> Any:
    return getattr(target, key) if put is setattr else target.get(key, _ABSENT)


def _set_item(table: dict[str, Any], key: str, value: Any) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


class Modes:
    """Training and evaluation mode, as the model's own `train` sets them.

    That method may do anything, such as fold one weight into another. So the learner's values are
    always those of training mode, and evaluation switches from there and back.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._parts = model, list(model.modules())
        self._stays_off: set[torch.nn.Module] = set()
        self._held_off: set[torch.nn.Module] = set()
        self._resting: list[bool] = []
        self._edits: list[Any] = []

    def stale(self) -> bool:
        """Whether the model's mode has been set since `learn`."""
        return self._resting != [part.training for part in self._parts]

    def learn(self, loan: AbstractContextManager[Any]) -> None:
        """Find out what training mode does to the attributes, while `loan` guards the tensors."""
        self._resting = [part.training for part in self._parts]
        if self._model.training:
            self._stays_off = {part for part in self._parts if not part.training}
        before = Attributes(self._model)
        try:
            with loan:
                self._train()
        finally:
            self._edits = before.restore()

    def doubtful(self) -> list[str]:
        """The blocks with weights to train that are kept from training mode by us, not by `train`.

        A single layer in evaluation mode is surely meant to be so.
        """
        found: list[str] = []
        for name, part in self._model.named_modules():
            block = part in self._held_off and any(True for _ in part.children())
            if block and not name.startswith(tuple(f"{x}." for x in found)):
                found += [name] * any(p.requires_grad for p in part.parameters())
        return found

    @contextmanager
    def training(self) -> Iterator[None]:
        undo = swap(self._edits)
        try:
            yield
        finally:
            self._edits = swap(undo)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, from training mode and back."""
        self._model.eval()
        try:
            yield
        finally:
            self._train()

    @contextmanager
    def assigning(self) -> Iterator[None]:
        """Training mode for real, and then the mode that the model was in."""
        resting = [part.training for part in self._parts]
        flags = [(setattr, p, "requires_grad", p.requires_grad) for p in self._model.parameters()]
        self._train()
        yield
        self._set(resting)
        swap(flags)

    def _train(self) -> None:
        self._model.train()
        self._held_off = {part for part in self._stays_off if part.training}
        self._set([part.training and part not in self._stays_off for part in self._parts])

    def _set(self, flags: list[bool]) -> None:
        for part, training in zip(self._parts, flags, strict=True):  # each before its children
            if part.training != training:
                part.train(training)
