"""The named primitives on plain arrays. SciPy and Numba load when one first needs them."""

import importlib
from collections.abc import Callable
from typing import Any

from agnostic.errors import BackendError


def _host(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module("agnostic_trace.host"), name)(*args)


def _like(result: Any, x: Any) -> Any:
    """`result` in the dtype of `x`, where SciPy has widened a floating-point one."""
    return result if x.dtype.kind in "biu" else result.astype(x.dtype, copy=False)


def _lgamma(x: Any) -> Any:
    from scipy import special

    return _like(special.gammaln(x), x)


def _polygamma(x: Any, order: int) -> Any:
    from scipy import special

    return _like(special.polygamma(order, x) if order else special.digamma(x), x)


def _to_device(x: Any, device: Any) -> Any:
    raise BackendError(f"The numpy backend has only the device 'cpu', not {device!r}.")


KERNELS: dict[str, Callable[..., Any]] = {
    "lgamma": _lgamma,
    "polygamma": _polygamma,
    "sampled_matmul": _host("sampled_matmul"),
    "scatter_add": _host("scatter_add"),
    "sparse_matmul": _host("sparse_matmul"),
    "threefry": _host("threefry"),
    "to_device": _to_device,
}
