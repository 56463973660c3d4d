"""What the tests of sharded snapshots share. It imports no framework."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import agnostic as ag

SHAPES = {"0.weight": (1204, 1000), "0.bias": (1204,), "1.weight": (1, 1204), "1.bias": (1,)}
"""Of two linear layers. The first weight is over 4 MiB, and some ranks get none of the second."""


def weights(seed):
    generator = np.random.default_rng(seed)
    return {name: generator.random(shape, np.float32) for name, shape in SHAPES.items()}


@contextmanager
def refused(pattern):
    """`pytest.raises`, without the time that importing pytest takes."""
    try:
        yield
    except ag.SnapshotError as error:
        message = str(error)
    else:
        message = "Nothing was raised."
    assert re.search(pattern, message), message


@contextmanager
def bytes_read():
    """A list of the sizes of the reads of tensors in the block."""
    counts, real = [], os.preadv

    def counting(*arguments):
        counts.append(count := real(*arguments))
        return count

    os.preadv = counting
    try:
        yield counts
    finally:
        os.preadv = real


def shard_files(path):
    """The shard files of a snapshot, in the order of the ranks."""
    return sorted(Path(f"{path}.shards").glob("*.safetensors"))


def flip(path, position=-1):
    with open(path, "r+b") as file:
        file.seek(position, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(position, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def version_2_tree():
    """What tests/fixtures/snapshot-v2 holds as step 7. Neither may ever change."""
    rows = np.arange(15, dtype="float32").reshape(5, 3)
    return {
        "rows": rows,
        "tied": rows,
        "columns": np.arange(8, dtype="int32").reshape(2, 4),
        "complex": np.array([1 + 2j, 3 - 4j]),
        "replicated": np.array(0.5, "float16"),
        "frozen": np.arange(4, dtype="float32"),
        "copy": np.arange(4, dtype="float32"),
        "plain": np.array([True, False]),
        "step": 7,
    }
