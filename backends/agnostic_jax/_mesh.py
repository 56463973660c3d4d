"""A `jax.sharding.Mesh` as the place where a learner's step runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from agnostic.errors import BackendError
from agnostic.extend import Array, FlatFunction
from agnostic.tree._internal import describe
from agnostic_jax._internals import core, is_tracing
from agnostic_jax._jit import jit
from agnostic_jax._mesh_steps import as_auto, auto, to_auto, to_explicit
from agnostic_jax._partitioning import SafePartitioning
from agnostic_jax._shards import moved, sharding

Results = Callable[[list[Array]], list[tuple[Array, Any]]]


class JaxMesh:
    """The learner's `Mesh`.

    Code for Explicit axes has to state shardings, which portable code does not. So on such a mesh
    a step is tried both as it is and with the axes made Auto, which gives the same values.
    The exception is `shard_map`, whose specs may be read from the types, so that runs as it is.
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._mesh = mesh = _common_mesh(arrays)
        self._whole = NamedSharding(mesh, PartitionSpec())
        self.processes = len({device.process_index for device in mesh.devices.flat})
        self.process = jax.process_index() if self.processes > 1 else 0
        used = {name for x in arrays.values() for at in x.sharding.spec for name in _names(at)}
        # The later axes that split weights are taken to be for tensor parallelism.
        first, *later = [name for name in mesh.axis_names if mesh.shape[name] > 1] or [None]
        self._row_axes = _names(first) + tuple(name for name in later if name not in used)

    def replicated(self, x: Array) -> Array:
        return self._put(x, self._whole)

    def by_rows(self, x: Array) -> Array:
        return self._put(x, self._rows(x.shape))

    def joined(self, own: np.ndarray, counts: Sequence[int]) -> Array | None:
        shape, ends = (sum(counts), *own.shape[1:]), np.cumsum([0, *counts])
        rows, offset = self._rows(shape), ends[self.process]
        for device, index in rows.devices_indices_map(shape).items():
            start, stop, _ = index[0].indices(shape[0])
            if start < ends[device.process_index] or stop > ends[device.process_index + 1]:
                return None

        def read(index: tuple[slice, ...]) -> np.ndarray:
            start, stop, _ = index[0].indices(shape[0])
            return own[start - offset : stop - offset]

        return jax.make_array_from_callback(shape, rows, read)

    def _rows(self, shape: tuple[int, ...]) -> NamedSharding:
        """Only even parts, since XLA does not always mask what it would pad."""
        parts = math.prod(self._mesh.shape[name] for name in self._row_axes)
        if not shape or shape[0] % parts:
            return self._whole
        return NamedSharding(self._mesh, PartitionSpec(self._row_axes))

    def _put(self, x: Array, home: NamedSharding) -> Array:
        if home.is_fully_addressable:
            return jax.device_put(x, home)
        # `device_put` would compare the values of all processes.
        return jax.make_array_from_callback(x.shape, home, np.asarray(x).__getitem__)

    def divided(self, x: Array) -> Array:
        now = jax.typeof(x).sharding.mesh
        if now.explicit_axes:  # the code expects what JAX makes of an array from the host
            return jax.reshard(x, PartitionSpec())
        if not is_tracing():  # `SafePartitioning` cannot see the operations of an eager step
            return jax.device_put(x, x.sharding.update(spec=PartitionSpec()))
        if (rows := self._rows(x.shape)) is self._whole:
            return x
        return jax.lax.with_sharding_constraint(x, rows.update(mesh=auto(self._mesh)))

    def way_back(self, x: Array) -> Callable[[Array], Array]:
        device = x.sharding if x.committed else None

        def moved(y: Array) -> Array:
            with self.outside():
                return jax.device_put(np.array(y), device)

        return moved

    def outside(self) -> AbstractContextManager[Any]:
        return jax.set_mesh(None)

    def run(self, fn: Results, arrays: list[Array], *, annotated: bool) -> list[Array]:
        def as_written() -> list[tuple[Array, Any]]:
            with self._entered():
                return fn(arrays)

        def made_auto() -> list[tuple[Array, Any]]:
            with as_auto(self._mesh):
                return fn([to_auto(x, sharding(x) or self._whole) for x in arrays])

        def checked_auto() -> list[tuple[Array, Any]]:
            if is_tracing() and _maps_shards(jax.make_jaxpr(lambda: [x for x, _ in made_auto()])()):
                return as_written()
            return made_auto()

        written_first = annotated or not is_tracing()
        first, second = (as_written, checked_auto) if written_first else (checked_auto, as_written)
        if not self._mesh.explicit_axes:
            results = fn(arrays)
        else:
            try:
                results = first()
            except Exception:  # a fault of another kind is raised again
                results = second()
        leave = to_explicit if is_tracing() else moved
        return [leave(x, home or self._whole) for x, home in results]

    def _entered(self) -> AbstractContextManager[Any]:
        if is_tracing():
            return jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh)
        return jax.set_mesh(self._mesh)

    def compiled(self, fn: FlatFunction, arrays: list[Array], wanted: list[Any]) -> FlatFunction:
        jax.eval_shape(fn, arrays)
        fn = SafePartitioning(auto(self._mesh), self._row_axes)(fn)
        jitted = jit(fn, out_shardings=[home or self._whole for home in wanted])
        if self.processes == 1:
            return jitted
        # The communicator's collectives run on one device of each process. They must not start
        # while the others are still in those of a step.
        return lambda arrays: jax.block_until_ready(jitted(arrays))


def _maps_shards(jaxpr: Any) -> bool:
    here = any(eqn.primitive.name == "shard_map" for eqn in jaxpr.eqns)
    return here or any(map(_maps_shards, core.subjaxprs(jaxpr)))


def _common_mesh(arrays: Mapping[str, Array]) -> Any:
    first = next(iter(arrays))
    for path, x in arrays.items():
        if x.sharding.mesh != arrays[first].sharding.mesh:
            raise BackendError(
                f"A model must lie on one mesh, but {describe(first)} is on "
                f"{arrays[first].sharding.mesh} and {describe(path)} on another, "
                f"{x.sharding.mesh}. Move one with jax.device_put."
            )
    return arrays[first].sharding.mesh


def _names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
