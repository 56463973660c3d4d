"""What the adapters of NNX and of Linen share."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.backend import convert
from agnostic.backend._internal import is_sharded, placed_like
from agnostic.random._internal import apart
from agnostic.train import Context
from agnostic_jax._mesh_steps import portable


def step_key(ctx: Context) -> jax.Array:
    """The step's key, as one of JAX's."""
    return jax.random.wrap_key_data(apart(ctx.key).view(jnp.uint32), impl="threefry2x32")


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def stored(value: Any) -> Any:
    """A variable's value as the plain arrays that a learner holds."""

    def plain(x: Any) -> Any:
        if isinstance(x, jax.Ref):
            return x[...]
        if isinstance(x, (bool, int, float, np.ndarray)):
            return jnp.asarray(x, jnp.result_type(x))
        return jax.random.key_data(x) if is_key(x) else x

    return jax.tree.map(plain, value)


def restored(value: Any, like: Any) -> Any:
    """The inverse of `stored`, for a variable that held `like`."""

    def typed(x: Any, old: Any) -> Any:
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(old)) if is_key(old) else x

    return jax.tree.map(typed, value, like)


def placed(value: Any, like: Any) -> Any:
    """Trained arrays of any backend as JAX's, sharded where those of `like` are."""

    def put(x: Any, old: Any) -> Any:
        if is_sharded(old):
            return placed_like(x, old)
        x = convert(x, "jax")
        # An array that is committed to one device could not meet the sharded ones.
        return portable(x) if on_mesh and not old.committed and not is_sharded(x) else x

    on_mesh = any(map(is_sharded, jax.tree.leaves(like)))
    return jax.tree.map(put, value, like)
