"""A run goes on in a `Learner`, and the files of each format still load."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from port import kit, models
from snapshot.kit import run_python

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1.safetensors"
MLP = kit.mlp()


def batches(steps):
    inputs = [kit.batch((4,), step) for step in steps]
    return [(x, kit.targets(x, step)) for x, step in zip(inputs, steps, strict=True)]


@pytest.fixture(scope="module")
def unbroken():
    """The run after 10 steps, and the weights then and after 20."""
    side = kit.make("torch", MLP, kit.adamw("torch"))
    side.train((4,), range(10))
    run = side.export()
    side.train((4,), range(10, 20))
    return run, ag.port.unpack(run)[0], ag.port.unpack(side.export())[0]


def vector(params):
    found = ag.tree.to_paths(ag.convert(params, "numpy"))
    return np.concatenate([found[path].ravel() for path in sorted(found)])


def loss_fn(params, batch, ctx):
    xp, (x, y) = ag.array_namespace(batch[0]), batch
    x = xp.tanh(x @ params["0"]["kernel"] + params["0"]["bias"])
    for name in "23":
        x = x @ params[name]["kernel"] + params[name]["bias"]
    return xp.mean((x - y) ** 2)


def test_on_every_backend(be, unbroken):
    run, start, end = unbroken
    params, buffers, rule = ag.port.unpack(run, be)
    learner = ag.train.Learner(loss_fn, ag.tree.map(lambda x: x * 0, params), rule, buffers)
    ag.port.import_run(run, learner)
    result = learner.fit(batches(range(10, 20)), renderer="silent")
    assert kit.gap(*map(vector, (result.model, end, start))) <= 1e-4
    assert result.history[-1]["step"] == 20


@pytest.mark.parametrize(
    ("framework", "adapter"),
    [("torch", agnostic_torch), ("jax", agnostic_jax), ("keras", agnostic_tensorflow)],
)
def test_with_a_frameworks_own_model(framework, adapter, unbroken):
    run, start, end = unbroken
    side = kit.make(framework, MLP, seed=1)

    def loss(model, batch, ctx):
        error = model(batch[0]) - batch[1]
        return ag.array_namespace(error).mean(error**2)

    model = adapter.trainable(side.model, loss)
    learner = ag.train.Learner(
        model.loss_fn, model.params, ag.port.unpack(run)[2], model.buffers, compile=False
    )
    adapter.import_run(run, side.model, learner)
    result = learner.fit(batches(range(10, 20)), renderer="silent")
    model.assign(result.model, result.buffers)
    back = kit.make("torch", MLP)
    back.load(side.export())
    assert kit.gap(*map(vector, (ag.port.unpack(back.export())[0], end, start))) <= 1e-4


def test_another_rule_is_refused(unbroken):
    run, start, _ = unbroken
    learner = ag.train.Learner(loss_fn, start, ag.optim.AdamW(), compile=False)
    with pytest.raises(ag.PortError, match="learning rate of the next step"):
        ag.port.import_run(run, learner)


def test_buffers_and_every_kind_of_layer_reach_a_learner():
    parts = [models.TorchConvNet(), nn.GRU(2, 2), nn.ConvTranspose1d(2, 2, 2), nn.Embedding(2, 2)]
    model = nn.ModuleList(parts)
    model[0](torch.randn(2, 4, 5, 3))
    model[3].requires_grad_(False)
    run = agnostic_torch.export_run(model, torch.optim.Adam(model.parameters()))
    params, buffers, rule = ag.port.unpack(run)
    blank = ag.tree.map(np.zeros_like, (params, buffers))
    learner = ag.train.Learner(loss_fn, blank[0], rule, blank[1], compile=False)
    ag.port.import_run(run, learner)
    result = learner.fit(batches([0]), epochs=0, renderer="silent")
    np.testing.assert_array_equal(vector(result.model), vector(params))
    np.testing.assert_array_equal(result.buffers["0.norm"]["mean"], model[0].norm.running_mean)


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_loads(version):
    """The fixtures are `unbroken`'s run, as each release saved it. Never regenerate them."""
    side = kit.make("jax", MLP, kit.adamw("jax"))
    side.load(FIXTURE.with_name(f"run-v{version}.safetensors"))
    losses = side.train((4,), range(10, 12))
    np.testing.assert_allclose(losses, [1.3103312, 1.579264], rtol=1e-5)


def test_the_layout_of_a_run_is_that_of_the_latest_fixture(unbroken):
    saved = ag.snapshot.load(FIXTURE.with_name("run-v2.safetensors"))
    assert ag.tree.to_paths(saved).keys() == ag.tree.to_paths(unbroken[0]).keys()


def test_a_run_needs_no_framework_and_loads_onto_any(be):
    a, b = (ag.port.unpack(ag.snapshot.load(FIXTURE, x)) for x in ("numpy", be))
    np.testing.assert_array_equal(vector(a[0]), vector(b[0]))
    assert a[2] == b[2]


def test_reading_a_run_imports_no_framework():
    run_python(
        f"import sys, agnostic as ag; ag.port.unpack({str(FIXTURE)!r}); "
        "assert not {'torch', 'jax', 'tensorflow', 'flax', 'optax'} & set(sys.modules)"
    )
