"""Launching the generated CUDA kernels through CuPy, on its own arrays or another framework's."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import starmap
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Commit, StepFunction
from agnostic.errors import BackendError
from agnostic.extend import Array, Slots, StepSpec, dtype_name
from agnostic_trace.fusion import _cuda
from agnostic_trace.fusion._cuda import OPTIONS
from agnostic_trace.fusion._in_place import InPlaceStepper, Memory
from agnostic_trace.fusion._loop import Loop, chunk_table
from agnostic_trace.fusion._plan import Launch, Launcher
from agnostic_trace.fusion._recording import StepRecorder

CHUNK = 1 << 13

Kernel = Callable[[tuple[int], tuple[int], tuple[Any, ...]], None]


class CudaEngine(Launcher):
    """`build(source, name)` gives a kernel that is called as a `cupy.RawKernel` is.

    With `to_host`, which reads an array of `device_xp`, the scalars are worked out on the host.
    """

    name = "cuda"

    def __init__(
        self,
        device_xp: Any,
        build: Callable[[str, str], Kernel],
        to_host: Callable[[Any], np.ndarray] | None = None,
    ) -> None:
        self.device_xp, self.build, self.to_host = device_xp, build, to_host
        self.xp = device_xp if to_host is None else np

    def prepare(self, loop: Loop, sizes: np.ndarray) -> Launch:
        return CudaLaunch(self, loop, sizes)

    def job(self, launches: Sequence[CudaLaunch]) -> Commit:
        # The iterator drops each call as it makes it, and runs no Python code between the two.
        calls = starmap(operator.call, [call for launch in launches for call in launch.calls()])
        return partial(deque, calls, 0)


class CudaLaunch(Launch):
    def __init__(self, engine: CudaEngine, loop: Loop, sizes: np.ndarray) -> None:
        xp, text, (chunks, firsts) = engine.device_xp, _cuda.source(loop), chunk_table(sizes, CHUNK)
        self._xp, self._to_host, self._tensors = xp, engine.to_host, sizes.size
        self._kernels = [engine.build(text, name) for name in ("loop", "gather")]
        self._threads = _cuda.threads(loop)
        self._chunks, self._firsts = xp.asarray(chunks), xp.asarray(np.append(firsts, len(chunks)))
        self.scalars = engine.xp.zeros((loop.scalars, sizes.size), dtype="float64")
        self._addresses = xp.zeros((len(loop.arrays), sizes.size), dtype="int64")
        self._partials = xp.zeros((len(loop.reductions), len(chunks)), dtype="float64")
        self._results = xp.zeros((len(loop.reductions), sizes.size), dtype="float64")

    def point(self, row: int, addresses: np.ndarray) -> None:
        self._addresses[row] = self._xp.asarray(addresses)

    def reduced(self, row: int) -> Any:
        return self._results[row] if self._to_host is None else self._to_host(self._results[row])

    def calls(self) -> list[tuple[Any, ...]]:
        """Each kernel to launch, followed by its arguments."""
        (loop, gather), tensors = self._kernels, np.int64(self._tensors)
        tables = self._addresses, self._xp.asarray(self.scalars), self._chunks, self._partials
        calls: list[Any] = [(loop, (len(self._chunks),), (self._threads,), (*tables, tensors))]
        if len(self._results):
            blocks = -(-self._tensors // self._threads)
            arguments = self._firsts, self._partials, self._results, tensors
            calls.append((gather, (blocks,), (self._threads,), arguments))
        return calls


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
