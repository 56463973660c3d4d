"""Every refusal is a `PortError` that lists all that is wrong, and changes nothing."""

import copy
import pickle
import warnings

import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from agnostic.optim._wrappers._quantized import Quantized
from port import kit

MLP = kit.mlp()


@pytest.fixture(scope="module")
def run():
    side = kit.make("torch", MLP, kit.adamw("torch"))
    side.train((4,), range(2))
    return side.export()


def test_all_problems_come_at_once():
    sizes = {"wide": (2, 3), "plain": (2, 2), "gone": (5, 5)}
    source = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    target = nn.ModuleDict(
        {"wide": nn.Linear(3, 2), "plain": nn.Linear(2, 2, bias=False), "new": nn.Embedding(7, 2)}
    )
    target.table = nn.Parameter(torch.ones(2, 2))
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(ag.PortError) as caught:
        agnostic_torch.import_run(
            agnostic_torch.export_run(source),
            target,
            torch.optim.LBFGS(target.parameters()),
            roles={"nwe": "dense"},
            approximate=True,
        )
    expected = [
        "'table': unknown role",
        "roles= has 'nwe', which matches nothing. Did you mean 'new'?",
        "LBFGS is not supported",
        "'gone': the target lacks",
        "'new': the run lacks",
        "'wide.kernel': the shape is [3, 2], but in the run's 'wide' it is [2, 3]",
        "'wide.bias': the shape is [2]",
        "'plain': it has no place for the run's bias",
    ]
    assert len(caught.value.problems) == len(expected)
    assert all(text in line for text, line in zip(expected, caught.value.problems, strict=True))
    assert all(map(torch.equal, before.values(), target.state_dict().values()))


@pytest.mark.parametrize("framework", kit.FRAMEWORKS)
def test_a_refused_target_is_untouched(run, framework):
    target = kit.make(framework, MLP, kit.adamw(framework), seed=1)
    before, broken = target.export(), copy.deepcopy(run)
    del broken["layers"]["3"]["tensors"]["bias"]
    with pytest.raises(ag.PortError, match="the run has no bias"):
        target.load(broken)
    other = copy.deepcopy(run)
    other["optimizer"]["groups"][0]["rule"]["eps"] = 0.5
    with pytest.raises(ag.PortError, match=r"eps is 0\.5 in the run"):
        target.load(other)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        target.load(other, approximate=True)
    assert ag.tree.to_paths(before["optimizer"]) == ag.tree.to_paths(target.export()["optimizer"])
    kit.assert_same_bits(target.export(), before)
    assert not getattr(target.optimizer, "built", False)


class Subclassed(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    ("framework", "optimizer", "problem"),
    [
        ("torch", lambda m: Subclassed(m.parameters()), "Subclassed is not supported"),
        ("torch", lambda m: torch.optim.SGD(m.parameters(), maximize=True), "Negate the loss"),
        ("torch", lambda m: torch.optim.SGD(nn.Linear(1, 1).parameters()), "not the model's"),
        ("torch", lambda m: "adam", "str is not supported"),
        ("torch", Quantized(ag.optim.Adam()), "Quantized is not supported"),
        ("jax", optax.adafactor(0.1, decay_offset=5), "only with step_offset=0"),
        ("jax", optax.contrib.muon(0.1, adaptive=True), "only with adaptive=False"),
        ("keras", lambda: keras.optimizers.Muon(rms_rate=None), "only with an rms_rate"),
        ("jax", optax.adam(0.1, eps_root=1e-8), "only with eps_root=0"),
        ("jax", optax.stateless(lambda g, p: g), "stateless has no counterpart"),
        ("jax", optax.MultiSteps(optax.sgd(0.1), 2), "MultiSteps has no counterpart"),
        ("keras", lambda: keras.optimizers.Ftrl(), "Ftrl is not supported"),
        ("keras", lambda: keras.optimizers.SGD(gradient_accumulation_steps=2), "not supported"),
    ],
)
def test_unsupported_optimizers(run, framework, optimizer, problem):
    side = kit.make(framework, MLP, optimizer)
    for call in (side.export, lambda: side.load(run, approximate=True)):
        with pytest.raises(ag.PortError, match=problem):
            call()


def test_state_is_not_forced_on_another_algorithm(run):
    with pytest.raises(ag.PortError, match="Adam, whose state means nothing to SGD"):
        kit.make("jax", MLP, optax.sgd(0.1)).load(run, approximate=True)
    with pytest.raises(ag.PortError, match="The run has no optimizer"):
        kit.make("jax", MLP, optax.sgd(0.1)).load(kit.make("torch", MLP).export())


