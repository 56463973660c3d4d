"""What the loop offers other trainers: levels, totals and idle parameters."""

import threading

import numpy as np

import agnostic as ag
from agnostic.train._checkpoints import Checkpoints
from agnostic.train._job import Job, Task
from agnostic.train._loop import TrainLoop
from agnostic.train._model import ModelState
from agnostic.train._source import Source
from agnostic.train._steps import LossStep


class Draws(Source):
    """Three batches of random rows, made on the host."""

    length = 3

    def settings(self):
        return {}

    def batches(self, visit):
        rows = ag.random.uniform(visit.key, (3, 2))
        for index in range(visit.start, 3):
            yield visit.place.batch(rows[index], 2, index == 2)


def level(name):
    def loss(params, batch, ctx):
        noise = ag.random.uniform(ctx.key, batch.shape)
        return ag.array_namespace(batch).mean(
            (params[name] + params["shared"] - batch * noise) ** 2
        )

    return Task(LossStep(loss, lambda path: path in (name, "shared")), Draws())


def new_loop(be, folder=None, rule=None, **options):
    params = {name: be.asarray([1.0]) for name in ("shared", "a", "b")}
    model = ModelState(params, rule or ag.optim.AdamW(0.1), **options)
    return TrainLoop(model, 0, folder and Checkpoints(folder), max_skipped=50)


def test_levels_take_turns_and_resume_between_any_two_batches(be, tmp_path):
    def summarize(totals):
        return {f"level {number}": part.sums["loss"] for number, part in enumerate(totals)}

    def plan(**options):
        return Job(levels, 2, summarize=summarize, metadata={"topics": 3}, **options)

    levels, loop, stop = [level("a"), level("b")], new_loop(be), threading.Event()
    assert loop.run(plan()) == "finished"
    expected = ag.convert(loop.model.state(), "numpy")
    steps = {path: slots["step"] for path, slots in expected.opt_state["leaves"].items()}
    assert steps == {"shared": 12, "a": 6, "b": 6}

    broken = new_loop(be, tmp_path)
    for step in range(1, 13) if be.name == "numpy" else (4, 12):
        stop.clear()
        halt = lambda step=step: broken.position.step == step and stop.set()  # noqa: E731
        assert broken.run(plan(stop=stop, on_step=halt, resume=True)) == "interrupted"
        assert broken.checkpoints.latest().position.step == step
    assert broken.run(plan(resume=True)) == "finished"
    assert broken.position.history == loop.position.history
    assert broken.checkpoints.latest().metadata == {"topics": 3}
    ag.tree.map(np.testing.assert_array_equal, ag.convert(broken.model.state(), "numpy"), expected)
