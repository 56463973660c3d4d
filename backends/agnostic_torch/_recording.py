"""Recording the ATen operations that a function runs, its backward passes included.

`make_fx` does the same, but takes seconds to import the compiler stack. This runs on the real
tensors, so the first call is the recording. A value that reaches Python some other way than through
an operation would be frozen in a replay, so a recording also looks out for those.
"""

from collections.abc import Callable, Iterator, MutableSet
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from agnostic.extend import branch_error
from agnostic_torch._internals import (
    TorchDispatchMode,
    dispatch_modes,
    has_kernel_for,
    hidden_from_dynamo,
    in_func_transform,
    memory_of,
    no_function_modes,
)

MAX_MODEL_BYTES = 2**29
"""A recording holds every intermediate tensor. Beyond this, a model gains too little from one."""

_aten = torch.ops.aten
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These take a shape from values, or tensors from raw memory, and have no tag that says so.
_UNTAGGED = {
    *("_pack_padded_sequence", "_nnz", "_values", "values", "_indices", "indices", "set_"),
    *("col_indices", "row_indices", "_nested_tensor_from_mask", "_nested_tensor_from_tensor_list"),
    "_nested_tensor_from_mask_left_aligned",
}
_NAMESPACES = ("aten", "agnostic", "prim", "prims")
_READERS = {"__array__", "__dlpack__", "numpy", "tolist"}
_BUILDERS = {"as_tensor", "asarray", "new_tensor", "tensor"}
# Functions that may be given a tensor for its shape, dtype or flags alone.
_METADATA = {
    *("__get__", "__set__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "stride"),
    *("storage_offset", "element_size", "get_device", "requires_grad_", "result_type", "type"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "is_neg"),
    *("is_signed", "_is_view", "to", "type_as", "view_as", "reshape_as", "expand_as", "new"),
    *("new_tensor", "multi_head_attention_forward"),
}
_MEMORY = {"data", "__cuda_array_interface__"}
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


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
    def __init_subclass__(cls) -> None:
        hidden_from_dynamo(cls.__torch_dispatch__)
        super().__init_subclass__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch._dynamo


class Recording(DispatchMode):
    """The calls made inside its `with` block. It keeps their tensors alive, so ids are unique."""

    def __init__(self, arguments: list[torch.Tensor]) -> None:
        super().__init__()
        # Views, so that one tensor passed twice, or also closed over, is still a separate input.
        self.inputs = inputs = [x.view_as(x) if x.requires_grad else x.detach() for x in arguments]
        self.calls: list[Call] = []
        self.obstacle: str | None = None
        """Why no recording of this function can be replayed."""
        self.flaw: str | None = None
        """Why this one cannot, although the next may do."""
        self.guards: list[Callable[[], bool]] = []
        """Conditions that must hold before each replay."""
        self.report: Callable[[str], None] | None = None
        """Set by a model, which may do anything. It is told why, if it has to run eagerly."""
        self.replays: MutableSet[Any] = set()
        """Where a model wants the replay to be entered, so that it can have it checked again."""
        self.stand_ins: dict[int, torch.Tensor] = {}
        """By the id of a tensor whose `data` was replaced, the tensor that it has the data of."""
        self.used: set[int] = set()
        """The ids of the tensors that operations have been given."""
        self._known, self._arguments = set(map(id, inputs)), set(map(id, arguments))
        self._varying = {memory_of(x) for x in inputs}
        self._outside: set[int] = set()  # what is closed over, or computed from that
        self._bytes, self._stopped = 0, False

    @property
    def abandoned(self) -> bool:
        return self.obstacle is not None and (self._stopped or self.report is not None)

    def abandon(self, obstacle: str) -> None:
        """`give_up`, and keep no more tensors."""
        self._stopped = True
        self.give_up(obstacle)

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        if self.abandoned:
            self.calls.clear()

    def varies(self, value: Any) -> bool:
        """Whether a tensor in `value` depends on the function's arguments."""
        return any(memory_of(x) in self._varying for x in tensors_in(value))

    def is_constant(self, value: Any) -> bool:
        """Whether the tensors in `value` will hold the same at every call."""
        tensors = list(tensors_in(value))
        inside = all(id(x) in self._known and memory_of(x) not in self._outside for x in tensors)
        return inside and not self.varies(tensors)

    def read(self, value: Any, how: str) -> None:
        """Note that the tensors in `value` are turned into Python values or shapes."""
        if self.report is None and self.varies(value):
            raise branch_error()
        if not self.is_constant(value):
            self.give_up(f"it reads the values of a tensor, in {how}")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_function_modes():
            if _is_composite(op):
                with self:
                    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if op.namespace == "profiler":
                return op(*args, **kwargs)
            if not self.abandoned:
                self._inspect(op, args, kwargs)
            result = op(*args, **kwargs)
            if op is _aten.lift_fresh.default:  # a literal, which the function may go on to change
                self._add(Call(_aten.clone.default, (result.clone(),), {}, result, True))
            else:
                self._add(Call(op, *self._substituted((args, kwargs, result))))
            return result

    def _inspect(self, op: Any, args: Any, kwargs: Any) -> None:
        name = op.overloadpacket.__name__
        self.used.update(map(id, tensors_in((args, kwargs))))
        self.read(_read_by(op, args, kwargs), name)
        if draws(op, args, kwargs):
            self.give_up(f"{name} draws from PyTorch's own generator")
        elif name in _UNTAGGED or op.namespace not in _NAMESPACES:
            self.give_up(f"it calls {op.name()}, whose result's shape may depend on values")

    def _add(self, call: Call) -> None:
        if self.abandoned:
            return
        given, written = list(tensors_in((call.args, call.kwargs))), written_by(*call[:3])
        for x in () if call.literal else given:
            if id(x) not in self._known:
                if memory_of(x) in self._varying and id(x) not in self._arguments:
                    self.give_up("it makes a tensor from another's memory")
                self._known.add(id(x))
                self._outside.add(memory_of(x))
        results = list(tensors_in(call.result))
        affected, sources = set(map(memory_of, results + written)), set(map(memory_of, given))
        if not sources.isdisjoint(self._varying) or draws(*call[:3]):
            self._varying |= affected
        elif not sources.isdisjoint(self._outside):
            self._outside |= affected
        self._known.update(map(id, results))
        self.calls.append(call)
        if self.report is not None:
            made = [x for x in results if memory_of(x) not in sources and x.layout is torch.strided]
            self._bytes += sum(x.nbytes for x in made)
            if self._bytes > MAX_MODEL_BYTES:
                self.give_up(f"a step makes over {MAX_MODEL_BYTES >> 20} MiB of tensors")

    def _substituted(self, value: Any) -> Any:
        if not self.stand_ins:
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self._substituted, value))
        if type(value) is dict:
            return {name: self._substituted(x) for name, x in value.items()}
        return self.stand_ins.get(id(value), value)


