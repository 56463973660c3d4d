"""The hardware optimizers: views of a bound optimizer that measure, tune, shrink or move it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Self

from agnostic.backend import Backend, MemoryInfo, convert
from agnostic.backend._internal import describe_array
from agnostic.errors import BackendError, OptimError
from agnostic.hardware._autotune import Autotuner, can_time, find_device, move, optimize, peaks
from agnostic.hardware._meter import Meter, device_of
from agnostic.optim import Quantized, Rule, SerializableOptimizer, StatefulOptimizer
from agnostic.optim._internal import (
    BITS,
    OMITTED,
    Binding,
    Subrule,
    code_kinds,
    optional,
    plain_value,
    require,
    view,
    with_bits,
)
from agnostic.tree._internal import Tree


@dataclass(frozen=True)
class HardwareStats:
    """How near a step is to the limits of its device. What cannot be reported is `None`."""

    memory_bandwidth_utilization: float | None
    """Bytes moved in a second, over those of a streaming loop. Above 1, the caches served them."""
    compute_utilization: float | None
    """`flops_per_second`, over that of a float32 loop which does nothing but arithmetic."""
    cache_hit_rate: float | None
    """In the last-level cache, by the processor's counters, for the thread that called `step`."""
    flops_per_second: float | None


class HardwareOptimizer(StatefulOptimizer, SerializableOptimizer):
    """`rule` bound to `params`, as by `Rule.bind`, with its steps measured.

    >>> import numpy as np
    >>> from agnostic.optim import SGD
    >>> opt = HardwareOptimizer(SGD(lr=0.5), np.ones(2))
    >>> opt.optimize_for_hardware("cpu")
    >>> opt.step(np.ones(2))
    >>> opt.params, opt.execution
    (array([0.5, 0.5]), 'fused')
    """

    def __init__(
        self, rule: Rule, params: Tree, *, donate: bool = False, compile: bool = True
    ) -> None:
        if not isinstance(rule, Rule):
            raise OptimError(
                f"{type(self).__name__} needs a rule and parameters, as in "
                f"{type(self).__name__}(ag.optim.AdamW(), params), but got {describe_array(rule)}."
            )
        self._hold(Binding(rule, params, donate=donate, compile=compile))

    def _hold(self, binding: Binding) -> None:
        super().__init__(Subrule(binding))
        self._metered: tuple[Any, Any, Meter] = None, None, Meter()

    @classmethod
    def _around(cls, optimizer: Any) -> Self:
        self = cls.__new__(cls)
        self._hold(optimizer._binding)
        return self

    @classmethod
    def deserialize(cls, data: bytes, backend: Any = None, **options: Any) -> Self:
        """As `SerializableOptimizer.deserialize`, giving an optimizer of this class."""
        return cls._around(super().deserialize(data, backend, **options))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._around, (self.base_optimizer,)

    def _refit(self) -> None:
        """This class fits every rule."""

    @property
    def base_optimizer(self) -> Any:
        """A live view of the same optimizer as `Rule.bind` gives it, with the rule's settings."""
        return view(self._binding)

    @property
    def device(self) -> str:
        """Where the parameters and the state are, such as ``"cpu"`` or ``"gpu:0"``."""
        return device_of(self._binding)

    def step(self, grads: Tree = OMITTED, **inputs: Any) -> None:
        """Take one step. `grads` and `inputs` are as for `Rule.update`."""
        step = super().step
        with self._binding.lock:
            self._meter().run(self._binding, lambda: step(grads, **inputs))

    def _meter(self) -> Meter:
        """The meter for the steps as they run now."""
        binding = self._binding
        execution, tuning, _ = self._metered
        if execution is not binding.execution or tuning != binding.tuning:
            self._metered = binding.execution, binding.tuning, Meter()
        return self._metered[2]

    def _measurements(self) -> Meter:
        """Samples of this optimizer's own steps, or until there are some, of those of a copy."""
        with self._binding.lock:
            meter = self._meter()
            if meter.samples or not can_time(self._binding):
                return meter
            return Autotuner(self._binding, compile=self._binding._compile).timed()

    def is_hardware_compatible(self) -> bool:
        """Whether the step runs as code that was generated for this device."""
        return self.execution != "plain"

    def optimize_for_hardware(self, target: str | None = None) -> None:
        """Move to `target`, and take the path, threads and chunk size that are fastest there.

        `target` is ``"cpu"``, ``"gpu"`` or ``"gpu:N"``; ``"edge"`` for the CPU with the least CPU
        time; or `None` to stay. The choices are timed on a copy, and none changes a result.
        """
        if target is not None:
            if not (isinstance(target, str) and re.fullmatch(r"cpu|edge|gpu(:\d+)?", target)):
                raise OptimError(
                    f"The target must be 'cpu', 'gpu', 'gpu:N', 'edge' or None, but got {target!r}."
                )
            self._move("cpu" if target == "edge" else target)
        optimize(self._binding, cpu_time=target == "edge")

    def _move(self, wanted: str) -> None:
        if not (wanted == "gpu" and self.device.startswith("gpu")):
            move(self._binding, wanted)

    def hardware_utilization(self) -> HardwareStats:
        """Recent steps against the peaks of the device, which the first call measures."""
        meter = self._measurements()
        references, misses = meter.mean("cache_references"), meter.mean("cache_misses")
        hits = max(0.0, 1 - misses / references) if references and misses is not None else None
        cost, seconds = meter.cost, meter.seconds()
        if cost is None or not seconds:
            return HardwareStats(None, None, hits, None)
        peak, flops = peaks(self._binding.backend, self.device), cost.operations / seconds
        return HardwareStats(
            peak.bytes and cost.bytes / seconds / peak.bytes,
            peak.operations and flops / peak.operations,
            hits,
            flops,
        )

    def _update(self, params: Tree, grads: Tree, inputs: dict[str, Any]) -> Tree:
        """A step from `params`, which are copied in unless they are the optimizer's own."""
        binding = self._binding
        with binding.lock:
            # Faults are found before anything is written.
            binding.tree.gradients(grads)
            binding._hyperparams(inputs)
            if not binding.holds(params):
                self.params = params
            self.step(grads, **inputs)
            return self.params


