"""Writing a planned snapshot to an open file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

import numpy as np
from xxhash import xxh3_64

from agnostic.snapshot._dtypes import WIDTHS
from agnostic.snapshot._header import Draft, Entry
from agnostic.snapshot._plan import FilePlan

_WRITE_BACK_BYTES = 32 << 20


def write(file: IO[bytes], plan: FilePlan, metadata: Mapping[str, str]) -> None:
    """Write the tensors, hashing them on the way, and then the header in front of them."""
    entries, position = {}, 0
    # With the widest dtypes first, every tensor is aligned without gaps, which safetensors forbids.
    for name, tensor in sorted(plan.tensors.items(), key=lambda item: -WIDTHS[item[1].code]):
        entries[name] = Entry(tensor.code, tensor.stored_shape, position, position + tensor.nbytes)
        position += tensor.nbytes
    draft = Draft(entries, {"agnostic.tree": plan.outline, **metadata})
    file.seek(draft.size)
    digests, started = {}, 0
    for name, entry in entries.items():
        digests[name] = _write_tensor(file, plan, name)
        if entry.end - started >= _WRITE_BACK_BYTES:
            _start_write_back(file, draft.size + started, entry.end - started)
            started = entry.end
    file.seek(0)
    file.write(draft.finish(digests))


def _write_tensor(file: IO[bytes], plan: FilePlan, name: str) -> str:
    state = xxh3_64()
    for piece in plan.pieces(name):
        data = piece.view(np.uint8).data
        state.update(data)
        file.write(data)
    return state.hexdigest()


def _start_write_back(file: IO[bytes], start: int, size: int) -> None:
    """Have the disk work while the next tensors are copied, which shortens the final fsync."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # only advice, and a file in memory has no descriptor
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
