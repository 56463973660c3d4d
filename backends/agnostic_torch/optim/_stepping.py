"""`Stepping`: our rules, bound to the very tensors of a PyTorch optimizer's state."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, repeat
from operator import is_, is_not, itemgetter
from typing import Any

import torch

from agnostic.backend._internal import Array, Leaf, Slots
from agnostic.errors import OptimError
from agnostic.extend import StepContext, Wrapper, dtype_name, numpy_dtype
from agnostic.optim._internal import Binding, Outcome, scalar_beside
from agnostic.tree import format_path
from agnostic_torch._internals import version_of
from agnostic_torch._native import native_keys, native_rule, native_settings, plain
from agnostic_torch._param_groups import Group, by_paths, same_members
from agnostic_torch._running import _assign
from agnostic_torch._shards import is_dtensor, local
from agnostic_torch.optim._state import (
    SCALARS,
    Column,
    Entries,
    averaging_weight,
    entry_names,
    first_entry,
    fits,
    has_usual_weight,
)
from agnostic_trace.fusion import InPlaceStepper

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_OPTIONS = ("maximize", "decoupled_weight_decay", "differentiable", "capturable")


class Declined(Exception):
    """Our rules would not give PyTorch's result here. Nothing has changed."""

    def __init__(self, reason: str, *, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


class Stale(Exception):
    """The groups or the state are no longer those that were bound. Nothing has changed."""


@dataclass(frozen=True)
class _AsPyTorch(Wrapper):
    """Steps in full precision, and rounds the parameter and its state to the dtypes they have."""

    dtype: str = "float32"
    maximize: bool = False

    def _apply(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        # A recording has NumPy's namespace, which lacks bfloat16.
        dtype = getattr(ctx.xp, self.dtype, None) or numpy_dtype(self.dtype)

        def cast(x: Array, dtype: Any) -> Array:
            same = dtype_name(x.dtype) in (dtype_name(dtype), "int32")
            return x if same else ctx.xp.astype(x, dtype)

        def widened(x: Leaf) -> Leaf:
            state = {name: cast(y, x.p.dtype) for name, y in x.state.items()}
            return Leaf(x.path, x.p, -x.g if self.maximize and x.g is not None else x.g, state)

        def rounded(old: Leaf, new: Leaf) -> Leaf:
            state = {name: cast(y, old.state[name].dtype) for name, y in new.state.items()}
            return old if old.g is None else Leaf(old.path, cast(new.p, dtype), old.g, state)

        stepped, shared = self.rule._apply(ctx, [widened(x) for x in leaves], shared)
        return [rounded(*pair) for pair in zip(leaves, stepped, strict=True)], shared


class _Borrowing(Binding):
    """A binding that starts from the given slots, and never makes or copies any."""

    def __init__(self, rule: Any, params: dict[str, torch.Tensor], slots: list[Slots]) -> None:
        self._given = [slots]
        super().__init__(rule, params, assign=_assign)

    def _first_state(self, rule: Any, arrays: list[Array]) -> tuple[list[Slots], Slots]:
        if not self._given:
            raise Stale
        xp, shared = self.backend.xp, rule._shared_slots()  # which are counters
        return self._given.pop(), {x: scalar_beside(xp, arrays[0], 0, xp.int32) for x in shared}

    def load_state(self, state: Any) -> None:
        raise Stale  # a tensor has moved in memory

    def scalars(self, slot: str, leaves: list[int]) -> torch.Tensor:
        """One scalar slot of some leaves. Reading the whole state would take longer than a step."""
        stepper: Any = self._stepper
        if isinstance(stepper, InPlaceStepper):
            tables = [x for (name, _), x in stepper._scalars.leaves.items() if name == slot]
            # Beside a scalar parameter, such a slot is an array like any other.
            if len(tables) == 1 and not any(slot in stepper._per_element[x] for x in leaves):
                return self.backend.asarray(tables[0])[leaves]
        states = self._stepper.state()[0]
        return torch.stack([states[leaf][slot] for leaf in leaves])


@dataclass
class _Member:
    """A parameter that is stepped."""

    p: torch.Tensor
    part: int
    keys: dict[str, str]
    entries: Entries
    started: bool


class Stepping:
    """Making one takes a step. Later ones find out first whether anyone has changed anything."""

    def __init__(self, kind: str, defaults: Group, groups: list[Group], state: Any) -> None:
        self._kind, self._listed = kind, [list(group["params"]) for group in groups]
        names = [x for x in native_settings(kind) if x != "lr"]
        self._read = itemgetter(*names, *[x for x in _OPTIONS if all(x in g for g in groups)])
        self._parts: list[tuple[int, torch.dtype]] = []
        """Each group and dtype that has a rule."""
        self._idle: list[torch.Tensor] = []
        self._members = members = self._gather(defaults, groups, state)
        self._params = [x.p for x in members]
        tree = {f"p{index:09}": p for index, p in enumerate(self._params)}
        self._paths: list[list[str]] = [[] for _ in self._parts]
        for key, member in zip(tree, members, strict=True):
            self._paths[member.part].append(format_path([key]))
        rules = self._rules(groups)
        slots = [_slots(x, rules[x.part]) for x in members]
        self._binding = _Borrowing(by_paths(rules, self._paths), tree, slots)
        self.execution = self._binding.execution
        if self.execution != "fused":
            raise Declined(str(self.execution.reason), lasting=True)
        self._settings = [plain(self._read(group)) for group in groups]
        self._columns = _columns(members)
        self._shows = True
        """Whether the stepper may have copied a slot, as it does one with another layout."""
        self._watched: list[torch.Tensor] = []
        """The entries that were made to follow, whose own moves the stepper would not notice."""
        self._advance(groups)
        for member in members:
            if member.entries:
                state[member.p].update(member.entries)
        self._seen = _contents(state)

    def _gather(self, defaults: Group, groups: list[Group], state: Any) -> list[_Member]:
        """The parameters that have a gradient or state. The rest are noted as idle."""
        kind, members = self._kind, []
        for number, group in enumerate(groups):
            rules: dict[torch.dtype, Any] = {}
            for p in group["params"]:
                held = state.get(p) or {}
                reason = _obstacle(kind, group, p)
                if p.grad is None and (reason or not (held or kind == "SGD")):
                    self._idle.append(p)
                    continue
                if reason:
                    raise Declined(reason)
                if p.dtype not in rules:
                    rules[p.dtype] = self._rule(group, p.dtype).rule
                keys = native_keys(kind, rules[p.dtype], p)
                entries: Any = {key: held.get(key) for key in entry_names(kind, keys)}
                started = any(x is not None for x in entries.values())
                if not started and entries and p.grad is None:
                    self._idle.append(p)
                    continue
                if not started:
                    entries = {key: first_entry(kind, key, defaults, group, p) for key in entries}
                elif odd := [key for key, x in entries.items() if not fits(key, x, p)]:
                    raise Declined(f"{odd[0]!r} is missing from the state, or unlike its parameter")
                elif any(k in SCALARS and x.is_cpu and x.is_shared() for k, x in entries.items()):
                    raise Declined("the step count is in shared memory")
                elif kind == "ASGD" and not has_usual_weight(entries, group):
                    raise Declined("'mu' in the state does not follow from t0")
                if (number, p.dtype) not in self._parts:
                    self._parts.append((number, p.dtype))
                part = self._parts.index((number, p.dtype))
                members.append(_Member(p, part, keys, entries, started))
        if len({(x.p.device, local(x.p).data_ptr() or id(x.p)) for x in members}) < len(members):
            raise Declined("some parameters share memory")
        return members

    def _rule(self, group: Group, dtype: torch.dtype) -> _AsPyTorch:
        try:
            rule = native_rule(self._kind, group, dtype)
        except OptimError as error:
            raise Declined(f"our rule does not take the settings: {error}") from None
        rule = rule.replace(ns_dtype="bfloat16") if self._kind == "Muon" else rule
        maximize = self._kind != "Muon" and bool(group.get("maximize"))
        return _AsPyTorch(rule, dtype_name(dtype), maximize)

    def _rules(self, groups: list[Group]) -> list[Any]:
        return [self._rule(groups[number], dtype) for number, dtype in self._parts]

    def step(self, groups: list[Group], state: Any) -> None:
        """Take a step, or raise `Stale`."""
        if not same_members(groups, self._listed) or self._edited(state):
            raise Stale
        for p in self._idle:
            if p.grad is not None:
                raise Stale
        self._follow(groups)
        self._advance(groups)

    def _edited(self, state: Any) -> bool:
        """Whether an entry has been replaced, or written to where the binding would not see it."""
        for column in self._columns:
            if column.edited():
                return True
        if self._watched and _marks(self._watched) != self._marked:
            return True
        now = _contents(state)
        if now is not None and self._seen is not None and _same(now, self._seen):
            return False
        self._seen = now  # others may keep entries of their own beside PyTorch's
        return any(
            state.get(member.p, {}).get(key) is not x
            for member in self._members
            for key, x in member.entries.items()
        )

    def _follow(self, groups: list[Group]) -> None:
        """Take on the settings that the groups hold now."""
        rates = [groups[number]["lr"] for number, _ in self._parts]
        rates = [x if type(x) is float else float(plain(x)) for x in rates]
        settings = list(map(self._read, groups))
        if settings != self._settings and (new := list(map(plain, settings))) != self._settings:
            samples = {x.part: x.p for x in self._members}
            owned = [(groups[self._parts[part][0]], p) for part, p in samples.items()]
            if self._kind == "ASGD" or any(_obstacle(self._kind, *x) for x in owned):
                raise Stale
            stepper = self._binding._stepper
            try:
                self._binding.set_rule(by_paths(self._rules(groups), self._paths))
            except Declined:
                raise Stale from None
            self._settings = new
            self._shows |= self._binding._stepper is not stepper
        elif rates != self._binding.rates:
            if not all(0 <= rate < math.inf for rate in rates):
                raise Stale
            self._binding.rates = rates

    def _advance(self, groups: list[Group]) -> None:
        grads = [p.grad for p in self._params]
        self._binding.step_leaves(grads, {})
        some = any(map(is_, grads, repeat(None)))
        for column in self._columns:
            if column.key == "step":
                column.count(list(map(is_not, grads, repeat(None))) if some else None)
            elif column.key == "mu":
                steps = self._binding.scalars("step", column.leaves).tolist()
                own = [groups[self._parts[self._members[x].part][0]] for x in column.leaves]
                column.write(list(map(averaging_weight, steps, own)))
            else:
                column.write(self._binding.scalars(column.key, column.leaves))
        if self._shows:
            self._show()
        self._marked = _marks(self._watched) if self._watched else []

    def _show(self) -> None:
        """Bring PyTorch's entries up to date with slots that were not stepped where they lie."""
        leaves = list(self._binding.state()["leaves"].values())
        self._shows, self._watched = False, []
        for member, slots in zip(self._members, leaves, strict=True):
            for slot, key in member.keys.items():
                if key not in SCALARS and (x := member.entries[key]) is not slots[slot]:
                    self._shows |= x.data_ptr() != slots[slot].data_ptr()
                    x.data = slots[slot]
                    self._watched.append(x)


def _obstacle(kind: str, group: Group, p: torch.Tensor) -> str | None:
    """Why only PyTorch's own step gives its result, or its error, for `p`."""
    if group.get("differentiable"):
        return "differentiable=True needs a step that autograd sees"
    if group.get("capturable") and not p.is_cpu:
        return "capturable=True needs a step that a graph can capture"
    if is_dtensor(p) and kind in ("Muon", "Adafactor"):
        return "a parameter is a DTensor, and the step is not elementwise"
    if type(local(p)) not in (torch.Tensor, torch.nn.Parameter):
        return f"a parameter is a {type(local(p)).__name__}"
    if p.dtype not in _DTYPES or p.is_meta or p.device.type == "xla":
        return f"a parameter is {p.dtype} on {p.device}"
    if any(x is not None and x.layout is not torch.strided for x in (p, p.grad)):
        return "a parameter or its gradient is sparse"
    if p.grad is not None and p.grad.dtype != p.dtype:
        return "a gradient has another dtype than its parameter"
    if kind == "Muon" and (p.ndim != 2 or not p.numel()):
        return "a parameter is not a matrix"
    if kind == "Muon" and p.dtype == torch.bfloat16 and not group["nesterov"]:
        return "PyTorch normalizes a bfloat16 momentum in place when nesterov=False"
    return None


def _slots(member: _Member, rule: Any) -> Slots:
    """The state of our rule. A slot that PyTorch lacks is one that the rule does not read."""
    p, entries = member.p, member.entries
    wide = torch.promote_types(p.dtype, torch.float32)
    slots = {name: torch.zeros((), dtype=wide, device=p.device) for name in rule._leaf_slots("")}
    for slot, key in member.keys.items():
        slots[slot] = entries[key].to(p.device, copy=key in SCALARS)
    step = entries["step"] if "step" in entries else torch.tensor(member.started)
    return {**slots, "step": step.to(p.device, torch.int32, copy=True)}


def _columns(members: list[_Member]) -> list[Column]:
    """Move the scalars among the members' entries into columns."""
    alike = defaultdict(list)
    for index, member in enumerate(members):
        for key, x in member.entries.items():
            if key in SCALARS:
                alike[key, x.dtype, x.device].append(index)
    columns = []
    for (key, *_), leaves in alike.items():
        columns.append(Column(key, leaves, [members[leaf].entries[key] for leaf in leaves]))
        for leaf, x in zip(leaves, columns[-1].entries, strict=True):
            members[leaf].entries[key] = x
    return columns


def _contents(state: Any) -> list[Any] | None:
    """All entries of all parameters, or `None` if `state` holds something other than dicts."""
    try:
        return list(chain.from_iterable(map(dict.values, state.values())))
    except TypeError:
        return None


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def _marks(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), version_of(x)) for x in tensors]
