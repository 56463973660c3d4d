"""Correct ports, on which the diff must find nothing."""

import contextlib
import itertools

import jax
import keras
import optax
import pytest
import torch

import agnostic as ag
from port import kit, loops, models
from port.loops import JAX_ADAMW, SGD, Loop
from port.test_settings import GEMMA

ADAMW = ag.optim.AdamW(ag.optim.schedules.Cosine(0.01, 8), weight_decay=0.1)
# Keras's own AdamW has its epsilon elsewhere, so that a correct port needs the drop-in.
ADAMS = {"torch": loops.torch_adamw, "jax": JAX_ADAMW, "keras": ADAMW}


def one_bias(model):
    model.rnn.bias_hh_l0.requires_grad_(False)
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, 0.9)


PORTS = {
    "idle bias": (loops.net(), ADAMS, Loop()),
    "convolution": (models.CONV_NET, SGD, Loop((4, 5, 3), (5,), 2, "float64")),
    "transformer": (models.BLOCK, ADAMS, Loop((3, 8), (3, 8), 2, "float64")),
    "lstm": (models.LSTM, {**SGD, "torch": one_bias}, Loop((3, 4), (3, 4), 2)),
}


def record(folder, builders, optimizers, loop):
    run = kit.make("torch", builders).export()
    with jax.enable_x64() if loop.dtype == "float64" else contextlib.nullcontext():
        return {
            name: loop.run(loops.started(name, builders, optimizer, run), folder / name)
            for name, optimizer in optimizers.items()
        }


@pytest.mark.parametrize("name", PORTS)
def test_a_correct_port_passes_in_all_six_directions(name, tmp_path):
    for a, b in itertools.permutations(record(tmp_path, *PORTS[name]).values(), 2):
        found = ag.port.diff(a, b)
        assert found.first is None, str(found)
        assert found.cause is None
        stages = {x.stage for x in found.measures}
        assert stages >= {"start", "batch", "loss", "gradient", "rate", "state", "update"}
        # A silence is worth something only if the layers were seen, and the limits stay tight.
        assert "forward" in stages or (name == "lstm" and "jax" in a.name + b.name)
        assert not [x for x in found.notes if "what is computed from it" in x], str(found)
        assert max(x.limit for x in found.measures) < 5e-3


def test_the_bias_before_a_batch_norm_really_drifts_apart(tmp_path):
    optimizers = {"torch": loops.torch_adamw, "keras": ADAMW}
    paths = record(tmp_path, loops.net(), optimizers, Loop(steps=8)).values()
    first = [next(iter(ag.snapshot.load(x)["steps"][-1]["run"]["layers"].values())) for x in paths]
    a, b = (x["tensors"]["bias"]["value"] for x in first)
    assert abs(a - b).max() > 1e-3
    assert ag.port.diff(*paths).first is None


def test_it_also_passes_when_the_optimizers_are_not_recorded(tmp_path):
    optimizers = {"torch": loops.torch_adamw, "keras": ADAMW}
    paths = record(tmp_path, loops.net(), optimizers, Loop(with_optimizer=False))
    found = ag.port.diff(*paths.values())
    assert found.first is None, str(found)
    assert "A was recorded without its optimizer." in found.notes
    faster = {"torch": ADAMW.replace(lr=0.011)}
    other = record(tmp_path, loops.net(), faster, Loop(with_optimizer=False))
    found = ag.port.diff(other["torch"], paths["keras"])
    assert (found.first.step, found.first.stage, found.first.tensor) == (1, "update", "up.kernel")
    assert "0.9091 times" in found.cause


def test_clipping_in_the_loop_equals_clipping_in_the_optimizer(tmp_path):
    def clip(side):
        torch.nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)

    optimizers = {
        "torch": SGD["torch"],
        "jax": optax.chain(optax.clip_by_global_norm(0.5), SGD["jax"]),
        "keras": lambda: keras.optimizers.SGD(0.05, 0.9, global_clipnorm=0.5),
    }
    paths = record(tmp_path, loops.net(), optimizers, Loop(steps=2, before_update=clip))
    for a, b in itertools.permutations(paths.values(), 2):
        found = ag.port.diff(a, b)
        assert found.first is None, str(found)
        assert "clipping" in {x.stage for x in found.measures}


def test_two_trained_recurrent_biases_are_a_real_difference(tmp_path):
    optimizers = {name: SGD[name] for name in ("torch", "keras")}
    a, b = record(tmp_path, models.LSTM, optimizers, Loop((3, 4), (3, 4), 1)).values()
    for found, who in ((ag.port.diff(a, b), "A"), (ag.port.diff(b, a), "B")):
        assert (found.first.step, found.first.stage) == (1, "update")
        assert found.first.tensor.endswith(".bias_f")
        assert f"{who} trains two recurrent biases" in found.cause


def two_layers(between):
    return {
        "torch": lambda: torch.nn.Sequential(torch.nn.Linear(6, 6), between, torch.nn.Linear(6, 3))
    }


def test_an_entry_that_rounding_puts_on_either_side_of_a_relu(tmp_path):
    paths = []
    for sign in (1, -1):
        side = kit.make("torch", two_layers(torch.nn.ReLU()), SGD["torch"])
        tipped = torch.zeros(6, 6)
        tipped[0, 0] = sign * 1e-8
        first = side.model[0]
        first.forward = lambda x, f=first.forward, t=tipped: f(x) + (t - f(x).detach()) * (t != 0)
        first.register_forward_hook(lambda m, x, y, t=tipped: y + t)
        paths.append(Loop(steps=1).run(side, tmp_path / str(sign)))
    found = ag.port.diff(*paths)
    assert max(x.error for x in found.measures if x.stage == "gradient") > 1e-3
    assert found.first is None, str(found)


def test_half_precision_has_its_own_tolerance(tmp_path):
    paths = []
    for half in (False, True):
        side = kit.make("torch", two_layers(torch.nn.Tanh()), loops.torch_adamw)
        side.model.forward = torch.autocast("cpu", torch.bfloat16, half)(side.model.forward)
        paths.append(Loop().run(side, tmp_path / str(half)))
    assert ag.port.diff(*paths).first is None, str(ag.port.diff(*paths))
    assert ag.port.diff(*paths, tolerance=1e-5).first.tensor == "0.output"


@pytest.mark.parametrize("back", [False, True])
def test_a_norm_that_adds_one_to_its_scale_is_compared_by_its_gain(back, tmp_path):
    paths = list(record(tmp_path, GEMMA, {x: SGD[x] for x in GEMMA}, Loop((4,), (4,))).values())
    found = ag.port.diff(*(paths[::-1] if back else paths))
    assert found.first is None, str(found)
    assert {x.stage for x in found.measures} >= {"start", "gradient", "update"}