def test_a_state_of_another_transformation(run):
    params = {f"Dense_{i}": {"kernel": jnp.ones((4, 4)), "bias": jnp.ones(4)} for i in range(3)}
    tx, smaller = kit.adamw("jax"), ag.tree.map(lambda x: x[:2], params)
    for state in (optax.sgd(0.1).init(params), tx.init(smaller), tx.init(params["Dense_0"])):
        with pytest.raises(ag.PortError, match=r"not what tx\.init gives"):
            agnostic_jax.import_run(run, params, state, tx=tx)
    with pytest.raises(ag.PortError, match="as tx="):
        agnostic_jax.import_run(run, params, tx.init(params))


def test_rounding_must_be_asked_for(run):
    target = MLP["torch"]().bfloat16()
    with pytest.raises(ag.PortError, match="float32 values would be rounded to bfloat16"):
        agnostic_torch.import_run(run, target)
    with pytest.warns(UserWarning, match="rounded"):
        agnostic_torch.import_run(run, target, approximate=True)
    wide, back = MLP["torch"]().double(), MLP["torch"]().bfloat16()
    agnostic_torch.import_run(agnostic_torch.export_run(target), wide)
    agnostic_torch.import_run(agnostic_torch.export_run(wide), back)
    assert all(map(torch.equal, back.parameters(), target.parameters()))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("save", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_a_pickle_is_never_loaded(tmp_path, save):
    save(Trap(tmp_path / "sprung"), tmp_path / "run.pt")
    with pytest.raises(ag.PortError, match="never loaded"):
        agnostic_torch.import_run(tmp_path / "run.pt", MLP["torch"]())
    assert not (tmp_path / "sprung").exists()


def test_any_damage_to_a_run_is_a_port_error_or_harmless(run):
    """Each entry of one layer and of the optimizer is removed, and replaced by the wrong things."""

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list) and key not in ("2", "3", "rule"):
                yield from places(node[key])

    damaged, refused = copy.deepcopy(run), 0
    for node, key in places(damaged):
        kept = node[key]
        for wrong in (None, "text", -1, [], {}, np.zeros((2, 5)), np.array(["a"] * 4)):
            node[key] = wrong
            target = kit.Torch(MLP["torch"](), kit.adamw("torch"))
            before = target.vector()
            try:
                target.load(damaged)
            except ag.PortError:
                refused += 1
                np.testing.assert_array_equal(target.vector(), before)
        node[key] = kept
    assert refused > 200


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda run, m: agnostic_torch.import_run(m.state_dict(), m), "Expected a run"),
        (lambda run, m: agnostic_torch.import_run({**run, "version": 3}, m), "Upgrade"),
        (lambda run, m: agnostic_torch.import_run(run, m, names=["0"]), "names must be a dict"),
        (lambda run, m: agnostic_torch.import_run(run, m, names={"*" * 9: ""}), "at most 4"),
        (lambda run, m: agnostic_torch.import_run(run, m, approximate="no"), "True or False"),
        (lambda run, m: agnostic_torch.export_run(m, roles={"0": "dence"}), "mean 'dense'"),
        (lambda run, m: agnostic_torch.export_run(m, roles={"0": "conv"}), "does not fit the role"),
        (lambda run, m: agnostic_torch.export_run(m, scheduler=1), "needs its optimizer"),
        (lambda run, m: agnostic_torch.export_run(m.state_dict()), "Expected a torch"),
        (lambda run, m: agnostic_torch.export_run(nn.LazyLinear(2)), "no values yet"),
        (lambda run, m: agnostic_torch.export_run(nn.ReLU()), "no tensors"),
        (lambda run, m: agnostic_tensorflow.export_run(m), "Expected a Keras model"),
        (lambda run, m: agnostic_tensorflow.export_run(keras.layers.Dense(2)), "not built"),
        (lambda run, m: agnostic_jax.export_run(m), "Expected an NNX module"),
        (lambda run, m: agnostic_jax.import_run(run, {"w": jnp.ones((2, 2))}), "unknown role"),
        (
            lambda run, m: agnostic_jax.import_run(
                run, nnx.Einsum("a,ab->b", (2, 2), rngs=nnx.Rngs(0))
            ),
            "unknown role",
        ),
        (lambda run, m: ag.port.import_run(run, m), "adapter's import_run"),
    ],
)
def test_wrong_arguments(run, call, problem):
    with pytest.raises(ag.PortError, match=problem):
        call(run, MLP["torch"]())


def test_names_from_a_file_stay_text(run, capsys):
    layers = {f"\x1b[2J{name}": layer for name, layer in run["layers"].items()}
    agnostic_torch.import_run({**run, "layers": layers}, MLP["torch"]())
    with pytest.raises(ag.PortError) as caught:
        agnostic_torch.import_run({**run, "layers": layers}, nn.Linear(1, 1))
    for text in (capsys.readouterr().err, str(caught.value)):
        assert "\\x1b[2J0" in text
        assert "\x1b" not in text
