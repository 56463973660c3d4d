"""Sharded snapshots of DTensors. The ranks are forked from here, so that a job starts quickly.

Usage: python snapshot_torch.py FOLDER KILLS
"""

import errno
import fcntl
import importlib
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor import distribute_tensor as distribute

import agnostic as ag
from agnostic import snapshot as sn
from sharded.snapshot_kit import bytes_read, flip, refused, shard_files, weights


def start(size, work, *arguments):
    """The processes of a job that calls `work(mesh, *arguments)` on each rank."""
    store, children = Path(tempfile.mkdtemp(dir=sys.argv[1])) / "store", []
    for rank in range(size):
        children.append(os.fork())
        if children[-1] == 0:
            try:
                dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
                work(init_device_mesh("cpu", (size,)), *arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
    return children


def statuses(children):
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def run(size, work, *arguments):
    assert statuses(start(size, work, *arguments)) == [0] * size, work.__name__


def put(x, mesh, *placements):
    return distribute(torch.as_tensor(x), mesh, placements or [Shard(0)], src_data_rank=None)


def sharded_model(mesh):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(1000, 1204), torch.nn.Linear(1204, 1))
    return fully_shard(model, mesh=mesh)


def check(tree, seed, like):
    for name, expected in weights(seed).items():
        assert tree[name].placements == like[name].placements
        assert np.array_equal(tree[name].full_tensor(), expected), name


def two_ranks(mesh, folder):
    model = sharded_model(mesh)
    like = model.state_dict()
    check(sn.load(folder / "jax", subtree="model", like=like), 1, like)
    model.to_empty(device="cpu").load_state_dict({k: put(x, mesh) for k, x in weights(4).items()})
    tree = {"model": model.state_dict(), "tied": model.state_dict()["1.weight"], "step": 3}
    sn.save(folder / "fsdp2", tree)
    found = sn.load(folder / "fsdp2", like=tree)
    assert found["tied"] is found["model"]["1.weight"]
    for step in (mistakes, faults_in_saving, faults_in_loading, frozen_shards):
        step(mesh, folder / step.__name__, mesh.get_rank())


def three_ranks(mesh, folder):
    like = sharded_model(mesh).state_dict()
    with bytes_read() as counts:
        tree = sn.load(folder / "fsdp2", subtree="model", like=like)
    assert sum(counts) < 2_900_000, counts  # a third of 4.8 MB, and the rest of two digests' spans
    check(tree, 4, like)
    sn.save(folder / "fsdp3", tree)


def back_on_two(mesh, folder):
    like = {k: put(x, mesh, Shard(x.ndim - 1)) for k, x in weights(0).items()}
    check(sn.load(folder / "fsdp3", like=like), 4, like)
    sn.save(folder / "replicas", {k: put(x, mesh, Replicate()) for k, x in weights(5).items()})
    assert len(shard_files(folder / "replicas")) == 1
    check(sn.load(folder / "replicas", like=like), 5, like)


def four_ranks(_, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "parts"))
    x, path = np.arange(15.0).reshape(3, 5), folder / "grid"
    tree = {
        "hybrid": put(x, mesh, Replicate(), Shard(0)),
        "grid": put(x, mesh, Shard(1), Shard(0)),
        "twice": put(x, mesh, Shard(1), Shard(1)),
        "on half": put(x, mesh["parts"]),
    }
    sn.save(path, tree)
    for like in tree.values():
        for found in sn.load(path, like=dict.fromkeys(tree, like)).values():
            assert torch.equal(found.to_local(), like.to_local())
    with refused("The ranks hold different arrays at 'w'"):
        sn.save(path, {"w": put(x + mesh.get_local_rank("copies"), mesh["parts"])})


