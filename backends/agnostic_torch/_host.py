"""Tensors to NumPy arrays and back, for the dtypes that torch cannot hand over itself too."""

import sys
from typing import Any

import numpy as np
import torch

from agnostic.errors import BackendError
from agnostic.extend import dtype_name, numpy_dtype


def _is_extended(name: str) -> bool:
    """Whether NumPy knows this dtype only through ml_dtypes."""
    return name.startswith(("bfloat", "float8"))


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise BackendError(f"PyTorch has no {name} dtype. Pass dtype= to cast to one that it has.")
    return dtype


def is_dtensor(x: Any) -> bool:
    """Without importing `torch.distributed.tensor`, which is slow."""
    if type(x) in (torch.Tensor, torch.nn.Parameter):
        return False
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(x, kind)


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x` with a strided layout. Repeated indices of a sparse tensor are summed."""
    return x if x.layout is torch.strided else x.to_dense()


def from_numpy(array: np.ndarray, *, copy: bool) -> torch.Tensor:
    name = dtype_name(array.dtype)
    dtype = torch_dtype(name)
    # A reversed axis of length 1 counts as contiguous, but torch refuses its negative stride.
    if copy or not array.flags.carray or min(array.strides, default=0) < 0:
        array = array.copy(order="C")
    if _is_extended(name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


def to_numpy(x: torch.Tensor) -> np.ndarray:
    if is_dtensor(x):
        pairs = zip(x.placements, x.device_mesh.shape, strict=True)
        if any(ways > 1 and not placement.is_replicate() for placement, ways in pairs):
            raise BackendError(
                f"This rank holds only a part of a DTensor with the placements {x.placements}. "
                "Call x.full_tensor() on every rank for all of it, or x.to_local() for the part."
            )
        x = x.detach().to_local()
    if x.is_meta or x.is_quantized or x.is_nested:
        raise BackendError(
            "A meta, quantized or nested tensor has no plain values to read. "
            "Materialize, dequantize or pad it first."
        )
    x = dense(x.detach()).resolve_conj().resolve_neg().cpu()
    name = dtype_name(x.dtype)
    if _is_extended(name):
        return x.view(torch_dtype(f"int{8 * x.element_size()}")).numpy().view(numpy_dtype(name))
    return x.numpy()
