"""Keeping a step on a mesh clear of the splits for which XLA gives wrong values (JAX 0.10).

Along `Auto` axes XLA chooses how each operation is split. For the three below some choices are
wrong, so their operands are constrained to others. All three occur in ordinary backward passes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from agnostic.extend import Array, FlatFunction
from agnostic_jax._internals import core

Spec = Sequence[Any]
"""The entries of a `PartitionSpec`."""
Specs = tuple[list[Spec | None], Spec | None]
"""Those of an operation's operands and of its result. `None` leaves one as it is."""
_ANY = jax.P.UNCONSTRAINED


class SafePartitioning:
    """For a `mesh` of `Auto` axes, over whose `row_axes` batches are divided."""

    def __init__(self, mesh: Any, row_axes: tuple[str, ...]) -> None:
        self._mesh, self._row_axes = mesh, row_axes

    def __call__(self, fn: FlatFunction) -> FlatFunction:
        def run(arrays: list[Array]) -> list[Array]:
            return core.jaxpr_as_fun(self._rewritten(jax.make_jaxpr(fn)(arrays)))(*arrays)

        return run

    def _scatter(self, eqn: Any) -> Specs:
        """As in an embedding's gradient. XLA pads uneven indices, and adds the padding too."""
        _, indices, updates = [x.aval for x in eqn.invars]
        even = [self._divides(self._row_axes, n) for n in indices.shape[:-1]]
        spec = [*[None] * even.index(True), self._row_axes] if any(even) else []
        axes, window = iter(spec), eqn.params["dimension_numbers"].update_window_dims
        alike = [_ANY if at in window else next(axes, None) for at in range(updates.ndim)]
        return [None, spec, alike], None

    def _pooling(self, eqn: Any) -> Specs:
        """Max pooling's gradient is wrong where windows overlap across the parts."""
        spec = [_ANY if n == 1 else None for n in eqn.params["window_dimensions"]]
        return [spec, spec], spec

    def _grouped_convolution(self, eqn: Any) -> Specs:
        """A kernel's gradient is summed over all devices, even those that have the same rows."""
        summed = [spec[1] for spec in eqn.params["dimension_numbers"][:2]]
        axes = self._mesh.axis_names
        even = self._divides(axes, eqn.invars[0].aval.shape[summed[0]])
        return [[*[None] * at, axes] if even else [] for at in summed], []

    def _divides(self, axes: Sequence[str], length: int) -> bool:
        return length % math.prod(self._mesh.shape[name] for name in axes) == 0

    def _guard(self, eqn: Any) -> Callable[[Any], Specs] | None:
        if eqn.primitive.name.startswith("scatter"):
            return self._scatter
        if eqn.primitive.name == "select_and_scatter_add":
            return self._pooling
        return self._grouped_convolution if eqn.params.get("batch_group_count", 1) > 1 else None

    def _rewritten(self, value: Any) -> Any:
        """A primitive's parameter, with the constraints in its jaxprs."""
        if type(value) is tuple:
            return tuple(map(self._rewritten, value))
        if isinstance(value, core.Jaxpr):  # from JAX 0.11, a closed one too
            return value.replace(eqns=[new for eqn in value.eqns for new in self._equations(eqn)])
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=self._rewritten(value.jaxpr))
        return value

    def _equations(self, eqn: Any) -> list[Any]:
        if eqn.primitive.name == "shard_map":  # XLA does not split what is in it
            return [eqn]
        if (guard := self._guard(eqn)) is None:
            return [eqn.replace(params={k: self._rewritten(x) for k, x in eqn.params.items()})]
        if any(x.aval.sharding.mesh.explicit_axes for x in eqn.invars):  # the code has chosen
            return [eqn]
        (operands, result), invars, before = guard(eqn), list(eqn.invars), []
        for at, spec in enumerate(operands):
            if spec is not None:
                before.append(self._constraint(eqn, invars[at], spec))
                invars[at] = before[-1].outvars[0]
        if result is None:
            return [*before, eqn.replace(invars=invars)]
        free = core.Var(eqn.outvars[0].aval)
        after = self._constraint(eqn, free, result).replace(outvars=eqn.outvars)
        return [*before, eqn.replace(invars=invars, outvars=[free]), after]

    def _constraint(self, beside: Any, variable: Any, spec: Spec) -> Any:
        sharding = jax.NamedSharding(self._mesh, jax.P(*spec))
        with beside.ctx.manager:
            trace = jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, sharding))
            (eqn,) = trace(variable.aval).eqns
        return eqn.replace(invars=[variable])
