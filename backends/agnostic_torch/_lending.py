"""Putting the learner's values into a module for one step, and taking them out again.

The module's own `Parameter` objects are given the values as their `data`. So whatever refers to
them, such as a hook, a list or a closure, works on what is being trained.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from contextlib import ExitStack, nullcontext
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agnostic.errors import DataError
from agnostic_torch._internals import memory_of, memory_users, no_dispatch_modes, no_function_modes
from agnostic_torch._keyed_draws import KeyedDraws
from agnostic_torch._recording import current_recording, is_subclass, written_by
from agnostic_torch._watcher import PythonState, Tensors, named_tensors


class TensorView(NamedTuple):
    """A tensor that is part of one of the model's, and `base`, which has that one's layout."""

    tensor: Tensor
    name: str
    base: Tensor


class Loan(KeyedDraws):
    """Inside it, `model` holds `values`. Afterwards both are as they were.

    `views` are the other tensors that share the memory of one of the model's.
    """

    def __init__(
        self, model: torch.nn.Module, values: Tensors, views: list[TensorView], key: Tensor
    ) -> None:
        super().__init__(key)
        self._model, self._values, self._views = model, values, views
        self.tensors = named_tensors(model, every_name=True)
        if missing := [name for name in values if name not in self.tensors]:
            raise DataError(f"The module no longer has {missing[0]!r}. Call trainable on it again.")
        self.changed: Tensors = {}
        """Afterwards, what the model wrote or assigned, by name. It may also have set `None`."""
        self.copies: Tensors = {}
        """The buffers are copied outright, since some code writes to them without saying so."""
        self.replaced: set[str] = set()
        """Afterwards, the names that the model gave another tensor, or other `data`."""
        self.shared: set[tuple[str, str]] = set()
        """Afterwards, the pairs of names that this left on the same memory."""
        self._given: Tensors = {}  # the values, with the copies in place of the buffers
        self._rebound: Tensors = {}  # the last data of each buffer that lost its name to another
        self._final: Tensors = {}  # what a view that the model has kept may be a view of
        self._uses: dict[str, int] = {}
        self._written: set[int] = set()
        self._ignored: set[str] = set()
        self._lent = set(map(memory_of, values.values()))
        self._before: dict[int, Tensor] = {}

    def __enter__(self) -> Any:
        with ExitStack() as undo:
            for name, x in self._values.items():
                if not isinstance(self.tensors[name], torch.nn.Parameter):
                    self.copies[name] = x.detach().clone()
            self._given = lent = self._values | self.copies
            self._uses = {name: memory_users(x) for name, x in lent.items()}
            for view, name, base in self._views:
                if name in lent:
                    self._lend(undo, view, _same_view(view, base, lent[name]))
            for name, x in lent.items():
                self._lend(undo, self.tensors[name], x)
            undo.callback(self._collect, {name: slot_of(self._model, name) for name in lent})
            super().__enter__()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._undo.close()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for memory in map(memory_of, written_by(op, args, kwargs or {})):
            self._written.add(memory)
            if memory in self._lent:
                for x in self._values.values():
                    if memory_of(x) == memory and id(x) not in self._before:
                        self._before[id(x)] = x.detach().clone()
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _lend(self, undo: ExitStack, own: Tensor, value: Tensor) -> None:
        if recording := current_recording():
            recording.stand_ins[id(own)] = value
            undo.callback(recording.stand_ins.pop, id(own))
        # A recording must not see this, but a subclass that does its own dispatching has to.
        hidden = nullcontext if is_subclass(own) else no_dispatch_modes
        with no_function_modes(), hidden():
            undo.callback(put_back, own, own.data, own.grad_fn, own.grad if own.is_leaf else None)
            own.grad, own.data = None, value

    def ignore_changed_parameters(self) -> None:
        """Leave out of `changed` the parameters that have been changed by now."""
        self._ignored = {
            k
            for k, x in self._values.items()
            if k not in self.copies and (self.wrote_to(k) or _place(self.tensors[k]) != _place(x))
        }

    def wrote_to(self, name: str) -> bool:
        """Whether the model changed in place the value that it was lent."""
        return name in self._given and memory_of(self._given[name]) in self._written

    def update_views(self, loss: Any) -> list[str]:
        """Afterwards, add the views that the model has kept, and drop those of replaced tensors.

        What still refers to a replaced tensor keeps the value that it had in the loan, and no later
        loan reaches it. Returns the names of those. Searching the model is slow, so that is done
        only if something new may hold a value's memory.
        """
        lent = self._given
        ours = {k: k in self.changed and not self._before for k in lent}
        if not self.replaced and all(
            memory_users(x) <= self._uses[k] + ours[k] for k, x in lent.items()
        ):
            return []
        parted = {view.name for view in self._views if view.name in self.replaced}
        with no_function_modes(), no_dispatch_modes():
            for x, name, base in self._views:
                if name in parted:
                    x.data = _same_view(x, base, lent[name]).clone()
            for name in self._rebound:
                (table, key), own = slot_of(self._model, name), self.tensors[name]
                table[key] = own.detach().requires_grad_(own.requires_grad)
            # New views count only in the model: the loss may close over the caller's own values.
            held = {id(x): x for x in PythonState(self._model, None).tensors}
            reachable = set(
                map(id, PythonState(self._model, loss).tensors if self._rebound else ())
            )
            for name, last in self._rebound.items():
                (table, key), own = slot_of(self._model, name), self.tensors[name]
                if name in parted or id(own) in reachable:
                    own.data = last.clone()
                    parted.add(name)
                else:
                    table[key] = own
            kept = [x for x in self._views if x.name not in parted and id(x.tensor) in held]
            known = {id(x) for x in (*self.tensors.values(), *[view.tensor for view in kept])}
            others = [x for x in held.values() if id(x) not in known]
            self._views[:] = kept + views_of(self._final, others)
        return sorted(parted)

    def _collect(self, slots: dict[str, tuple[Any, str]]) -> None:
        """Read all names before any value is put back, since one may now hold another's tensor."""
        found: Tensors = {}
        for name, value in self._given.items():
            (table, key), own = slots[name], self.tensors[name]
            now = table[key] if key in table else None  # noqa: SIM401 (a script module's has no get)
            if now is not own:
                table[key] = own
                if name in self.copies:
                    self._rebound[name] = own.detach()
            if now is not own or _place(own) != _place(value):
                self.replaced.add(name)
            if now is None:
                self.changed[name] = None
                continue
            found[name] = now
            if name not in self.replaced:
                self._final[name] = value
            elif now.layout is torch.strided and now.is_contiguous():  # as in the next loan
                self._final[name] = now.detach()
            if name not in self._ignored and (name in self.replaced or self.wrote_to(name)):
                self.changed[name] = now.detach().clone() if self._before else now.detach()
        if buffers := self.replaced & self.copies.keys():
            self.shared = sharing_memory(found, buffers)
        for value in self._values.values():
            if id(value) in self._before:
                value.data.copy_(self._before[id(value)])


