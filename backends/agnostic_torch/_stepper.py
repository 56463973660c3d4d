"""The fused step for tensors: generated loops on PyTorch's threads or a GPU, or `_foreach` calls.

After a backward pass those threads spin for a while, waiting for more. A thread of ours would have
to wake, and then compete with one of them for its core.
"""

import ctypes
import os
from collections.abc import Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch

from agnostic.backend import Backend
from agnostic.backend._internal import Commit, Tuning
from agnostic.errors import BackendError
from agnostic.extend import Stepper, StepSpec
from agnostic_torch._algebra import TorchAlgebra
from agnostic_torch._cuda import gpu_of, stream_of
from agnostic_torch._foreach import ForeachEngine, ForeachStepper
from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import LIBRARY, TensorGuards, memory_of
from agnostic_torch._sharded_step import ShardedForeachStepper, ShardedStepper
from agnostic_trace.cuda import CudaEngine
from agnostic_trace.fusion import HostEngine, HostLaunch, InPlaceStepper, Memory
from agnostic_trace.stacked import StackedStepper

_LEAST_SHARED = 1 << 16
"""The fewest elements that are worth more than one thread."""
_PROCESS = os.getpid()


class TeamEngine(HostEngine):
    """Uses as many threads as `torch.get_num_threads()` says."""

    def tunings(self) -> list[Tuning]:
        self.threads = torch.get_num_threads()
        return super().tunings()

    def job(self, launches: Sequence[HostLaunch]) -> Commit:
        self.threads = torch.get_num_threads()
        # OpenMP waits for ever in a forked child, for threads that only its parent has.
        parallel = _open_mp() if os.getpid() == _PROCESS else None
        if parallel is None:
            return super().job(launches)
        for launch in launches:
            launch.job[0] = 0
        return partial(self._run_on, parallel, launches)

    def _run_on(self, parallel: Any, launches: Sequence[HostLaunch]) -> None:
        threads = self.threads if self.tuning is None else self.tuning.threads
        for launch in launches:
            if launch.elements < _LEAST_SHARED:
                launch.kernel(launch.job)
            else:
                parallel(launch.kernel, launch.job, threads, 0)


@cache
def _open_mp() -> Any:
    """The call that runs a function on each thread of PyTorch's team, or `None` if it has none."""
    try:
        parallel = ctypes.CDLL(LIBRARY).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Layouts:
    """The types, shapes, strides and devices of tensors, read again only if they have changed.

    `torch.compile`'s guard tells that in a fifth of the time that reading them takes.
    """

    def __init__(self, device: torch.device) -> None:
        where = "is_cpu" if device.type == "cpu" else "device"  # the first is quicker to read
        self._form = attrgetter("__class__", "shape", where)
        self._last: tuple[int, Any, Any] = -1, None, None

    def __call__(self, arrays: Sequence[Any]) -> Any:
        count, guard, layouts = self._last
        if count != len(arrays) or not guard.check(*arrays):
            forms, strides = list(map(self._form, arrays)), list(map(torch.Tensor.stride, arrays))
            layouts = forms, strides, any(map(torch.Tensor.is_neg, arrays))
            if TensorGuards and all(form[0] in _PLAIN for form in forms):
                guard = TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                self._last = len(arrays), guard, layouts
        return layouts


class _TorchMemory(Memory):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._of_gradients, self._of_params = _Layouts(device), _Layouts(device)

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
        return self._of_gradients(arrays)

    def addresses(self, arrays: Sequence[torch.Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, arrays))

    def copy_like(self, x: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(p, dtype=x.dtype).copy_(x.detach())

    def data_pointers(self, params: Sequence[torch.Tensor], state: Sequence[torch.Tensor]) -> Any:
        # `p.data = ...`, `resize_` and `share_memory_` all do that.
        return self._of_params(params), self.addresses(params), self.addresses(state)

    def wrote(self, arrays: Sequence[torch.Tensor]) -> None:
        torch.autograd.graph.increment_version(arrays)


class _OpaqueMemory(_TorchMemory):
    """For devices such as MPS, whose `data_ptr` is a handle. Each storage gets a made-up place."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._places: dict[int, int] = {}

    def addresses(self, arrays: Sequence[torch.Tensor]) -> list[int]:
        places = [self._places.setdefault(memory_of(x), len(self._places) + 1) for x in arrays]
        pairs = zip(places, arrays, strict=True)
        return [(place << 40) + x.storage_offset() * x.itemsize for place, x in pairs]


def _sharded(spec: StepSpec) -> bool:
    return any(is_dtensor(leaf.p) for leaf in spec.leaves)


def make_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    device = spec.leaves[0].p.device
    kind, memory = ShardedStepper if _sharded(spec) else InPlaceStepper, _TorchMemory(device)
    if device.type == "cpu":
        return kind(backend, spec, memory, TeamEngine())
    if device.type == "cuda" and (gpu := gpu_of(device.index)):
        where, stream = backend.device_of(spec.leaves[0].p), partial(stream_of, device)
        return kind(backend, spec, memory, CudaEngine(backend, where, memory, gpu, stream))
    return foreach_stepper(backend, spec)


def foreach_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    device = spec.leaves[0].p.device
    memory = _TorchMemory if device.type in ("cpu", "cuda") else _OpaqueMemory
    kind = ShardedForeachStepper if _sharded(spec) else ForeachStepper
    return kind(backend, spec, memory(device), ForeachEngine())


def stacked_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    if _sharded(spec):
        raise BackendError("the rule is not elementwise, and the parameters are sharded")
    memory = _TorchMemory(spec.leaves[0].p.device)
    return StackedStepper(backend, spec, memory, TeamEngine(), TorchAlgebra())