def mistakes(mesh, folder, rank):
    w, path = put(np.arange(8.0).reshape(2, 4), mesh), folder / "w"
    sn.save(path, {"w": w})
    ragged = DTensor.from_local(torch.ones(2), mesh, [Shard(0) if rank else Replicate()])
    for pattern, tree in [
        (
            "'extra' is .* on rank 1 and 'missing' on rank 0",
            {"w": w, **({"extra": w} if rank else {})},
        ),
        ("'step' is '1' on rank 1 and '0' on rank 0", {"w": w, "step": rank}),
        (r"float32\[4\]' on rank 1 and .*float32\[2\]", {"w": ragged}),
        ("Cannot store 'bad'", {"bad": object() if rank else 0, "w": w}),
        ("blocks of 'w' do not make up.*axis 0", {"w": put(np.ones((2, 4)), mesh, Shard(rank))}),
        ("Partial", {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}),
    ]:
        with refused(pattern):
            sn.save(path, tree)
    with refused("Rank 1 does not see .*private 1.*a disk that all of them share"):
        sn.save(folder / f"private {rank}" / "w", {"w": w})
    with refused("metrics must be"):
        sn.Repository(folder).save(1, {"w": w}, "high" if rank else None)
    assert torch.equal(sn.load(path, like={"w": w})["w"].to_local(), w.to_local())
    sn.save(folder / "other", {"w": w + 1})
    with refused("a different snapshot"):
        sn.load(folder / ("other" if rank else "w"), like={"w": w})


def state(mesh, step):
    return {"step": step, "w": [put(np.full(n, step, "float32"), mesh) for n in (3, 150_000)]}


def faults_in_saving(mesh, folder, rank):
    repository, world = sn.Repository(folder, keep_last=1), ag.distributed.connect()
    repository.save(1, state(mesh, 1))
    full = OSError(errno.ENOSPC, "No space left")
    for failing, background in itertools.product((0, 1), (False, True)):
        replace = mock.Mock(side_effect=full if rank == failing else os.replace)
        with mock.patch("os.replace", replace), refused("step-00000001.*No space left"):
            repository.save(1, state(mesh, 2), background=background)
            repository.wait()
        assert repository.load(1, like=state(mesh, 0))["w"][0].full_tensor().tolist() == [1] * 3
        assert len(shard_files(repository.path(1))) == 2

    # A background save copies its arrays, shows only when the last rank is done, and sends nothing.
    proceed, sync, tree = threading.Event(), os.fsync, state(mesh, 2)

    def late(descriptor):
        if rank and threading.current_thread().name == "agnostic-save":
            proceed.wait()
        sync(descriptor)

    with mock.patch("os.fsync", late):
        repository.save(2, tree, background=True)
        tree["w"][1].zero_()
        while len(shard_files(repository.path(2))) < 1:
            time.sleep(0.001)
        assert world.all_gather(repository.path(2).exists()) == [False, False]
        sent = world.bytes_sent
        proceed.set()
        repository.wait()
    assert world.bytes_sent == sent
    assert (repository.load(2)["w"][1] == 2).all()

    # NaN in the shards of rank 1 alone marks the step.
    tree = state(mesh, 3)
    tree["w"][1].to_local()[0] = np.nan if rank else 3
    repository.save(3, tree)
    assert repository.load_latest(like=tree, finite=True)[0] == 2


def faults_in_loading(mesh, folder, rank):
    repository, like = sn.Repository(folder), state(mesh, 0)
    for step in (1, 2, 3, 4):
        repository.save(step, state(mesh, step))
    names = [shard_files(repository.path(step))[1] for step in (2, 3, 4)]
    dist.barrier()
    if rank == 0:
        flip(names[0])
        names[1].write_bytes(shard_files(repository.path(1))[1].read_bytes())
        names[2].unlink()
    dist.barrier()
    with warnings.catch_warnings(record=True, action="always") as caught:
        step, tree = repository.load_latest(like=like)
    assert (step, tree["w"][0].full_tensor().tolist()) == (1, [1] * 3)
    for warning, name in zip(caught, reversed(names), strict=True):
        assert str(name) in str(warning.message)
    with refused(f"{names[2].name} is missing"):
        repository.load(4, like=like)
    with refused("Every rank must see the same folder"):
        sn.Repository(folder / "elsewhere" if rank else folder).load_latest(like=like)


