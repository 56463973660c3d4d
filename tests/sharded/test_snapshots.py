"""Sharded snapshots: real jobs on PyTorch and JAX, and then their files with NumPy alone."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import agnostic as ag
from agnostic import snapshot as sn
from agnostic.cli import main
from agnostic.snapshot._internal import Restorer
from agnostic.snapshot._io import loads
from distributed.jobs import succeed
from sharded.snapshot_kit import bytes_read, flip, shard_files, version_2_tree, weights
from snapshot.kit import assert_same, edited, split
from support import BACKENDS, only_if_long

HERE = Path(__file__).parent
FIXTURE = HERE.parent / "fixtures" / "snapshot-v2"
STEP = "step-00000007.safetensors"


def on_jax(processes, folder):
    flags = f"--xla_force_host_platform_device_count={4 // processes}"
    launcher = "jax" if processes > 1 else "torch by hand"
    succeed(launcher, processes, HERE / "snapshot_jax.py", folder, XLA_FLAGS=flags)


def read_by_the_specification(path):
    """The tensors that lie in shard files, with safetensors and docs/snapshot-format.md alone."""
    metadata = json.loads(split(path.read_bytes())[0])["__metadata__"]
    assert metadata["agnostic.version"] == "2"
    manifest, files = json.loads(metadata["agnostic.shards"]), []
    for folder, name, checksum in manifest["files"]:
        files.append(safetensors.numpy.load_file(path.parent / folder / name))
        own = json.loads(split((path.parent / folder / name).read_bytes())[0])["__metadata__"]
        data = [files[-1][key].tobytes() for key in sorted(files[-1])]
        spans = [x[at : at + 2**20] for x in data for at in range(0, len(x), 2**20)]
        assert own["agnostic.digests"] == "".join(map(xxhash.xxh3_64_hexdigest, spans))
        assert own["agnostic.checksum"] == checksum
    tensors = safetensors.numpy.load_file(path)
    for name, (_, shape, layout) in manifest["tensors"].items():
        for file, alias, *bounds in manifest["layouts"][layout]:
            block = list(map(slice, bounds[::2], bounds[1::2]))
            part = files[file][alias or f"{name}[{','.join(f'{x.start}:{x.stop}' for x in block)}]"]
            tensors.setdefault(name, np.zeros(shape, part.dtype))[tuple(block)] = part
    return tensors


if {"torch", "jax"} <= set(BACKENDS):

    def test_snapshots_cross_meshes_and_frameworks_and_survive_faults(tmp_path):
        on_jax(1, tmp_path)
        assert "10 kills" in succeed("torch by hand", 1, HERE / "snapshot_torch.py", tmp_path, 10)
        on_jax(2, tmp_path)
        assert_same(dict(sn.load(tmp_path / "fsdp3")), weights(4))
        assert_same(read_by_the_specification(tmp_path / "fsdp3"), ag.tree.to_paths(weights(4)))
        run = sn.Repository(tmp_path / "jax run")
        assert_same(run.load(2), weights(2))
        sizes = [x.stat().st_size for x in shard_files(run.path(2))]
        assert [round(size / 4_830_000, 1) for size in sizes] == [0.5, 0.5]

    @only_if_long
    def test_200_kills_lose_no_finished_step(tmp_path):
        print(succeed("torch by hand", 1, HERE / "snapshot_torch.py", tmp_path, 200, timeout=900))


@pytest.fixture
def step(tmp_path):
    """The fixture's step, in a copy of its folder."""
    return shutil.copytree(FIXTURE, tmp_path / "moved") / STEP


def test_the_version_2_fixture_opens(be):
    step, tree = sn.Repository(FIXTURE).load_latest()
    assert step == 7
    assert_same(tree, version_2_tree())
    assert tree["rows"] is tree["tied"]
    assert not np.shares_memory(tree["frozen"], tree["copy"])
    assert_same(be.to_numpy(sn.load(FIXTURE / STEP, be, subtree="columns")), tree["columns"])


def test_the_specification_reads_the_fixture():
    tensors, expected = read_by_the_specification(FIXTURE / STEP), version_2_tree()
    tensors["complex"] = tensors["complex"].view("complex128")[:, 0]
    assert tensors.keys() == expected.keys() - {"tied", "step"}
    for name, x in tensors.items():
        assert_same(x, expected[name])


def test_a_snapshot_can_be_renamed_with_its_folder(step):
    os.rename(f"{step}.shards", step.with_name("best.shards"))
    assert_same(sn.load(step.rename(step.with_name("best"))), version_2_tree())


