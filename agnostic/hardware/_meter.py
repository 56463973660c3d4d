"""Measuring steps: their time, their use of the cache, and their energy.

A measured step waits for its device, so a long run is only sampled.
"""

from __future__ import annotations

import ctypes
import os
import platform
import statistics
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from agnostic.backend._internal import Cost
from agnostic.optim._internal import Binding

Event = tuple[int, int]
"""A type and a number from ``linux/perf_event.h``."""

REFERENCES: Event = (0, 2)
MISSES: Event = (0, 3)

_CALL = {"x86_64": 298, "aarch64": 241}.get(platform.machine()) if sys.platform == "linux" else None
_USER_CODE_ONLY = 1 << 5 | 1 << 6
_CLOSE_ON_EXEC = 8


@contextmanager
def counting(event: Event) -> Iterator[Callable[[], int | None]]:
    """A function that gives this thread's count so far, or `None` if there is no such counter."""
    descriptor = -1
    if _CALL is not None:
        attributes = struct.pack("=IIQ24xQ16x", event[0], 64, event[1], _USER_CODE_ONLY)
        rest = map(ctypes.c_long, (0, -1, -1, _CLOSE_ON_EXEC))  # this thread, any core, no group
        descriptor = ctypes.CDLL(None).syscall(ctypes.c_long(_CALL), attributes, *rest)
    if descriptor < 0:
        yield lambda: None
        return
    try:
        yield lambda: int.from_bytes(os.read(descriptor, 8), sys.byteorder)
    finally:
        os.close(descriptor)


POWERCAP = Path("/sys/class/powercap")
NVML = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"

Joules = Callable[[], float | None]
"""The energy used since the function was made, or `None` if it cannot be read."""


def cpu_energy() -> Joules:
    """Start counting the energy of all processor packages."""
    zones = _packages(POWERCAP)
    start = _microjoules(zones)

    def since() -> float | None:
        end = _microjoules(zones)
        if not start or not end:
            return None
        # A counter starts again from 0 at the end of its range.
        return 1e-6 * sum((b - a) % span for a, b, (_, span) in zip(start, end, zones, strict=True))

    return since


@cache
def _packages(root: Path) -> list[tuple[Path, int]]:
    """The counter and range of each package. Other zones are parts of these, or hold them."""
    try:
        return [
            (zone / "energy_uj", int((zone / "max_energy_range_uj").read_text()) + 1)
            for zone in sorted(root.glob("intel-rapl:*"))
            if (zone / "name").read_text().startswith("package")
        ]
    except (OSError, ValueError):
        return []


def _microjoules(zones: list[tuple[Path, int]]) -> list[int] | None:
    try:
        return [int(counter.read_text()) for counter, _ in zones]
    except (OSError, ValueError):  # on most systems only root may read them
        return None


def gpu_energy() -> Joules:
    """Start counting the energy of all GPUs. NVML does not number them as CUDA does."""
    start = _millijoules()

    def since() -> float | None:
        end = _millijoules()
        return None if start is None or end is None or end < start else 1e-3 * (end - start)

    return since


@cache
def _cards(name: str) -> tuple[Any, list[ctypes.c_void_p]]:
    """The call that reads a counter, and a handle for each GPU. A status of 0 is success."""
    try:
        library, count = ctypes.CDLL(name), ctypes.c_uint()
        if library.nvmlInit_v2() or library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return None, []
        handles = [ctypes.c_void_p() for _ in range(count.value)]
        find = library.nvmlDeviceGetHandleByIndex_v2
        if any(find(number, ctypes.byref(handle)) for number, handle in enumerate(handles)):
            return None, []
        return library.nvmlDeviceGetTotalEnergyConsumption, handles
    except (AttributeError, OSError):
        return None, []


def _millijoules() -> int | None:
    read, handles = _cards(NVML)
    counters = [ctypes.c_uint64() for _ in handles]
    if not handles or any(read(x, ctypes.byref(c)) for x, c in zip(handles, counters, strict=True)):
        return None
    return sum(counter.value for counter in counters)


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
        counting(REFERENCES) as references,
        counting(MISSES) as misses,
    ):
        cpu_joules = cpu_energy()
        gpu_joules = (lambda: None) if on_host else gpu_energy()
        cpu_start, start = time.process_time(), time.perf_counter()
        step()
        wait(binding)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        # These count the calling thread, which under XLA or on a GPU does none of the work.
        works = on_host and not binding.backend.compiles_to_kernels
        cache = (references(), misses()) if works else (None, None)
        return Sample(seconds, cpu_seconds, cpu_joules(), gpu_joules(), *cache)


def wait(binding: Binding) -> None:
    """Return once the device has finished the steps that were asked for."""
    binding.backend.wait(binding._stepper.params()[-1])


def device_of(binding: Binding) -> str:
    """Where the parameters are."""
    return binding.backend.device_of(binding._stepper.params()[0])
