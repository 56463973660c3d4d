"""Energy counters: RAPL for the processors and NVML for NVIDIA's GPUs. Both count whole chips."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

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
