"""Training on a mesh of devices, where the framework compiles a step as one global computation.

All arrays of a step lie on the mesh, so nothing is averaged here. This only says where they go.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Array, FlatFunction, is_array, is_sharded
from agnostic.distributed import Communicator
from agnostic.distributed._internal import agree, together
from agnostic.errors import DataError
from agnostic.train._compiling import Compiled, Fallback, TreeLayout
from agnostic.train._source import Batch, Place
from agnostic.train._train_step import Setup
from agnostic.tree import flatten
from agnostic.tree._internal import Tree

Sharded = list[tuple[Array, Any]]
"""Results, each with the sharding that it is to have, or `None` to be replicated."""


class Mesh(Protocol):
    """What `Backend._mesh` gives."""

    processes: int
    """How many processes its devices belong to."""
    process: int
    """The number of this one."""

    def replicated(self, x: Array) -> Array:
        """An ordinary array, which every process has alike, on each device."""

    def by_rows(self, x: Array) -> Array:
        """Such an array, split along its first axis if that is even."""

    def joined(self, own: np.ndarray, counts: Sequence[int]) -> Array | None:
        """`by_rows` of all processes' rows, of which each has `counts`, if none has to travel."""

    def divided(self, x: Array) -> Array:
        """Inside `run`: the same values, with the work on them divided as by `by_rows`."""

    def way_back(self, x: Array) -> Callable[[Array], Array]:
        """A function that copies a replicated array to where the ordinary `x` is."""

    def outside(self) -> AbstractContextManager[Any]:
        """A `with` block for work on ordinary arrays, even if the user has entered the mesh."""

    def run(
        self, fn: Callable[[list[Array]], Sharded], arrays: list[Array], *, annotated: bool
    ) -> list[Array]:
        """`fn(arrays)`, traced or not. It is likely `annotated` with shardings, or likely not."""

    def compiled(self, fn: FlatFunction, arrays: list[Array], wanted: list[Any]) -> FlatFunction:
        """`fn`, whose results have the shardings that tracing it leaves in `wanted`."""


class _Pinned:
    """A result of a step, and the argument that it is to be sharded as."""

    def __init__(self, array: Array, model: Array) -> None:
        self.array, self.model = array, model


class _Staging(Place):
    """Converts only the arrays of other frameworks, which are on their way to a mesh."""

    def _moved(self, x: Array, *, copy: bool) -> Array:
        return x if self.backend.owns(x) else super()._moved(x, copy=copy)


class MeshPlace(Place):
    """An array that the user has not sharded is replicated, or in a batch is split by rows."""

    mesh: Mesh

    @staticmethod
    def of(local: Place, arrays: Mapping[str, Array], world: Communicator) -> MeshPlace | None:
        """That of a model's sharded `arrays`, if a step on their mesh is one computation."""
        backend, place = local.backend, MeshPlace(*local)
        with together(world):
            if (mesh := backend._mesh(arrays)) is not None:
                _check_processes(mesh, world)
        if mesh is None:
            return None
        agree(
            world, {f"the sharding of '{k}'": str(backend._sharding(x)) for k, x in arrays.items()}
        )
        place.mesh = mesh
        return place

    def ways_back(self, leaves: Mapping[str, Any]) -> dict[str, Callable[[Array], Array]]:
        """`Mesh.way_back` for those of `leaves` that are on one device."""
        ordinary = {k: x for k, x in leaves.items() if self.backend.owns(x) and not is_sharded(x)}
        return {path: self.mesh.way_back(x) for path, x in ordinary.items()}

    def _moved(self, x: Array, *, copy: bool) -> Array:
        x = self.backend.asarray(x, device=None if self.backend.owns(x) else "cpu", copy=copy)
        return x if is_sharded(x) else self.mesh.replicated(x)

    def batch(self, tree: Tree, rows: int, last: bool = False, *, copy: bool = False) -> Batch:
        leaves, structure = flatten(_Staging(self.backend, "cpu").put(tree, "a batch", copy=copy))
        ours = [is_array(x) and not is_sharded(x) for x in leaves]
        leaves = [self.mesh.by_rows(x) if to else x for x, to in zip(leaves, ours, strict=True)]
        return self.placed_batch(structure.unflatten(leaves), ours, rows, last)

    def placed_batch(self, tree: Tree, ours: Sequence[bool], rows: int, last: bool) -> Batch:
        """A batch of arrays on the mesh. The leaves that are not `ours` were placed by the user."""
        layout, arrays = TreeLayout.of(self.backend, tree)
        return Batch(arrays, _Divided(layout, self.mesh, tuple(ours)), rows, last)

    def pinned(self, results: list[Any], models: Sequence[Array]) -> list[Any]:
        pairs = zip(results, models, strict=False)
        return [None if x is None else _Pinned(x, model) for x, model in pairs]


