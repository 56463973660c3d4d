"""Mending NumPy for half precision.

NumPy adds such arrays up in their own dtype, where 256 + 1 is 256 in bfloat16, and its queries
about dtypes do not know bfloat16, which comes from ml_dtypes.
"""

import functools
from collections.abc import Callable
from typing import Any

import array_api_compat.numpy as base
import numpy as np

from agnostic.backend._internal import HALF
from agnostic.extend import dtype_name, numpy_dtype
from agnostic_numpy._shortcuts import SHORTCUTS


def _in_float32(fn: Callable[..., Any], operands: int) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def accumulate(*args: Any, **options: Any) -> Any:
        if getattr(args[0], "itemsize", None) != 2 or options.get("dtype") is not None:
            return fn(*args, **options)
        dtype = np.result_type(*args[:operands])
        if dtype_name(dtype) not in HALF:
            return fn(*args, **options)
        wide = [x.astype(np.float32) for x in args[:operands]]
        return fn(*wide, *args[operands:], **options).astype(dtype)

    return accumulate


def _isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(_isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return np.dtype(dtype) == kind
    return np.isdtype(np.float16 if dtype_name(dtype) == "bfloat16" else dtype, kind)


def _finfo(x: Any, /) -> Any:
    if dtype_name(x if isinstance(x, type) else getattr(x, "dtype", x)) != "bfloat16":
        return base.finfo(x)
    import ml_dtypes

    return ml_dtypes.finfo(numpy_dtype("bfloat16"))


_REDUCTIONS = ("cumulative_prod", "cumulative_sum", "mean", "prod", "std", "sum", "var")

HALF_PRECISION: dict[str, Callable[..., Any]] = {
    **{name: _in_float32(SHORTCUTS.get(name, getattr(base, name)), 1) for name in _REDUCTIONS},
    "matmul": _in_float32(SHORTCUTS["matmul"], 2),
    "vecdot": _in_float32(np.vecdot, 2),
    "finfo": _finfo,
    "isdtype": _isdtype,
}
