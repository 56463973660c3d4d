"""`TrainStep`, its `optimize`, `InferenceStep`, and several devices."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, Batches, InferenceStep, Learner, TrainOutput, TrainStep

NUMPY = ag.get_backend("numpy")


@dataclass
class Linear(TrainStep):
    """Every gradient is the mean of the batch."""

    def step(self, params, batch, ctx):
        xp = ag.array_namespace(batch)
        grads = {path: xp.mean(batch) + 0 * p for path, p in ag.tree.to_paths(params).items()}
        return TrainOutput(grads, {"loss": xp.mean(batch), "rows": batch})


def train(step, be, rule, rows=(1, 1), size=1, **options):
    params = ag.convert({"a": {"w": np.zeros(1, np.float32)}, "b": np.zeros(1, np.float32)}, be)
    batches = Batches(np.float32(rows), size, shuffle=False)
    result = Learner(step, params, rule, **options).fit(batches, valid=batches, renderer="silent")
    return [be.to_numpy(x).item() for x in ag.tree.leaves(result.model)], result.history[0]


def test_gradients_by_path_and_metrics_from_the_item(be):
    metrics = {"square": lambda item: item["rows"] ** 2}
    model, record = train(Linear(), be, ag.optim.SGD(1.0), [1, 3], metrics=metrics)
    assert model == [-4, -4]
    metrics = {"loss": 2, "square": 5, "valid_loss": 2, "valid_square": 5}
    assert record == {"epoch": 1, "step": 2, **metrics, "skipped": 0}


def test_none_leaves_a_parameter_alone(be):
    class Idle(Linear):
        def step(self, params, batch, ctx):
            return TrainOutput({"a": {"w": params["b"] + 1}, "b": None}, 0.0)

    assert train(Idle(), be, ag.optim.SGD(1.0))[0] == [-2, 0]


def test_an_inference_step_validates():
    class Doubled(InferenceStep):
        def step(self, params, batch, ctx):
            assert not ctx.train
            return {"score": 2 * params["b"][0]}

    record = train(Linear(), NUMPY, ag.optim.SGD(1.0), inference=Doubled())[1]
    assert record == {"epoch": 1, "step": 2, "loss": 1, "valid_score": -4, "skipped": 0}


def test_weights_are_changed_after_the_update_unless_it_is_skipped(be):
    class Halving(Linear):
        def optimize(self, optimizer, lr, grads):
            super().optimize(optimizer, lr, grads)
            optimizer.params = ag.tree.map(lambda p: p / 2, optimizer.params)

    assert train(Halving(), be, ag.optim.SGD(1.0), [1, np.nan, 1])[0] == [-0.75, -0.75]


def test_the_step_of_the_manual(be):
    def forward(params, batch):
        scores = batch[0] @ params
        return -ag.array_namespace(params).mean(scores[:, 1]), scores

    manual = (Path(__file__).parents[2] / "docs" / "learner.md").read_text(encoding="utf-8")
    scope = {
        "ag": ag,
        "forward": forward,
        "rule": ag.optim.SGD(5.0),
        "params": be.asarray([[0.5, 0]]),
    }
    exec(re.search(r"class Clipped.*?(?=```)", manual, re.DOTALL)[0], scope)
    result = scope["learner"].fit([(np.float32([[1]]), np.int32([1]))], 2, renderer="silent")
    assert be.to_numpy(result.model).tolist() == [[0.5, 1]]
    assert [record["accuracy"] for record in result.history] == [0, 1]


def test_the_rate_differs_by_group_and_follows_its_schedule(be):
    class Faster(Linear):
        def optimize(self, optimizer, lr, grads):
            super().optimize(optimizer, {**lr, "b": 10 * lr["b"]}, grads)

    halving = ag.optim.schedules.Exponential(1.0, gamma=0.5)
    rule = ag.optim.Groups(ag.optim.SGD(0.25), {"b": {"lr": halving}})
    assert train(Faster(), be, rule)[0] == pytest.approx([-0.5, -15])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, g: setattr(o, "lr", {"b": 1.0}) or o.step(g), "missing 'default'"),
        (lambda o, g: setattr(o, "lr", -1.0) or o.step(g), "not negative"),
        (lambda o, g: setattr(o, "params", {"b": g["b"]}), "missing 'a.w'"),
        (lambda o, g: o.params.update(b=g["b"][0]), r"leave 'b' as float32\[1\]"),
    ],
)
def test_a_faulty_optimize(change, message):
    class Faulty(Linear):
        def optimize(self, optimizer, lr, grads):
            change(optimizer, grads)

    with pytest.raises(ag.AgnosticError, match=message):
        train(Faulty(), NUMPY, ag.optim.SGD(1.0))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda p: (p, 0.0), "must return ag.train.TrainOutput"),
        (lambda p: TrainOutput({"b": p["b"], "c": p["b"]}, 0.0), "missing 'a.w'; unexpected 'c'"),
        (lambda p: TrainOutput({**p, "b": p["b"][0]}, 0.0), r"'b' must be float32\[1\]"),
        (lambda p: TrainOutput(p, p["b"]), "must be a scalar"),
        (lambda p: TrainOutput(p, dict.fromkeys(map(str, range(128)), 0)), "at most 127"),
    ],
)
def test_a_faulty_step(be, output, message):
    class Faulty(TrainStep):
        def step(self, params, batch, ctx):
            return output(params)

    with pytest.raises(ag.AgnosticError, match=message):
        train(Faulty(), be, ag.optim.SGD(1.0))


class TestDevices:
    def test_uneven_shares_add_up_to_the_batch(self, be):
        def loss(w, batch, ctx):
            mean = ag.array_namespace(w).mean(batch)
            return mean * w[0], Aux(buffers=mean)

        arguments = be.asarray([1.0]), ag.optim.SGD(1.0), be.asarray(0.0)
        learner = Learner(loss, *arguments, devices=["cpu", "cpu"])
        result = learner.fit([np.float32([1, 2, 6])], renderer="silent")
        found = be.to_numpy(result.model)[0], be.to_numpy(result.buffers), result.history[0]["loss"]
        assert found == pytest.approx((-2, 3, 3))

    def test_optimize_multi_gets_a_set_from_each(self):
        class Last(Linear):
            def optimize_multi(self, optimizer, lr, grads):
                self.optimize(optimizer, lr, grads[2])

        rows = [1, 2, 4, 8]  # the last batch has one row, and so one set
        model, _ = train(Last(), NUMPY, ag.optim.SGD(1.0), rows, 3, devices=["cpu"] * 3)
        assert model == [-12, -12]

    def test_two_devices_of_jax(self):
        program = """
