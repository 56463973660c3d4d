"""The named primitives on JAX."""

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from agnostic.backend._arrays import Array
from agnostic_jax._sparse import sampled_matmul, scatter_add, sparse_matmul


@jax.jit
def threefry(key: Array, counters: Array) -> Array:
    key, counters = key.view(jnp.uint32), counters.view(jnp.uint32)
    return jnp.stack(threefry2x32_p.bind(*key, *counters)).view(jnp.int32)


PRIMITIVES = {
    "lgamma": jax.lax.lgamma,
    "scatter_add": scatter_add,
    "sparse_matmul": sparse_matmul,
    "sampled_matmul": sampled_matmul,
    "threefry": threefry,
}
