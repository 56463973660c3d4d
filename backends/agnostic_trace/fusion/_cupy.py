"""Launching the generated CUDA kernels through CuPy, on its own arrays or another framework's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import StepFunction
from agnostic.errors import BackendError
from agnostic.extend import Array, Slots, StepSpec, dtype_name
from agnostic_trace.fusion._cuda import OPTIONS
from agnostic_trace.fusion._cuda_engine import CudaEngine
from agnostic_trace.fusion._in_place import InPlaceStepper
from agnostic_trace.fusion._memory import Memory
from agnostic_trace.fusion._recording import StepRecorder


class CudaStepper(InPlaceStepper):
    """CuPy works on the current device and stream, which `scope` makes those of the parameters."""

    def __init__(
        self,
        backend: Backend,
        spec: StepSpec,
        memory: Memory,
        scope: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        import array_api_compat.cupy
        import cupy

        self._scope = scope
        dtypes = [dtype_name(leaf.p.dtype) for leaf in spec.leaves]
        reduces = any(StepRecorder(spec).record(spec._function, dtypes)[0].depths())
        # On the device each scalar operation is a launch; on the host a norm would be waited for.
        engine = CudaEngine(array_api_compat.cupy, _build, None if reduces else cupy.asnumpy)
        with scope():
            super().__init__(backend, spec, memory, engine)

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        with self._scope():
            super().step(grads, hyperparams)

    def _retune(self, function: StepFunction) -> None:
        with self._scope():
            super()._retune(function)

    def state(self) -> tuple[list[Slots], Slots]:
        with self._scope():
            return super().state()

    def _scalar(self, x: Any) -> Array:
        with self._scope():
            return super()._scalar(x)


@cache
def _build(source: str, name: str) -> Any:
    import cupy

    kernel = cupy.RawKernel(source, name, options=OPTIONS)
    try:
        kernel.compile()
    except (cupy.cuda.compiler.CompileException, RuntimeError) as error:
        raise BackendError(f"NVRTC cannot compile the step ({error})") from error
    return kernel