import numpy as np, agnostic as ag
be = ag.get_backend("jax")
loss = lambda w, batch, ctx: be.xp.mean(batch) * w[0]
learner = ag.train.Learner(loss, be.asarray([1.0]), ag.optim.SGD(1.0), devices=["cpu:1", "cpu"])
model = learner.fit(ag.train.Batches(np.float32([1, 2, 6]), 3), 2, renderer="silent").model
print(be.device_of(model), round(float(model[0]), 5))
"""
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
        printed = subprocess.check_output(
            [sys.executable, "-c", program], env=environment, text=True
        )
        assert printed.split() == ["cpu:1", "-5.0"]


def test_accuracy(be):
    scores, labels = be.asarray([[[2.0, 1.0], [0.0, 3.0]]]), be.asarray([[0, 0]])
    assert be.to_numpy(ag.train.accuracy(scores, labels)) == 0.5
    with pytest.raises(ag.DataError, match="one-hot"):
        ag.train.accuracy(scores, scores)


def test_the_count_of_steps_never_wraps(be):
    def loss(w, batch, ctx):
        return w * w, ag.train.Aux(metrics={"left": 2**31 - 1 - ctx.step})

    learner = ag.train.Learner(loss, be.asarray(1.0), ag.optim.SGD(0.1))
    learner._loop.position.step = 2**31 - 3
    history = learner.fit([np.ones(1, "float32")] * 4, 2, renderer="silent").history
    assert [(x["left"], x["step"]) for x in history] == [(0.75, 2**31 + 1), (0, 2**31 + 5)]
