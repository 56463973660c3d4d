"""Keeping the indices of scatters evenly split, on a mesh of several axes.

XLA pads an array that it splits unevenly, as it may after `tokens[:-1]`. If that is a scatter's
indices, and they are replicated along another axis, it scatters the padding too (JAX 0.10). The
gradient of an embedding is such a scatter.
"""

from collections.abc import Callable
from typing import Any

import jax

from agnostic.extend import Array, FlatFunction
from agnostic_jax._internals import core

Split = Callable[[tuple[int, ...]], Any]
"""An even sharding for indices whose axes but the last have these lengths."""


def with_even_indices(fn: FlatFunction, split: Split) -> FlatFunction:
    def run(arrays: list[Array]) -> list[Array]:
        return core.jaxpr_as_fun(_rewritten(jax.make_jaxpr(fn)(arrays), split))(*arrays)

    return run


def _rewritten(value: Any, split: Split) -> Any:
    """A primitive's parameter, with the scatters of its jaxprs constrained."""
    if type(value) is tuple:
        return tuple([_rewritten(x, split) for x in value])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewritten(value.jaxpr, split))
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[new for eqn in value.eqns for new in _equations(eqn, split)])
    return value


def _equations(eqn: Any, split: Split) -> list[Any]:
    if eqn.primitive.name == "shard_map":  # its parts are even
        return [eqn]
    if not eqn.primitive.name.startswith("scatter"):
        return [eqn.replace(params={name: _rewritten(x, split) for name, x in eqn.params.items()})]
    operand, indices, updates = eqn.invars
    if indices.aval.sharding.mesh.explicit_axes:  # JAX itself refuses uneven parts
        return [eqn]
    even = split(indices.aval.shape[:-1])
    # The updates too, or XLA would split the indices as they are.
    axes, window = iter(even.spec), eqn.params["dimension_numbers"].update_window_dims
    spec = [
        jax.P.UNCONSTRAINED if at in window else next(axes, None) for at in range(updates.aval.ndim)
    ]
    with eqn.ctx.manager:
        before = [_constraint(indices, even), _constraint(updates, even.update(spec=jax.P(*spec)))]
    return [*before, eqn.replace(invars=[operand, *[x.outvars[0] for x in before]])]


def _constraint(variable: Any, sharding: Any) -> Any:
    traced = jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, sharding))(variable.aval)
    (eqn,) = traced.eqns
    return eqn.replace(invars=[variable])
