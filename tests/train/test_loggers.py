"""What callbacks and loggers see of each step, against PyTorch's own loop and TensorBoard."""

import math
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import agnostic as ag
from agnostic.train import Aux, Callback, Learner, Renderer, TensorBoardRenderer
from train.streams import VALID, batch_at, endless, learner

O = ag.optim  # noqa: E741
BATCHES = [batch_at(index, 3 + index % 2) for index in range(8)]


class Seen(Callback):
    def __init__(self):
        self.steps = []

    def on_start(self, run):
        assert (run.metrics, run.lr, run.grad_norm) == ({}, None, None)

    def on_step(self, run):
        self.steps.append({**run.metrics, "lr": run.lr, "grad_norm": run.grad_norm})


class Logged(Renderer):
    def __init__(self):
        self.steps = {}

    def log_step(self, step, metrics):
        self.steps[step] = metrics


def loss_fn(params, batch, ctx):
    xp, (x, y) = ag.array_namespace(ctx.key), batch
    error = x @ params["w"] + params["b"] - y
    return xp.mean(error**2), Aux(metrics={"worst": xp.max(xp.abs(error))})


def start(backend="numpy"):
    return ag.convert({"w": np.zeros((3, 2), "f4"), "b": np.ones(2, "f4")}, backend)


def pytorch_loop(accumulate):
    w, b = (x.requires_grad_() for x in start("torch").values())
    optimizer, steps = torch.optim.SGD([w, b], 0.1), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 / (1 + t))
    for at in range(len(BATCHES)):
        group = BATCHES[at - at % accumulate : at + 1]
        errors = [torch.tensor(x) @ w + b - torch.tensor(y) for x, y in group]
        optimizer.zero_grad()
        torch.cat(errors).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_([w, b], 1.0).item()
        scores = {"loss": errors[-1].square().mean().item(), "worst": errors[-1].abs().max().item()}
        steps.append({**scores, "lr": schedule.get_last_lr()[0], "grad_norm": norm})
        if len(group) == accumulate:
            optimizer.step()
            schedule.step()
    return steps


class Falling(O.Schedule):
    def lr_at(self, xp, t):
        return 0.1 / (1 + t)


@pytest.mark.parametrize(("accumulate", "scaled"), [(1, False), (2, True)])
def test_metrics_rate_and_norm_are_those_of_pytorch(be, accumulate, scaled):
    rule = O.Clip(O.SGD(Falling()), global_norm=1.0)
    rule = O.LossScale(rule, init_scale=64.0) if scaled else rule
    seen, logged = Seen(), Logged()
    trainer = Learner(loss_fn, start(be), rule, accumulate=accumulate)
    result = trainer.fit(BATCHES, callbacks=[seen], renderer=logged)
    assert seen.steps == [pytest.approx(x, 1e-5) for x in pytorch_loop(accumulate)]
    assert logged.steps == dict(enumerate(seen.steps, 1))
    assert list(result.history[0]) == ["epoch", "step", "loss", "worst", "skipped"]


def test_watching_changes_no_bit(be):
    data, logged = ag.train.Batches(batch_at(0, 1200), 4), Logged()
    plain, watched = (learner(None, be).fit(data, 2, renderer=x) for x in ("silent", logged))
    np.testing.assert_array_equal(plain.model["w"], watched.model["w"])
    assert plain.history == watched.history
    assert list(logged.steps) == list(range(1, 601))
    losses = [x["loss"] for x in logged.steps.values()]
    assert np.mean(losses[300:]) == pytest.approx(plain.history[1]["loss"])


def test_groups_have_a_rate_each_and_skipped_steps_show():
    rule, seen, logged = O.Groups(O.SGD(0.25), {"b": O.SGD(0.5)}), Seen(), Logged()
    spoiled = (BATCHES[0][0], BATCHES[0][1] * np.float32("nan"))
    Learner(loss_fn, start(), rule).fit([spoiled, BATCHES[1]], callbacks=[seen], renderer=logged)
    assert seen.steps[1]["lr"] == {"default": 0.25, "b": 0.5}
    assert (logged.steps[2]["lr"], logged.steps[2]["lr/b"]) == (0.25, 0.5)
    assert math.isnan(seen.steps[0]["loss"]) and math.isnan(seen.steps[0]["grad_norm"])


def test_the_most_metrics_fit_beside_the_statistics():
    def many(params, batch, ctx):
        loss = loss_fn(params, batch, ctx)[0]
        return loss, Aux(metrics={f"m{at}": loss * 0 + at for at in range(126)})

    logged = Logged()
    Learner(many, start(), O.SGD(0.25)).fit(BATCHES, renderer=logged)
    assert [(x["lr"], x["m125"]) for x in logged.steps.values()] == [(0.25, 125)] * len(BATCHES)


def test_tensorboard_shows_a_resumed_run_once(tmp_path):
    options = {"valid": VALID, "valid_every": 4, "resume": True}
    logs, logged = tmp_path / "logs", Logged()
    learner(tmp_path / "run").fit(endless(), steps=4, renderer=TensorBoardRenderer(logs), **options)
    shutil.copytree(tmp_path / "run", tmp_path / "lost")
    other = (x if at < 4 else batch_at(99) for at, x in enumerate(endless()))
    learner(tmp_path / "lost").fit(other, steps=8, renderer=TensorBoardRenderer(logs), **options)
    learner(tmp_path / "run").fit(
        endless(), steps=12, renderer=TensorBoardRenderer(logs), **options
    )
    whole = learner(tmp_path / "whole").fit(islice(endless(), 12), renderer=logged, **options)

    events = EventAccumulator(str(logs)).Reload()
    found = {
        tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    for name in ("loss", "lr", "grad_norm"):
        assert found[f"train/{name}"] == [(step, x[name]) for step, x in logged.steps.items()]
    for tag, name in (("valid/loss", "valid_loss"), ("mean/loss", "loss")):
        assert found[tag] == [(x["step"], pytest.approx(x[name])) for x in whole.history]
