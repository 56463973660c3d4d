"""The dtype that a special function computes in, and the one that it returns."""

from collections.abc import Callable

from agnostic.backend import Backend
from agnostic.backend._internal import FLOATING, Array, describe_array, dtype_name, portable
from agnostic.errors import DataError


def cast(backend: Backend, x: Array, dtype: str) -> Array:
    """`x` in `dtype`, which costs nothing if it has that already."""
    return x if dtype_name(x.dtype) == dtype else backend.xp.astype(x, backend.native_dtype(dtype))


def on_reals(backend: Backend, compute: Callable[..., Array], *arrays: Array) -> Array:
    """`compute(*arrays)` in float32, or in float64 if one of them has it.

    The result has the arrays' floating-point dtype if they share one, half precision included.
    """
    names = [dtype_name(x.dtype) for x in arrays]
    for name, x in zip(names, arrays, strict=True):
        if name not in FLOATING and not name.startswith(("int", "uint", "bool")):
            raise DataError(f"Expected real numbers, but got {describe_array(x)}.")
    working = "float64" if "float64" in names else "float32"
    floating = {name for name in names if name in FLOATING}
    result = compute(*[cast(backend, x, working) for x in arrays])
    return cast(backend, result, floating.pop() if len(floating) == 1 else working)


def of_real(compute: Callable[[Backend, Array], Array], x: Array) -> Array:
    """`compute(backend, x)` as a public function of one real array."""
    return portable(lambda backend, x: on_reals(backend, lambda x: compute(backend, x), x), x=x)
