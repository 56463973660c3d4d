"""Functions that need a size as an integer, in forms that take a free one too."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from agnostic.port._internal import patched


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """For the time of a trace at free sizes. Each substitute is given the original first."""
    substitutes: list[tuple[Any, str, Any]] = [
        (builtins, "len", _len),
        (jax.lax, "conv_general_dilated", _conv),
        (jax.lax, "fori_loop", _fori_loop),
        (jax.lax, "pmean", _pmean),
        (jnp, "squeeze", _squeeze),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, substitute in substitutes:
            function = functools.partial(substitute, getattr(owner, name))
            stack.enter_context(patched(owner, name, function))
        stack.enter_context(
            patched(jax.core.Tracer, "squeeze", lambda x, axis=None: jnp.squeeze(x, axis))
        )
        yield


def _len(native: Any, x: Any) -> Any:
    try:
        return native(x)
    except TypeError:
        if isinstance(x, jax.core.Tracer) and x.ndim:
            return x.shape[0]
        raise


def _conv(native: Any, *args: Any, **kwargs: Any) -> Any:
    """Under `jax.vmap`, JAX's own takes no padding that follows from a size, as "SAME" may."""
    given = inspect.signature(native).bind(*args, **kwargs).arguments
    x, kernel, padding = given["lhs"], given["rhs"], given["padding"]
    layout = jax.lax.conv_dimension_numbers(x.shape, kernel.shape, given.get("dimension_numbers"))
    axes = layout.lhs_spec[2:]
    if isinstance(padding, str):
        gaps = zip(layout.rhs_spec[2:], given.get("rhs_dilation") or [1] * len(axes), strict=True)
        window = [(kernel.shape[at] - 1) * gap + 1 for at, gap in gaps]
        lengths = [x.shape[at] for at in axes]
        padding = jax.lax.padtype_to_pads(lengths, window, given["window_strides"], padding)
    if any(map(jax.export.is_symbolic_dim, jax.tree.leaves(padding))):
        steps = given.get("lhs_dilation") or [1] * len(axes)
        margins = {at: (*pair, n - 1) for at, pair, n in zip(axes, padding, steps, strict=True)}
        x = jax.lax.pad(x, x.dtype.type(0), [margins.get(at, (0, 0, 0)) for at in range(x.ndim)])
        given |= {"lhs": x, "padding": "VALID", "lhs_dilation": None}
    return native(**given)


def _fori_loop(
    native: Any, lower: Any, upper: Any, body_fun: Any, init_val: Any, **options: Any
) -> Any:
    """JAX's own makes a `while_loop` of it."""
    free = [jax.export.is_symbolic_dim(x) for x in (lower, upper) if not isinstance(x, int)]
    if not (free and all(free)):
        return native(lower, upper, body_fun, init_val, **options)
    steps = jnp.arange(lower, upper)
    return jax.lax.scan(lambda x, at: (body_fun(at, x), None), init_val, steps)[0]


def _pmean(native: Any, x: Any, axis_name: Any) -> Any:
    """Equinox's batch norm calls it."""
    count = jax.lax.psum(jax.lax.axis_index(axis_name) * 0 + 1, axis_name)
    return jax.tree.map(lambda y: jax.lax.psum(y, axis_name) / count, x)


def _squeeze(native: Any, a: Any, axis: Any = None) -> Any:
    """Comparing a free size with 1 makes that a condition of the graph."""
    return native(a, [at for at, n in enumerate(jnp.shape(a)) if n == 1] if axis is None else axis)
