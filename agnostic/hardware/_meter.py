"""Measuring steps. A measured step waits for its device, so a long run is only sampled."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from agnostic.backend._internal import Cost
from agnostic.hardware import _counters, _energy
from agnostic.optim._internal import Binding

FIRST = 8
"""How many steps are measured in a row, after one that may have had to compile."""
EVERY = 32
KEPT = 256


class Sample(NamedTuple):
    """One step. What the platform cannot report is `None`."""

    seconds: float
    cpu_seconds: float
    cpu_joules: float | None
    gpu_joules: float | None
    cache_references: int | None
    cache_misses: int | None


class Meter:
    """The latest samples of one stepper, while its steps cost the same."""

    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=KEPT)
        self.cost: Cost | None = None
        self._steps = 0

    def run(self, binding: Binding, step: Callable[[], None]) -> None:
        """Call `step`, and measure it if its turn has come."""
        turn = self._steps
        if turn and (turn <= FIRST or turn % EVERY == 0):
            sample, cost = measured(binding, step), binding._stepper._cost()
            if cost != self.cost:  # other gradients were None
                self.samples.clear()
            self.samples.append(sample)
            self.cost = cost
        else:
            step()
        self._steps = turn + 1

    def seconds(self) -> float | None:
        """The median time of a step."""
        return statistics.median([x.seconds for x in self.samples]) if self.samples else None

    def mean(self, field: str) -> float | None:
        """The mean of a field. Counters that tick more slowly than steps are right only in that."""
        values = [getattr(sample, field) for sample in self.samples]
        return statistics.fmean(values) if values and None not in values else None


def measured(binding: Binding, step: Callable[[], None]) -> Sample:
    """Call `step`, which steps `binding`, and wait for its result."""
    on_host = not device_of(binding).startswith("gpu")
    wait(binding)
    with (
        _counters.counting(_counters.REFERENCES) as references,
        _counters.counting(_counters.MISSES) as misses,
    ):
        cpu_energy = _energy.cpu_energy()
        gpu_energy = (lambda: None) if on_host else _energy.gpu_energy()
        cpu_start, start = time.process_time(), time.perf_counter()
        step()
        wait(binding)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        # These count the calling thread, which under XLA or on a GPU does none of the work.
        works = on_host and not binding.backend.compiles_to_kernels
        cache = (references(), misses()) if works else (None, None)
        return Sample(seconds, cpu_seconds, cpu_energy(), gpu_energy(), *cache)


def wait(binding: Binding) -> None:
    """Return once the device has finished the steps that were asked for."""
    binding.backend.wait(binding._stepper.params()[-1])


def device_of(binding: Binding) -> str:
    """Where the parameters are."""
    return binding.backend.device_of(binding._stepper.params()[0])
