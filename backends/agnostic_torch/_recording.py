"""Recording the ATen operations that a function runs, its backward passes included.

`make_fx` does the same, but takes seconds to import the compiler stack. This runs on the real
tensors, so the first call is the recording.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from agnostic.backend._transforms import branch_error

_aten = torch.ops.aten
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READERS = {"__array__", "__dlpack__", "numpy", "tolist"}
_BUILDERS = {"as_tensor", "asarray", "new_tensor", "tensor"}


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    literal: bool = False


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in an operation's arguments or result."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch._dynamo


class Recording(DispatchMode):
    """The calls made inside its `with` block. It keeps their tensors alive, so ids are unique."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.calls: list[Call] = []
        self._varying = {memory_of(x) for x in inputs}

    def varies(self, value: Any) -> bool:
        """Whether a tensor in `value` may hold something else at the next call."""
        return any(memory_of(x) in self._varying for x in tensors_in(value))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if self.varies(_read_by(op, args, kwargs)):
            raise branch_error()
        result = op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags or self.varies((args, kwargs)):
            self._varying.update(map(memory_of, tensors_in(result)))
        if op is _aten.lift_fresh.default:  # a literal, which the function may go on to change
            self.calls.append(Call(_aten.clone.default, (result.clone(),), {}, result, True))
        else:
            self.calls.append(Call(op, args, kwargs, result))
        return result


class ReadGuard(TorchFunctionMode):
    """Refuses the ways to read a value that bypass the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.varies = recording.varies

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(fn, "__name__", "")
        if name in _READERS and self.varies(args[0]):
            raise branch_error()
        if name in _BUILDERS and self.varies([x for x in args if isinstance(x, (list, tuple))]):
            raise branch_error()
        if name == "__getitem__":
            return self._index(*args)
        return fn(*args, **(kwargs or {}))

    def _index(self, x: torch.Tensor, key: Any) -> torch.Tensor:
        """`x[key]`. PyTorch would read a scalar tensor in `key` as a Python integer."""
        parts = list(key) if isinstance(key, tuple) else [key]
        for at, part in enumerate(parts):
            if _is_position(part) and self.varies(part):
                from_end = any(other is ... for other in parts[:at])
                passed = parts[at:] if from_end else parts[:at]
                axes = sum(_axes_taken(other) for other in passed)
                axis = -axes if from_end else axes
                position = torch.where(part < 0, part + x.shape[axis], part).reshape(1)
                x, parts[at] = x.index_select(axis, position.long()), 0
        return x[tuple(parts) if isinstance(key, tuple) else parts[0]]


def _is_composite(op: Any) -> bool:
    """Whether `op` only calls others. Autograd unpacks these, but not in inference mode."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    backed = ("CPU", "CUDA", "CompositeExplicitAutograd")
    aten = op.namespace == "aten"
    return aten and has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, backed))


def _is_mask(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.bool, torch.uint8)


def _is_position(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.ndim == 0 and x.dtype in (torch.int32, torch.int64)


def _axes_taken(part: Any) -> int:
    return 0 if part is None else part.ndim if _is_mask(part) else 1


def memory_of(x: torch.Tensor) -> int:
    """Equal for a tensor and its views."""
    return id(x.untyped_storage() if x.layout is torch.strided else x)


def _read_by(op: Any, args: Any, kwargs: Any) -> Any:
    """The arguments whose values `op` turns into a Python number or a shape."""
    if op is _aten.index.Tensor:
        return [index for index in args[1] if _is_mask(index)]
    if _READS_VALUES.isdisjoint(op.tags) or kwargs.get("output_size") is not None:
        return ()
    return args
