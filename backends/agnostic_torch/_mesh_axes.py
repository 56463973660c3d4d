"""An optimizer's reductions across the ranks that hold the shards of its `DTensor`s.

Ordinary tensors among them count as replicated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from agnostic.backend._internal import Agreement
from agnostic.errors import OptimError
from agnostic.extend import Array
from agnostic_torch._host import is_dtensor
from agnostic_torch._shards import gathered, sharding

_FOLDS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class MeshAxes:
    """The process groups of the parameters' meshes, and which parameters each of them splits."""

    def __init__(self, params: Sequence[Array]) -> None:
        self._split: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self._groups: dict[tuple[int, ...], Any] = {}
        keys: dict[Any, list[tuple[int, ...]]] = {}
        for leaf, p in enumerate(params):
            if not is_dtensor(p):
                continue
            if (mesh := p.device_mesh) not in keys:
                groups = mesh.get_all_groups()
                keys[mesh] = [tuple(dist.get_process_group_ranks(x)) for x in groups]
                self._groups.update(x for x in zip(keys[mesh], groups, strict=True) if x[0][1:])
                offloaded = p.device.type != mesh.device_type
                self._device = mesh.device_type if offloaded else p.device
            for key, placement in zip(keys[mesh], p.placements, strict=True):
                self._split[key].update(() if placement.is_replicate() else [leaf])

    def combiner(self, cells: Sequence[tuple[str, int]]) -> Callable[[Array], None]:
        """A `Combiner` that takes one collective for each axis.

        Each rank folds the same numbers in the same order. Replicas take from each other only
        sums that are not finite, so that all skip a step if one does.
        """
        kinds = sorted({kind for kind, _ in cells})

        def masks(split: set[int]) -> dict[str, torch.Tensor]:
            rows = {kind: [x == kind and leaf in split for x, leaf in cells] for kind in kinds}
            return {kind: torch.tensor(row, device=self._device) for kind, row in rows.items()}

        axes = [(group, masks(self._split[key])) for key, group in self._groups.items()]
        extremes = torch.tensor([kind != "sum" for kind, _ in cells], device=self._device)
        return partial(_combine, axes, extremes)

    def agreed(self, flag: Any) -> torch.Tensor:
        """Whether `flag` holds on every rank."""
        if isinstance(flag, bool):  # a copy to a GPU would wait for it
            flag = torch.full((), flag, device=self._device)
        x = (torch.as_tensor(gathered(flag)) > 0).to(self._device, torch.int32)
        for group in self._groups.values():
            dist.all_reduce(x, dist.ReduceOp.MIN, group)
        return x > 0

    def common(self, defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """The keywords of a step. A rank knows only its own loss, so `finite` must hold on all.

        Any other number has to be the same, or the shards of one tensor would take different steps.
        All that the rule takes are sent, since one rank may leave out what another gives.
        """
        inputs, names = {**defaults, **given}, sorted(defaults.keys() - {"finite"})
        if "finite" in defaults and _is_scalar(inputs["finite"]):
            given = {**given, "finite": self.agreed(inputs["finite"])}
        if names:
            own = [_number(inputs[name]) for name in names]
            x = torch.tensor(own, dtype=torch.float64, device=self._device).nan_to_num(torch.inf)
            extremes = torch.stack([x, -x])
            for group in self._groups.values():
                dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
            for name, most, negated in zip(names, *extremes.tolist(), strict=True):
                if most != -negated:
                    raise OptimError(
                        f"A step on sharded parameters needs the same {name} on all ranks, but got "
                        f"values from {-negated} to {most}. Reduce it across the ranks first."
                    )
        return given


def agreement(params: Sequence[Array]) -> Agreement | None:
    return MeshAxes(params).common if True in [is_dtensor(p) for p in params] else None


def _is_scalar(x: Any) -> bool:
    return isinstance(x, (int, float)) or getattr(x, "shape", None) == ()


def _number(x: Any) -> float:
    return float(gathered(x).detach() if torch.is_tensor(x) else x) if _is_scalar(x) else torch.inf


@torch.inference_mode(False)  # Gloo's thread could not write to what that mode makes
def _combine(
    axes: list[tuple[Any, dict[str, torch.Tensor]]], extremes: Array, words: Array
) -> None:
    own = torch.as_tensor(words).view(torch.float64)
    x = own.to(extremes.device)
    for group, kinds in axes:
        rows = x.new_empty((group.size(), len(x)))
        dist.all_gather(list(rows.unbind()), x, group)
        x = x + torch.where(rows.isfinite() | extremes, 0, rows).sum(0)
        for kind, split in kinds.items():
            x = torch.where(split, _FOLDS[kind](rows, 0), x)
    with torch.inference_mode():  # in which `words` may have been made
        own.copy_(x)


def total(values: list[Array]) -> Array:
    """The `Total` of a step that runs call by call. Each rank adds up its partial sums first."""
    if True not in [is_dtensor(x) for x in values]:
        return torch.stack(values).sum()
    alike = defaultdict(list)
    for x in values:
        alike[sharding(x)].append(x)
    result = torch.stack([gathered(torch.stack(x).sum()) for x in alike.values()]).sum()
    if all(key and all(x.is_partial() for x in key[1]) for key in alike):
        return result
    finite = result.isfinite()  # replicas must agree on that, as in the fused step
    everywhere = MeshAxes(values).agreed(finite).to(result.device)
    return torch.where(finite & ~everywhere, torch.nan, result)
