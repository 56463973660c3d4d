"""The named primitives on JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from agnostic.extend import Array
from agnostic_jax._internals import Primitive, ad, batching, buffer_callback, mlir, threefry2x32_p

Elementwise = Callable[[Array], Array]


@jax.jit
def threefry(key: Array, counters: Array) -> Array:
    key, counters = key.view(jnp.uint32), counters.view(jnp.uint32)
    return jnp.stack(threefry2x32_p.bind(*key, *counters)).view(jnp.int32)


def _trigamma(x: Array) -> Array:
    """By reflection for negative `x`, where XLA's polygamma is wrong from about -7 down."""
    negative = x < 0
    direct = jax.lax.polygamma(jnp.ones_like(x), jnp.where(negative, 1 - x, x))
    sine = jnp.sin(jnp.pi * jnp.where(negative, x - jnp.round(x), 0.5))
    return jnp.where(negative, (jnp.pi / sine) ** 2 - direct, direct)


def _with_derivative(fn: Elementwise, derivative: Elementwise) -> Elementwise:
    custom = jax.custom_jvp(fn)
    custom.defjvps(lambda tangent, result, x: tangent * derivative(x))
    return custom


PRIMITIVES: dict[str, Callable[..., Array]] = {
    "lgamma": _with_derivative(jax.lax.lgamma, _with_derivative(jax.lax.digamma, _trigamma)),
}
if threefry2x32_p:
    PRIMITIVES["threefry"] = threefry
if all((Primitive, buffer_callback, ad, batching, mlir)):
    from agnostic_jax._sparse import sampled_matmul, scatter_add, sparse_matmul

    PRIMITIVES["scatter_add"] = scatter_add
    PRIMITIVES["sparse_matmul"] = sparse_matmul
    PRIMITIVES["sampled_matmul"] = sampled_matmul