def current_recording() -> Recording | None:
    """The recording that sees this thread's operations."""
    modes = dispatch_modes()
    return next((mode for mode in modes if isinstance(mode, Recording)), None)


class ReadGuard(TorchFunctionMode):
    """Finds the ways to read a value that bypass the dispatcher.

    A function that is given a tensor and hands it to no operation is taken to have read it.
    """

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording, self.varies = recording, recording.varies

    @hidden_from_dynamo
    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs, name = self._recording, kwargs or {}, getattr(fn, "__name__", "")
        if recording.abandoned:
            return fn(*args, **kwargs)
        if fn in _AUTOGRAD:
            return self._backward(fn, types, args, kwargs)
        given = _unwrapped([*args, *kwargs.values()])
        if name in _READERS:
            recording.read(given[0], name)
        elif name in _BUILDERS or name == "new":
            recording.read([x for x in given if isinstance(x, (list, tuple))], name)
        elif name in ("__get__", "__set__"):
            attribute = getattr(fn.__self__, "__name__", None) or fn.__self__.fget.__name__
            if attribute in _MEMORY and (name, attribute) != ("__get__", "data"):
                recording.give_up(f"it reaches a tensor's memory through {attribute}")
        recording.used.clear()
        result = self._index(*args) if name == "__getitem__" else fn(*args, **kwargs)
        if name not in _METADATA:
            seen = recording.used | set(map(id, tensors_in(_unwrapped(result))))
            if not recording.is_constant([x for x in tensors_in(given) if id(x) not in seen]):
                recording.give_up(f"it gives a tensor to {name}, which cannot be recorded")
        return result

    def _backward(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Stays on guard in the Python that autograd calls back, if PyTorch allows."""
        if not hasattr(torch.overrides, "redispatch_function"):
            return fn(*args, **kwargs)
        with self:
            return torch.overrides.redispatch_function(fn, types, args, kwargs)

    def _index(self, x: torch.Tensor, key: Any) -> torch.Tensor:
        """`x[key]`. PyTorch would read a scalar tensor in `key` as a Python integer."""
        parts = list(key) if isinstance(key, tuple) else [key]
        for at, part in enumerate(parts):
            if _is_position(part) and self.varies(_unwrapped(part)):
                from_end = any(other is ... for other in parts[:at])
                passed = parts[at:] if from_end else parts[:at]
                axes = sum(_axes_taken(other) for other in passed)
                axis = -axes if from_end else axes
                position = torch.where(part < 0, part + x.shape[axis], part).reshape(1)
                x, parts[at] = x.index_select(axis, position.long()), 0
        return x[tuple(parts) if isinstance(key, tuple) else parts[0]]


def _unwrapped(value: Any) -> Any:
    """`value` with the tensors that operations get, in place of the wrappers of `torch.func`."""
    if not in_func_transform():
        return value
    if isinstance(value, (list, tuple)):
        return list(map(_unwrapped, value))
    return torch.func.debug_unwrap(value) if isinstance(value, torch.Tensor) else value


@cache
def _is_composite(op: Any) -> bool:
    """Whether `op` only calls others. Autograd unpacks these, but not in inference mode."""
    has_kernel = partial(has_kernel_for, op.name())
    backed = ("CPU", "CUDA", "CompositeExplicitAutograd")
    aten = op.namespace == "aten"
    return aten and has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, backed))


def _is_mask(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.bool, torch.uint8)


def _is_position(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.ndim == 0 and x.dtype in (torch.int32, torch.int64)


def _axes_taken(part: Any) -> int:
    return 0 if part is None else part.ndim if _is_mask(part) else 1


def is_subclass(x: torch.Tensor) -> bool:
    """Whether `x` handles its operations in Python, as a quantized or distributed tensor may."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def arguments_of(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by name, defaults included."""
    given = {a.name: a.default_value for a in op._schema.arguments}
    return given | dict(zip(given, args, strict=False)) | kwargs


def draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether a call takes numbers from a generator."""
    if not _may_draw(op):
        return False
    given = arguments_of(op, args, kwargs)
    off = given.get("train") is False or given.get("training") is False
    return given.get("dropout_p", given.get("dropout")) != 0 and not off


@cache
def _may_draw(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "backward" not in op.name()


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call writes to."""
    if not (names := _written_names(op)):
        return []
    given = arguments_of(op, args, kwargs)
    if "running_mean" in names and given.get("training") is False:
        return []
    return list(tensors_in([given[name] for name in names]))


@cache
def _written_names(op: Any) -> list[str]:
    # Batch normalization writes its running statistics without declaring it.
    hidden = "batch_norm" in op.name() and not any(x in op.name() for x in ("backward", "no_"))
    statistics = ("running_mean", "running_var") if hidden else ()
    return [a.name for a in op._schema.arguments if a.is_write or a.name in statistics]


def _read_by(op: Any, args: Any, kwargs: Any) -> Any:
    """The arguments whose values `op` turns into a Python number or a shape."""
    if op is _aten.index.Tensor:
        return [index for index in args[1] if _is_mask(index)]
    if _READS_VALUES.isdisjoint(op.tags) or kwargs.get("output_size") is not None:
        return ()
    return args