def _check_processes(mesh: Mesh, world: Communicator) -> None:
    if (mesh.process, mesh.processes) != (world.rank, world.world_size):
        raise DataError(
            f"This is process {mesh.process} of {mesh.processes} on the model's mesh, but rank "
            f"{world.rank} of {world.world_size} to the learner. Make one mesh of the devices of "
            "all ranks. For each to train alone on its own devices, pass "
            'communicator=ag.distributed.connect("single").'
        )


class _Divided(TreeLayout):
    """A batch, with the work on some of its leaves divided over the mesh.

    That changes no value, so it is safe whatever the first axis means.
    """

    def __init__(self, inner: TreeLayout, mesh: Mesh, chosen: tuple[bool, ...]) -> None:
        super().__init__(inner.structure, inner.frame, inner, chosen)
        self._inner, self._mesh, self._chosen = inner, mesh, chosen
        self.annotated = any(x > y for x, y in zip(self.is_array, chosen, strict=True))
        """Whether the user has sharded some of it."""

    def batch(self, backend: Backend, arrays: Sequence[Array], index: Array) -> Tree:
        leaves = flatten(self._inner.batch(backend, arrays, index))[0]
        pairs = zip(leaves, self._chosen, strict=True)
        return self.structure.unflatten([self._mesh.divided(x) if on else x for x, on in pairs])


class MeshSetup(Setup):
    """Compiles the parts of a step for the whole mesh."""

    place: MeshPlace

    def compiled(self, fn: Callable[..., Any], fallback: Fallback | None = None) -> Compiled:
        return _MeshCompiled(self, partial(fn, self), fallback)


class _MeshCompiled(Compiled):
    """Results that were `pinned` are sharded as their models, and the others are replicated."""

    def __init__(self, setup: MeshSetup, fn: Callable[..., Tree], fallback: Any) -> None:
        self._mesh, self._given, self._wanted = setup.place.mesh, list[Any](), list[Any]()
        run = partial(_on_mesh, setup.place, fn, self._given, self._wanted)
        super().__init__(setup.backend, run, compile=setup.compile, fallback=fallback)

    def _traced(self, fn: FlatFunction, arrays: list[Array], carried: int | None) -> Any:
        self._given[:] = map(self._backend._sharding, arrays)
        return self._mesh.compiled(super()._traced(fn, arrays, carried), arrays, self._wanted)

    def _eagerly(self, step: Any, arrays: list[Array], *rest: Any) -> Tree:
        self._given[:] = map(self._backend._sharding, arrays)
        return super()._eagerly(step, arrays, *rest)


def _on_mesh(
    place: MeshPlace,
    fn: Callable[..., Tree],
    given: list[Any],
    wanted: list[Any],
    step: Any,
    arrays: list[Array],
    *static: Hashable,
) -> Tree:
    """`fn` on arrays with the `given` shardings. Those of its results are left in `wanted`."""
    mesh, layout = place.mesh, None
    static = tuple(
        _Divided(x, mesh, tuple(x.is_array)) if isinstance(x, TreeLayout) and x.repeats else x
        for x in static
    )

    def flat(arrays: list[Array]) -> Sharded:
        nonlocal layout
        leaves, structure = flatten(fn(step, arrays, *static))
        own = dict(zip(map(id, arrays), given, strict=True))
        pairs = [(x.array, own[id(x.model)]) if type(x) is _Pinned else (x, None) for x in leaves]
        layout, results = TreeLayout.of(place.backend, structure.unflatten([x for x, _ in pairs]))
        wanted[:] = [sharding for x, sharding in pairs if place.backend.owns(x)]
        return list(zip(results, wanted, strict=True))

    annotated = any(isinstance(x, _Divided) and x.annotated for x in static)
    results = mesh.run(flat, arrays, annotated=annotated)
    assert layout is not None
    return layout.fill(results)
