"""`GPUOptimizer`: moving an optimizer to a GPU and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from agnostic.backend import Backend, MemoryInfo, convert
from agnostic.errors import BackendError, OptimError
from agnostic.hardware._moving import find_device
from agnostic.hardware._optimizer import HardwareOptimizer
from agnostic.tree._internal import Tree


@dataclass(frozen=True)
class GPUMemoryStats:
    """Bytes on a GPU. What cannot be reported, as without a GPU, is `None`."""

    total_memory: int | None
    used_memory: int | None
    """What the framework's allocator has handed out in this process."""
    available_memory: int | None
    optimizer_memory: int
    """The part of that which is this optimizer's state, without parameters; 0 off the GPU."""


class GPUOptimizer(HardwareOptimizer):
    """An optimizer that moves between devices. It starts where `params` are.

    NumPy arrays become CuPy arrays on a GPU, and the reverse. The other backends stay themselves.
    """

    def is_hardware_compatible(self) -> bool:
        """Whether there is a GPU that this optimizer could move to."""
        return self._gpu() is not None

    def to_gpu(self, index: int = 0) -> None:
        """Move the parameters and the state to a GPU. If that fails, nothing has changed."""
        if type(index) is not int or index < 0:
            raise OptimError(f"to_gpu needs the number of a GPU, such as 0, but got {index!r}.")
        self._move(f"gpu:{index}")

    def to_cpu(self) -> None:
        """Move the parameters and the state to the host. If that fails, nothing has changed."""
        self._move("cpu")

    def gpu_update(self, params: Tree, grads: Tree, **inputs: Any) -> Tree:
        """The parameters after a step on the GPU from `params`, valid until the next step.

        Arrays that are elsewhere, or of another backend, are copied there first.
        """
        if not self._on_gpu():
            raise BackendError(
                f"gpu_update needs the optimizer on a GPU, but it is on {self.device}. Call "
                "to_gpu() first if is_hardware_compatible(), or else use step."
            )
        backend, device = self._binding.backend, self.device
        if not self._binding.holds(params):
            params = convert(params, backend, device=device, donate=True)
        return self._update(params, convert(grads, backend, device=device, donate=True), inputs)

    @property
    def compute_capability(self) -> tuple[int, int] | None:
        """That of the GPU which the optimizer is on, or would move to, such as ``(9, 0)``."""
        gpu = self._gpu()
        return None if gpu is None else gpu[0].compute_capability(gpu[1])

    def gpu_memory_usage(self) -> GPUMemoryStats:
        """The memory of the GPU which the optimizer is on, or would move to."""
        gpu = self._gpu()
        info = MemoryInfo(None, None, None, None) if gpu is None else gpu[0].memory_info(gpu[1])
        own = sum(slot["bytes"] for slot in self.memory_usage.values()) if self._on_gpu() else 0
        return GPUMemoryStats(info.total, info.used, info.free, own)

    def _on_gpu(self) -> bool:
        return self.device.startswith("gpu")

    def _gpu(self) -> tuple[Backend, str] | None:
        try:
            return find_device(self._binding.backend, self.device if self._on_gpu() else "gpu")
        except BackendError:
            return None
