"""PyTorch's state of a parameter: making it, checking it, and keeping its scalars up to date."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from agnostic_torch._internals import version_of
from agnostic_torch._native import UNCOUNTED, plain, scalar_options
from agnostic_torch._param_groups import Group
from agnostic_torch._shards import is_dtensor, local, sharding

SCALARS = ("step", "mu_product", "eta", "mu")
"""The entries that hold one number, whatever the shape of the parameter."""

Entries = dict[str, Any]


def entry_names(kind: str, keys: dict[str, str]) -> list[str]:
    """All that PyTorch keeps for a parameter whose slots have these `keys`."""
    if kind == "ASGD":
        return ["step", "eta", "mu", "ax"]
    return [*keys.values()] if kind in UNCOUNTED else ["step", *keys.values()]


def first_entry(kind: str, key: str, defaults: Group, group: Group, p: torch.Tensor) -> Any:
    """What PyTorch puts under `key` when `p` first has a gradient."""
    lr, start = plain(group["lr"]), defaults.get("initial_accumulator_value")
    value = {"mu_product": 1, "mu": 1, "eta": lr, "step_size": lr, "sum": start}.get(key, 0)
    if key in SCALARS:
        return torch.full((), value, **scalar_options(kind, group, p))
    shape = _shape(key, p)
    return torch.full_like(p, value) if shape == p.shape else p.new_full(shape, value)


def fits(key: str, x: Any, p: torch.Tensor) -> bool:
    """Whether `x` is what our step takes as the entry `key` of `p`."""
    if key not in SCALARS and is_dtensor(p):
        alike = sharding(x) == sharding(p) and x.shape == p.shape
        return alike and local(x).stride() == local(p).stride() and fits(key, local(x), local(p))
    if type(x) is not torch.Tensor or x.requires_grad or x.layout is not torch.strided:
        return False
    if key in SCALARS:
        return x.shape == () and (key == "step" or x.is_floating_point())
    return (x.shape, x.dtype, x.device) == (_shape(key, p), p.dtype, p.device)


def _shape(key: str, p: torch.Tensor) -> tuple[int, ...]:
    shape = list(p.shape)
    if axis := {"row_var": -1, "col_var": -2}.get(key):
        shape[axis] = 1
    return tuple(shape)


def averaging_weight(step: torch.Tensor | int, group: Group) -> float:
    """ASGD's ``"mu"``, which PyTorch stores and our rule finds from the step."""
    return 1 / max(1, int(step) - plain(group["t0"]))


def has_usual_weight(entries: Entries, group: Group) -> bool:
    """False just after ASGD's `t0` or ``"mu"`` has been changed."""
    rounding = max(torch.finfo(entries["mu"].dtype).eps, 2.0**-23)
    return math.isclose(entries["mu"], averaging_weight(entries["step"], group), rel_tol=rounding)


class Column:
    """One scalar of several parameters, in one block of memory, so that one call updates all."""

    def __init__(self, key: str, leaves: list[int], values: list[torch.Tensor]) -> None:
        self.key, self.leaves = key, leaves
        with torch.inference_mode(False):
            self._block = block = torch.stack(values)
            on_host = block.is_cpu and block.dtype != torch.bfloat16
            self._host = host = block.numpy() if on_host else None
            # Unlike views, these have a storage each, and so are saved as PyTorch's would be.
            self.entries = [
                block[at] if host is None else torch.from_numpy(host[at, ...])
                for at in range(len(values))
            ]
        self._known, self._places = self._mark(), list(map(torch.Tensor.data_ptr, self.entries))

    def _mark(self) -> Any:
        return version_of(self._block) if self._host is None else self._host.tobytes()

    def edited(self) -> bool:
        """Whether someone else has written to an entry, or moved it as `share_memory_` does."""
        moved = list(map(torch.Tensor.data_ptr, self.entries)) != self._places
        return moved or self._mark() != self._known

    def count(self, stepped: Sequence[bool] | None) -> None:
        """Add 1 for each leaf that has `stepped`, or for all."""
        more = 1 if stepped is None else [stepped[leaf] for leaf in self.leaves]
        if self._host is not None:
            self._host += more
        else:
            self._block += more if stepped is None else self._block.new_tensor(more)
        self._known = self._mark()

    def write(self, values: torch.Tensor | list[float]) -> None:
        """Take a value for each of `leaves`."""
        self._block.copy_(torch.as_tensor(values, dtype=self._block.dtype))
        self._known = self._mark()
