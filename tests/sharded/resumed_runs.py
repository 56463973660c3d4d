"""One run, as a torch module and as a portable loss, and the jobs that stop and resume it.

python resumed_runs.py JOB FOLDER
"""

import errno
import os
import shutil
import sys
import tempfile
import threading
import warnings
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import agnostic as ag
from agnostic.backend._internal import backend_of, is_sharded
from agnostic.train import _history
from distributed.jobs import start_jax
from learner_run import At, assert_same_bits

EPOCHS, STOP = 4, 8
"""An epoch has three steps, and the run stops within the third, with two batches accumulated."""
PARAMS = {"up.weight": (25, 136), "up.bias": (25,), "head.weight": (1, 25)}
FROZEN = {"base.weight": (136, 128)}


def draw(name, shape):
    return (ag.random.uniform(ag.random.fold(ag.random.key(0), name), shape) - 0.5) / 2


def first(shapes):
    return {name: draw(name, shape) for name, shape in shapes.items()}


def portable_loss(params, batch, ctx):
    xp = ag.array_namespace(ctx.key)
    hidden = xp.tanh(batch[0] @ ctx.buffers["base.weight"].T)
    hidden = xp.tanh(hidden @ params["up.weight"].T + params["up.bias"])
    return xp.mean((hidden @ params["head.weight"].T - batch[1]) ** 2)


def learner_of(loss_fn, params, buffers, folder, **options):
    rule = ag.optim.AdamW(ag.optim.schedules.Cosine(0.01, steps=12), eps=1e-4)
    return ag.train.Learner(loss_fn, params, rule, buffers, 0, folder, accumulate=3, **options)


def on_numpy(folder=None, **options):
    return learner_of(portable_loss, first(PARAMS), first(FROZEN), folder, **options)


def under_fsdp(folder=None, **options):
    import torch
    from torch.distributed.fsdp import fully_shard

    import agnostic_torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base = torch.nn.Linear(128, 136, bias=False).requires_grad_(False)
            self.up, self.head = torch.nn.Linear(136, 25), torch.nn.Linear(25, 1, bias=False)

        def forward(self, x, y):
            return (self.head(self.up(self.base(x).tanh()).tanh()) - y).square().mean()

    module = Model()
    module.load_state_dict(ag.convert(first(PARAMS | FROZEN), "torch"))
    for part in (module.base, module.up, module):
        fully_shard(part)
    model = agnostic_torch.trainable(module, lambda module, batch, ctx: module(*batch))
    return learner_of(model.loss_fn, model.params, model.buffers, folder, **options)


def on_a_mesh(folder=None, **options):
    """The matrices are cut along other axes than FSDP2's."""
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))

    def placed(name, x):
        spec = jax.P(None, "model") if name in ("up.weight", "base.weight") else jax.P()
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    params, buffers = ({k: placed(k, x) for k, x in first(s).items()} for s in (PARAMS, FROZEN))
    return learner_of(portable_loss, params, buffers, folder, **options)


class Outcome(NamedTuple):
    model: dict
    """The result, the best model and the last state, each whole and in NumPy."""
    buffers: None
    history: list
    status: str
    sharded: list
    """The paths in `model` of the arrays that were sharded."""


def fit(learner, *callbacks, stop_at=None, **options):
    """The first epoch stays the best, so the result is the model that early stopping saved."""
    stop, data = threading.Event(), (draw("x", (36, 128)), draw("y", (36, 1)))
    best = ag.train.EarlyStopping(patience=9, min_delta=100)
    result = learner.fit(
        ag.train.Batches(data, 12),
        EPOCHS,
        valid=ag.train.Batches(data, 18),
        callbacks=[best, At(stop_at, lambda _: stop.set()), *callbacks],
        **{"stop": stop, "renderer": "silent", **options},
    )
    held = {"result": result.model, "best": best.state_dict()["model"]}
    held["last"] = learner._model.state()._asdict()
    sharded = [path for path, x in ag.tree.to_paths(held).items() if is_sharded(x)]
    whole = ag.tree.map(lambda x: backend_of(x)._gathered(x) if is_sharded(x) else x, held)
    return Outcome(ag.convert(whole, "numpy"), None, result.history, result.status, sharded)


@cache
def unbroken():
    """On NumPy, in one process."""
    return fit(on_numpy(communicator=ag.distributed.Communicator()))


def resumed(make, folder, after=STOP):
    """It must go on, and not start again."""
    steps = []
    watch = [At(step, lambda run: steps.append(run.step)) for step in (after, after + 1)]
    result = fit(make(folder), *watch, resume=True)
    assert steps == [after + 1]
    return result


def assert_close(result, expected):
    assert result.history == [pytest.approx(x, rel=1e-4) for x in expected.history]
    got, wanted = (ag.tree.to_paths(x.model) for x in (result, expected))
    assert got.keys() == wanted.keys()
    for path, x in wanted.items():
        np.testing.assert_allclose(got[path], x, rtol=1e-4, atol=2e-6, err_msg=path)


