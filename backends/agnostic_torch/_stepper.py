"""The fused step for tensors on the CPU."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from agnostic.backend import Backend
from agnostic.backend._stepper import Stepper, StepSpec
from agnostic.errors import BackendError
from agnostic_torch._threads import TeamEngine
from agnostic_trace.fusion._in_place import InPlaceStepper, Memory

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LAYOUT = attrgetter("__class__", "shape", "is_cpu")
_SHAPE = attrgetter("shape")


class _TorchMemory(Memory):
    def strides(self, x: torch.Tensor) -> tuple[int, ...] | None:
        if type(x) not in _PLAIN or x.layout is not torch.strided or not x.is_cpu or x.is_neg():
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
        return list(map(_LAYOUT, arrays)), list(map(stride, arrays)), any(map(is_neg, arrays))

    def addresses(self, arrays: Sequence[torch.Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, arrays))

    def copy_like(self, x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(p, dtype=x.dtype).copy_(x.detach())

    def whereabouts(self, params: Sequence[torch.Tensor], state: Sequence[torch.Tensor]) -> Any:
        # `p.data = ...`, `resize_` and `share_memory_` all do that.
        layout = list(map(_SHAPE, params)), list(map(torch.Tensor.stride, params))
        return layout, self.addresses(params), self.addresses(state)

    def wrote(self, arrays: Sequence[torch.Tensor]) -> None:
        torch.autograd.graph.increment_version(arrays)


def make_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    if not all(leaf.p.is_cpu for leaf in spec.leaves):
        raise BackendError("PyTorch tensors are fused on the CPU only")
    return InPlaceStepper(backend, spec, _TorchMemory(), TeamEngine())
