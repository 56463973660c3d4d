"""Compiled kernels and their assembly, on disk. A read-only or damaged cache only costs time."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import xxhash

from agnostic_trace.fusion import _intrinsics


def cache_folder() -> Path:
    """``AGNOSTIC_CACHE_DIR``, else ``agnostic`` in the user's cache folder."""
    if chosen := os.environ.get("AGNOSTIC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "agnostic"


def compile_cached(source: str, signature: str) -> Any:
    """`kernel` of the module `source` as a C function, from the disk if it is there."""
    name = f"agnostic_kernel_{_key(source)}"
    if not numba.config.CACHE_DIR:  # else Numba would keep the code where it is not checked
        with contextlib.suppress(OSError, RuntimeError):  # no home, or no writing there
            folder = cache_folder().absolute() / "kernels" / name
            if _is_whole(folder):
                return _compile(source, signature, name, folder)
            return _compile_and_keep(source, signature, name, folder)
    return _compile(source, signature, name, None)


def assembly(source: str, signature: str) -> str:
    """The assembly of `kernel`. The disk does not keep it, so this compiles afresh."""
    kernel = _compile(source, signature, "agnostic_kernel_inspected", None)
    return kernel._library.get_asm_str()


def _compile_and_keep(source: str, signature: str, name: str, folder: Path) -> Any:
    """Fill a folder of our own, then rename it, so that other processes see all or nothing."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    try:
        (draft / "kernel.py").write_text(source, encoding="utf-8")
        kernel = _compile(source, signature, name, draft)
        with contextlib.suppress(OSError):
            (draft / "digest").write_bytes(_digest(draft))
            if not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
        return kernel
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _compile(source: str, signature: str, name: str, folder: Path | None) -> Any:
    # The text that runs is always the one given. Numba wants a file only to put its cache beside.
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, str(folder / "kernel.py") if folder else name, "exec"), vars(module))
    return numba.cfunc(signature, cache=folder is not None, error_model="numpy")(module.kernel)


def _key(source: str) -> str:
    machine = (
        llvmlite.binding.get_host_cpu_name(),
        llvmlite.binding.get_host_cpu_features().flatten(),
    )
    versions = sys.version, numba.__version__, np.__version__, numba.config.CPU_NAME
    helpers = Path(_intrinsics.__file__).read_bytes()
    return xxhash.xxh3_128_hexdigest(repr((source, helpers, machine, versions)).encode())


def _digest(folder: Path) -> bytes:
    """Numba would run damaged machine code, so its files are checked first."""
    files = [folder / "kernel.py", *sorted(folder.glob("__pycache__/*.nb[ci]"))]
    return xxhash.xxh3_128_digest(b"".join(file.read_bytes() for file in files))


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "digest").read_bytes() == _digest(folder)
    except OSError:
        return False


_X86 = re.compile(r"^\s*v?(?:add|sub|mul|div|sqrt|min|max)p[sd]\s.*%([xyz])mm\d+\b[^,]*$", re.M)
_X86_BITS = {"x": 128, "y": 256, "z": 512}
_NEON = re.compile(
    r"^\s*f(?:add|sub|mul|div|sqrt|min|max)(?:\.(?:4s|2d)\s|\s+v\d+\.(?:4s|2d))", re.M
)


def vector_bits(assembly: str) -> int:
    """The bits of the widest registers in which it does packed floating-point arithmetic, or 0."""
    widths = [_X86_BITS[letter] for letter in _X86.findall(assembly)]
    return max(widths, default=128 if _NEON.search(assembly) else 0)
