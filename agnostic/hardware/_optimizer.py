"""`HardwareOptimizer`: a bound optimizer that can be tuned to its machine, and measured on it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Self

from agnostic.backend._internal import describe_array
from agnostic.errors import OptimError
from agnostic.hardware._autotune import Autotuner, can_time, optimize
from agnostic.hardware._meter import Meter, device_of
from agnostic.hardware._moving import move
from agnostic.hardware._peaks import peaks
from agnostic.optim import Rule, SerializableOptimizer, StatefulOptimizer
from agnostic.optim._internal import OMITTED, Binding, Subrule, view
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
