"""Sharded snapshots against torch.distributed.checkpoint on 2 ranks, and Orbax on 4 devices.

Usage: python tests/benchmarks/bench_sharded_snapshot.py [MEGABYTES]
Every save goes to a new folder, and is followed by an fsync of all files and folders in that.
Loads read from the disk, or from the page cache, into new arrays.
torch.distributed.checkpoint can also overwrite
existing ones, which saves touching new memory, and has a row for that.
Set TMPDIR to measure another disk.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from timing import print_table, verdict

import agnostic as ag

ROUNDS, SHAPE = 5, (2000, 1000)
COLD = "load, from the disk"
ACTIONS = "save", "load", "load, the peer in place"


def arrays(megabytes):
    first = np.random.default_rng(0).random(SHAPE, np.float32)
    return ((f"w{i}", first * (1 + i / 1000)) for i in range(megabytes * 10**6 // first.nbytes))


def sync_all(folder):
    for path in [*folder.rglob("*"), folder, folder.parent]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(world, root, contenders, what):
    """Time the `(save, *loads)` of us and of the peer in turns. Removing old saves is not timed."""
    times = defaultdict(list)

    def timed(work, folder, then=None):
        world.barrier()
        start = time.perf_counter()
        result = work(folder)
        world.barrier()
        if then and world.rank == 0:
            then(folder)
        return time.perf_counter() - start, result

    for turn in range(ROUNDS + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            (save, *loads), folder = contenders[name], root / f"{turn}-{len(name)}"
            times["save", name].append(timed(save, folder, sync_all)[0])
            if world.rank == 0:
                evict(folder)
            times[COLD, name].append(timed(loads[0], folder)[0])
            timed(loads[0], folder)  # the kernel takes longer over the second use of a cached page
            for action, load in zip(ACTIONS[1:], loads, strict=False):
                times[action, name].append(timed(load, folder)[0])
            if world.rank == 0:
                shutil.rmtree(folder)
                sync_all(root)
    rows = []
    for action in (*ACTIONS[: 1 + len(loads)], COLD):
        ours, theirs = (statistics.median(times[action, name][1:]) for name in contenders)
        rows.append([action, f"{ours:.2f} s", f"{theirs:.2f} s", verdict(ours / theirs, 1.0)])
    if world.rank == 0:
        print_table([what, *contenders, "ratio"], rows)


def on_torch(root, megabytes):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    world, mesh = ag.distributed.connect(), init_device_mesh("cpu", (2,))
    tree = {
        name: distribute_tensor(torch.from_numpy(x), mesh, [Shard(0)], src_data_rank=None)
        for name, x in arrays(megabytes)
    }

    def load(folder):
        return ag.snapshot.load(folder / "state", like=tree)

    def peer_load(folder):
        dcp.load(new := {k: torch.empty_like(x) for k, x in tree.items()}, checkpoint_id=folder)
        return new

    contenders = {
        "agnostic": (lambda folder: ag.snapshot.save(folder / "state", tree), load, load),
        "torch.distributed.checkpoint": (
            lambda folder: dcp.save(tree, checkpoint_id=folder),
            peer_load,
            lambda folder: dcp.load(tree, checkpoint_id=folder),
        ),
    }
    compare(world, root, contenders, f"{megabytes} MB on 2 ranks")


def on_jax(root, megabytes):
    import jax
    import orbax.checkpoint as orbax

    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    tree = {name: jax.device_put(x, rows) for name, x in arrays(megabytes)}
    peer = orbax.StandardCheckpointer()
    contenders = {
        "agnostic": (
            lambda folder: ag.snapshot.save(folder / "state", tree),
            lambda folder: jax.block_until_ready(ag.snapshot.load(folder / "state", like=tree)),
        ),
        "Orbax": (
            lambda folder: (peer.save(folder, tree), peer.wait_until_finished()),
            lambda folder: jax.block_until_ready(peer.restore(folder, tree)),
        ),
    }
    compare(ag.distributed.Communicator(), root, contenders, f"{megabytes} MB on 4 devices")


def main(megabytes="1000", part=None, root=None):
    if part is not None:
        return {"torch": on_torch, "jax": on_jax}[part](Path(root), int(megabytes))
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from distributed.jobs import succeed

    devices = "--xla_force_host_platform_device_count=4"
    for part, ranks in (("torch", 2), ("jax", 1)):
        with tempfile.TemporaryDirectory() as root:
            job = __file__, megabytes, part, root
            print(succeed("torch by hand", ranks, *job, timeout=900, XLA_FLAGS=devices), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
