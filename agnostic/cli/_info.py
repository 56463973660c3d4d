"""``agnostic info``: what can run here, and how to get the rest."""

import argparse
import platform
from typing import Any

from agnostic import __version__
from agnostic.backend import get_backend
from agnostic.backend._internal import known_backends, why_unavailable
from agnostic.cli._terminal import say, say_table


def register(commands: Any) -> None:
    summary = "list backends, versions, devices and memory"
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=_info)


def _info(args: argparse.Namespace) -> int:
    python = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    say(f"agnostic {__version__} on {python}")
    faults = {name: why_unavailable(name) for name in known_backends()}
    rows = [["backend", "version", "device", "total", "free", "used", "peak"]]
    for backend in (get_backend(name) for name, fault in faults.items() if fault is None):
        for device in backend.devices():
            memory = backend.memory_info(device)
            sizes = map(_size, (memory.total, memory.free, memory.used, memory.peak))
            rows.append([backend.name, backend.version, device, *sizes])
    say()
    say_table(rows)
    if missing := [*filter(None, faults.values()), *_missing_readers()]:
        say()
        say("Not available:")
        for fault in missing:
            say(f"- {fault}")
    return 0


def _missing_readers() -> list[str]:
    try:
        import h5py  # noqa: F401
    except ImportError:
        return ["Reading h5ad and 10x HDF5 files needs h5py. Install it with: pip install h5py"]
    return []


def _size(size: int | None) -> str:
    return "unknown" if size is None else f"{size / 2**30:.1f} GiB"
