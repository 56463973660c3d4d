"""What counts as an array, and dtypes by name. Nothing here imports a framework."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from agnostic.errors import BackendError
from agnostic.tree import Structure
from agnostic.tree._internal import filtered

Array = Any
Arrays = list[Array]
FlatFunction = Callable[[Arrays], Arrays]
Namespace = Any
AnyBackend = Any
"""A `Backend`, in the modules that it is built from."""

HALF = ("float16", "bfloat16")
FLOATING = (*HALF, "float32", "float64")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def trace_time_constant(fn: _Function) -> _Function:
    """Has a bytecode compiler call `fn` and keep the result, where it would trace into `fn`.

    This is the mark of `torch.compiler.assume_constant_result`, set without importing PyTorch.
    """
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def is_array(x: Any) -> bool:
    """Whether `x` is a numeric array of some framework. NumPy arrays of text are not."""
    if isinstance(x, (np.ndarray, np.generic)):
        return x.dtype.kind not in "OSUTMm" and x.dtype.names is None
    if isinstance(x, (int, float)):  # torch.compile cannot ask a changing number for attributes
        return False
    return hasattr(x, "dtype") and hasattr(x, "shape") and not isinstance(x, type)


_NAMES: dict[Any, str] = {}


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of any framework, such as ``"float32"``."""
    if isinstance(dtype, str):
        return dtype
    if isinstance(dtype, np.dtype):
        # NumPy builds the name anew, in Python, each time it is asked.
        return _NAMES.get(dtype) or _NAMES.setdefault(dtype, dtype.name)
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2]


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """The NumPy dtype for a name or for a dtype of any framework, bfloat16 and float8 included."""
    name = dtype_name(dtype)
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        if isinstance(getattr(ml_dtypes, name, None), type) and name not in ("finfo", "iinfo"):
            return np.dtype(getattr(ml_dtypes, name))
    raise BackendError(f"Unknown dtype {dtype!r}. Use a name such as 'float32' or 'int32'.")


def device_near(x: Array) -> Any:
    """The `device=` that puts a new array beside `x`. A traced array may have none.

    Nor has one that is not committed to its device, and will follow the arrays that it meets. Nor
    has one on a mesh, whose `device` is a sharding that fits only its own shape.
    """
    device = getattr(x, "device", None)
    pinned = device is not None and getattr(x, "committed", True)
    return device if pinned and not hasattr(device, "mesh") else None


def adopted(backend: AnyBackend, values: Sequence[Any]) -> list[Array]:
    """`values`, with the NumPy scalars among them as arrays of `backend`, beside the others."""
    arrays = [x for x in values if not isinstance(x, np.generic)]
    if len(arrays) == len(values):
        return arrays
    device = backend.device_of(arrays[0]) if arrays else None
    return [backend.asarray(x, None, device) if isinstance(x, np.generic) else x for x in values]


def is_whole(x: Any) -> bool:
    """Whether `x` is an integer of Python or NumPy. `True` and `False` are not."""
    return isinstance(x, (int, np.integer)) and not isinstance(x, bool)


def widened(dtype: str) -> str:
    """The dtype that values of `dtype` are computed in."""
    return "float32" if dtype in HALF else dtype


def compute_dtype(arrays: Sequence[Array]) -> str:
    """The dtype for a scalar that stands for all of `arrays`: float32, unless one is float64."""
    return "float64" if "float64" in [dtype_name(x.dtype) for x in arrays] else "float32"


def describe_array(x: Any) -> str:
    """The dtype and shape of `x` for an error message, or its type if it is no array."""
    if is_array(x):
        return f"{dtype_name(x.dtype)}{list(x.shape)}"
    if isinstance(x, np.ndarray):
        return f"an array of {x.dtype}"
    return "None" if x is None else f"a {type(x).__name__}"


def non_parameters(leaves: Sequence[Any], structure: Structure) -> list[int]:
    """The positions of the leaves that Equinox would filter out: functions, numbers, counters."""
    odd = [at for at, x in enumerate(leaves) if x is not None and not _is_inexact(x)]
    inside = filtered(structure) if odd else []
    return [at for at in odd if inside[at]]


def _is_inexact(x: Any) -> bool:
    return is_array(x) and dtype_name(x.dtype).startswith(("float", "bfloat", "complex"))
