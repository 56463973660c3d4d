"""`EdgeOptimizer`: less memory for the state, and less energy for a step."""

from __future__ import annotations

from dataclasses import dataclass

from agnostic.errors import OptimError
from agnostic.hardware._autotune import optimize
from agnostic.hardware._optimizer import HardwareOptimizer
from agnostic.optim import Quantized
from agnostic.optim._internal import BITS, code_kinds, optional, plain_value, require, with_bits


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
