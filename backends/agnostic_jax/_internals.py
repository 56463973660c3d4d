"""The names for which JAX promises no stability. One that has moved costs only its feature."""

from typing import Any

from agnostic_trace import private

# Without it, operators keep JAX's own derivatives at kinks.
find_top_trace = private("jax.extend.core:find_top_trace") or (lambda arrays: None)

# For primitives, in whose place the portable twins would run
threefry2x32_p = private("jax.extend.random:threefry2x32_p")
Primitive = private("jax.extend.core:Primitive")
buffer_callback = private("jax.experimental.buffer_callback:buffer_callback")
ad, batching, mlir = (private(f"jax.interpreters.{name}") for name in ("ad", "batching", "mlir"))

# For mixed precision, as is `core`
linear_util = private("jax.extend.linear_util")

# For porting, and for training on a mesh
get_opaque_trace_state = private("jax.extend.core:get_opaque_trace_state")
core = private("jax.extend.core")
dce_jaxpr = private("jax.interpreters.partial_eval:dce_jaxpr")


def is_tracing() -> bool:
    """Whether a transform of JAX is running."""
    return type(find_top_trace(())).__name__ not in ("EvalTrace", "NoneType")


def scan_counts(params: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many of the next are carried."""
    if "ft_in" not in params:  # before JAX 0.11
        return params["num_consts"], params["num_carry"]
    consts, carried, _ = params["ft_in"].unpack()
    return len(consts), len(carried)
