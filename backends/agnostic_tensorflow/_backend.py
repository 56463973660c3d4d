"""TensorFlow behind the backend protocol: `tf.GradientTape` for gradients and XLA to compile."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from agnostic.backend import Backend, MemoryInfo
from agnostic.backend._internal import Switches, setting, tf32_switches
from agnostic.extend import FlatFunction, FlatStep, branch_error
from agnostic_tensorflow import _control, _devices, _namespace
from agnostic_tensorflow._array import (
    Array,
    Tensor,
    avoiding_tf32,
    compiling,
    differentiating,
    host_values,
)
from agnostic_tensorflow._internals import exempt_from_autograph, flat_call
from agnostic_tensorflow._nn import NN_PRIMITIVES
from agnostic_tensorflow._operands import ARRAYS, cast, placed, tensor
from agnostic_tensorflow._operators import install_operators
from agnostic_tensorflow._primitives import PRIMITIVES

if TYPE_CHECKING:
    from agnostic.extend import Stepper, StepSpec

install_operators()
exempt_from_autograph()


class TensorFlowBackend(Backend):
    name = "tensorflow"
    version = tf.__version__
    xp = _namespace
    primitives = MappingProxyType({k: placed(x) for k, x in (PRIMITIVES | NN_PRIMITIVES).items()})
    signature = attrgetter("shape", "dtype", "device")
    compiles_to_kernels = True
    autocasts = True
    _call_cost = 2**20
    flat_cond = staticmethod(_control.cond)
    flat_checkpoint = staticmethod(_control.checkpoint)
    attach_vjp = staticmethod(placed(_control.attach_vjp))

    def owns(self, x: Any) -> bool:
        return type(x) is Array or isinstance(x, ARRAYS)

    def wrap(self, x: Any) -> Array:
        return x if type(x) is Array else Array(tensor(x))

    def unwrap(self, x: Any) -> Tensor:
        return x.tensor if type(x) is Array else x

    def is_wrapped(self, x: Any) -> bool:
        return type(x) is Array

    def from_host(self, array: np.ndarray, device: str, *, copy: bool) -> Tensor:
        with _devices.on_device(device):
            return _devices.moved(tf.constant(array), device)

    def to_host(self, x: Any) -> np.ndarray:
        return host_values(tensor(x))

    def place(self, x: Any, dtype: str, device: str | None, *, copy: bool) -> Any:
        # Nothing writes to a tensor, and a variable copies its buffer before changing a shared one.
        with _devices.beside(source := tensor(x)):
            result = _devices.moved(cast(source, tf.as_dtype(dtype)), device)
            return _like(x, tf.identity(result) if copy and result is x else result)

    def _full_precision(self, device: str) -> AbstractContextManager[None]:
        return setting(avoiding_tf32, bool(tf32_switches(self, device)))

    def _tf32_switches(self, matmul_only: bool) -> Switches:
        if matmul_only or not tf.config.experimental.tensor_float_32_execution_enabled():
            return {}
        turn_off = partial(tf.config.experimental.enable_tensor_float_32_execution, False)
        return {"tf.config.experimental.enable_tensor_float_32_execution(False)": turn_off}

    @placed
    def stop_gradient(self, x: Any) -> Any:
        return _like(x, tf.stop_gradient(tensor(x)))

    def differentiate(self, fn: FlatFunction, arrays: list[Array]) -> Any:
        # A tape knows tensors by identity. New ones keep apart two parameters that hold the same
        # tensor, and a parameter from the same tensor in a closure.
        sources = [_alias(x.tensor) for x in arrays]
        token = differentiating.set(True)
        try:
            with _devices.beside(*sources), tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                outputs = fn([Array(x) for x in sources])
        finally:
            differentiating.reset(token)
        with _devices.beside(*sources):
            grads = tape.gradient(outputs[0].tensor, sources)
        return outputs, [_gradient(x, grad) for x, grad in zip(sources, grads, strict=True)]

    def _unreached(self, gradient: Array) -> bool:
        return type(gradient) is Array and gradient.unreached

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            token = compiling.set(True)
            try:
                return [x.tensor for x in fn([Array(x) for x in tensors])]
            except tf.errors.OperatorNotAllowedInGraphError as error:
                raise branch_error() from error
            finally:
                compiling.reset(token)

        function = tf.function(on_tensors, autograph=False, jit_compile=True)
        specs = [tf.TensorSpec(x.tensor.shape, x.dtype) for x in arrays]
        with _devices.beside(*(x.tensor for x in arrays)):
            concrete = function.get_concrete_function(*specs)
        call = flat_call(concrete)
        # XLA reaches only the variables of the device that it runs on.
        deciding = [x for x in concrete.captured_inputs if x.dtype == tf.resource or not arrays]

        def run(arrays: list[Array]) -> list[Array]:
            with _devices.beside(*deciding):
                return [Array(x) for x in call([x.tensor for x in arrays])]

        return placed(run)

    def flat_scan(
        self, step: FlatStep, carry: list[Array], xs: list[Array], length: int, reverse: bool
    ) -> Any:
        loop = super().flat_scan if tf.executing_eagerly() else _control.scan
        return loop(step, carry, xs, length, reverse)

    # These results take the module name of the caller's function, so AutoGraph needs telling.

    def value_and_grad(
        self, fn: Callable[..., Any], *, has_aux: bool = False
    ) -> Callable[..., Any]:
        return tf.autograph.experimental.do_not_convert(super().value_and_grad(fn, has_aux=has_aux))

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return tf.autograph.experimental.do_not_convert(super().compile(fn))

    def _tracing(self) -> bool:
        return not tf.executing_eagerly()

    def fused_step(self, spec: StepSpec) -> Stepper:
        from agnostic_tensorflow._stepper import XlaStepper

        return XlaStepper(self, spec)

    def devices(self) -> list[str]:
        return list(_devices.known_devices())

    def device_of(self, x: Any) -> str:
        return _devices.device_of(tensor(x))

    def compute_capability(self, device: str) -> tuple[int, int] | None:
        # Logical devices are numbered as the visible ones are, unless one has been divided.
        cards = tf.config.get_visible_devices("GPU")
        if len(cards) != len(tf.config.list_logical_devices("GPU")):
            return None
        details = tf.config.experimental.get_device_details(cards[int(device.partition(":")[2])])
        return details.get("compute_capability")

    def wait(self, x: Any) -> None:
        if self.device_of(x).startswith("gpu"):
            tf.test.experimental.sync_devices()

    def device_memory(self, device: str) -> MemoryInfo:
        # TensorFlow reports its allocator's use, but not the capacity of a device.
        stats = tf.config.experimental.get_memory_info(_devices.known_devices()[device])
        return MemoryInfo(None, stats["current"], None, stats["peak"])


def _like(x: Any, result: Tensor) -> Any:
    return Array(result) if type(x) is Array else result


@placed
def _alias(x: Tensor) -> Tensor:
    return tf.raw_ops.Identity(input=x)


def _gradient(x: Tensor, found: Any) -> Array:
    """What the tape found for `x`, as a dense array beside it."""
    with _devices.on_device(device := _devices.device_for([x])):
        grad = Array(tf.zeros_like(x) if found is None else _devices.moved(tensor(found), device))
    grad.unreached = found is None
    if tf.is_symbolic_tensor(grad.tensor):  # some lose what was known of their shape
        grad.tensor.set_shape(x.shape)
    return grad


create_backend = TensorFlowBackend
