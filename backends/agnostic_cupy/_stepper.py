"""The fused step for CuPy arrays: generated CUDA kernels on the parameters' device."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import cupy

from agnostic.backend import Backend
from agnostic.extend import Stepper, StepSpec
from agnostic_trace.fusion import CudaStepper, Memory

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


def make_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    number = spec.leaves[0].p.device.id
    return CudaStepper(backend, spec, _CuPyMemory(), lambda: cupy.cuda.Device(number))
