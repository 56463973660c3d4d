"""Muon and Adafactor go on as the unbroken run does, though kernels are transposed on the way."""

import copy

import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from transformers import optimization

import agnostic as ag
import agnostic_torch
from port import kit, models
from port.optimizers import ks, moved, ox, pt

OBLONG = {
    "torch": lambda: torch.nn.Linear(3, 5),
    "jax": lambda rngs: nnx.Linear(3, 5, rngs=rngs),
    "keras": lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(5)]),
}
NO_EPS = (1e-30, 1e-3)
FALLING = optax.linear_schedule(0.05, 0.0, 20)


def hf(**settings):
    return "torch", lambda model: optimization.Adafactor(model.parameters(), **settings)


def as_in_a_trainer(model):
    settings = {"scale_parameter": False, "relative_step": False, "weight_decay": 0.5}
    optimizer = optimization.Adafactor(model.parameters(), 0.05, **settings)
    return optimizer, optimization.get_linear_schedule_with_warmup(optimizer, 2, 20)


class Several(list):
    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self:
            optimizer.step()


def muon_and_adamw(**settings):
    def made(model):
        muon = torch.optim.Muon([model.weight], 0.05, **settings)
        optimizers = Several([muon, torch.optim.AdamW([model.bias], 0.05, weight_decay=0.0)])
        schedulers = [torch.optim.lr_scheduler.LinearLR(x, 1.0, 0.0, 20) for x in optimizers]
        return optimizers, Several(schedulers)

    return "torch", made


def factored(lr, **settings):
    return ox(optax.adafactor(lr, min_dim_size_to_factor=2, **settings))


