"""The fused step for tensors: generated loops, or on a GPU without CuPy, `_foreach` calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

from agnostic.backend import Backend
from agnostic.errors import BackendError
from agnostic.extend import Stepper, StepSpec
from agnostic_torch._foreach import ForeachEngine, ForeachStepper
from agnostic_torch._threads import TeamEngine
from agnostic_trace.fusion import CudaStepper, InPlaceStepper, Memory

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SHAPE = attrgetter("shape")


class _TorchMemory(Memory):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        where = "is_cpu" if device.type == "cpu" else "device"  # the first is quicker to read
        self._layout = attrgetter("__class__", "shape", where)

    def strides(self, x: torch.Tensor) -> tuple[int, ...] | None:
        if type(x) not in _PLAIN or x.layout is not torch.strided or x.is_neg():
            return None
        if x.device != self._device:
            return None
        try:
            has_memory = x.data_ptr() or not x.numel()
        except RuntimeError:  # a tensor inside one of torch.func's transforms
            return None
        return x.stride() if has_memory else None

    def writable(self, x: torch.Tensor) -> bool:
        return x.grad_fn is None

    def fingerprint(self, arrays: Sequence[Any]) -> Any:
        stride, is_neg = torch.Tensor.stride, torch.Tensor.is_neg
        return list(map(self._layout, arrays)), list(map(stride, arrays)), any(map(is_neg, arrays))

    def addresses(self, arrays: Sequence[torch.Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, arrays))

    def copy_like(self, x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(p, dtype=x.dtype).copy_(x.detach())

    def data_pointers(self, params: Sequence[torch.Tensor], state: Sequence[torch.Tensor]) -> Any:
        # `p.data = ...`, `resize_` and `share_memory_` all do that.
        layout = list(map(_SHAPE, params)), list(map(torch.Tensor.stride, params))
        return layout, self.addresses(params), self.addresses(state)

    def wrote(self, arrays: Sequence[torch.Tensor]) -> None:
        torch.autograd.graph.increment_version(arrays)


def make_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    device = spec.leaves[0].p.device
    if device.type == "cpu":
        return InPlaceStepper(backend, spec, _TorchMemory(device), TeamEngine())
    if device.type != "cuda":
        raise BackendError("PyTorch tensors are fused on CPUs and CUDA devices only")
    # CuPy may be missing, or be built for another CUDA, or the rule may have no CUDA form.
    with suppress(ImportError, RuntimeError):
        return cuda_stepper(backend, spec)
    return foreach_stepper(backend, spec)


def foreach_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    return ForeachStepper(backend, spec, _TorchMemory(spec.leaves[0].p.device), ForeachEngine())


def cuda_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    """The generated kernel, which CuPy launches on the stream that PyTorch is using."""
    import cupy

    device = spec.leaves[0].p.device

    @contextmanager
    def scope() -> Iterator[None]:
        stream = torch.cuda.current_stream(device)
        with cupy.cuda.Device(device.index), cupy.cuda.Stream.from_external(stream):
            yield

    return CudaStepper(backend, spec, _TorchMemory(device), scope)