def put_back(own: Tensor, data: Tensor, graph: Any, grad: Tensor | None) -> None:
    with no_function_modes():
        if graph is None and own.grad_fn is not None:  # a buffer that took in a trained value
            own.detach_()
        own.grad, own.data = None, data
        own.grad = grad


def slot_of(model: torch.nn.Module, name: str) -> tuple[Any, str]:
    *path, key = name.split(".")
    for step in path:
        model = model._modules[step]
    return model._parameters if key in model._parameters else model._buffers, key


def _place(x: Tensor) -> Any:
    with no_function_modes():
        strided = x.layout is torch.strided
        return x.shape, x.dtype, strided and (memory_of(x), x.stride(), x.storage_offset())


def _same_view(view: Tensor, base: Tensor, value: Tensor) -> Tensor:
    """The part of `value` that `view` is of `base`."""
    if value.stride() != base.stride():
        raise DataError(
            "The module keeps a view of a weight whose strides have changed. Take the view in "
            "forward instead."
        )
    offset = view.storage_offset() - base.storage_offset() + value.storage_offset()
    return value.detach().as_strided(view.shape, view.stride(), offset)


def views_of(named: Tensors, others: list[Tensor]) -> list[TensorView]:
    """Those of `others` that are views of a named tensor."""
    groups, known = _by_memory(named), set(map(id, named.values()))
    return [
        TensorView(x, name, named[name].detach())
        for x in others
        if id(x) not in known
        for name in groups.get(memory_of(x), ())
        if _overlap(x, named[name]) == x.numel() > 0
    ]


def sharing_memory(named: Tensors, among: Container[str]) -> set[tuple[str, str]]:
    """The pairs of names whose tensors have an element in common, and of which one is `among`."""
    with no_function_modes(), no_dispatch_modes():
        return {
            (a, b)
            for names in _by_memory(named).values()
            for a, b in combinations(names, 2)
            if (a in among or b in among) and _overlap(named[a], named[b])
        }


def _by_memory(named: Tensors) -> dict[int, list[str]]:
    groups = defaultdict(list)
    for name, x in named.items():
        groups[memory_of(x)].append(name)
    return groups


def _overlap(a: Tensor, b: Tensor) -> int:
    """How many elements of `a` are in `b`, which has the same storage."""
    if a.dtype != b.dtype or _last(a) < b.storage_offset() or _last(b) < a.storage_offset():
        return 0
    if _place(a) == _place(b):
        return a.numel()
    marks = torch.zeros(a.untyped_storage().nbytes() // a.element_size(), dtype=torch.bool)
    marks.as_strided(b.shape, b.stride(), b.storage_offset()).fill_(True)
    return int(marks.as_strided(a.shape, a.stride(), a.storage_offset()).sum())


def _last(x: Tensor) -> int:
    """The position in its storage of the last element of `x`."""
    return x.storage_offset() + sum((n - 1) * k for n, k in zip(x.shape, x.stride(), strict=True))