EXACT = {
    "torch to keras": (pt("Adafactor", eps=NO_EPS), ks("Adafactor")),
    "keras to optax": (
        ks("Adafactor", keras.optimizers.schedules.PolynomialDecay(0.05, 20, 0.0)),
        factored(FALLING),
    ),
    "optax to transformers": (
        factored(0.05, momentum=0.9),
        hf(lr=0.05, beta1=0.9, relative_step=False),
    ),
    "transformers to torch": (hf(), pt("Adafactor", lr=0.01, eps=NO_EPS)),
    "a warm-up of its own": (hf(warmup_init=True, scale_parameter=False),) * 2,
    "muon from keras": (
        ks("Muon", adam_lr_ratio=0.5, weight_decay=0.5, adam_weight_decay=0.5),
        ("torch", ag.optim.Muon(0.05, 0.5, adam_lr_ratio=0.5, adam_weight_decay=0.5, like="keras")),
    ),
    "muon into optax": (
        ("keras", ag.optim.Muon(0.05, 0.5, adam_lr_ratio=0.5, adam_weight_decay=0.5, like="optax")),
        ox(
            optax.contrib.muon(
                0.05, weight_decay=0.5, adam_weight_decay=0.5, adam_learning_rate=0.025
            )
        ),
    ),
}
REFUSED = {
    "eps is (None, 0.001) in the run": (pt("Adafactor", weight_decay=0.5), ks("Adafactor")),
    "would take other rows and columns": (ox(optax.adafactor(0.05)), ks("Adafactor")),
    "weight decay is not times the rate": (
        factored(0.05, weight_decay_rate=0.02),
        pt("Adafactor", eps=NO_EPS, weight_decay=0.02),
    ),
    "the learning rate of the next step is 0.447214 in the run and 0.5": (
        ks("Adafactor", 0.5),
        factored(0.5),
    ),
    "scale_parameter is False": (("torch", as_in_a_trainer), ks("Adafactor")),
    "Muon's factors for this shape differ": (
        ox(optax.contrib.muon(FALLING, weight_decay=0.5)),
        ("torch", ag.optim.Muon(ag.optim.schedules.Linear(0.05, 20), 0.5, like="optax")),
    ),
    "Nesterov's step is without bias correction": (
        ks("Muon", rms_rate=0.4),
        ("keras", ag.optim.Muon(0.05, like="optax", adjust_lr_fn="match_rms_adamw")),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_optimizer_that_can_go_on_does(name):
    gap, refusal = moved(*EXACT[name], OBLONG)
    assert not refusal
    assert gap <= 1e-4


@pytest.mark.parametrize("reason", REFUSED)
def test_one_that_cannot_says_why_and_gives_a_rule_that_can(reason):
    gap, refusal = moved(*REFUSED[reason], OBLONG)
    assert reason in refusal
    assert gap <= 1e-4


@pytest.mark.parametrize("back", [False, True])
def test_pytorchs_muon_differs_only_by_its_bfloat16(back):
    sides = (
        muon_and_adamw(nesterov=False),
        ox(optax.contrib.muon(FALLING, weight_decay=0.1, nesterov=False)),
    )
    with pytest.warns(UserWarning, match="orthogonalizes in bfloat16"):
        gap, refusal = moved(*(sides[::-1] if back else sides), OBLONG)
    assert not refusal
    assert gap <= 2e-2


def test_keras_holds_muons_momentum_in_another_unit():
    target = ag.optim.Groups(
        ag.optim.Muon(0.05, 4e-3, adjust_lr_fn="match_rms_adamw"),
        {"bias": ag.optim.AdamW(0.05, like="keras")},
    )
    with pytest.warns(UserWarning, match="Muon's eps"):
        gap, refusal = moved(ks("Muon"), ("torch", target), OBLONG)
    assert not refusal
    assert gap <= 1e-4


def test_the_longest_axes_of_a_convolution_are_found_in_any_layout():
    builders = {
        "torch": lambda: models.Wrapped(torch.nn.Conv1d(4, 5, 2)),
        "jax": lambda rngs: nnx.Conv(4, 5, (2,), padding="VALID", rngs=rngs),
    }
    rule = ag.optim.Adafactor(0.05, min_dim_size_to_factor=2, like="optax")
    assert moved(factored(0.05), ("torch", rule), builders, (3, 4)) == (
        pytest.approx(0, abs=1e-4),
        "",
    )
    source = kit.make("torch", builders, pt("Adafactor")[1])
    with pytest.raises(ag.PortError, match="other rows and columns") as caught:
        kit.make("jax", builders, ag.optim.Adafactor(0.05)).load(source.export())
    assert caught.value.rule is None


def test_a_matrix_that_is_cut_up_has_no_exact_continuation():
    rule = ag.optim.Muon(0.05)
    source = kit.make("keras", models.LSTM, rule)
    with pytest.raises(ag.PortError, match="Muon would take other rows and columns"):
        kit.make("jax", models.LSTM, rule).load(source.export())


def test_what_no_rule_has_of_transformers_adafactor_is_refused():
    for settings, reason in [
        ({"weight_decay": 0.1}, "by a relative step size"),
        (
            {"lr": 0.1, "weight_decay": 0.1, "relative_step": False, "scale_parameter": False},
            "1 / √",
        ),
    ]:
        run = kit.make("torch", OBLONG, hf(**settings)[1]).export()
        params, _, rule = ag.port.unpack(run)
        with pytest.raises(ag.PortError, match=reason):
            ag.port.import_run(run, rule.bind(params, compile=False))


def test_damaged_factors_and_layouts():
    source = kit.make("torch", OBLONG, pt("Adafactor")[1])
    source.train((3,), range(1))
    run = source.export()
    for part, name, value, problem in [
        ("state", "v_row", np.ones((1, 3), "float32"), r"its 'v_row' \[1, 3\]"),
        ("layout", "shape", [10**12, 3], "layout of 'kernel' does not fit"),
        ("layout", "order", [0, 0], "layout of 'kernel' does not fit"),
    ]:
        damaged = copy.deepcopy(run)
        damaged["layers"][""]["tensors"]["kernel"][part][name] = value
        with pytest.raises(ag.PortError, match=problem):
            source.load(damaged)


def test_two_optimizers_must_not_share_a_tensor():
    model = OBLONG["torch"]()
    with pytest.raises(ag.PortError, match="two optimizers step it"):
        agnostic_torch.export_run(model, [torch.optim.SGD(model.parameters()) for _ in "12"])


@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize(
    "name", ["constant", "constant_with_warmup", "linear", "cosine", "polynomial", "inverse_sqrt"]
)
def test_the_schedules_of_transformers(name, warmup):
    model = OBLONG["torch"]()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = optimization.get_scheduler(name, optimizer, warmup, 50)
    run, real = agnostic_torch.export_run(model, optimizer, scheduler), []
    for _ in range(60):
        real += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    rates, lr = run["optimizer"]["groups"][0]["rates"], ag.port.unpack(run)[2].lr
    assert (rates is None) == (name != "inverse_sqrt")
    np.testing.assert_allclose(
        [*map(lr, range(60))] if rates is None else rates[:60], real, atol=1e-12
    )
