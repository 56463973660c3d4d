"""The fused step on each rank's shards of `DTensor`s. Making a stepper takes no collective."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from operator import is_
from typing import Any

import torch

from agnostic.backend import Backend
from agnostic.backend._internal import BLOCK, Leaf, ParametersMoved
from agnostic.errors import BackendError, OptimError
from agnostic.extend import Array, Slots, StepSpec
from agnostic.tree._internal import describe
from agnostic_torch._foreach import ForeachStepper
from agnostic_torch._fsdp import local_part
from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import layout_of
from agnostic_torch._mesh_axes import MeshAxes
from agnostic_torch._shards import from_local, gathered, local_block, overwrite, slot_like
from agnostic_trace.fusion import InPlaceStepper, LeafLayout, Memory, SplitRecorder, StepEngine


class ShardedStepper(InPlaceStepper):
    """Its loops see only the local tensors, and its callers only the `DTensor`s."""

    def __init__(
        self, backend: Backend, spec: StepSpec, memory: Memory, engine: StepEngine
    ) -> None:
        self._wholes = [leaf.p for leaf in spec.leaves]
        self._parts = list(map(local_part, self._wholes))
        self._recording, self._check = SplitRecorder(spec), spec.validate
        self._given = [dict(leaf.state) for leaf in spec.leaves]
        self._layouts: list[Any] = []
        self._detours: dict[int, _Detour] = {}
        leaves, starts = [], []
        for index, leaf in enumerate(spec.leaves):
            layout, part = self._recording.leaves[index], local_part
            if (start := _start(leaf.p, layout)) is None:
                detour = self._detours[index] = _Detour(leaf.p, layout)
                start, part = detour.start, detour.stand_in
            slots = {
                k: (local_part if k in layout.blocked else part)(x) for k, x in leaf.state.items()
            }
            leaves.append(Leaf(leaf.path, part(leaf.p), None, slots))
            starts.append(start)
        self._tables = self._recording.tables(starts)
        engine.combiner = MeshAxes(self._wholes).combiner
        parts = dataclasses.replace(spec, leaves=leaves, validate=lambda _, grads: list(grads))
        super().__init__(backend, parts, memory, engine)

    def _recorder_of(self, spec: StepSpec) -> SplitRecorder:
        return self._recording

    def _take_state(self, spec: StepSpec) -> None:
        super()._take_state(spec)
        self._scalars.leaves.update({k: self._engine.keep(x) for k, x in self._tables.items()})
        for given, leaf, parts in zip(self._given, spec.leaves, self._per_element, strict=True):
            for name, part in parts.items():
                if part is not leaf.state[name]:  # it was copied into another layout
                    given[name] = from_local(part, x) if is_dtensor(x := given[name]) else part

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        if not all(map(is_, map(local_part, self._wholes), self._parts)):
            raise ParametersMoved("A parameter has moved in memory. Use compile=False.")
        layouts = list(map(_layout, grads))
        if layouts != self._layouts:
            placed = self._check(self._wholes, grads)
            self._layouts, grads = layouts if all(map(is_, placed, grads)) else [], placed
        parts = list(map(local_part, grads))
        for index, detour in self._detours.items():
            parts[index] = detour.fetch(grads[index])
        super().step(parts, hyperparams)
        for detour in self._detours.values():
            detour.put_back()
        self._memory.wrote(self._wholes)

    def write(self, params: list[Array]) -> None:
        for p, values in zip(self._wholes, params, strict=True):
            overwrite(p, values)

    def params(self) -> list[Array]:
        return self._wholes

    def state(self) -> tuple[list[Slots], Slots]:
        states, shared = super().state()
        for slots, given, parts in zip(states, self._given, self._per_element, strict=True):
            slots.update({name: given[name] for name in parts})
        return states, shared


class ShardedForeachStepper(ShardedStepper, ForeachStepper):
    pass


class _Detour:
    """For a tensor whose state goes by positions in the whole, and whose shards do not follow them.

    Each rank steps a run of whole blocks instead: those whose codes it holds. The parameter and its
    other slots are copied there and back, which gathers one of them at a time.
    """

    def __init__(self, p: Array, leaf: LeafLayout) -> None:
        self._blocks: Any = slot_like(p, (-(-p.numel() // BLOCK), BLOCK))
        if not _by_rows(self._blocks):
            raise BackendError(f"the blocks of {describe(leaf.path)} are not sharded by rows")
        rows = local_block(self._blocks)[0][0]
        self.start, self._stop = [min(row * BLOCK, p.numel()) for row in rows]
        self._shape, self._copies = (rows[1] - rows[0], BLOCK), list[tuple[Array, torch.Tensor]]()

    def stand_in(self, x: Array) -> torch.Tensor:
        """What the loop steps in place of `x`, unless that is a scalar."""
        if not x.ndim:
            return x
        self._copies.append((x, rows := torch.zeros(self._shape, dtype=x.dtype, device=x.device)))
        return self._run(rows)

    def fetch(self, g: Array | None) -> torch.Tensor | None:
        """Fill the stand-ins, and give one for the gradient."""
        for x, rows in self._copies:
            self._run(rows).copy_(self._read(x))
        return None if g is None else self._read(g).clone()

    def put_back(self) -> None:
        for x, rows in self._copies:
            whole = gathered(from_local(rows, self._blocks))
            overwrite(x, whole.reshape(-1)[: x.numel()].view(x.shape))

    def _run(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(-1)[: self._stop - self.start]

    def _read(self, x: Array) -> torch.Tensor:
        return gathered(x.detach()).reshape(-1)[self.start : self._stop]


def _layout(g: Any) -> Any:
    """Something that is quick to compare, and equal for gradients that pass the same checks."""
    if is_dtensor(g):
        return layout_of(g), g.dtype, g.is_cpu
    return (g.shape, g.dtype, g.device, g.layout) if isinstance(g, torch.Tensor) else type(g)


def _by_rows(x: Array) -> bool:
    return all(y.is_replicate() or not (y.dim or hasattr(y, "split_factor")) for y in x.placements)


def _start(p: Array, leaf: LeafLayout) -> int | None:
    """Where this rank's shard begins in `p`, if that matters. `None` if `p` needs a `_Detour`."""
    if is_dtensor(p) and any(x.is_partial() for x in p.placements):
        raise OptimError(
            f"The parameter at {describe(leaf.path)} is a DTensor with the placements "
            f"{p.placements}. Redistribute it to Shard or Replicate."
        )
    if not (is_dtensor(p) and leaf.ordered):
        return 0
    pairs = zip(p.placements, p.device_mesh.shape, strict=True)
    ways = math.prod(ways for x, ways in pairs if not x.is_replicate())
    crossing = leaf.blocked and ways > 1 and (p.shape[0] % ways or p.numel() % (ways * BLOCK))
    if crossing or not _by_rows(p):
        return None
    return local_block(p)[0][0][0] * math.prod(p.shape[1:])
