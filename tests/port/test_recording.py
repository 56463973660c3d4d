"""The recorders: they change nothing, fit the usual loops, and refuse misuse."""

import copy
import runpy
from pathlib import Path

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.utils.checkpoint import checkpoint

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from port import kit, loops
from port.loops import SGD, Loop

ROOT = Path(__file__).parents[2]
X, Y = kit.batch((6,), 0), kit.batch((3,), 1000)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The first weights of a PyTorch run, and the recording of its first two steps."""
    side = kit.make("torch", loops.net(), SGD["torch"])
    start = agnostic_torch.export_run(side.model)
    return start, Loop(steps=2).run(side, tmp_path_factory.mktemp("original") / "a")


def assert_agree(a, b, layers=5):
    found = ag.port.diff(a, b)
    assert found.first is None, str(found)
    assert len({x.layer for x in found.measures if x.stage == "forward"}) == layers


@pytest.mark.parametrize(
    ("framework", "optimizer"),
    [("torch", loops.torch_adamw), ("torch", ag.optim.Adam(0.01)), *list(SGD.items())[1:]],
    ids=["torch", "drop-in", "jax", "keras"],
)
def test_a_recorded_run_has_the_same_bits(framework, optimizer, tmp_path):
    ends = []
    for path in (None, tmp_path / "a"):
        side = kit.make(framework, loops.net(dropout=0.5), optimizer)
        Loop(steps=2).run(side, path)
        Loop(steps=1).run(side)  # which shows that the random state is the same too
        ends.append(side.export())
    kit.assert_same_bits(*ends)
    assert len(ag.snapshot.load(path)["steps"]) == 2
    assert "watch" not in repr(nnx.Linear.__call__)
    if framework == "keras":
        assert not any("call" in vars(x) for x in side.model.layers)
        assert side.model.layers[3].activation is keras.activations.gelu
    if framework == "torch":
        assert not any(x._forward_hooks for x in side.model.modules())


def test_what_is_recorded_is_what_the_step_computed(original):
    start, path = original
    model = loops.started("torch", loops.net(), None, start).model
    normed = model.bn(model.up(torch.from_numpy(X))).detach().numpy()
    loss = ((model(torch.from_numpy(X)) - torch.from_numpy(Y)) ** 2).mean()
    loss.backward()
    step = ag.snapshot.load(path)["steps"][0]
    assert list(step["layers"]) == ["up", "bn", "mid", "ln", "head"]
    np.testing.assert_array_equal(step["batch"][1], Y)
    np.testing.assert_array_equal(step["layers"]["bn"]["output"], normed)  # before relu_ ran
    np.testing.assert_array_equal(step["gradients"]["mid"]["kernel"], model.mid.weight.grad.T)
    assert step["loss"] == loss.item()


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, *, train):
        x = linen.BatchNorm(not train, momentum=0.9, name="bn")(linen.Dense(6, name="up")(x))
        x = linen.gelu(linen.Dense(5, name="mid")(linen.relu(x)), approximate=False)
        return linen.Dense(3, name="head")(linen.LayerNorm(1e-5, name="ln")(x))


def test_linen_with_statistics_keys_and_a_step_that_donates(original, tmp_path):
    module, tx = LinenNet(), SGD["jax"]

    def loss_fn(params, stats, key, batch):
        variables = {"params": params, **stats}
        y, stats = module.apply(variables, batch["x"], train=True, mutable="batch_stats")
        return ((y - batch["a_target"]) ** 2).mean(), stats

    def train_step(params, stats, state, batch):
        grads, stats = jax.grad(loss_fn, has_aux=True)(params, stats, None, batch)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), stats, state

    train_step, key = jax.jit(train_step, donate_argnums=(0, 1, 2)), jax.random.key(0)
    with kit.reported():
        shapes = jax.eval_shape(lambda: module.init(key, X, train=True))
        stats, _ = agnostic_jax.import_run(original[0], shapes)
    params = stats.pop("params")
    state = tx.init(params)
    variables = {"params": params, **stats}
    recorder = agnostic_jax.Recorder(tmp_path / "b", variables, state, tx=tx, steps=2)
    for i in range(3):
        batch = {"x": kit.batch((6,), i), "a_target": kit.batch((3,), 1000 + i)}
        recorder.begin(loss_fn, params, stats, key, batch)
        params, stats, state = train_step(params, stats, state, batch)
        recorder.end({"params": params, **stats}, state)
        assert recorder.done == (i > 0)
    assert_agree(original[1], tmp_path / "b")
    assert ag.snapshot.load(tmp_path / "b")["start"]["layers"]["ln"]["settings"] == {"eps": 1e-5}


def test_a_compiled_keras_model(original, tmp_path):
    model = loops.started("keras", loops.net(), None, original[0]).model
    model.compile(SGD["keras"](), "mse", jit_compile=False)

    def loss_fn(x, y):
        return model.compute_loss(x, y, model(x, training=True))

    recorder = agnostic_tensorflow.Recorder(tmp_path / "b", model, model.optimizer)
    for i in range(2):
        x, y = kit.batch((6,), i), kit.batch((3,), 1000 + i)
        recorder.begin(loss_fn, x, y)
        model.train_on_batch(x, y)
        recorder.end()
    assert_agree(original[1], tmp_path / "b")


def test_a_scaled_loss_and_checkpointing(original, tmp_path):
    side = loops.started("torch", loops.net(), SGD["torch"], original[0])
    side.model.head.forward = lambda x, f=side.model.head.forward: checkpoint(
        f, x, use_reentrant=False
    )
    scaler = torch.amp.GradScaler("cpu")
    recorder = agnostic_torch.Recorder(tmp_path / "b", side.model, side.optimizer)
    x, y = torch.from_numpy(X), torch.from_numpy(Y)
    recorder.begin({"x": x, "y": y, "name": "first"})
    loss = ((side.model(x) - y) ** 2).mean()
    scaler.scale(loss).backward()
    scaler.step(side.optimizer)
    recorder.end(loss.item())
    assert_agree(original[1], tmp_path / "b")
    assert_agree(tmp_path / "b", original[1])


def test_a_bare_tree_whose_loss_branches_on_values(tmp_path):
    def loss_fn(params, x):
        return jnp.sum(params["w"] * x) if x[0] > 0 else jnp.zeros(())

    params = {"w": jnp.ones(2)}
    recorder = agnostic_jax.Recorder(tmp_path / "a", params)
    with pytest.raises(ag.PortError, match="other params than the recorder has"):
        recorder.begin(loss_fn, {"w": jnp.zeros(2)}, np.ones(2))
    with pytest.raises(ag.PortError, match="loss function and then its arguments"):
        recorder.begin(params, np.ones(2))
    with pytest.raises(ag.PortError, match="loss must be one number"):
        recorder.begin(lambda params: params["w"], params)
    recorder.begin(loss_fn, params, np.float32([2, 3]))
    with pytest.raises(ag.PortError, match=r"end\(params, opt_state\)"):
        recorder.end()
    recorder.end(params)
    step = ag.snapshot.load(tmp_path / "a")["steps"][0]
    assert step["gradients"]["w"]["value"].tolist() == [2, 3]
    notes = ag.port.diff(tmp_path / "a", tmp_path / "a").notes
    assert "A was recorded without its layer outputs and optimizer." in notes


def test_misuse_is_refused(tmp_path):
    model, path = torch.nn.Linear(2, 2), tmp_path / "a"
    for steps in (0, 1.5, True, 10**6):
        with pytest.raises(ag.PortError, match="steps must be an integer from 1"):
            agnostic_torch.Recorder(path, model, steps=steps)
    with pytest.raises(ag.PortError, match="must be a path"):
        agnostic_torch.Recorder(model, path)
    with pytest.raises(ag.PortError, match=r"(?s)cannot be recorded.*LBFGS is not supported"):
        agnostic_torch.Recorder(path, model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ag.PortError, match=r"(?s)cannot be recorded.*Leave the optimizer out"):
        agnostic_torch.Recorder(path, model, torch.optim.Adafactor(model.parameters()))
    recorder = agnostic_torch.Recorder(path, model)
    with pytest.raises(ag.PortError, match="without begin"):
        recorder.end(0.0)
    recorder.begin()
    with pytest.raises(ag.PortError, match="twice"):
        recorder.begin()
    with pytest.raises(ag.PortError, match="loss must be one number"):
        recorder.end(torch.ones(3))
    assert not path.exists()


def test_the_first_format_still_reads(original):
    old = ROOT / "tests" / "fixtures" / "recording-v1.safetensors"
    assert_agree(old, original[1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.update(version=2), "format version 2"),
        (lambda x: x.update(format="agnostic.run"), "holds a run, as export_run"),
        (lambda x: x.update(steps=[]), "it has no steps"),
        (lambda x: x["steps"][1].pop("loss"), "it lacks 'loss'"),
        (lambda x: x["steps"][0]["gradients"]["up"].update(bias=np.ones(2)), "another shape"),
        (lambda x: x["steps"][0]["run"]["layers"].pop("ln"), "its tensors change"),
        (lambda x: x["steps"][0].update(batch=[np.array(["a"])]), "in place of real numbers"),
    ],
)
def test_a_damaged_recording_is_refused(original, spoil, message):
    tree = copy.deepcopy(ag.snapshot.load(original[1]))
    spoil(tree)
    with pytest.raises(ag.PortError, match=message):
        ag.port.diff(original[1], tree)


def test_the_example_of_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "docs" / "examples" / "divergence.py"))
    printed = capsys.readouterr().out
    told = [x for x in printed.splitlines() if x.startswith(("The recordings", "Likely cause"))]
    assert len(told) == 3
    assert "the GELU form" in told[1]
    assert told[2] == "The recordings agree up to rounding over 3 steps."
    manual = (ROOT / "docs" / "divergence.md").read_text(encoding="utf-8")
    assert told[0] in manual
    assert told[1] in manual
