"""Snapshots against safetensors, torch.save and Orbax: time, extra memory and growth.

Usage: python tests/benchmarks/bench_snapshot.py [speed] [others] [memory] [growth] [refusals]
[kept]
With --reuse-memory, loads get pages that the process has used before.
The files go to the temporary folder, so set TMPDIR to measure another disk.
"""

import ctypes
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from timing import interleaved, print_table, verdict

import agnostic as ag

COUNT, SIZE = 100, 1_000_000
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def arrays():
    generator = np.random.default_rng(0)
    return {f"w{i}": generator.random((SIZE // 1000, 1000), np.float32) for i in range(COUNT)}


def fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def milliseconds(seconds):
    return f"{1000 * seconds:.0f} ms"


def against_safetensors(folder, backend):
    import safetensors.numpy
    import safetensors.torch

    tree = ag.convert(arrays(), backend, donate=True)
    peer = getattr(safetensors, backend)
    ours, theirs = folder / "ours.safetensors", folder / "theirs.safetensors"

    def peer_load():
        loaded = peer.load_file(theirs)
        # For torch it only maps the file. The copy reads it, and frees the tensors from the file.
        return {name: x.clone() for name, x in loaded.items()} if backend == "torch" else loaded

    saves = {
        "ours": lambda: ag.snapshot.save(ours, tree),
        "theirs": lambda: (peer.save_file(tree, theirs), fsync(theirs)),
    }
    loads = {"ours": lambda: ag.snapshot.load(ours, backend), "theirs": peer_load}
    for action, contenders in {"save": saves, "load": loads}.items():
        times = interleaved(contenders, rounds=7, warmup=1)
        ratio = verdict(times["ours"] / times["theirs"], 1.2)
        yield [f"{action}, {backend}", *map(milliseconds, times.values()), ratio]


def speed(folder):
    rows = [row for name in ("numpy", "torch") for row in against_safetensors(folder, name)]
    print_table(["100 tensors of 4 MB", "agnostic", "safetensors", "ratio"], rows)


def others(folder):
    import orbax.checkpoint as orbax
    import torch

    tree = arrays()
    tensors = ag.convert(tree, "torch", donate=True)
    checkpointer = orbax.StandardCheckpointer()
    repository = ag.snapshot.Repository(folder / "run", keep_last=1)

    def orbax_save():
        checkpointer.save(folder / "orbax", tree, force=True)
        checkpointer.wait_until_finished()

    contenders = {
        "`save`, `load`": (
            lambda: ag.snapshot.save(folder / "ours", tree),
            lambda: ag.snapshot.load(folder / "ours"),
        ),
        "`Repository`": (lambda: repository.save(0, tree), repository.load_latest),
        "`torch.save` and fsync": (
            lambda: (torch.save(tensors, folder / "torch"), fsync(folder / "torch")),
            lambda: torch.load(folder / "torch"),
        ),
        "Orbax": (orbax_save, lambda: checkpointer.restore(folder / "orbax", tree)),
    }
    columns = [
        interleaved({name: pair[side] for name, pair in contenders.items()}, rounds=5, warmup=1)
        for side in (0, 1)
    ]
    rows = [[name, *(milliseconds(times[name]) for times in columns)] for name in contenders]
    print_table(["100 tensors of 4 MB", "save", "load"], rows)


def extra_memory(work):
    """The highest resident size during `work`, above that at its start, sampled each 0.5 ms."""
    process = psutil.Process()
    thread = threading.Thread(target=work)
    start = peak = process.memory_info().rss
    thread.start()
    while thread.is_alive():
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.0005)
    return peak - start


def memory(folder):
    tree = arrays()
    cases = {
        "NumPy": tree,
        "NumPy, transposed": {name: x.T for name, x in tree.items()},
        "torch": ag.convert(tree, "torch", donate=True),
    }
    rows = []
    for name, case in cases.items():
        ag.snapshot.save(folder / "warm", np.zeros(1))
        extra = extra_memory(lambda case=case: ag.snapshot.save(folder / "memory", case))
        rows.append([name, f"{extra / 1e6:.1f} MB", verdict(extra / (4 * SIZE), 1)])
    print_table(["Saving 100 tensors of 4 MB", "extra memory", "in largest tensors"], rows)


def growth(folder):
    trees = {
        leaves: [{"w": np.zeros(4, "f4"), "b": np.zeros(2, "f4")} for _ in range(leaves // 2)]
        for leaves in (10_000, 100_000)
    }
    actions = {
        "save": lambda n: ag.snapshot.save(folder / str(n), trees[n]),
        "load": lambda n: ag.snapshot.load(folder / str(n)),
    }
    rows = []
    for name, act in actions.items():
        times = interleaved({n: lambda n=n, act=act: act(n) for n in trees}, rounds=5, warmup=1)
        small, large = times.values()
        rows.append([name, milliseconds(small), milliseconds(large), f"{large / small:.1f}"])
    print_table(["Small tensors", "10,000 leaves", "100,000 leaves", "ratio"], rows)


def refusals(folder):
    entry = b'"%d":{"dtype":"U8","shape":[],"data_offsets":[0,0]}'
    headers = {
        "a header of 101 MB": b'{"a":"' + b"x" * 101_000_000 + b'"}',
        "a header of 33 million empty lists": b'{"a":[' + b"[]," * 33_000_000 + b"0]}",
        "1,000,001 tensors": b"{" + b",".join(entry % n for n in range(1_000_001)) + b"}",
    }
    calls = {}
    for name, text in headers.items():
        (folder / name).write_bytes(len(text).to_bytes(8, "little") + text)
        calls[f"load {name}"] = lambda name=name: ag.snapshot.load(folder / name)
    ag.snapshot.save(folder / "cut", [np.zeros(1) for _ in range(100_000)])
    os.truncate(folder / "cut", (folder / "cut").stat().st_size - 1)
    calls["load 100,000 tensors, cut off"] = lambda: ag.snapshot.load(folder / "cut")
    wide = [[0] * 1000] * 2000
    calls["save 2,000,000 leaves"] = lambda: ag.snapshot.save(folder / "wide", wide)

    def refused(call):
        with pytest.raises(ag.SnapshotError):
            call()

    times = interleaved(
        {name: partial(refused, x) for name, x in calls.items()}, rounds=3, warmup=0
    )
    print_table(["Refusing to", "time"], [[name, milliseconds(x)] for name, x in times.items()])


def kept(folder):
    """CPU time, since the wait for the disk is the same for both and would hide the rest."""
    rules = {
        "no rule": lambda n: {},
        "`keep_last`": lambda n: {"keep_last": n},
        "`keep_best`": lambda n: {"keep_best": n},
        "`keep_every`": lambda n: {"keep_every": 1},
        "all three": lambda n: {"keep_last": n // 2, "keep_best": n, "keep_every": 7},
    }
    saves, rounds, losses = 100, 4, np.random.default_rng(0)

    def link_steps(source, target):
        (os.link if source.endswith(".safetensors") else shutil.copy)(source, target)

    def plain(repository):
        steps = itertools.count(repository.steps()[-1] + 1)
        return lambda count: [
            repository.save(next(steps), {"w": np.ones(4)}, {"loss": losses.random()})
            for _ in range(count)
        ]

    def learner(repository):
        def loss(w, batch, ctx):
            return ag.array_namespace(w).mean(w * batch)

        run = ag.train.Learner(loss, np.ones(4), ag.optim.SGD(0.1), directory=repository)
        data, totals = [np.ones((1, 4))], [max(repository.steps(), default=0)]

        def train(count):
            totals.append(totals[-1] + count)
            run.fit(data, totals[-1], resume=len(totals) == 2, renderer="silent")

        return train

    with mock.patch("os.fsync"):
        for n in (50, 5000):
            learner(ag.snapshot.Repository(folder / str(n)))(n)
    rows = []
    for name, rule in rules.items():
        rows.append([name])
        for writer in (plain, learner):
            times = {50: 0.0, 5000: 0.0}
            work = {}
            for n in times:
                copy = folder / f"{n}-{len(rows)}-{writer.__name__}"
                shutil.copytree(folder / str(n), copy, copy_function=link_steps)
                work[n] = writer(ag.snapshot.Repository(copy, **rule(n)))
                work[n](1)  # reads every header, once
            for _, n in itertools.product(range(rounds), times):
                start = time.process_time()
                work[n](saves)
                times[n] += (time.process_time() - start) / (saves * rounds)
            rows[-1] += [f"{1000 * times[50]:.2f} ms", verdict(times[5000] / times[50], 3)]
    print_table(["Rule", "`save`, 50 kept", "5,000, ratio", "`Learner`, 50", "5,000, ratio"], rows)


def main():
    # Otherwise glibc lets a load reuse the pages of the last one, or not, as its heap happens to
    # lie. A real load gets new pages, and first touching them is most of its time.
    if sys.platform == "linux" and "--reuse-memory" not in sys.argv:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    elif sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 24)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    parts = {part.__name__: part for part in (speed, others, memory, growth, refusals, kept)}
    for name in [name for name in sys.argv[1:] if name != "--reuse-memory"] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
    if not sys.argv[1:]:
        print("Into pages that were used before:\n", flush=True)
        subprocess.run([sys.executable, __file__, "speed", "--reuse-memory"], check=True)


if __name__ == "__main__":
    main()
