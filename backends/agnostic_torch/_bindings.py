"""The quickest way to make a recorded call again from Python."""

from typing import Any

import torch

from agnostic_torch._recording import Call, DispatchMode

_aten = torch.ops.aten
_HOMES = (torch._C._VariableFunctions, torch._C.TensorBase, torch._C._nn)
_ARITHMETIC = {_aten.add, _aten.sub, _aten.mul, _aten.div, _aten.lt, _aten.le, _aten.gt, _aten.ge}
_FLOATS, _INTEGERS = (torch.float32, torch.float64), (torch.int32, torch.int64)


class _Reached(Exception):
    """Carries the first operation that a call dispatched."""


class _Probe(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(op, args, kwargs or {})


def quickest(call: Call) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A function and its arguments that do what `call` did.

    `torch.add` parses its arguments several times faster than `torch.ops.aten.add.Tensor`. A
    function of the same name is used only if it is seen to dispatch the very same call.
    """
    op, args, kwargs = _with_tensor_operand(call)
    if op.namespace == "aten":
        for home in _HOMES:
            binding = getattr(home, op.overloadpacket.__name__, None)
            if callable(binding) and _same(_dispatched(binding, args, kwargs), (op, args, kwargs)):
                return binding, args, kwargs
    return op, args, kwargs


def _with_tensor_operand(call: Call) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """`x * 0.5` makes a float64 tensor and casts it at every call; here that is done once."""
    op, args, kwargs = call[:3]
    if op.overloadpacket in _ARITHMETIC and len(args) == 2 and not kwargs:
        x, number = args
        plain = isinstance(x, torch.Tensor) and x.is_cpu and type(number) in (int, float)
        small = type(number) is int and abs(number) < 2**24  # exact in a quotient's float32 too
        if plain and (x.dtype in _FLOATS or (small and x.dtype in _INTEGERS)):
            return op.overloadpacket.Tensor, (x, x.new_tensor(number)), kwargs
    return op, args, kwargs


def _dispatched(binding: Any, args: Any, kwargs: Any) -> Any:
    try:
        with torch.no_grad(), _Probe():
            binding(*args, **kwargs)
    except _Reached as reached:
        return reached.args
    except (TypeError, RuntimeError):  # the function takes other arguments than the operation
        pass
    return None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[name], b[name]) for name in a)
    return a is b or (type(a) is type(b) and not isinstance(a, torch.Tensor) and a == b)
