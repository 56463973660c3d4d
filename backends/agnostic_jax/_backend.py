"""JAX behind the backend protocol: `jax.grad` for gradients and `jax.jit` to compile."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.backend import Backend, MemoryInfo
from agnostic.backend._internal import describe_array
from agnostic.errors import BackendError
from agnostic.extend import Array, FlatFunction, Tree, numpy_dtype
from agnostic.tree import flatten
from agnostic.tree._internal import Splitter
from agnostic_jax import _control, _mesh_steps, _namespace, _shards
from agnostic_jax._internals import is_tracing
from agnostic_jax._jit import jit
from agnostic_jax._nn import NN_PRIMITIVES
from agnostic_jax._primitives import PRIMITIVES
from agnostic_jax._pytrees import splitter

if TYPE_CHECKING:
    from agnostic.backend._internal import LeavesFunction
    from agnostic.extend import Leaf, Stepper, StepSpec


class JaxBackend(Backend):
    name = "jax"
    version = jax.__version__
    xp = _namespace.xp
    primitives = PRIMITIVES | NN_PRIMITIVES
    signature = attrgetter("aval")
    compiles_to_kernels = True
    _call_cost = 2**20
    flat_scan = staticmethod(_control.scan)
    flat_cond = staticmethod(_control.cond)
    flat_vmap = staticmethod(_control.vmap)
    flat_checkpoint = staticmethod(_control.checkpoint)
    attach_vjp = staticmethod(_control.attach_vjp)
    _sharding = staticmethod(_shards.sharding)
    _assembled = staticmethod(_shards.assembled)
    _gathered = staticmethod(_shards.gathered)
    _blocks = staticmethod(_shards.blocks)
    _communicator = staticmethod(_shards.communicator)
    _is_abstract = staticmethod(_shards.is_abstract)
    _resharded = staticmethod(_shards.resharded)
    _slot_like = staticmethod(_shards.slot_like)
    _uncommitted = _portable = staticmethod(_mesh_steps.portable)
    _shards = staticmethod(_shards.shards)

    def owns(self, x: Any) -> bool:
        return isinstance(x, jax.Array)

    def stored_dtype(self, dtype: str) -> str:
        return jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)).name

    def allow_float64(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True)

    def _full_precision(self, device: str) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def from_host(self, array: np.ndarray, device: str, *, copy: bool) -> Array:
        # On a CPU, JAX adopts aligned host memory, and otherwise may read it after returning.
        return jax.device_put(array.copy() if copy else array, self._target(device))

    def to_host(self, x: Array) -> np.ndarray:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        try:
            return np.asarray(x)
        except (RuntimeError, ValueError):
            self._refuse_deleted(x)
            if not x.is_fully_addressable:
                raise BackendError(
                    f"This array, {describe_array(x)}, is sharded over several processes, and this "
                    "one holds only a part. Save it with ag.snapshot, or gather it with "
                    "jax.experimental.multihost_utils.process_allgather."
                ) from None
            raise

    def place(self, x: Array, dtype: str, device: str | None, *, copy: bool) -> Array:
        # Arrays are immutable, but a donated one is deleted, so a copy has to be a real one.
        try:
            if copy and _namespace.is_plain(x) and x.dtype == numpy_dtype(dtype):
                x = jax.device_put(x, may_alias=False)  # which compiles nothing
            elif (sharding := self._sharding(x)) is not None and not is_tracing():
                same = x.dtype == numpy_dtype(dtype)
                x = x if same else x.astype(numpy_dtype(dtype))
                x = jax.device_put(x, sharding, may_alias=not (copy and same))
            else:
                x = jnp.array(x, dtype=numpy_dtype(dtype), copy=copy or None)
            return x if device is None else jax.device_put(x, self._target(device, x))
        except (RuntimeError, ValueError):
            self._refuse_deleted(x)
            raise

    def _target(self, device: str, x: Array = None) -> Any:
        """JAX's device, or `None` for the default one in a trace, which is to follow its arrays.

        A traced array says that it is on the default device, wherever the trace will run.
        """
        follows = device == self.devices()[0] and is_tracing() and _value(x) is None
        return None if follows else self._devices[device]

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def differentiate(self, fn: FlatFunction, arrays: list[Array]) -> Any:
        def first_and_all(arrays: list[Array]) -> tuple[Array, list[Array]]:
            with _namespace.operators(portable=True):
                outputs = fn(arrays)
            return outputs[0], outputs

        try:
            grads, outputs = jax.grad(first_and_all, has_aux=True)(arrays)
        except (RuntimeError, ValueError):
            self._refuse_deleted(arrays)
            raise
        return outputs, list(map(_beside, grads, arrays))

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        jitted = jit(_control.traceable(fn))
        if len(self._devices) == 1:
            return jitted

        def run(arrays: list[Array]) -> list[Array]:
            # Arguments that are dropped as unused have no say in where the function runs.
            results = jitted(arrays)
            if not results or isinstance(results[0], jax.core.Tracer) or results[0].committed:
                return results
            devices = [x.device for x in arrays if x.committed and len(x.devices()) == 1]
            return jax.device_put(results, devices[0]) if devices else results

        return run

    def trace_repeated(self, fn: FlatFunction, arrays: list[Array], carried: int) -> Any:
        once = self.trace(fn, arrays)
        # On a CPU, XLA runs the gradient of a convolution over ten times slower inside a loop.
        if "conv_general_dilated" in str(jax.make_jaxpr(once)(arrays)):
            return super().trace_repeated(once, arrays, carried)

        def run(count: Array, arrays: list[Array]) -> list[Array]:
            fixed = arrays[carried:]
            return jax.lax.fori_loop(0, count, lambda _, held: once(held + fixed), arrays[:carried])

        return jit(run)

    def _splitter(self, kind: type) -> Splitter | None:
        return splitter(kind)

    def _autocast(self, dtype: str | None) -> AbstractContextManager[Any]:
        from agnostic_jax._autocast import products_in

        return products_in(dtype)

    def _tracing(self) -> bool:
        return is_tracing()

    def _refuse_deleted(self, tree: Tree) -> None:
        for x in flatten(tree)[0]:
            if self.owns(x) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
                raise BackendError(
                    f"This array, {describe_array(x)}, has been donated and is gone. opt.params "
                    "is valid until the next step, and what is passed with donate=True not at "
                    "all. Read it again, or keep a copy with ag.convert beforehand."
                ) from None

    def fused_step(self, spec: "StepSpec") -> "Stepper":
        from agnostic_jax._stepper import make_stepper

        return make_stepper(self, spec)

    def _mesh(self, arrays: Mapping[str, Array]) -> Any:
        from agnostic_jax._mesh import JaxMesh

        return JaxMesh(arrays)

    def _keeping_shardings(
        self, fn: "LeavesFunction", leaves: list["Leaf"], *, compile: bool = False
    ) -> "LeavesFunction":
        return _mesh_steps.keeping_shardings(fn, leaves, self.compile if compile else None)

    @cached_property
    def _devices(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for group in (jax.local_devices(), jax.local_devices(backend="cpu")):
            for number, device in enumerate(group):
                found[f"{device.platform}:{number}".replace("cpu:0", "cpu")] = device
        return found

    def devices(self) -> list[str]:
        return list(self._devices)

    def device_of(self, x: Array) -> str:
        try:
            held = () if (value := _value(x)) is None else value.devices()
        except (RuntimeError, ValueError):
            self._refuse_deleted(x)
            raise
        return next((name for name, d in self._devices.items() if d in held), self.devices()[0])

    def compute_capability(self, device: str) -> tuple[int, int] | None:
        major, dot, minor = getattr(self._devices[device], "compute_capability", "").partition(".")
        return (int(major), int(minor)) if dot else None

    def wait(self, x: Array) -> None:
        jax.block_until_ready(x)

    def device_memory(self, device: str) -> MemoryInfo:
        stats = self._devices[device].memory_stats() or {}
        total, used = stats.get("bytes_limit"), stats.get("bytes_in_use")
        free = None if total is None or used is None else total - used
        return MemoryInfo(total, used, free, stats.get("peak_bytes_in_use"))


def _value(x: Array) -> Array:
    """The array that `x` is or, under an eager gradient, stands for. In a trace there is none."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    return value if isinstance(value, jax.Array) else None


def _beside(gradient: Array, x: Array) -> Array:
    """JAX leaves a gradient that is constant, or made-up zeros, on its default device."""
    found, wanted = _value(gradient), _value(x)
    if found is None or wanted is None or found.committed or not wanted.committed:
        return gradient
    return jax.device_put(gradient, wanted.sharding)


create_backend = JaxBackend
