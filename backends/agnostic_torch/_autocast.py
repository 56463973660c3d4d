"""Products in half precision whose results keep their dtypes, for a loss that is not a module's."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from agnostic.backend import get_backend
from agnostic.backend._internal import (
    autocast,
    autocast_dtype,
    autocast_matmul,
    autocast_tensordot,
    is_dense_product,
    product_dtype,
)
from agnostic_torch._host import torch_dtype
from agnostic_torch._internals import function_mode, hidden_from_dynamo, without_function_mode
from agnostic_torch._recording import tensors_in

_MATMULS = {"matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "mv"}
_LAYERS = {
    *("linear", "bilinear", "addmm", "addmv", "addbmm", "baddbmm", "linalg_multi_dot"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh"),
    *("rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}


@contextmanager
def products_in(dtype: str | None) -> Iterator[None]:
    """`Backend._autocast`."""
    mode: Any = _HalfProducts() if dtype else nullcontext()
    # Left in place it would do nothing, but it would cost time and keep modules off fast paths.
    if not dtype and without_function_mode and type(function_mode()) is _HalfProducts:
        mode = without_function_mode()
    with autocast(dtype, get_backend("torch")), mode:
        yield


class _HalfProducts(TorchFunctionMode):
    @hidden_from_dynamo
    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(fn, "__name__", ""), kwargs or {}
        if autocast_dtype() is None or kwargs.get("out") is not None:
            return fn(*args, **kwargs)
        if name in _MATMULS and len(args) == 2:
            return autocast_matmul(fn, *args)
        if name == "tensordot" and len(args) == 2:
            run, axes = partial(fn, **kwargs), kwargs.get("dims", 2)
            return autocast_tensordot(run, args[0], args[1], axes)
        rounded = _is_dense(*args) if name == "einsum" else name in _LAYERS
        return _layer(fn, args, kwargs) if rounded else fn(*args, **kwargs)


def _is_dense(equation: Any, *operands: Any) -> bool:
    match = re.fullmatch(r"(\w*),(\w*)->(\w*)", str(equation).replace(" ", ""))
    if match is None or len(operands) != 2:
        return True
    left, right, output = map(set, match.groups())
    sizes = dict(zip(match[1] + match[2], (*operands[0].shape, *operands[1].shape), strict=False))
    axes = left - right, (left & right) - output, right - left
    return is_dense_product(*(math.prod(sizes.get(x, 1) for x in labels) for labels in axes))


def _layer(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    floating = [x for x in tensors_in((args, kwargs)) if x.is_floating_point() or x.is_complex()]
    if not floating or (dtype := product_dtype(floating)) is None:
        return fn(*args, **kwargs)
    args, kwargs = _cast((args, kwargs), torch_dtype(autocast_dtype() or dtype))
    return _cast(fn(*args, **kwargs), torch_dtype(dtype))


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_cast(x, dtype) for x in value])
    if type(value) is dict:
        return {name: _cast(x, dtype) for name, x in value.items()}
    return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
