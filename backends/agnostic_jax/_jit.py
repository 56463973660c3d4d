"""`jax.jit` without programmatic dependent launch, which lets a GPU's kernels overlap.

XLA uses that from compute capability 9.0. With it, the same program on the same arrays now and then
gives another, wrong, result (JAX 0.11, on an H100).
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from agnostic_jax._internals import is_tracing

_IN_SEQUENCE = {"xla_gpu_enable_pdl": False}


@cache
def compiler_options() -> dict[str, Any] | None:
    """For a program that is never called inside another, which JAX would refuse."""
    if jax.default_backend() != "gpu":
        return None
    try:
        jax.jit(lambda: 0).lower().compile(_IN_SEQUENCE)
    except jax.errors.JaxRuntimeError as error:
        if "No such compile option" not in str(error):
            raise
        return None
    return _IN_SEQUENCE


def jit(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Inside another transform, the options are those of the outermost program."""
    plain = jax.jit(fn, **options)
    outermost = cache(lambda: jax.jit(fn, compiler_options=compiler_options(), **options))
    return lambda *args: (plain if is_tracing() or not compiler_options() else outermost())(*args)
