"""Whole runs of the learner: rows, noise, buffers, accumulation, metrics and checkpoints."""

import tempfile
import threading
from typing import Any

import numpy as np

import agnostic as ag
from agnostic.extend import Array, Tree
from agnostic.train import Aux, Batches, Callback, Learner, LearningResult
from agnostic_conformance._case import Case, CaseContext, normal


class _Watch(Callback):
    """Counts the steps of one call of `fit`, and interrupts it after step `last` of the run."""

    def __init__(self, last: int | None) -> None:
        self.last, self.steps, self.stop = last, 0, threading.Event()

    def on_step(self, run: ag.train.Run) -> None:
        self.steps += 1
        if run.step == self.last:
            self.stop.set()


def _loss(params: Tree, batch: Tree, ctx: ag.train.Context) -> tuple[Array, Aux]:
    """A mean over the rows, or with a mask over its entries, with noise and a running mean."""
    xp, mean = ag.array_namespace(ctx.key), ctx.buffers["mean"]
    hidden = xp.tanh(batch["x"] * params["w"] + params["b"])
    buffers = {"mean": 0.75 * mean + 0.25 * xp.mean(hidden, axis=0)}
    if ctx.train:
        hidden = hidden * (0.5 + xp.astype(ag.random.uniform(ctx.key, hidden.shape), hidden.dtype))
    squares = (hidden - mean - batch["y"]) ** 2
    metrics = {"worst": xp.max(squares, axis=1)}
    if "mask" not in batch:
        return xp.mean(squares), Aux(buffers, metrics)
    count = xp.sum(batch["mask"])
    return xp.sum(squares * batch["mask"]) / count, Aux(buffers, metrics, weight=count)


def _fit(context: CaseContext, given: dict[str, Any], folder: str, watch: _Watch) -> LearningResult:
    """A new learner's run, which goes on from the checkpoint in `folder` if there is one."""
    params, buffers, data = context.place([given["params"], {"mean": np.zeros(4)}, given["data"]])
    learner = Learner(
        _loss,
        params,
        ag.optim.AdamW(lr=given["lr"], weight_decay=0.01),
        buffers,
        seed=given["seed"],
        directory=folder,
        accumulate=given["accumulate"],
        compile=context.mode == "compiled",
    )
    batches = Batches(data, given["batch_size"])
    # A learner that is watched takes one step at a time, where it might take many in one call.
    watched: dict[str, Any] = {"callbacks": [watch], "stop": watch.stop} if given["stops"] else {}
    valid = batches if given["validate"] else None
    return learner.fit(
        batches, given["epochs"], valid=valid, resume=True, renderer="silent", **watched
    )


def _run(context: CaseContext, **given: Any) -> list[Tree]:
    """One run in parts, which end at `stops`. Those numbered in `elsewhere` are on NumPy."""
    on_numpy = CaseContext(ag.get_backend("numpy"), "cpu", context.dtype, "eager")
    watches = [_Watch(last) for last in (*given["stops"], None)]
    with tempfile.TemporaryDirectory() as folder:
        results = [
            _fit(on_numpy if part in given["elsewhere"] else context, given, folder, watch)
            for part, watch in enumerate(watches)
        ]
    last = results[-1]
    outcome = {"model": last.model, "buffers": last.buffers, "history": last.history}
    parts = {"steps": [x.steps for x in watches], "status": [x.status for x in results]}
    return [outcome | parts if given["stops"] else outcome]


def _case(name: str, mode: str, *, quick: bool = False, **changes: Any) -> Case:
    given = {
        "params": {"w": normal(2, 4), "b": normal(3, 4) / 4},
        "data": _DATA,
        "lr": 0.05,
        "seed": 7,
        "epochs": 3,
        "batch_size": 3,
        "accumulate": 2,
        "validate": False,
        "stops": [],
        "elsewhere": [],
    } | changes
    return Case(f"learner/{name}", _run, given, dtypes=("float32",), modes=(mode,), quick=quick)


_DATA = {"x": normal(0, 9, 4), "y": normal(1, 9, 4) / 2}
_LENGTHS = np.array([1, 4, 2, 1, 1, 3, 4, 1, 2])
_MASKED = _DATA | {"mask": (np.arange(4) < _LENGTHS[:, None]).astype(np.float64)}

# An epoch has three batches. Steps 4 and 7 are inside a group, and step 6 ends an epoch.
CASES = [
    _case("fit", "compiled", batch_size=4, accumulate=3, validate=True),
    _case("resume", "eager", data=_MASKED, stops=[4, 6]),
    _case("carry", "compiled", data=_MASKED, stops=[4, 7], elsewhere=[0, 2], quick=True),
]
