"""Reading and writing the state of PyTorch's own optimizers, and of the drop-in."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from agnostic import optim
from agnostic.backend import convert
from agnostic.backend._internal import placed_like
from agnostic.errors import OptimError, PortError
from agnostic.optim._internal import named_rates
from agnostic.port._internal import (
    ROUGH_MUON,
    Group,
    ImportPlan,
    OptimizerInfo,
    Remarks,
    rule_groups,
    slot_shapes,
)
from agnostic_torch import optim as replacements
from agnostic_torch._host import from_numpy
from agnostic_torch._native import SLOTS, UNCOUNTED, native_rule, scalar_options
from agnostic_torch._optimizer import Optimizer as DropIn
from agnostic_torch._param_groups import listed
from agnostic_torch._port import _transformers
from agnostic_torch._port._schedulers import Scheduler, bare
from agnostic_torch._shards import overwrite

_PORTED = [kind for kind in SLOTS if kind != "ASGD"]


class TorchOptimizers:
    """An optimizer, or a list of those that share a model as Muon and AdamW do, with schedulers."""

    def __init__(
        self,
        optimizers: Any,
        schedulers: Any,
        interval: int | None,
        tensors: dict[str, torch.Tensor],
        problems: Remarks,
    ) -> None:
        optimizers, schedulers = _several(optimizers), _several(schedulers)
        paired: dict[int, Any] = {}
        for scheduler in schedulers:
            stepped = bare(getattr(scheduler, "optimizer", None))
            own = [i for i, x in enumerate(optimizers) if x is stepped]
            if paired.setdefault(own[0] if own else 0, scheduler) is not scheduler:
                raise PortError("Expected at most one scheduler for each of the given optimizers.")
        self._parts = [
            TorchOptimizerState(x, paired.get(i), interval, tensors, problems)
            for i, x in enumerate(optimizers)
        ]
        infos = [part.described for part in self._parts]
        owners: dict[str, OptimizerInfo] = {}
        for index, info in enumerate(infos):
            for name, group in info.groups.items():
                group.clock = group.clock if len(infos) == 1 else index
                if owners.setdefault(name, info) is not info:
                    problems.add("two optimizers step it, which nothing else can follow.", name)
        self.described = OptimizerInfo(
            " and ".join(info.name for info in infos),
            {name: info.groups[name] for name, info in owners.items()},
            lambda name: owners[name].slots(name),
            caveats=list(dict.fromkeys(x for info in infos for x in info.caveats)),
            sees_clipping=False,
        )

    def doubts(self) -> list[str]:
        """Why the position of a schedule is not clear."""
        return [doubt for part in self._parts if (doubt := part.doubt())]

    def load(self, plan: ImportPlan) -> None:
        """Take on the state that `plan` has."""
        groups = self.described.groups  # as the plan has left them
        for part in self._parts:
            part.described.groups = {k: groups[k] for k in part.described.groups if k in groups}
            part.load(plan)


def _several(given: Any) -> list[Any]:
    several = given if isinstance(given, list | tuple) else [given]
    return [bare(x) for x in several if x is not None]


class TorchOptimizerState:
    """An optimizer and its scheduler, for a model with these `tensors`."""

    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        interval: int | None,
        tensors: dict[str, torch.Tensor],
        problems: Remarks,
    ) -> None:
        self._optimizer, self._tensors, self._kind = optimizer, tensors, type(optimizer).__name__
        self._scheduler = None if scheduler is None else Scheduler(scheduler, optimizer, interval)
        self._hugging_face = _transformers.is_adafactor(optimizer)
        if self._hugging_face and optimizer.defaults["relative_step"]:
            self._scheduler = None  # which only reports the rates
        self.described = OptimizerInfo(self._kind, {}, self._slots, sees_clipping=False)
        self.steps: int | None = None
        native = self._kind in _PORTED and type(optimizer) in [
            getattr(module, self._kind) for module in (torch.optim, replacements)
        ]
        native = native or self._hugging_face
        if not (native or isinstance(optimizer, DropIn)):
            problems.add(
                f"The optimizer {self._kind} is not supported. Use agnostic_torch.Optimizer or one "
                f"of torch.optim's {', '.join(_PORTED)}, or leave it out to move the weights."
            )
            return
        names = {x: name for name, x in tensors.items()}
        if strangers := [p for p in listed(optimizer.param_groups) if p not in names]:
            problems.add(
                f"The optimizer has {len(strangers)} parameters that are not the model's. Pass a "
                "module that holds them all, such as an nn.ModuleDict."
            )
        self._index = {
            names[p]: index
            for index, group in enumerate(optimizer.param_groups)
            for p in group["params"]
            if p in names and p.requires_grad
        }
        groups = self._native_groups(problems) if native else self._rule_groups(names, problems)
        if self._scheduler is not None:
            both = {(group, self._index[name]) for name, group in groups.items()}
            applied = {x: self._scheduler.applied(x[0], x[1], self.steps) for x in both}
            groups = {name: applied[x, self._index[name]] for name, x in groups.items()}
            self.described.caveats += self._scheduler.caveats()
        self.described.groups = groups
        if self._hugging_face:
            for group, index in {group: self._index[k] for k, group in groups.items()}.items():
                settings = optimizer.param_groups[index]
                self.described.caveats += _transformers.adafactor_caveats(settings, group)
        if native and self._kind == "Muon":
            self.described.caveats.append(ROUGH_MUON)

    def doubt(self) -> str | None:
        """Why the position of the schedule is not clear, if it is not."""
        return self._scheduler.doubt(self.steps) if self._scheduler else None

    def _native_groups(self, problems: Remarks) -> dict[str, Group]:
        counted = [int(x["step"]) for x in self._optimizer.state.values() if "step" in x]
        self.steps = None if self._kind in UNCOUNTED else max(counted, default=0)

        @functools.cache
        def group_of(index: int, axes: int, dtype: torch.dtype) -> Group:
            settings = self._optimizer.param_groups[index]
            if self._hugging_face:
                return alike(index, _transformers.adafactor_rule(settings, axes))
            return alike(index, _rule(self._kind, settings, dtype))

        @functools.cache
        def alike(index: int, rule: optim.Rule) -> Group:
            return Group(rule, self.steps, clock="scheduler")

        try:
            return {
                name: group_of(index, self._tensors[name].ndim, self._tensors[name].dtype)
                for name, index in self._index.items()
            }
        except OptimError as error:
            problems.add(f"The optimizer's settings are not supported: {error}")
            return {}

    def _rule_groups(self, names: dict[torch.Tensor, str], problems: Remarks) -> dict[str, Group]:
        if self._optimizer._averages.aside is not None:
            problems.add("The optimizer is in eval mode. Call optimizer.train() first.")
        if any(group.get("maximize") for group in self._optimizer.param_groups):
            problems.add("maximize=True has no counterpart elsewhere. Negate the loss.")
        params = listed(self._optimizer.param_groups)
        self._running = running = self._optimizer._ready(params, [None] * len(params))
        if running is None:
            return {}
        rates = [[lr for *_, lr in named_rates(x.rule)] for x in running._rules]
        if self._scheduler is not None and any(x != own[0] for own in rates for x in own):
            problems.add(
                "A scheduler scales several rates within one parameter group. Give each rule a "
                "group of its own, as in {'params': ..., 'rule': ...}."
            )
        binding = running.binding
        bound = zip(running._bound, binding.tree.paths, strict=True)
        self._paths = {names[p]: path for p, path in bound if names.get(p) in self._index}
        groups, caveats = rule_groups(binding.rule, self._paths, binding.shared(), problems)
        self.described.caveats += caveats
        self.steps = max((group.count or 0 for group in groups.values()), default=0)
        return groups

    def _slots(self, name: str) -> dict[str, Any]:
        state = self._optimizer.state.get(self._tensors[name], {})
        if isinstance(self._optimizer, DropIn):
            return state
        found = {x: state[key] for x, key in self._keys(name).items() if state.get(key) is not None}
        return found if self._kind in UNCOUNTED else {"step": state.get("step", 0), **found}

    def _keys(self, name: str) -> dict[str, str]:
        """PyTorch's name for each slot that a tensor has, other than its step count."""
        rule, shape = self.described.groups[name].rule, tuple(self._tensors[name].shape)
        keys = (
            _transformers.adafactor_keys(rule, shape) if self._hugging_face else SLOTS[self._kind]
        )
        unused = [slot for slot, x in slot_shapes(rule, shape).items() if x is None]
        return {slot: keys[slot] for slot in rule._leaf_slots("") if slot not in ("step", *unused)}

    def load(self, plan: ImportPlan) -> None:
        """Take on the state that `plan` has."""
        groups = self.described.groups
        if not isinstance(self._optimizer, DropIn):
            for name in groups:
                self._load_native(name, plan.slots(name))
        elif groups:
            self._load_drop_in(plan)
        if self._scheduler is not None:
            shared = plan.shared()
            self._scheduler.move_to(
                {self._index[k]: shared[x] for k, x in groups.items() if x in shared}
            )

    def _load_drop_in(self, plan: ImportPlan) -> None:
        state, shared = dict(self._optimizer.state), self._running.binding.shared()
        for name in self.described.groups:
            slots = plan.slots(name, residual=True)
            p = self._tensors[name]
            state[p] = {slot: placed_like(x, p, copy=False) for slot, x in slots.items()}
        shared = convert(plan.rule_shared(shared), "torch")
        self._optimizer.state = state  # the next step binds to this
        self._optimizer._shared = shared

    def _load_native(self, name: str, slots: dict[str, np.ndarray]) -> None:
        p, state, keys = self._tensors[name], self._optimizer.state, self._keys(name)
        group, step = self._optimizer.param_groups[self._index[name]], int(slots["step"])
        if self._kind == "SGD" and not (step and keys):
            state.pop(p, None)  # SGD tells its first step by the lack of a buffer
            return
        scalar = scalar_options(self._kind, group, p)
        if self._hugging_face:
            state[p].update(step=step, RMS=0)
        elif self._kind not in UNCOUNTED:
            state[p]["step"] = torch.tensor(step, **scalar)
        for slot, key in keys.items():
            x = from_numpy(slots[slot], copy=False)
            if slot == "mu_product":
                state[p][key] = x.to(**scalar)
            elif self._hugging_face:  # in float32 for half precision, and without the averaged axis
                averaged = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}.get(key)
                state[p][key] = placed_like(x.squeeze(averaged) if averaged else x, p, copy=False)
            elif x.shape == p.shape:
                state[p][key] = overwrite(torch.empty_like(p), x)
            else:
                state[p][key] = placed_like(x.to(p.dtype), p, copy=False)


def _rule(kind: str, group: dict[str, Any], dtype: torch.dtype) -> optim.Rule:
    if group.get("maximize"):
        raise OptimError("maximize=True has no counterpart elsewhere. Negate the loss.")
    return native_rule(kind, group, dtype)