def frozen_shards(mesh, folder, rank):
    base, world = put(weights(1)["0.bias"], mesh), ag.distributed.connect()
    for step in (1, 2):
        tree = {"base": base, "table": np.arange(5), "rank": rank, **state(mesh, step)}
        sn.Repository(folder, keep_last=1)._save(step, tree, frozen=["base", "table"], world=world)
    assert len(os.listdir(folder / "frozen.shards")) == 2
    found = sn.Repository(folder).load(2)
    assert np.array_equal(found["base"], weights(1)["0.bias"])
    assert (found["rank"], found["table"].tolist()) == (0, [0, 1, 2, 3, 4])


def one_dies(mesh, folder, doomed, locks_show):
    repository = sn.Repository(folder)
    if not locks_show:  # as between the machines of some file systems
        fcntl.flock = lambda *_: None
    repository.save(1, state(mesh, 1))
    # Where locks show, only noticing the death can end the wait in time.
    ag.distributed.connect().timeout = 3600 if locks_show else 0.2
    if mesh.get_rank() == doomed:
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with refused(f"step-00000002.*Rank {doomed} {'has ended' if locks_show else 'did not finish'}"):
        repository.save(2, state(mesh, 2))
    assert repository.steps() == [1]


def keep_saving(mesh, folder, steps, pipe, background):
    repository = sn.Repository(folder, keep_last=1)
    try:
        for step in steps:
            tree = {**state(mesh, step), "base": put(np.full(9, step // 3), mesh)}
            repository._save(step, tree, background=background, frozen=["base"])
            sn.save(folder / "single", tree)
            repository.wait()
            os.write(pipe, b"%d\n" % step)
    except ag.SnapshotError:  # the other rank was killed
        os._exit(2)


def check_latest(folder, finished):
    step, tree = sn.Repository(folder).load_latest()
    assert tree["step"] == step
    for found in (tree, sn.load(folder / "single")):
        assert found["step"] >= finished, f"step {finished} was lost"
        assert all((x == found["step"]).all() for x in found["w"])
        assert (found["base"] == found["step"] // 3).all()
    return step


def kill_at_random(folder, count):
    chance, latest, unfinished = random.Random(0), 0, 0
    for turn in range(count):
        read, write = os.pipe()
        steps = (latest + n // 2 for n in itertools.count(1))  # each is saved again
        children = start(2, keep_saving, folder, steps, write, turn % 2 == 1)
        os.close(write)
        with open(read, "rb", buffering=0) as pipe:
            reported, began = pipe.readline() + pipe.readline(), time.monotonic()
            reported += pipe.readline() + pipe.readline()
            time.sleep(chance.uniform(0, 2) * (time.monotonic() - began))  # within two more turns
            victims = chance.choice([children[:1], children[1:], children])
            for child in victims:
                os.kill(child, signal.SIGKILL)
            assert set(statuses(children)) <= {-signal.SIGKILL, 2}
            reported += pipe.read()
        latest = check_latest(folder, max(map(int, reported.split())))
        unfinished += any(folder.glob("*.shards/*.status"))
    run(2, keep_saving, folder, [latest + 1], os.open(os.devnull, os.O_WRONLY), False)
    name = f"step-{latest + 1:08d}.safetensors"
    folders = ["frozen.shards", "single.shards", f"{name}.shards"]
    assert sorted(os.listdir(folder)) == sorted([*folders, "single", name])
    assert all(len(os.listdir(folder / x)) <= 2 for x in folders)
    print(count, "kills,", unfinished, "left an unfinished save,", latest, "steps")


def main(folder, kills):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork")
    for module in ("agnostic_torch", "agnostic_torch._communicator", "torch._dynamo"):
        importlib.import_module(module)  # once, and not in every rank
    if (folder / "jax").exists():
        run(2, two_ranks, folder)
        run(3, three_ranks, folder)
        run(2, back_on_two, folder)
        run(4, four_ranks, folder)
    for doomed, locks_show in itertools.product((0, 1), (True, False)):
        place = folder / f"death {doomed} {locks_show}"
        ended = statuses(start(2, one_dies, place, doomed, locks_show))
        assert ended == [-signal.SIGKILL * (rank == doomed) for rank in (0, 1)]
    kill_at_random(folder / "kills", kills)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
