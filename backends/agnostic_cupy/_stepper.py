"""The fused step for CuPy arrays: generated CUDA kernels on the parameters' device."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import array_api_compat.cupy
import cupy

from agnostic.backend import Backend
from agnostic.backend._stepper import StepFunction, Stepper, StepSpec
from agnostic.errors import BackendError
from agnostic_trace.fusion._cuda import OPTIONS, CudaEngine
from agnostic_trace.fusion._in_place import InPlaceStepper, Memory

_LAYOUT = attrgetter("__class__", "shape", "strides", "data.device_id")


class _CuPyMemory(Memory):
    def strides(self, x: Any) -> tuple[int, ...] | None:
        if type(x) is not cupy.ndarray or x.data.ptr % x.itemsize:
            return None
        return tuple(stride // x.itemsize for stride in x.strides)

    def writable(self, x: Any) -> bool:
        return True

    def fingerprint(self, arrays: Sequence[Any]) -> Any:
        return list(map(_LAYOUT, arrays))

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        return [x.data.ptr for x in arrays]

    def copy_like(self, x: Any, p: Any) -> Any:
        copy = cupy.empty_like(p, dtype=x.dtype, order="K")
        copy[...] = x
        return copy


class _CuPyStepper(InPlaceStepper):
    """CuPy allocates and launches on the current device, so that is made the parameters'."""

    def __init__(self, backend: Backend, spec: StepSpec) -> None:
        self._number = spec.leaves[0].p.device.id
        with cupy.cuda.Device(self._number):
            super().__init__(
                backend, spec, _CuPyMemory(), CudaEngine(array_api_compat.cupy, _build)
            )

    def step(self, grads: Sequence[Any], dials: Sequence[float], checked: bool) -> bool:
        with cupy.cuda.Device(self._number):
            return super().step(grads, dials, checked)

    def retune(self, function: StepFunction) -> None:
        with cupy.cuda.Device(self._number):
            super().retune(function)


@cache
def _build(source: str, name: str) -> Any:
    kernel = cupy.RawKernel(source, name, options=OPTIONS)
    try:
        kernel.compile()
    except cupy.cuda.compiler.CompileException as error:
        raise BackendError(f"NVRTC cannot compile the step ({error})") from error
    return kernel


def make_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    return _CuPyStepper(backend, spec)
