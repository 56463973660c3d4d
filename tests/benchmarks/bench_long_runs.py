"""The time to resume a stream at an early and a late step, and what logging costs a step."""

import shutil
import sys
import tempfile
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
from timing import interleaved, print_table, verdict

import agnostic as ag

sys.path.insert(0, str(Path(__file__).parents[1]))
from train import streams

QUIET = {"renderer": "silent"}
EARLY, LATE = 100, 100_000


def torchdata_stream():
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Stream(streams.Counted, torch.utils.data.IterableDataset):
        pass

    return StatefulDataLoader(Stream(), batch_size=None)


def resuming(name, make, folder):
    """From making the learner and the loader to the end of one more step and its checkpoint."""

    def fit(directory, steps):
        trainer = streams.learner(directory, rule=ag.optim.AdamW())
        trainer.fit(make(), steps=steps, valid_every=1000, resume=True, **QUIET)

    def resume(step):
        directory = folder / name / str(step)
        fit(directory, step + 1)
        ag.snapshot.Repository(directory).path(step + 1).unlink()

    for step in (EARLY, LATE):
        fit(folder / name / str(step), step)
    rounds = 3 if make is streams.endless else 41
    times = interleaved({x: lambda x=x: resume(x) for x in (EARLY, LATE)}, rounds=rounds, warmup=1)
    ratio = times[LATE] / times[EARLY]
    shown = f"{ratio:.0f}" if make is streams.endless else verdict(ratio, 1)
    return [name, *[f"{1000 * x:.1f}" for x in times.values()], shown]


def logging(backend, folder):
    """A network of 1.3M parameters at batch 64."""
    rng, widths = np.random.default_rng(0), [256, 768, 768, 512, 256]
    shapes = pairwise(widths)
    params = ag.convert([rng.normal(0, 0.03, x).astype("float32") for x in shapes], backend)
    data = ag.train.Batches(rng.normal(size=(6400, 256)).astype("float32"), 64)

    def loss_fn(params, batch, ctx):
        xp, x = ag.array_namespace(ctx.key), batch
        for w in params:
            x = xp.tanh(x @ w)
        return xp.mean((x - batch) ** 2)

    def epoch(renderer):
        trainer, epochs = ag.train.Learner(loss_fn, params, ag.optim.AdamW()), iter(range(1, 99))
        return lambda: trainer.fit(data, next(epochs), renderer=renderer)

    logger = ag.train.TensorBoardRenderer(folder / backend)
    plain, logged = interleaved({0: epoch("silent"), 1: epoch(logger)}, rounds=7).values()
    return [backend, f"{10 * plain:.2f}", f"{10 * logged:.2f}", f"{logged / plain:.2f}"]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "'set_vital'")
    folder = Path(tempfile.mkdtemp())
    try:
        loaders = {
            "torchdata": torchdata_stream,
            "Grain": streams.grain_dataset,
            "A generator, which has no state": streams.endless,
        }
        header = ["Data", f"At step {EARLY}, ms", f"At step {LATE:,}, ms", "Ratio"]
        print_table(header, [resuming(*x, folder) for x in loaders.items()])
        header = ["Backend", "A step, ms", "With TensorBoard, ms", "Ratio"]
        print_table(header, [logging(x, folder) for x in ("torch", "jax")])
    finally:
        shutil.rmtree(folder)
