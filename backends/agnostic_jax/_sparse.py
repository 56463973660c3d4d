"""The sparse products as JAX primitives, which large CPU calls hand to the host kernels.

XLA builds an array of entries × columns for each product, and the kernels do not. Each product is
linear in both its operands and its transposes are the two products again, so every derivative
stays on the kernels. On other devices XLA would scatter with atomic adds, whose order changes from
run to run, so there the terms are sorted and added in pairs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.errors import DataError
from agnostic.extend import Array
from agnostic.special._internal import in_range, or_nan, pairwise_sums
from agnostic_jax._internals import Primitive, ad, batching, buffer_callback, mlir
from agnostic_jax._jit import jit
from agnostic_trace import host

MIN_HOST_TERMS = 50_000
"""Below this many multiplications, calling back into Python costs more than it saves."""


def scatter_add(values: Array, indices: Array, size: int) -> Array:
    valid = in_range(jnp, "indices", indices, size)
    if _only_cpus() or not jnp.issubdtype(values.dtype, jnp.floating):  # integers add in any order
        return or_nan(jnp, valid, jax.ops.segment_sum(values, indices, size))
    if jax.sharding.get_abstract_mesh().manual_axes:  # `shard_map` cannot differentiate a product
        return or_nan(jnp, valid, _ordered_sum(values, indices, size))
    count, *rest = values.shape
    entries = jnp.arange(count, dtype=indices.dtype), jnp.ones(count, values.dtype)
    sums = sparse_matmul(indices, *entries, values.reshape(count, math.prod(rest)), size)
    return sums.reshape(size, *rest)


def sparse_matmul(rows: Array, cols: Array, values: Array, dense: Array, size: int) -> Array:
    return _sparse.bind(rows, cols, values, dense, size=size)


def sampled_matmul(rows: Array, cols: Array, a: Array, b: Array) -> Array:
    return _sampled.bind(rows, cols, a, b)


def _only_cpus() -> bool:
    """For a choice that comes before lowering, when a traced array has no device yet."""
    return jax.default_backend() == "cpu"


@partial(jit, static_argnums=2)
def _ordered_sum(values: Array, indices: Array, size: int) -> Array:
    counts = jax.ops.segment_sum(jnp.ones_like(indices), indices, size)
    return pairwise_sums(jnp, values, indices, counts)


def _xla_sparse(
    add: Callable[..., Array], rows: Array, cols: Array, values: Array, dense: Array, size: int
) -> Array:
    valid = in_range(jnp, "rows", rows, size) & in_range(jnp, "cols", cols, len(dense))
    return or_nan(jnp, valid, add(values[:, None] * dense[cols], rows, size))


def _xla_sampled(rows: Array, cols: Array, a: Array, b: Array) -> Array:
    valid = in_range(jnp, "rows", rows, len(a)) & in_range(jnp, "cols", cols, len(b))
    return or_nan(jnp, valid, jnp.sum(a[rows] * b[cols], axis=1))


def _block_diagonal(primitive: Primitive, args: Any, axes: Any, **size: int) -> Array:
    """A batch of products as one, so that its gradients are products too, and not scatters."""
    rows, cols, x, y = jax.vmap(lambda *args: args, tuple(axes))(*args)
    batch, height = len(rows), size.get("size", x.shape[1])
    valid, indices = jnp.ones(batch, bool), []
    for given, limit in ((rows, height), (cols, y.shape[1])):
        valid &= jnp.all((given >= 0) & (given < limit), axis=1)
        indices.append(given.clip(0, limit - 1) + limit * jnp.arange(batch)[:, None])
    flat = [jax.lax.collapse(each, 0, 2) for each in (*indices, x, y)]
    result = primitive.bind(*flat, **{name: batch * n for name, n in size.items()})
    shape = (batch, height, y.shape[2]) if size else rows.shape
    return jax.vmap(partial(or_nan, jnp))(valid, result.reshape(shape))


def _define(
    kernel: Callable[..., np.ndarray],
    xla: Callable[..., Array],
    ordered: Callable[..., Array],
    shape: Callable[..., Any],
) -> Primitive:
    """A primitive of `(rows, cols, x, y)`, linear in `x` and in the matrix `y`.

    `xla` is its form for CPUs where the kernel does not run, and `ordered` that for other devices.
    """
    primitive = Primitive(f"agnostic_{kernel.__name__}")

    def result(rows: Any, cols: Any, x: Any, y: Any, **size: int) -> Any:
        return jax.core.ShapedArray(shape(rows, y, **size), y.dtype)

    def eager(*args: Array, **size: int) -> Array:
        arrays = [jnp.asarray(x) for x in args]
        committed = [x for x in arrays if x.committed]  # the others follow these, as in any call
        device, *others = set().union(*(x.devices() for x in committed or arrays))
        if device.platform != "cpu":
            return ordered(*args, **size)
        if others:
            return xla(*args, **size)
        return jax.device_put(kernel(*map(np.asarray, args), **size), device if committed else None)

    def on_cpu(*args: Array, **size: int) -> Array:
        def fill(context: Any, out: Any, *buffers: Any) -> None:
            try:
                np.asarray(out)[...] = kernel(*map(np.asarray, buffers), **size)
            except DataError:  # raised from here, it would poison the whole asynchronous call
                np.asarray(out)[...] = np.nan

        if len(args[0]) * args[3].shape[1] < MIN_HOST_TERMS:
            return xla(*args, **size)
        return buffer_callback(fill, result(*args, **size))(*args)

    def batched(args: Any, axes: Any, **size: int) -> tuple[Array, int]:
        if _only_cpus():
            return jax.vmap(partial(xla, **size), tuple(axes))(*args), 0
        return _block_diagonal(primitive, args, axes, **size), 0

    primitive.def_impl(eager)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(ordered, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cpu, multiple_results=False), "cpu")
    batching.primitive_batchers[primitive] = batched
    ad.defjvp(
        primitive,
        None,
        None,
        lambda dx, rows, cols, x, y, **size: primitive.bind(rows, cols, dx, y, **size),
        lambda dy, rows, cols, x, y, **size: primitive.bind(rows, cols, x, dy, **size),
    )
    return primitive


def _transpose_sparse(out: Any, rows: Any, cols: Any, values: Any, dense: Any, size: int) -> Any:
    out = ad.instantiate_zeros(out)
    if ad.is_undefined_primal(values):
        return None, None, sampled_matmul(rows, cols, out, dense), None
    return None, None, None, sparse_matmul(cols, rows, values, out, dense.aval.shape[0])


def _transpose_sampled(out: Any, rows: Any, cols: Any, a: Any, b: Any) -> Any:
    out = ad.instantiate_zeros(out)
    if ad.is_undefined_primal(a):
        return None, None, sparse_matmul(rows, cols, out, b, a.aval.shape[0]), None
    return None, None, None, sparse_matmul(cols, rows, out, a, b.aval.shape[0])


_sparse = _define(
    host.sparse_matmul,
    partial(_xla_sparse, jax.ops.segment_sum),
    partial(_xla_sparse, _ordered_sum),
    lambda rows, y, size: (size, y.shape[1]),
)
_sampled = _define(host.sampled_matmul, _xla_sampled, _xla_sampled, lambda rows, y: rows.shape)
ad.primitive_transposes[_sparse] = _transpose_sparse
ad.primitive_transposes[_sampled] = _transpose_sampled
