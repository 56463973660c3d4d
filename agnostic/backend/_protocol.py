"""`Backend`: what an adapter supplies, and the behaviour that all adapters share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend import _control, _custom_vjp, _probing, _registry, _transforms, _vmap
from agnostic.backend._arrays import (
    Array,
    FlatFunction,
    Namespace,
    device_near,
    dtype_name,
    is_array,
    numpy_dtype,
)
from agnostic.backend._autocast import autocast
from agnostic.backend._control import FlatStep
from agnostic.backend._custom_vjp import FlatBackward
from agnostic.backend._memory import MemoryInfo, host_memory
from agnostic.backend._shards import MeshSupport
from agnostic.backend._tracing import repeated
from agnostic.errors import BackendError
from agnostic.tree._internal import Splitter, Tree

if TYPE_CHECKING:
    from agnostic.backend._stepper import Stepper, StepSpec

Switches = dict[str, Callable[[], object]]
"""What a user writes to turn each process-wide switch off, and a function that does the same."""


class Backend(MeshSupport, ABC):
    """One framework, behind the calls that the core needs.

    An adapter implements the abstract methods, which deal in single arrays and flat lists. Trees,
    argument checks and error messages are handled here, so they are the same on every backend.
    """

    name: str
    version: str
    """The framework's version."""
    xp: Namespace
    """The Array API namespace."""
    array_types: tuple[type, ...] = ()
    """Classes whose every instance this backend owns, where a compiler needs to know by class."""
    primitives: Mapping[str, Callable[..., Any]] = MappingProxyType({})
    """Faster versions of the core's named primitives; see ``docs/backends.md``."""
    compiles_to_kernels: bool = False
    """Whether `compile` merges calls into kernels, as XLA does, or only saves their overhead."""
    lazy: bool = False
    """Whether an array is computed only when it is read or given to `wait`."""
    autocasts: bool = False
    """Whether the namespace's products use `ag.extend.autocast_matmul`, for `precision=`."""
    _call_cost: int = 2**17
    """About how many parameters can be written anew in the time that a few compiled calls cost."""
    counterpart: str | None = None
    """The backend that holds this one's arrays on the kind of device that it lacks."""

    def __repr__(self) -> str:
        return f"<{self.name} backend>"

    # Arrays

    @abstractmethod
    def owns(self, x: Any) -> bool:
        """Whether `x` is an array of this backend, a traced one included."""

    @abstractmethod
    def from_host(self, array: np.ndarray, device: str, *, copy: bool) -> Array:
        """`array` on `device`, with the same dtype. It may share memory only if not `copy`."""

    @abstractmethod
    def to_host(self, x: Array) -> np.ndarray:
        """The dense values of `x` as a NumPy array, which may share memory and have any strides."""

    @abstractmethod
    def place(self, x: Array, dtype: str, device: str | None, *, copy: bool) -> Array:
        """`x`, an array of this backend, cast and moved. Gradients flow through.

        A `device` of `None` leaves it where it is. The result may be `x` only if not `copy`.
        """

    def stored_dtype(self, dtype: str) -> str:
        """The dtype that this backend holds `dtype` as; narrower where 64 bits are switched off."""
        return dtype

    def allow_float64(self) -> AbstractContextManager[Any]:
        """A `with` block in which this thread may hold 64-bit types, where they need a switch."""
        return nullcontext()

    def _full_precision(self, device: str) -> AbstractContextManager[Any]:
        """A `with` block in which this thread avoids TF32 on `device`, as far as a thread can.

        It must hold the tracing of a function and of its gradient, as well as the call.
        """
        return nullcontext()

    def _tf32_switches(self, matmul_only: bool) -> Switches:
        """The process-wide switches that are on, and allow TF32 in spite of `_full_precision`.

        With `matmul_only`, just those that reach the namespace's matrix products.
        """
        return {}

    def native_dtype(self, dtype: str) -> Any:
        """The namespace's dtype object for a name, half precision included."""
        return getattr(self.xp, dtype) if hasattr(self.xp, dtype) else numpy_dtype(dtype)

    def wrap(self, x: Array) -> Array:
        """`x` as the dense array that the namespace works on."""
        return x

    def unwrap(self, x: Array) -> Array:
        """The framework's own array for a result of the namespace."""
        return x

    @cached_property
    def _wraps(self) -> bool:
        """Whether `wrap` can change an array. If not, a hot path skips it and `unwrap`."""
        return type(self).wrap is not Backend.wrap

    def is_wrapped(self, x: Array) -> bool:
        """Whether `x` is of the namespace's own array class, where that is not the framework's."""
        return False

    def asarray(
        self, data: Any, dtype: Any = None, device: str | None = None, *, copy: bool = True
    ) -> Array:
        """An array of this backend from Python values or from an array of any backend.

        Arrays keep their dtype, and a conversion that would change a value is an error, unless
        `dtype` asks for a cast. Python floats become float32 and Python integers int32 (int64 if
        they need it) on every backend. With `copy=False` the result may share memory with `data`.
        """
        name = None if dtype is None else numpy_dtype(dtype).name
        if self.owns(data):
            where = None if device is None else self.resolve_device(device)
            name = name or dtype_name(data.dtype)
            if self.stored_dtype(name) == name:
                return self.place(data, name, where, copy=copy)
        array = narrow(self, host_array(data, name))
        return self.from_host(array, self.resolve_device(device), copy=copy)

    def to_numpy(self, x: Array) -> np.ndarray:
        """A NumPy copy of `x`."""
        return np.array(self.to_host(x) if self.owns(x) else host_array(x, None), order="C")

    # Differentiation and compilation

    @abstractmethod
    def stop_gradient(self, x: Array) -> Array:
        """The value of `x`, through which no gradient flows."""

    @abstractmethod
    def differentiate(
        self, fn: FlatFunction, arrays: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """`fn(arrays)` and the gradient of its first output, with zeros for unused inputs.

        Calls may be nested. All arrays in and out are wrapped.
        """

    @abstractmethod
    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        """A fast function equal to `fn` on arrays with the shapes, dtypes and devices of `arrays`.

        `fn` must have run by the time that the result's first call returns. Reading a traced value
        raises `branch_error()`. All arrays in and out are wrapped.
        """

    def trace_repeated(
        self, fn: FlatFunction, arrays: list[Array], carried: int
    ) -> Callable[[int, list[Array]], list[Array]]:
        """`trace` as `run(count, arrays)`, which applies `fn` `count` times, at least once.

        Each time, the results replace the first `carried` arrays. The bits must not depend on how
        the repeats are divided among calls. An adapter may loop inside its compiled code.
        """
        return repeated(self.trace(fn, arrays), carried)

    signature: Callable[..., Any] = attrgetter("shape", "dtype")
    """What must stay the same about a wrapped argument for a traced function to be reused."""

    def value_and_grad(
        self, fn: Callable[..., Any], *, has_aux: bool = False
    ) -> Callable[..., Any]:
        """Turn `fn(params, *args)` into a function that returns its value and its gradient.

        The gradient is a tree like `params`, with zeros for a parameter that is not used. With
        `has_aux`, `fn` returns `(loss, aux)` and the result is `(loss, aux), grads`.
        """
        return _transforms.value_and_grad(self, fn, has_aux)

    def hvp(self, fn: Callable[..., Any], params: Tree, vector: Tree, *args: Any) -> Tree:
        """The Hessian of `fn(params, *args)` in `params`, times `vector`, a tree like `params`."""
        return _transforms.hvp(self, fn, params, vector, args)

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A faster `fn`, traced once for each set of argument shapes and dtypes.

        Arguments and results are trees. Leaves that are not arrays are fixed into the trace, so a
        new Python number traces again; pass a value that changes as an array. Branching on an
        array's value is an error.
        """
        return _transforms.compile(self, fn)

    # Control flow and transforms

    def scan(
        self,
        fn: Callable[[Tree, Tree], tuple[Tree, Tree]],
        carry: Tree,
        xs: Tree = None,
        *,
        length: int | None = None,
        reverse: bool = False,
    ) -> tuple[Tree, Tree]:
        """Run `carry, y = fn(carry, x)` for each `x` along the first axis of `xs`.

        Returns the last carry, and each `y` stacked in the order of `xs`. The carry must keep its
        structure, shapes and dtypes. Without `xs`, give the `length`.
        """
        return _control.scan(self, fn, carry, xs, length, reverse)

    def cond(
        self, pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Tree
    ) -> Tree:
        """`if_true(*operands)` if the scalar `pred` holds, and else `if_false(*operands)`.

        The two must return trees of the same structure, shapes and dtypes. The one that is not
        taken has no effect on values or gradients.
        """
        return _control.cond(self, pred, if_true, if_false, operands)

    def vmap(
        self, fn: Callable[..., Any], in_axes: Tree = 0, out_axes: Tree = 0
    ) -> Callable[..., Any]:
        """`fn` for a batch: it is applied along `in_axes`, and its results stacked on `out_axes`.

        Each is an axis, `None` for a value that all examples share, or a tree of those that is a
        prefix of the arguments or the result. Keyword arguments are mapped along their first axis.
        """
        return _vmap.vmap(self, fn, in_axes, out_axes)

    def checkpoint(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, whose intermediate arrays are computed again for a gradient instead of kept."""
        return _control.checkpoint(self, fn)

    def custom_vjp(
        self, forward: Callable[..., Any], backward: Callable[..., Any]
    ) -> Callable[..., Any]:
        """The function whose result is `output`, where `output, residuals = forward(*args)`.

        Its gradient is `backward(residuals, g)`, a tuple with a tree or `None` for each argument.
        `g` is the gradient of `output`.
        """
        return _custom_vjp.custom_vjp(self, forward, backward)

    # Their flat forms, on lists of wrapped arrays. The functions may close over traced arrays.

    def flat_scan(
        self, step: FlatStep, carry: list[Array], xs: list[Array], length: int, reverse: bool
    ) -> tuple[list[Array], list[Array]]:
        """`scan` for at least one step. By default a Python loop."""
        return _control.python_loop(self, step, carry, xs, length, reverse)

    def flat_cond(
        self, pred: Array, if_true: FlatFunction, if_false: FlatFunction, arrays: list[Array]
    ) -> list[Array]:
        """`cond` for a traced `pred`. By default the compiled function runs eagerly instead."""
        return _control.refuse_cond(self, (if_true, if_false), arrays)

    def flat_vmap(self, fn: FlatFunction, arrays: list[Array]) -> list[Array]:
        """`vmap` along first axes that are not empty. By default a `flat_scan`."""
        return _vmap.by_scan(self.flat_scan, fn, arrays)

    def flat_checkpoint(self, fn: FlatFunction, arrays: list[Array]) -> list[Array]:
        """`checkpoint`. By default a plain call, which saves no memory."""
        return fn(arrays)

    def attach_vjp(
        self,
        outputs: list[Array],
        inputs: list[Array],
        residuals: list[Array],
        backward: FlatBackward,
    ) -> list[Array]:
        """`outputs` as functions of `inputs` alone, whose gradients are `backward(residuals, g)`.

        By default `value_and_grad` runs once more for each call of this, and nothing is compiled.
        """
        return _probing.attach_vjp(self, outputs, inputs, residuals, backward)

    @property
    def _traces_branches(self) -> bool:
        """Whether a trace holds both functions of a `cond`."""
        return type(self).flat_cond is not Backend.flat_cond

    @property
    def _attaches(self) -> bool:
        """Whether `attach_vjp` is the adapter's own."""
        return type(self).attach_vjp is not Backend.attach_vjp

    def _owner_name(self, x: Array) -> str:
        """The name of the backend that `x` belongs to, for an error."""
        return _registry.backend_of(x).name

    def _splitter(self, kind: type) -> Splitter | None:
        """What takes apart an instance of `kind`, if the framework knows that as a container."""
        return None

    def _unreached(self, gradient: Array) -> bool:
        """Whether `differentiate` made up these zeros, for an input that the loss does not use."""
        return False

    def _autocasting(self) -> bool:
        """Whether the framework is choosing dtypes itself, so that a loss stays in float32."""
        return False

    def _autocast(self, dtype: str | None) -> AbstractContextManager[Any]:
        """A `with` block in which products run in the half `dtype`, or with `None` as usual.

        Their results, like all other arrays, keep the dtypes that they have without it.
        """
        if not self.autocasts:
            raise BackendError(
                f"The {self.name} backend has no mixed precision. Train without precision=."
            )
        return autocast(dtype, self)

    def _tracing(self) -> bool:
        """Whether the framework is recording calls, so that no result may be kept for later."""
        return False

    def _refuse_deleted(self, tree: Tree) -> None:
        """Raise a `BackendError` if an array of `tree` was donated, to explain a failed call."""

    def fused_step(self, spec: StepSpec) -> Stepper:
        """A fused, in-place form of an optimizer step. Raises `BackendError` if there is none.

        Without one, `bind` uses `compile` if that `compiles_to_kernels`, and else plain calls.
        """
        raise BackendError(f"the {self.name} backend has no fused step")

    def _stacked_step(self, spec: StepSpec) -> Stepper:
        """`fused_step`, for a rule that is not elementwise."""
        raise BackendError("the rule is not elementwise")

    # Devices

    def _uncommitted(self, x: np.ndarray) -> Array:
        """`x` on the default device, and free to follow other arrays if any can be."""
        return self.asarray(x)

    def _portable(self, x: Array) -> Array:
        """A scalar in a form that can meet the arrays of any device."""
        return x if self.device_of(x) == "cpu" else self.asarray(x, device="cpu")

    def devices(self) -> list[str]:
        """The devices here, such as ``"cpu"`` and ``"gpu:0"``. The first is the default."""
        return ["cpu"]

    def device_of(self, x: Array) -> str:
        """The device that holds `x`."""
        return "cpu"

    def compute_capability(self, device: str) -> tuple[int, int] | None:
        """The CUDA compute capability of one of `devices()` that is a GPU."""
        return None

    def wait(self, x: Array) -> None:
        """Return once the device has computed `x`."""

    def device_memory(self, device: str) -> MemoryInfo:
        """The memory of one of `devices()` that is not a CPU."""
        return MemoryInfo(None, None, None, None)

    def memory_info(self, device: str | None = None) -> MemoryInfo:
        """Total, used, free and peak bytes of `device`; the host's for a CPU."""
        device = self.resolve_device(device)
        return host_memory() if device.startswith("cpu") else self.device_memory(device)

    def resolve_device(self, device: str | None) -> str:
        """The entry of `devices()` that `device` names. ``"cuda"`` is accepted for ``"gpu"``."""
        known: Sequence[str] = self.devices()
        if device is None:
            return known[0]
        name = str(device).lower().replace("cuda", "gpu")
        name = {"gpu": "gpu:0", "cpu:0": "cpu"}.get(name, name)
        if name not in known:
            raise BackendError(
                f"The {self.name} backend has no device {str(device)!r} here. "
                f"Choose one of: {', '.join(known)}."
            )
        return name


def host_array(data: Any, dtype: str | None) -> np.ndarray:
    """`data` as a NumPy array in native byte order, cast to `dtype` if one is given."""
    if isinstance(data, (np.ndarray, np.generic)):
        array = np.asarray(data)
    elif is_array(data):
        array = _registry.backend_of(data).to_host(data)
    else:
        array = _from_python(data, dtype)
    if not is_array(array):
        raise BackendError(f"Expected numbers to make an array of, but got {array.dtype} values.")
    if dtype is not None:
        return array.astype(numpy_dtype(dtype), copy=False)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def narrow(backend: Backend, array: np.ndarray) -> np.ndarray:
    """`array` in the dtype that `backend` stores it as; an error if a value could change."""
    name = dtype_name(array.dtype)
    stored = backend.stored_dtype(name)
    if stored == name:
        return array
    if array.dtype.kind in "iu" and _fits(array, stored):
        return array.astype(stored)
    raise BackendError(
        f"The {backend.name} backend would store these {name} values as {stored}, which can change "
        f"them. Pass dtype={stored!r} to accept that, or switch on the framework's 64-bit types "
        "(for JAX, set JAX_ENABLE_X64=1 or use jax.enable_x64())."
    )


def _from_python(data: Any, dtype: str | None) -> np.ndarray:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise BackendError(
            f"Cannot make an array of this {type(data).__name__}: {error}"
        ) from error
    if dtype is not None or not _is_python(data):
        return array
    if array.dtype.kind == "i":
        return array.astype("int32") if _fits(array, "int32") else array
    return array.astype({"f": "float32", "c": "complex64"}.get(array.dtype.kind, array.dtype))


def _is_python(data: Any) -> bool:
    while isinstance(data, (list, tuple)) and data:
        data = data[0]
    return type(data) in (bool, int, float, complex, list, tuple, range)


def _fits(array: np.ndarray, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    return not array.size or limits.min <= int(array.min()) <= int(array.max()) <= limits.max


class StandardBackend(Backend):
    """For an Array API library that has no adapter: arithmetic, but no autodiff.

    That is enough for rules, random numbers and special functions. The standard gives devices no
    names, so the library's default is ``"cpu"`` here, and its others are ``"device:1"`` and so on.
    """

    def __init__(self, xp: Namespace) -> None:
        self.xp = xp
        self.name = xp.__name__
        self.version = getattr(xp, "__version__", "unknown")

    def owns(self, x: Any) -> bool:
        return hasattr(x, "__array_namespace__") and x.__array_namespace__() is self.xp

    def from_host(self, array: np.ndarray, device: str, *, copy: bool) -> Array:
        return self._moved(self.xp.asarray(array, copy=copy or None), device)

    def to_host(self, x: Array) -> np.ndarray:
        return np.from_dlpack(self._moved(x, "cpu"))

    def place(self, x: Array, dtype: str, device: str | None, *, copy: bool) -> Array:
        return self._moved(self.xp.astype(x, self.native_dtype(dtype), copy=copy), device)

    @cached_property
    def _devices(self) -> dict[str, Any]:
        if (info := getattr(self.xp, "__array_namespace_info__", None)) is None:
            return {"cpu": None}
        default = self.xp.asarray(0).device
        others = [x for x in info().devices() if x != default]
        return {"cpu": default} | {f"device:{n}": x for n, x in enumerate(others, 1)}

    def devices(self) -> list[str]:
        return list(self._devices)

    def device_of(self, x: Array) -> str:
        return next((name for name, d in self._devices.items() if d == device_near(x)), "cpu")

    def _moved(self, x: Array, device: str | None) -> Array:
        return x if device in (None, self.device_of(x)) else x.to_device(self._devices[device])

    def stop_gradient(self, x: Array) -> Array:
        return x

    def differentiate(self, fn: FlatFunction, arrays: list[Array]) -> Any:
        raise self._no_adapter("gradients")

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        raise self._no_adapter("compile")

    def _no_adapter(self, what: str) -> BackendError:
        return BackendError(
            f"No adapter is installed for {self.name}, and {what} cannot work without one. "
            "Move the arrays with ag.convert(tree, 'numpy')."
        )


@cache
def standard_backend(xp: Namespace) -> Backend:
    """The one `StandardBackend` for a namespace."""
    return StandardBackend(xp)