class SIMDOptimizer(HardwareOptimizer):
    """An optimizer that reports the vectors in its own machine code."""

    def vector_width(self) -> int | None:
        """How many elements one instruction of the step works on, such as 8 for float32 in AVX2.

        It is read from the assembly of the generated loops, and is the least of them: 1 for a loop
        without vectors. It is `None` if there is none to read, as under XLA or on the plain path.
        """
        bits = self._binding._stepper._vector_bits()
        wide = any(dtype == "float64" for _, dtype in self._binding.tree.expected)
        return None if bits is None else max(1, bits // (64 if wide else 32))

    def simd_available(self) -> bool:
        """Whether the step is known to use vector instructions."""
        return (self.vector_width() or 1) > 1

    def is_hardware_compatible(self) -> bool:
        """The same as `simd_available`."""
        return self.simd_available()

    def simd_update(self, params: Tree, grads: Tree, **inputs: Any) -> Tree:
        """The parameters after a step from `params`, valid until the next step.

        Other arrays than the last result are copied in, and are not changed.
        """
        return self._update(params, grads, inputs)


@dataclass(frozen=True)
class PowerStats:
    """The mean for one step. What cannot be reported is `None`."""

    cpu_seconds: float | None
    """Of all threads of this process. It is `None` only before a second-order rule has stepped."""
    cpu_joules: float | None
    """Of all the machine's processor packages, from RAPL."""
    gpu_joules: float | None
    """Of all the machine's GPUs, from NVML, if the optimizer is on one."""


class EdgeOptimizer(HardwareOptimizer):
    """An optimizer for devices that are short of memory or power.

    >>> import numpy as np
    >>> from agnostic.optim import AdamW
    >>> opt = EdgeOptimizer(AdamW(), np.ones(1024, "float32"))
    >>> opt.reduce_precision(4)
    >>> opt.memory_usage["m"]["bytes"]
    512
    """

    def reduce_precision(self, bits: int | None) -> None:
        """Hold the moments in 16, 8 or 4 bits from now on, or again in full for `None`.

        What they hold is kept. Afterwards `rule` is a rule that starts in this form anywhere.
        """
        require("reduce_precision", "bits", bits := plain_value(bits), optional(BITS))
        rule = with_bits(self.rule, bits)
        if bits and not any(isinstance(x, Quantized) and code_kinds(x.rule) for x in rule._walk()):
            raise OptimError(
                f"{type(self.rule).__name__} keeps no moment that could be held in {bits} bits. "
                "Its state is empty, or needs all its digits; see docs/hardware.md."
            )
        self._binding.set_rule(rule)

    def optimize_for_power(self) -> None:
        """Take the path, threads and chunk size that need the least CPU time for a step."""
        optimize(self._binding, cpu_time=True)

    def power_stats(self) -> PowerStats:
        """The CPU time and the energy of recent steps."""
        meter = self._measurements()
        return PowerStats(*map(meter.mean, ("cpu_seconds", "cpu_joules", "gpu_joules")))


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
