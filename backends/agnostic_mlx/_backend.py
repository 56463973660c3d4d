"""MLX behind the backend protocol: `mx.value_and_grad` for gradients and `mx.compile` to compile.

MLX is lazy. Whatever carries state from step to step is evaluated, or its graph would only grow.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx
import numpy as np

from agnostic import OptimError
from agnostic.backend import Backend, MemoryInfo
from agnostic.extend import (
    Array,
    FlatFunction,
    Leaf,
    Slots,
    Stepper,
    StepSpec,
    branch_error,
    dtype_name,
    numpy_dtype,
)
from agnostic_mlx import _control
from agnostic_mlx._namespace import portable_power, xp
from agnostic_mlx._reading import differentiating, keeping_graphs, unmarked

_TRACED = (ValueError, RuntimeError)
"""What MLX raises when it is asked for the value of a traced array."""


class MlxBackend(Backend):
    """An array has no device in MLX, so there is one: the default, on which operations run."""

    name = "mlx"
    version = mx.__version__
    xp = xp
    compiles_to_kernels = True
    lazy = True
    autocasts = True
    attach_vjp = staticmethod(_control.attach_vjp)

    def owns(self, x: Any) -> bool:
        return isinstance(x, mx.array)

    def stored_dtype(self, dtype: str) -> str:
        if dtype == "float64" and mx.default_device() != mx.cpu:
            return "float32"
        return "complex64" if dtype == "complex128" else dtype

    def from_host(self, array: np.ndarray, device: str, *, copy: bool) -> Array:
        return mx.array(np.asarray(array, order="C"), self.native_dtype(array.dtype.name))

    def to_host(self, x: Array) -> np.ndarray:
        if x.dtype == mx.bfloat16:  # which the buffer protocol lacks
            return self.to_host(x.view(mx.uint16)).view(numpy_dtype("bfloat16"))
        return keeping_graphs(np.asarray)(x)

    def place(self, x: Array, dtype: str, device: str | None, *, copy: bool) -> Array:
        return x.astype(self.native_dtype(dtype))  # a new handle, which a write to `x` leaves alone

    def stop_gradient(self, x: Array) -> Array:
        return mx.stop_gradient(x)

    def differentiate(self, fn: FlatFunction, arrays: list[Array]) -> Any:
        with portable_power(), differentiating():
            outputs, grads = mx.value_and_grad(lambda arrays: tuple(fn(arrays)))(arrays)
        return list(outputs), grads

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        failures: list[BaseException] = []

        def guarded(arrays: list[Array]) -> list[Array]:
            try:
                return fn(arrays)
            except BaseException as error:  # through MLX, it would leave the generator traced
                failures.append(error)
                return []

        def fresh() -> FlatFunction:
            # MLX keeps traces by function. Without its generator's state, each call draws alike.
            return mx.compile(lambda arrays: guarded(arrays), mx.random.state, mx.random.state)

        compiled = fresh()

        def run(arrays: list[Array]) -> list[Array]:
            nonlocal compiled
            with _refusing_reads():
                results = compiled(arrays)
                if failures:
                    compiled = fresh()
                    raise failures.pop()
            if not unmarked():
                with suppress(*_TRACED):  # inside another transform, which evaluates them
                    mx.async_eval(results)
            return results

        return run

    def fused_step(self, spec: StepSpec) -> Stepper:
        return MlxStepper(spec)

    def devices(self) -> list[str]:
        return ["cpu" if mx.default_device() == mx.cpu else "gpu:0"]

    def device_of(self, x: Array) -> str:
        return self.devices()[0]

    def wait(self, x: Array) -> None:
        keeping_graphs(mx.eval)(x)

    def device_memory(self, device: str) -> MemoryInfo:
        return MemoryInfo(None, mx.get_active_memory(), None, mx.get_peak_memory())


@contextmanager
def _refusing_reads() -> Iterator[None]:
    try:
        yield
    except _TRACED as error:
        if str(error).startswith("[eval] Attempting to eval"):
            raise branch_error() from error
        raise


class MlxStepper(Stepper):
    """The step as one compiled function. MLX reuses the memory of the arrays that it replaces."""

    engine = "mx.compile"

    def __init__(self, spec: StepSpec) -> None:
        paths, update = [leaf.path for leaf in spec.leaves], spec.update
        dtypes = [dtype_name(leaf.p.dtype) for leaf in spec.leaves]

        def step(held: Any, grads: list[Array | None], hyperparams: list[Array]) -> Any:
            rows = zip(paths, held[0], grads, held[1], strict=True)
            leaves, shared = update([Leaf(*row) for row in rows], held[2], hyperparams)
            return [leaf.p for leaf in leaves], [leaf.state for leaf in leaves], shared

        self._step, self._validate = mx.compile(step), spec.validate
        self._dtype = mx.float64 if "float64" in dtypes else mx.float32
        self._held = [x.p for x in spec.leaves], [x.state for x in spec.leaves], spec.shared
        with _refusing_reads():  # a rule that branches on a value then runs call by call
            self._step(self._held, self._held[0], [mx.ones((), self._dtype)] * spec.n_hyperparams)

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        grads = self._validate(self.params(), grads)
        try:
            mx.async_eval(grads)
        except _TRACED as error:  # traced values would take the place of the state for good
            raise OptimError(
                "A bound optimizer cannot step inside mx.compile or another transformation. Call "
                "opt.step(grads) outside it, or use rule.update inside."
            ) from error
        self._held = self._step(self._held, grads, [mx.array(x, self._dtype) for x in hyperparams])
        mx.async_eval(self._held)

    def params(self) -> list[Array]:
        return self._held[0]

    def state(self) -> tuple[list[Slots], Slots]:
        return self._held[1], self._held[2]

    def write(self, params: list[Array]) -> None:
        self._held = params, *self.state()


create_backend = MlxBackend