class OwnLoader:
    """A rank's endless data, with each kind of leaf in its state."""

    def __init__(self, rank):
        self.state = {"at": np.array([0, rank]), "name": bytes([rank, 255]), "rest": None}

    def __iter__(self):
        while True:
            self.state["at"] += 1
            name = repr(self.state)
            yield draw(name, (4, 128)), draw(name, (4, 1))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Job:
    """What every rank of a job does, in `root`, for models that `make` shards."""

    def __init__(self, root, make):
        self.root, self.make, self.world = root, make, ag.distributed.connect()

    def once(self, action):
        self.world.barrier()
        if self.world.rank == 0:
            action()
        self.world.barrier()

    def copy(self, name):
        folder = Path(self.world.broadcast(tempfile.mkdtemp(dir=self.root))) / name
        self.once(lambda: shutil.copytree(self.root / name, folder))
        return folder

    def takes_over(self, name):
        result = resumed(self.make, self.copy(name))
        assert_close(result, unbroken())
        matrices = [path for path, x in ag.tree.to_paths(result.model).items() if x.ndim == 2]
        assert not (whole := set(matrices) - set(result.sharded)), whole

    def stops_and_resumes(self, name):
        """The history goes in blocks, which rank 0 alone reads."""
        self.unbroken = fit(self.make())
        with mock.patch.multiple(_history, _LEAST_WHOLE=0, _MOST_WHOLE=0, _BLOCK=0):
            fit(self.make(self.root / name), stop_at=STOP)
        assert (self.root / name / "history.blocks").exists()
        folder = self.copy(name)
        before = {path: path.stat().st_mtime_ns for path in folder.glob("frozen.shards/*")}
        assert_same_bits(resumed(self.make, folder), self.unbroken)
        assert before
        assert {path: path.stat().st_mtime_ns for path in folder.glob("frozen.shards/*")} == before
        assert len((folder / "history.jsonl").read_text().splitlines()) == EPOCHS

    def reads_only_its_own_part(self, name):
        """Of the parameters, both moments, the best model, and the base once for each model."""
        whole = 4 * sum(x.nbytes for x in first(PARAMS).values()) + 2 * 4 * 136 * 128
        learner, preadv, counts = self.make(self.root / name), os.preadv, []
        with mock.patch("os.preadv", lambda *x: counts.append(preadv(*x)) or counts[-1]):
            learner._loop.checkpoints.latest()
        assert 0.2 < sum(counts) / whole < 0.55

    def meets_faults(self, name):
        folder = self.copy(name)
        full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "The disk is full"))
        with (
            full if self.world.rank == 1 else nullcontext(),
            pytest.raises(ag.SnapshotError, match="disk is full"),
        ):
            fit(self.make(folder), resume=True)
        with pytest.raises(ag.SnapshotError, match="holds a run already"):
            fit(self.make(folder))
        shard = max(folder.glob(f"step-{STOP:08}*.shards/*"))
        self.once(shard.unlink)
        with pytest.warns(RuntimeWarning, match="step 6") as caught:
            assert_same_bits(resumed(self.make, folder, after=6), self.unbroken)
        assert shard.name in str(caught[0].message)

        shared = max(folder.glob("frozen.shards/*"))
        self.once(shared.unlink)
        with pytest.raises(ag.SnapshotError, match=shared.name):
            fit(self.make(folder), resume=True)

        folder = self.copy(name)
        other = learner_of(portable_loss, first(PARAMS), first(FROZEN), folder)

        def intrude(_):
            with pytest.raises(ag.SnapshotError, match="Another run is training"):
                fit(other, resume=True)

        fit(self.make(folder), At(STOP + 1, intrude), resume=True, stop_at=STOP + 1)
        with pytest.raises(ag.OptimError, match="save_every_steps"):
            fit(self.make(folder, save_every_steps=1 + self.world.rank), resume=True)

    def passes_over_a_step_that_diverged_on_one_rank(self):
        def spoil(run):
            x = run._loop.model.state().params["up.bias"]
            if self.world.rank == 1:
                backend_of(x)._shards(x)[0].data[0] = np.nan

        fit(self.make(folder := self.root / "diverged"), At(STOP, spoil), stop_at=STOP)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Resuming from step 6")
            assert_same_bits(resumed(self.make, folder, after=6), self.unbroken)

    def resumes_its_own_loader(self, make):
        def train(folder, steps):
            data, options = OwnLoader(self.world.rank), {"resume": bool(folder), "valid_every": 2}
            history = make(folder).fit(data, steps=steps, renderer="silent", **options).history
            return history, repr(data.state)

        train(folder := self.root / f"loaders-{make.__name__}", 2)
        self.world.barrier()
        saved = ag.snapshot.Repository(folder).load(2, subtree="loaders")
        assert [x["state"][0]["name"][0] for x in saved] == [0, 1]
        assert train(folder, 4) == train(None, 4)

    def resumes_without_shards(self, name):
        """Only rank 0 has the folder, and all keep the base that they have."""
        folder = self.copy(name)
        learner = on_numpy(self.root / "absent" if self.world.rank else folder)
        base = learner._model.state().buffers["base.weight"]
        result = fit(learner, resume=True)
        assert_close(result, unbroken())
        assert np.shares_memory(learner._model.state().buffers["base.weight"], base)
        assert not (self.root / "absent").exists()


def two_ranks(root):
    job = Job(root, under_fsdp)
    job.stops_and_resumes("fsdp")
    job.takes_over("numpy")
    job.reads_only_its_own_part("fsdp")
    job.meets_faults("fsdp")
    job.passes_over_a_step_that_diverged_on_one_rank()
    job.resumes_without_shards("fsdp")
    for make in (under_fsdp, on_numpy):
        job.resumes_its_own_loader(make)


def three_ranks(root):
    job = Job(root, under_fsdp)
    job.takes_over("fsdp")
    job.takes_over("mesh-1")


def mesh(root):
    job = Job(root, on_a_mesh)
    job.takes_over("fsdp")
    job.stops_and_resumes(name := f"mesh-{job.world.world_size}")
    if job.world.world_size > 1:
        job.reads_only_its_own_part(name)
        job.meets_faults(name)


if __name__ == "__main__":
    start_jax()
    warnings.simplefilter("error", RuntimeWarning)
    globals()[sys.argv[1]](Path(sys.argv[2]))
