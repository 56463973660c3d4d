"""The named primitives on plain arrays. SciPy and Numba load when one first needs them."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from agnostic.errors import BackendError


def _host(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module("agnostic_trace.host"), name)(*args)


def _like(result: Any, x: Any) -> Any:
    """`result` in the dtype of `x`, where SciPy has widened a floating-point one."""
    return result if x.dtype.kind in "biu" else result.astype(x.dtype, copy=False)


def _scipy(name: str) -> Callable[..., Any]:
    return lambda x: _like(getattr(importlib.import_module("scipy.special"), name)(x), x)


def _polygamma(x: Any, order: int) -> Any:
    from scipy import special

    return _like(special.polygamma(order, x) if order else special.digamma(x), x)


def _top_k(x: Any, k: int) -> Any:
    """Selects among integers that hold an entry's rank above its position, so that none tie."""
    if x.dtype.kind == "f":
        size = np.abs(x).view(np.int32)
        x = np.where(np.isnan(x), 2**31 - 1, size * (1 - 2 * (x < 0).astype(np.int32)))
    keys = ((~x).astype(np.int64, order="C") << 32) | np.arange(x.shape[-1])
    keys.partition(k - 1)
    return np.sort(keys[..., :k]).astype(np.int32)


def _to_device(x: Any, device: Any) -> Any:
    raise BackendError(f"The numpy backend has only the device 'cpu', not {device!r}.")


KERNELS: dict[str, Callable[..., Any]] = {
    "digamma": _scipy("digamma"),
    "erf": _scipy("erf"),
    "erfc": _scipy("erfc"),
    "lgamma": _scipy("gammaln"),
    "polygamma": _polygamma,
    "sampled_matmul": _host("sampled_matmul"),
    "scatter_add": _host("scatter_add"),
    "sparse_matmul": _host("sparse_matmul"),
    "threefry": _host("threefry"),
    "to_device": _to_device,
    "top_k": _top_k,
    "uniform": _host("uniform"),
}
