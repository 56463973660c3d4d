"""Whole training runs on each rank of a job. Rank 0 saves what they gave.

python rank_runs.py FOLDER BACKEND RUN...
"""

import io
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
import learner_run
from distributed.jobs import start_jax
from distributed.problem import assert_equal


def learn(be, folder=None, *callbacks, resume=False, **options):
    """Dropout, buffers, accumulation, a schedule and early stopping. The last batch has 3 rows."""
    learner = learner_run.make_learner(be, folder, **options)
    return _summary(learner_run.fit(learner, *callbacks, resume=resume))


def _summary(result):
    # A count of rows follows rank 0's share, so of the buffers only the mean is compared.
    history = [{name: np.float32(x) for name, x in record.items()} for record in result.history]
    return [result.model, result.buffers["mean"], history, result.status]


def unbroken(be, folder, world):
    return learn(be)


def killed(be, folder, world):
    def die(run):
        repository.wait()
        world.barrier()
        if world.rank == world.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    repository = ag.snapshot.Repository(folder / "run", keep_last=2)
    learn(be, repository, learner_run.At(11, die), save_every_steps=5)


def resumed(be, folder, world):
    """Only rank 0's folder holds anything."""
    steps = []
    note = [learner_run.At(step, lambda run: steps.append(run.step)) for step in (10, 11)]
    own = folder / ("run" if world.rank == 0 else "unused")
    result = learn(be, own, *note, resume=True, save_every_steps=5)
    assert steps == [11]
    assert not (folder / "unused").exists()
    return result


def stopped_by_one_rank(be, folder, world):
    def interrupt(run):
        if world.rank == world.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    assert learn(be, folder / "stopped", learner_run.At(8, interrupt))[-1] == "interrupted"
    world.barrier()
    assert ag.snapshot.Repository(folder / "stopped").steps()[-1] == 8
    return learn(be, folder / "stopped", resume=True)


def with_phases(be, folder, world):
    learner = learner_run.phased_learner(be)
    return [_summary(learner_run.fit(learner)), learner.phase_stats.predict_steps]


def from_a_list(be, folder, world):
    """The last batch has one row, which leaves ranks without any."""
    x, y = learner_run.data(9)
    batches = [(x[at : at + 4], y[at : at + 4]) for at in range(0, 9, 4)]
    learner = learner_run.make_learner(be, accumulate=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", shown := io.StringIO())
        patch.setattr(sys, "stdout", shown)
        result = learner.fit(batches, 2, renderer="plain")
    assert bool(shown.getvalue()) == (world.rank == 0)
    return _summary(result)


def topics(be, folder, world):
    """Two levels, and a last batch of one row."""
    counts = np.random.default_rng(0).poisson(0.7, (33, 30))
    options = {"minibatch_size": 16, "levels": (5,), "backend": be.name, "renderer": "silent"}
    model = ag.vae.TopicModel(3, epochs=3, **options).fit(counts)
    return [model.components_, np.float32(model.trace_.llik), np.float32(model.trace_.kl)]


def mistakes(be, folder, world):
    odd, batches = world.rank == world.world_size - 1, ag.train.Batches(learner_run.data(), 4)
    with pytest.raises(ag.OptimError, match="every is 2 on rank"):
        learner_run.make_learner(be, accumulate=2 if odd else 4)
    learner = learner_run.make_learner(be)
    with pytest.raises(ag.OptimError, match="epochs is 3 on rank"):
        learner.fit(batches, 3 if odd else 2)
    with pytest.raises(ag.OptimError, match=r"batch_size.. is 5 on rank"):
        learner.fit(ag.train.Batches(learner_run.data(), 5) if odd else batches)
    with pytest.raises(ag.SnapshotError, match="holds a run already"):
        learn(be, folder / "stopped")
    x, y = learner_run.data(8)
    x[-1] = np.nan
    with pytest.raises(ag.OptimError, match="not finite in 3 steps"):
        learner_run.make_learner(be, max_skipped=3).fit([(x, y)] * 9, renderer="silent")
    alone = learner_run.make_learner(be, communicator=ag.distributed.connect("single"))
    alone.fit(batches, 1 + world.rank, renderer="silent")


def silent(be, folder, world):
    """The last rank neither answers nor dies."""
    world = ag.distributed.connect(timeout=3)
    world.barrier()
    if world.rank == world.world_size - 1:
        time.sleep(600 if world.engine != "jax" else 6)
        os._exit(1)
    world.barrier()


def gone(be, folder, world):
    """The last rank ends as if all were well."""
    if world.rank == world.world_size - 1:
        sys.exit(0)
    world.barrier()


def main(folder, backend, *runs):
    start_jax()
    be, world, results = ag.get_backend(backend), ag.distributed.connect(), {}
    for name in runs:
        results[name] = globals()[name](be, Path(folder), world)
        for other in world.all_gather(results[name]):
            assert_equal(other, results[name])
        if world.rank == 0:
            ag.snapshot.save(Path(folder, f"{name}-{world.world_size}"), results[name])


if __name__ == "__main__":
    main(*sys.argv[1:])
