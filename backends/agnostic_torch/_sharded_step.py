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
from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import layout_of, local_of
from agnostic_torch._mesh_axes import MeshAxes
from agnostic_torch._shards import (
    from_local,
    local_block,
    overwrite,
)
from agnostic_trace.fusion import InPlaceStepper, LeafLayout, Memory, SplitRecorder, StepEngine


class ShardedStepper(InPlaceStepper):
    """Its loops see only the local tensors, and its callers only the `DTensor`s."""

    def __init__(
        self, backend: Backend, spec: StepSpec, memory: Memory, engine: StepEngine
    ) -> None:
        self._wholes = wholes = [leaf.p for leaf in spec.leaves]
        self._recording, self._check = SplitRecorder(spec), spec.validate
        self._starts_in_wholes = list(map(_start, wholes, self._recording.leaves))
        self._given = [dict(leaf.state) for leaf in spec.leaves]
        leaves = [
            Leaf(leaf.path, _part(leaf.p), None, {k: _part(x) for k, x in leaf.state.items()})
            for leaf in spec.leaves
        ]
        self._layouts: list[Any] = []
        engine.combiner = MeshAxes(wholes).combiner
        parts = dataclasses.replace(spec, leaves=leaves, validate=lambda _, grads: list(grads))
        super().__init__(backend, parts, memory, engine)

    def _recorder_of(self, spec: StepSpec) -> SplitRecorder:
        return self._recording

    def _take_state(self, spec: StepSpec) -> None:
        super()._take_state(spec)
        for key, x in self._recording.tables(self._starts_in_wholes).items():
            self._scalars.leaves[key] = self._engine.keep(x)
        for given, parts in zip(self._given, self._per_element, strict=True):
            for name, part in parts.items():
                if part is not _part(x := given[name]):  # it was copied into another layout
                    given[name] = from_local(part, x) if is_dtensor(x) else part

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        if not all(map(is_, map(_part, self._wholes), self._params)):
            raise ParametersMoved("A parameter has moved in memory. Use compile=False.")
        layouts = [_layout(g) for g in grads]
        if layouts != self._layouts:
            placed = self._check(self._wholes, grads)
            self._layouts, grads = layouts if all(map(is_, placed, grads)) else [], placed
        super().step([_part(g) for g in grads], hyperparams)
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


def _part(x: Any) -> Any:
    return local_of(x) if is_dtensor(x) else x


def _layout(g: Any) -> Any:
    """Something that is quick to compare, and equal for gradients that pass the same checks."""
    if is_dtensor(g):
        return layout_of(g), g.dtype, g.is_cpu
    return (g.shape, g.dtype, g.device, g.layout) if isinstance(g, torch.Tensor) else type(g)


def _start(p: Array, leaf: LeafLayout) -> int:
    """The position of this rank's first element in `p`, if the step depends on positions."""
    if not is_dtensor(p):
        return 0
    if any(x.is_partial() for x in p.placements):
        raise OptimError(
            f"The parameter at {describe(leaf.path)} is a DTensor with the placements "
            f"{p.placements}. Redistribute it to Shard or Replicate."
        )
    if not leaf.ordered:
        return 0
    pairs = zip(p.placements, p.device_mesh.shape, strict=True)
    splits = [(x, ways) for x, ways in pairs if not x.is_replicate()]
    ways = math.prod(ways for _, ways in splits)
    if any(x.dim or hasattr(x, "split_factor") for x, _ in splits):
        raise BackendError(f"{describe(leaf.path)} has rounded state, and is not sharded by rows")
    if leaf.blocked and ways > 1 and (p.shape[0] % ways or p.numel() % (ways * BLOCK)):
        raise BackendError(f"the quantized blocks of {describe(leaf.path)} cross its shards")
    return local_block(p)[0][0][0] * math.prod(p.shape[1:])
