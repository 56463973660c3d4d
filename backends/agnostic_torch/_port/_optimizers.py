"""Reading and writing the state of PyTorch's own optimizers, and of the drop-in."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from agnostic import optim
from agnostic.backend import convert
from agnostic.errors import OptimError
from agnostic.port._internal import Group, ImportPlan, OptimizerInfo, Remarks, rule_groups
from agnostic_torch._host import from_numpy
from agnostic_torch._optimizer import Optimizer as DropIn
from agnostic_torch._port._schedulers import Scheduler
from agnostic_torch._running import _number, listed

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
# PyTorch's name for each slot of our rule of the same name.
_SLOTS: dict[str, dict[str, str]] = {
    "SGD": {"m": "momentum_buffer"},
    "Adam": {**_MOMENTS, "v_max": "max_exp_avg_sq"},
    "AdamW": {**_MOMENTS, "v_max": "max_exp_avg_sq"},
    "NAdam": {**_MOMENTS, "mu_product": "mu_product"},
    "RAdam": _MOMENTS,
    "Adamax": {"m": "exp_avg", "v": "exp_inf"},
    "Adagrad": {"v": "sum"},
    "Adadelta": {"v": "square_avg", "u": "acc_delta"},
    "RMSprop": {"m": "momentum_buffer", "v": "square_avg", "g_mean": "grad_avg"},
    "Rprop": {"previous": "prev", "step_size": "step_size"},
}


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
        self.described = OptimizerInfo(self._kind, {}, self._slots, sees_clipping=False)
        self.steps: int | None = None
        native = self._kind in _SLOTS and type(optimizer) is getattr(torch.optim, self._kind)
        if not (native or isinstance(optimizer, DropIn)):
            problems.add(
                f"The optimizer {self._kind} is not supported. Use agnostic_torch.Optimizer or one "
                f"of torch.optim's {', '.join(_SLOTS)}, or leave it out to move the weights."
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

    def doubt(self) -> str | None:
        """Why the position of the schedule is not clear, if it is not."""
        return self._scheduler.doubt(self.steps) if self._scheduler else None

    def _native_groups(self, problems: Remarks) -> dict[str, Group]:
        counted = [int(x["step"]) for x in self._optimizer.state.values() if "step" in x]
        self.steps = None if self._kind == "SGD" else max(counted, default=0)
        try:
            rules = [_rule(self._kind, group) for group in self._optimizer.param_groups]
        except OptimError as error:
            problems.add(f"The optimizer's settings are not supported: {error}")
            return {}
        groups = [Group(rule, self.steps, clock="scheduler") for rule in rules]
        return {name: groups[index] for name, index in self._index.items()}

    def _rule_groups(self, names: dict[torch.Tensor, str], problems: Remarks) -> dict[str, Group]:
        if self._optimizer._averages.aside is not None:
            problems.add("The optimizer is in eval mode. Call optimizer.train() first.")
        if any(group.get("maximize") for group in self._optimizer.param_groups):
            problems.add("maximize=True has no counterpart elsewhere. Negate the loss.")
        params = listed(self._optimizer.param_groups)
        self._running = running = self._optimizer._ready(params, [None] * len(params))
        if running is None:
            return {}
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
        wanted = self.described.groups[name].rule._leaf_slots("")
        known = {**_SLOTS[self._kind], "step": "step"}
        found = {x: state[known[x]] for x in wanted if state.get(known[x]) is not None}
        return found if self._kind == "SGD" else {"step": 0, **found}

    def load(self, plan: ImportPlan) -> None:
        """Take on the state that `plan` has."""
        groups = self.described.groups
        if not isinstance(self._optimizer, DropIn):
            for name in groups:
                self._load_native(self._tensors[name], self._index[name], plan.slots(name))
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
            state[self._tensors[name]] = convert(slots, "torch", donate=True)
        shared = convert(plan.rule_shared(shared), "torch")
        self._optimizer.state = state  # the next step binds to this, on the parameters' device
        self._optimizer._shared = shared

    def _load_native(self, p: torch.Tensor, index: int, slots: dict[str, np.ndarray]) -> None:
        group, state = self._optimizer.param_groups[index], self._optimizer.state
        if self._kind == "SGD" and not (slots.pop("step") and slots):
            state.pop(p, None)  # SGD tells its first step by the lack of a buffer
            return
        # PyTorch keeps scalars on the host, unless its kernels must read them.
        device = p.device if group.get("capturable") or group.get("fused") else "cpu"
        wide = torch.get_default_dtype() == torch.float64 and not group.get("fused")
        scalar, known = torch.float64 if wide else torch.float32, _SLOTS[self._kind]
        for name, x in slots.items():
            if name in ("step", "mu_product"):
                state[p][name] = torch.tensor(float(x), dtype=scalar, device=device)
            else:
                state[p][known[name]] = torch.empty_like(p).copy_(from_numpy(x, copy=False))


def _rule(kind: str, group: dict[str, Any]) -> optim.Rule:
    if group.get("maximize"):
        raise OptimError("maximize=True has no counterpart elsewhere. Negate the loss.")
    if kind in ("Adam", "AdamW"):
        kind = "AdamW" if group.get("decoupled_weight_decay", kind == "AdamW") else "Adam"
    cls = getattr(optim, kind)
    names = [field.name for field in dataclasses.fields(cls) if field.name in group]
    return cls(**{name: _number(group[name]) for name in names}, like="torch")
