"""PyTorch behind the backend protocol."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from agnostic.backend import Backend, MemoryInfo
from agnostic.backend._internal import Switches
from agnostic.extend import Array, FlatFunction
from agnostic_torch import _autograd, _control, _host, _mesh_axes, _namespace, _shards
from agnostic_torch._internals import CAN_RECORD
from agnostic_torch._nn import NN_PRIMITIVES
from agnostic_torch._primitives import PRIMITIVES
from agnostic_torch._replay import Traced

if TYPE_CHECKING:
    from agnostic.extend import Stepper, StepSpec


class TorchBackend(Backend):
    name = "torch"
    version = str(torch.__version__)
    xp = _namespace
    array_types = (torch.Tensor,)
    primitives = PRIMITIVES | NN_PRIMITIVES
    flat_vmap = staticmethod(_control.vmap)
    flat_checkpoint = staticmethod(_control.checkpoint)
    attach_vjp = staticmethod(_control.attach_vjp)
    _sharding = staticmethod(_shards.sharding)
    _assembled = staticmethod(_shards.assembled)
    _gathered = staticmethod(_shards.gathered)
    _resharded = staticmethod(_shards.resharded)
    _slot_like = staticmethod(_shards.slot_like)
    _keeping_shardings = staticmethod(_shards.keeping_shardings)
    _agreement = staticmethod(_mesh_axes.agreement)
    _blocks = staticmethod(_shards.blocks)
    _communicator = staticmethod(_shards.communicator)
    _shards = staticmethod(_shards.shards)

    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def from_host(self, array: np.ndarray, device: str, *, copy: bool) -> Array:
        x, where = _host.from_numpy(array, copy=copy and device == "cpu"), _torch_device(device)
        return x.to(where, non_blocking=_needs_no_wait(x, where))

    def to_host(self, x: Array) -> np.ndarray:
        return _host.to_numpy(x)

    def place(self, x: Array, dtype: str, device: str | None, *, copy: bool) -> Array:
        where = x.device if device is None else _torch_device(device)
        return x.to(where, _host.torch_dtype(dtype), _needs_no_wait(x, where), copy)

    def wrap(self, x: Array) -> Array:
        return _host.dense(x)

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def differentiate(self, fn: FlatFunction, arrays: list[Array]) -> Any:
        return _autograd.differentiate(fn, arrays)

    def _unreached(self, gradient: Array) -> bool:
        return hasattr(gradient, _autograd.UNREACHED)

    def trace(self, fn: FlatFunction, arrays: list[Array]) -> FlatFunction:
        return Traced(fn) if CAN_RECORD else fn

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        replayed = super().compile(fn)

        @functools.wraps(fn, updated=())
        def compiled(*args: Any, **kwargs: Any) -> Any:
            # Inside torch.compile, that compiler takes over.
            return (fn if torch.compiler.is_compiling() else replayed)(*args, **kwargs)

        return compiled

    def _tracing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _autocasting(self) -> bool:
        return any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda", "mps", "xpu"))

    def _autocast(self, dtype: str | None) -> Any:
        from agnostic_torch._autocast import products_in

        return products_in(dtype)

    def _tf32_switches(self, matmul_only: bool) -> Switches:
        # The older setters come first: after only the newer, PyTorch's own getters can raise.
        cudnn, found = torch.backends.cudnn, Switches()
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            highest = functools.partial(torch.set_float32_matmul_precision, "highest")
            found['torch.set_float32_matmul_precision("highest")'] = highest
        kinds: Any = () if matmul_only or not cudnn.enabled else (cudnn.conv, cudnn.rnn)
        if any(kind.fp32_precision == "tf32" for kind in kinds):
            inherited = {"fp32_precision": "ieee"} if cudnn.fp32_precision == "tf32" else {}
            for name, value in {"allow_tf32": False, **inherited}.items():
                turn_off = functools.partial(setattr, cudnn, name, value)
                found[f"torch.backends.cudnn.{name} = {value!r}"] = turn_off
        return found

    def signature(self, x: Array) -> Any:
        # A recording holds views that are valid only for the strides that it saw.
        return x.shape, x.dtype, x.stride(), x.device

    def fused_step(self, spec: "StepSpec") -> "Stepper":
        from agnostic_torch._stepper import make_stepper

        return make_stepper(self, spec)

    def _stacked_step(self, spec: "StepSpec") -> "Stepper":
        from agnostic_torch._stepper import stacked_stepper

        on_cpu = spec.leaves[0].p.is_cpu
        return stacked_stepper(self, spec) if on_cpu else super()._stacked_step(spec)

    def devices(self) -> list[str]:
        kinds = {"gpu": torch.cuda, "mps": torch.mps, "xpu": torch.xpu}
        found = [f"{x}:{number}" for x in kinds for number in range(kinds[x].device_count())]
        return ["cpu", *found]

    def resolve_device(self, device: str | None) -> str:
        """Also any other kind of device on which PyTorch can make a tensor, such as ``meta``."""
        if device is not None and not str(device).lower().startswith(("cpu", "gpu", "cuda")):
            with suppress(AssertionError, ImportError, RuntimeError):
                return self.device_of(torch.empty(0, device=device))
        return super().resolve_device(device)

    def device_of(self, x: Array) -> str:
        return str(x.device).replace("cuda", "gpu")

    def compute_capability(self, device: str) -> tuple[int, int] | None:
        where = _torch_device(device)
        return torch.cuda.get_device_capability(where) if where.type == "cuda" else None

    def wait(self, x: Array) -> None:
        if x.is_cuda:
            torch.cuda.synchronize(x.device)
        elif not (x.is_cpu or x.is_meta):
            torch.accelerator.synchronize(x.device)

    def device_memory(self, device: str) -> MemoryInfo:
        where = _torch_device(device)
        if where.type != "cuda":
            return super().device_memory(device)
        free, total = torch.cuda.mem_get_info(where)
        used = torch.cuda.memory_allocated(where)
        # The driver counts the allocator's cached blocks as taken, but they are ours to use.
        cached = torch.cuda.memory_reserved(where) - used
        return MemoryInfo(total, used, free + cached, torch.cuda.max_memory_allocated(where))


def _needs_no_wait(x: torch.Tensor, where: torch.device) -> bool:
    """CUDA has read host memory that is not pinned by the time that a copy's call returns."""
    upload = x.is_cpu and where.type == "cuda" and not torch.compiler.is_compiling()
    return upload and not x.is_pinned()


def _torch_device(device: str) -> torch.device:
    return torch.device(device.replace("gpu", "cuda"))


create_backend = TorchBackend
