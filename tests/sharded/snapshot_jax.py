"""Sharded snapshots on a JAX mesh of four devices.

Usage: python snapshot_jax.py FOLDER, as one process or as two.
"""

import os
import sys
import tracemalloc
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from agnostic import snapshot as sn
from distributed.jobs import start_jax
from sharded.snapshot_kit import SHAPES, bytes_read, flip, refused, shard_files, weights
from support import fail_on_warnings

P = jax.P
ROWS = {"0.weight": P(("x", "y")), "0.bias": P("x"), "1.weight": P(None, "y"), "1.bias": P()}
GRID = {**ROWS, "0.weight": P("y", "x")}


def on(spec, shape=(2, 2)):
    return jax.NamedSharding(jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("x", "y")), spec)


def put(x, spec):
    return jax.make_array_from_callback(x.shape, on(spec), x.__getitem__)


def placed(seed, specs):
    return {name: put(x, specs[name]) for name, x in weights(seed).items()}


def abstract(specs, dtype="float32"):
    return {k: jax.ShapeDtypeStruct(SHAPES[k], dtype, sharding=on(specs[k])) for k in SHAPES}


def check(tree, seed, specs, dtype="float32"):
    for name, expected in weights(seed).items():
        assert tree[name].sharding == on(specs[name]), name
        assert tree[name].dtype == dtype
        for shard in tree[name].addressable_shards:
            assert np.array_equal(shard.data, expected[shard.index].astype(dtype)), name


def other_meshes(folder):
    sn.save(folder / "jax", {"model": placed(1, GRID), "step": 3})
    for specs in (ROWS, GRID, dict.fromkeys(ROWS, P())):
        check(sn.load(folder / "jax", subtree="model", like=abstract(specs)), 1, specs)
    like = {"model": abstract(ROWS, "bfloat16"), "step": 0}
    check(sn.load(folder / "jax", like=like, dtype="bfloat16")["model"], 1, ROWS, "bfloat16")
    whole = sn.load(folder / "jax", "numpy", subtree="model", like=placed(0, ROWS))
    assert all(np.array_equal(whole[name], x) for name, x in weights(1).items())
    with refused(r"'model\[\"0.bias\"\]'.*does not fit.*axis 0"):
        three = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:3]), "x"), P("x"))
        like = jax.ShapeDtypeStruct((1204,), "float32", sharding=three)
        sn.load(folder / "jax", subtree='model["0.bias"]', like=like)


def ordinary_files(folder):
    sn.save(folder / "v1", weights(2))
    safetensors.numpy.save_file(weights(2), folder / "plain")
    for name in ("v1", "plain"):
        check(sn.load(folder / name, like=placed(0, GRID)), 2, GRID)
    sn.save(folder / "replicated", placed(2, dict.fromkeys(ROWS, P())))
    assert (folder / "replicated").read_bytes() == (folder / "v1").read_bytes()
    flip(folder / "v1", -20_000)
    with refused("checksum does not match"):
        sn.load(folder / "v1", like=abstract(GRID))
    sn.save(folder / "wide", np.ones(4))
    with refused("float64 values as float32"), jax.enable_x64(True):
        like = put(np.ones(4), P("x"))
        with jax.enable_x64(False):
            sn.load(folder / "wide", like=like)


def keys_ties_and_donation(folder):
    keys = jax.device_put(jax.random.split(jax.random.key(0), 4), on(P("x")))
    w, empty = put(np.arange(8, dtype="float32"), P("y")), put(np.zeros((0, 2), "int32"), P("x"))
    tree = {"keys": keys, "w": w, "tied": w, "equal": w + 0, "empty": empty}
    like = {k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for k, x in tree.items()}
    pending = sn.save(folder / "odd", tree, background=True)
    w.delete()
    pending.wait()
    for template in (like, tree):
        found = sn.load(folder / "odd", like=template)
        assert np.array_equal(found["keys"], jax.random.key_data(keys))
        assert found["keys"].sharding == keys.sharding
        assert found["w"] is found["tied"] is not found["equal"]
        assert found["empty"].shape == (0, 2)
        doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(found["w"])
        for shard in doubled.addressable_shards:
            assert np.array_equal(shard.data, 2 * np.arange(8)[shard.index])
    with refused("Cannot store 'w'. Its values cannot be read"):
        sn.save(folder / "odd", tree)


def replacing(folder):
    path = folder / "again" / "model"
    sn.save(path, placed(1, ROWS))
    os.rename(path, path.with_name("earlier"))
    sn.save(path, placed(2, ROWS))
    sn.save(path, placed(3, ROWS))
    assert len(shard_files(path)) == 2
    check(sn.load(path.with_name("earlier"), like=abstract(ROWS)), 1, ROWS)
    path.with_name("earlier").unlink()

    real = os.path.realpath

    def overtaken(name, **options):  # when the reader looks for its first shard
        if sys._getframe(1).f_code.co_name == "_shard_path":
            os.path.realpath = real
            sn.save(path, {"0.bias": put(np.ones(4, "int32"), P("x"))})
        return real(name, **options)

    os.path.realpath = overtaken
    assert sn.load(path, subtree='["0.bias"]').tolist() == [1] * 4
    sn.save(path, {"w": jnp.ones(2)})
    assert os.listdir(path.parent) == ["model"]


def two_processes(folder):
    rank = jax.process_index()
    like = abstract(ROWS)
    sn.load(folder / "fsdp2", subtree="tied", like=like["1.weight"])  # imports and compiles
    tracemalloc.start()
    with bytes_read() as counts:
        tree = sn.load(folder / "fsdp2", subtree="model", like=like)
    assert sum(counts) < 2_500_000  # of 4.8 MB
    assert tracemalloc.get_traced_memory()[1] < 4_000_000
    tracemalloc.stop()
    check(tree, 4, ROWS)
    repository = sn.Repository(folder / "jax run", keep_last=2)
    for step in (1, 2, 3):
        repository.save(step, placed(step, GRID), background=True)
    repository.wait()
    assert repository.steps() == [2, 3]
    if rank == 1:  # which alone reads this file
        flip(shard_files(repository.path(3))[1], -20_000)
    with warnings.catch_warnings(record=True, action="always") as caught:
        step, tree = repository.load_latest(like=abstract(GRID))
    assert (step, len(caught)) == (2, 1)
    check(tree, 2, GRID)


if __name__ == "__main__":
    start_jax()
    fail_on_warnings()
    alone = [other_meshes, ordinary_files, keys_ties_and_donation, replacing]
    for run in alone if jax.process_count() == 1 else [two_processes]:
        run(Path(sys.argv[1]))
