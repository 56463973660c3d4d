"""Running an optimizer's functions on a mesh, so that each result has the sharding of its argument.

Rules are written for whole arrays. They run with every axis of the mesh as `Auto`, since on an
`Explicit` one JAX refuses products and reshapes that do not say how their result is to be split.
An array's "home" is the sharding that it belongs under.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from agnostic.backend._internal import LeavesFunction
from agnostic.errors import BackendError
from agnostic.extend import Array, Leaf, Slots, Tree
from agnostic.tree import flatten
from agnostic.tree import map as tree_map
from agnostic_jax._internals import is_tracing
from agnostic_jax._shards import moved, replicated, sharding, slot_sharding

Change = Callable[[Array, Any], Array]
"""From an array and its home."""


def portable(x: Array | np.ndarray) -> Array:
    """A copy that is committed to no device, so that it can meet the arrays of any."""
    return jnp.asarray(np.asarray(x))


def in_auto(fn: Callable[..., Any], homes: Any) -> Callable[..., Any]:
    """`fn`, for a trace. `homes` is the pytree of its results' shardings, on one mesh."""
    mesh = jax.tree.leaves(homes)[0].mesh

    def run(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(auto(mesh).abstract_mesh):
            results = fn(*jax.sharding.reshard(args, jax.P()))
        return jax.tree.map(to_explicit, results, homes)

    return run if mesh.explicit_axes else fn


def keeping_shardings(
    fn: LeavesFunction, leaves: list[Leaf], compile: Callable[..., Any] | None
) -> LeavesFunction:
    first = next(filter(None, [_on_mesh(leaf.p) for leaf in leaves]), None)
    return fn if first is None else _MeshFunction(fn, leaves, replicated(first), compile)


class _MeshFunction:
    """It remembers the homes of the leaves, and none of their arrays."""

    def __init__(self, fn: LeavesFunction, leaves: list[Leaf], whole: Any, compile: Any) -> None:
        def home(p: Array) -> Any:
            pinned = not isinstance(p, jax.core.Tracer) and p.committed
            return _on_mesh(p) or (p.sharding if pinned else whole)

        self._fn, self._whole = fn, whole
        self._params = [(home(x.p), x.p.shape) for x in leaves]
        self._slots = [{name: _on_mesh(y) for name, y in x.state.items()} for x in leaves]
        meshes = {getattr(own, "mesh", None) for own, _ in self._params}
        self._several = len(meshes) > 1 and not is_tracing()
        self._run = self._in_auto if compile is None or self._several else compile(self._in_auto)

    def __call__(self, leaves: list[Leaf], shared: Slots, others: Tree) -> tuple[list[Leaf], Slots]:
        if _is_explicit(self._whole) and any(map(callable, flatten(others)[0])):
            raise BackendError(
                "A rule that calls the loss function joins all parameters into one vector, which "
                "JAX refuses on a mesh with Explicit axes. Make the mesh with AxisType.Auto."
            )
        if is_tracing():
            return self._in_auto(leaves, shared, others)
        leaves, (shared, others) = self._mapped(moved, leaves, (shared, others))
        return self._mapped(moved, *self._run(leaves, shared, others))

    def _in_auto(self, leaves: list[Leaf], shared: Slots, others: Tree) -> Any:
        traced, mesh = is_tracing(), self._whole.mesh
        with nullcontext() if self._several else as_auto(mesh):
            leaves, rest = self._mapped(to_auto, leaves, (shared, others))
            if self._several:
                rest = self._mapped(lambda x, _: portable(x), [], rest)[1]
            stepped, shared = self._fn(leaves, *rest)
            stepped = [x._replace(g=None) for x in stepped]
            if not traced:
                return stepped, shared
            if not isinstance(mesh, AbstractMesh):
                stepped, shared = self._mapped(_constrained, stepped, shared)
            elif not any(self._slots):
                stepped = list(map(_following, stepped, leaves))
        return self._mapped(to_explicit, stepped, shared)

    def _mapped(self, change: Change, leaves: list[Leaf], rest: Tree) -> tuple[list[Leaf], Tree]:
        """`change` of every array. Those of `rest` are at home whole on each device."""

        def leaf(index: int, x: Leaf) -> Leaf:
            p, g = [None if y is None else change(y, self._params[index][0]) for y in (x.p, x.g)]
            slots = {name: change(y, self._home(index, name, y)) for name, y in x.state.items()}
            return Leaf(x.path, p, g, slots)

        rest = tree_map(lambda x: change(x, self._whole) if isinstance(x, jax.Array) else x, rest)
        return [leaf(*pair) for pair in enumerate(leaves)], rest

    def _home(self, index: int, name: str, x: Array) -> Any:
        """A slot stays as it came if that is on its parameter's mesh, as for ZeRO."""
        (own, shape), kept = self._params[index], self._slots[index].get(name)
        if not isinstance(own, jax.NamedSharding):
            return own
        return kept if kept and kept.mesh == own.mesh else slot_sharding(own, shape, x.shape)


def _on_mesh(x: Array) -> Any:
    """The sharding of an array on a mesh. In a trace it tells only of the `Explicit` axes."""
    if not isinstance(x, jax.core.Tracer):
        return sharding(x)
    found = jax.typeof(x).sharding
    return None if found.mesh.empty or found.mesh.manual_axes else found


def _is_explicit(home: Any) -> bool:
    return isinstance(home, jax.NamedSharding) and bool(home.mesh.explicit_axes)


def auto(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def as_auto(mesh: Any) -> AbstractContextManager[Any]:
    if not mesh.explicit_axes:
        return nullcontext()
    if is_tracing():
        return jax.sharding.use_abstract_mesh(auto(mesh).abstract_mesh)
    return jax.set_mesh(auto(mesh))


def to_auto(x: Array, home: Any) -> Array:
    if not _is_explicit(home):
        return x
    if is_tracing():
        return jax.sharding.reshard(x, jax.P())  # which says nothing of `Auto` axes
    return moved(x, home.update(mesh=auto(home.mesh)))


def to_explicit(x: Array, home: Any) -> Array:
    if not _is_explicit(home):
        return x
    mesh = home.mesh.abstract_mesh
    axes = [[y for y in jax.tree.leaves(names) if y in mesh.explicit_axes] for names in home.spec]
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P(*[(*y,) or None for y in axes])))


def _constrained(x: Array, home: Any) -> Array:
    if not isinstance(home, jax.NamedSharding):
        return x
    return jax.lax.with_sharding_constraint(x, home.update(mesh=auto(home.mesh)))


def _following(first: Leaf, leaf: Leaf) -> Leaf:
    """First state that seems to depend on its parameter, so that XLA gives it that sharding."""
    never = jax.lax.optimization_barrier(False)
    slots = {
        name: jnp.where(never, leaf.p.astype(x.dtype), x) if x.shape == leaf.p.shape else x
        for name, x in first.state.items()
    }
    return first._replace(state=slots)
