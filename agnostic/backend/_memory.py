"""Memory reports, and the one for the host."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class MemoryInfo:
    """Bytes of memory on one device. What the platform cannot report is `None`."""

    total: int | None
    """The device's capacity."""
    used: int | None
    """What this process holds now."""
    free: int | None
    """What this process could still allocate."""
    peak: int | None
    """The most that this process has held."""


def host_memory() -> MemoryInfo:
    """The machine's memory, with this process's resident size as `used`."""
    import psutil

    machine, process = psutil.virtual_memory(), psutil.Process().memory_info()
    peak = process.peak_wset if sys.platform == "win32" else _peak()
    # The kernel updates its high-water mark lazily, so it can trail the current size.
    return MemoryInfo(machine.total, process.rss, machine.available, max(peak, process.rss))


def _peak() -> int:
    import resource

    # On Linux, `ru_maxrss` starts at the size of the process that launched this one.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(found[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