def test_no_damaged_byte_of_a_shard_goes_unnoticed(step):
    path = shard_files(step)[1]
    for position in range(-path.stat().st_size, 0, 3):
        flip(path, position)
        with pytest.raises(ag.SnapshotError, match=path.name):
            sn.load(step)
        flip(path, position)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"[0,null,0,3,0,3]", b"[0,null,0,2,0,3]", "along axis 0"),
        (b"[0,null,0,3,0,3]", b"[9,null,0,3,0,3]", "malformed"),
        (b"[0,null,0,3,0,3]", b"[0,null,0,3,0]", "malformed"),
        (b"[0,null,0,3,0,3]", b"[1,null,0,3,0,3]", "a block of it is not there"),
        (b'[\\"frozen.shards', b'[\\"../frozen.shards', "malformed"),
    ],
)
def test_a_wrong_list_of_shards_is_refused(step, old, new, message):
    step.write_bytes(edited(step.read_bytes(), old, new))
    with pytest.raises(ag.SnapshotError, match=message):
        sn.load(step)


def test_bytes_alone_cannot_give_shards(step):
    with pytest.raises(ag.SnapshotError, match="found by its path"):
        loads(step.read_bytes())


def test_the_command_reads_shards(step, capsys):
    def command(*arguments):
        return main(["snapshot", *map(str, arguments)]), " ".join(
            "".join(capsys.readouterr()).split()
        )

    sn.save(whole := step.with_name("whole"), version_2_tree())
    assert command("diff", step, whole) == (0, "No differences.")
    assert "in 4 shard files" in command("show", step.parent)[1]
    assert "rows float32[5, 3], in 2 blocks" in command("show", step)[1]
    assert command("verify", step.parent)[0] == 0
    missing, damaged = shard_files(step)
    missing.unlink()
    flip(damaged)
    status, text = command("verify", step.parent)
    assert (status, text.count(missing.name), text.count(damaged.name)) == (1, 1, 1)


def test_retention_takes_the_shards_but_not_those_of_an_unreadable_step(step):
    other = shutil.copytree(step.parent, step.parent.with_name("other"))
    flip(other / STEP, -100)
    before = sorted(other.rglob("*"))
    for folder in (step.parent, other):
        sn.Repository(folder, keep_last=1).save(8, {})
    assert os.listdir(step.parent) == ["step-00000008.safetensors"]
    assert set(before) < set(other.rglob("*"))


def stored_frozen(folder):
    files = (folder / "frozen.shards").iterdir()
    return sorted(len(safetensors.numpy.load_file(x)) for x in files)


def save_frozen(repository, step, base):
    tree = {"base": base, "best": base.copy(), "mean": np.full(3, step), "head": np.full(2, step)}
    repository._save(step, tree, frozen=["base", "best", "mean"], background=True).wait()
    assert_same(repository.load(step), tree)


def test_frozen_tensors_are_stored_once_and_go_with_their_last_step(tmp_path):
    base, repository = np.arange(1000.0), sn.Repository(tmp_path, keep_last=2)
    for step in (1, 2, 3):
        save_frozen(repository, step, base)
    save_frozen(sn.Repository(tmp_path, keep_last=2), 4, base)
    assert stored_frozen(tmp_path) == [1, 1, 2]
    base[0] = np.nan
    for step in (5, 6):
        save_frozen(repository, step, base)
    assert repository.load_latest(finite=True)[0] == 4
    for step in (7, 8):
        repository.save(step, {})
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_frozen_tensors_are_stored_again_after_damage(tmp_path, harm):
    save_frozen(sn.Repository(tmp_path), 1, np.arange(1000.0))
    (path,) = (tmp_path / "frozen.shards").iterdir()
    flip(path, -100) if harm is flip else harm(path)
    save_frozen(sn.Repository(tmp_path), 2, np.arange(1000.0))
    with pytest.raises(ag.SnapshotError, match=path.name):
        sn.Repository(tmp_path).load(1)


def test_tensors_can_be_placed_and_replaced_by_path(be):
    like = be.asarray(np.zeros(1, "float32"))
    restorer = Restorer(
        place=lambda path, stored: like if stored.shape == (2, 4) else None,
        keep=lambda path, x: path if path == "tied" else x,
    )
    _, tree = sn.Repository(FIXTURE)._load_latest(restorer, set())
    assert be.owns(tree["columns"])
    assert (type(tree["rows"]), tree["tied"]) == (np.ndarray, "tied")


def test_a_subtree_needs_no_other_shard(step):
    shutil.rmtree(f"{step}.shards")
    with bytes_read() as counts:
        assert sn.load(step, subtree="frozen").tolist() == [0, 1, 2, 3]
    assert sum(counts) == 16
