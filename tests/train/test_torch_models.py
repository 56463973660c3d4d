"""A PyTorch module in the learner, where no native loop is there to compare with."""

import collections
import gc
import threading
import types
import weakref

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, Callback, Learner, TrainOutput, TrainStep
from support import BACKENDS

if "torch" in BACKENDS:
    import torch
    from torch import nn
    from torch.testing import assert_close
    from torch.utils.checkpoint import checkpoint

    import torch_styles as styles
    from agnostic_torch import _recording, trainable

    be = ag.get_backend("torch")
    X = torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(0))
else:
    __test__ = False


def loss(model, x, ctx):
    return ((model(x) - x) ** 2).mean()


def learner_of(model, loss=loss, **options):
    wrapped = trainable(model, loss)
    return Learner(wrapped.loss_fn, wrapped.params, ag.optim.SGD(0.1), wrapped.buffers, **options)


def fit(learner, epochs=2, data=None, **options):
    return learner.fit(list(X) if data is None else data, epochs, renderer="silent", **options)


def built(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_dropout_draws_the_same_again(reentrant, compile):
    class Net(styles.Two):
        def forward(self, x):
            def block(h):
                return nn.functional.dropout(self.b(h), 0.3) + torch.randn_like(h) * h

            h = nn.functional.dropout(self.a(x), 0.2)
            for _ in range(2):
                h = checkpoint(block, h, use_reentrant=reentrant) if self.saves else block(h)
            return nn.functional.dropout(h, 0.1)

    results = []
    for Net.saves in (True, False):
        learner = learner_of(built(Net), compile=compile)
        state = torch.get_rng_state()
        results.append(fit(learner).model)
        assert torch.equal(torch.get_rng_state(), state)
        assert learner.execution == ("fused" if compile else "plain")
    assert_close(*results)


def test_what_a_callback_sets_takes_effect():
    def run(compile):
        model, scale = built(styles.mlp, nn.BatchNorm1d(8), nn.LeakyReLU()), 1.0

        class Anneal(Callback):
            def on_epoch(self, run):
                nonlocal scale
                if run.epoch == 1:
                    model[2].negative_slope = 0.5
                elif run.epoch == 2:
                    scale = 0.3
                elif run.epoch == 3:
                    model[1].eval()
                elif run.epoch == 4:
                    model[0].requires_grad_(False)
                else:
                    model[4].bias.register_hook(torch.neg)

        learner = learner_of(model, lambda *args: scale * loss(*args), compile=compile)
        result = fit(learner, 6, callbacks=[Anneal()])
        return result.model, result.buffers

    assert_close(run(True), run(False))


class Slotted:
    __slots__ = ("scale",)


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("kind", [Slotted, collections.UserDict, lambda: types.ModuleType("own")])
def test_a_setting_is_followed_wherever_it_is_kept(kind, hidden):
    """One that cannot be watched is found by its result, after the epoch's callbacks."""

    def run(compile):
        config = threading.local() if hidden else kind()
        config.scale = 1.0

        class Anneal(Callback):
            def on_epoch(self, run):
                config.scale /= 2

            def on_step(self, run):
                config.scale *= 1 if hidden or run.step != 3 else 3

        def scaled(*args):
            return config.scale * loss(*args)

        learner = learner_of(built(styles.mlp), scaled, compile=compile)
        return fit(learner, 3, callbacks=[Anneal()]).model

    assert_close(run(True), run(False))


def test_a_callbacks_write_to_the_module_is_warned_of():
    model = styles.mlp()
    wrapped = trainable(model, loss)

    class Clamp(Callback):
        def on_epoch(self, run):
            wrapped.assign(run.params, run.buffers)
            if run.epoch == 3:
                model[0].weight.data.clamp_(-0.1, 0.1)

    learner = Learner(wrapped.loss_fn, wrapped.params, ag.optim.SGD(0.1))
    fit(learner, 2, callbacks=[Clamp()])
    with pytest.warns(UserWarning, match=r"own '0\.weight' changed"):
        fit(learner, 3, callbacks=[Clamp()])
    donating = Learner(wrapped.loss_fn, wrapped.params, ag.optim.SGD(0.1), donate=True)
    fit(donating, 2, callbacks=[Callback()])


def test_a_pretrained_block_that_stays_in_evaluation_mode_is_warned_of():
    model = nn.Sequential(styles.mlp(nn.Dropout()).eval(), nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="^'0' will be trained in evaluation mode"):
        trainable(model, loss)
    model[0].requires_grad_(False)
    trainable(model, loss)


def test_channels_last_resumes_to_the_bit(tmp_path):
    def run(epochs, folder):
        layers = nn.Unflatten(1, (2, 2, 2)), built(nn.Conv2d, 2, 2, 3, 1, 1), nn.Flatten()
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        return fit(learner_of(model, directory=tmp_path / folder), epochs, resume=True).model

    run(1, "broken")
    assert_close(run(3, "broken"), run(3, "whole"), rtol=0, atol=0)


def test_a_read_that_nothing_can_see_is_found_by_its_result():
    class Hidden(styles.Two):
        def forward(self, x):
            with torch._C.DisableTorchFunction():
                return self.b(self.a(x)) * x.tolist()[0][0]

    learner = learner_of(built(Hidden))
    assert_close(fit(learner).model, fit(learner_of(built(Hidden), compile=False)).model)
    assert "differs" in learner.execution.reason


def test_many_shapes_and_large_steps_run_eagerly(monkeypatch):
    learner = learner_of(nn.Linear(8, 8))
    fit(learner, 1, [X.flatten(0, 1).repeat(2, 1)[:rows] for rows in range(1, 67)])
    assert learner.execution == "eager" and "more than 64 shapes" in learner.execution.reason
    monkeypatch.setattr(_recording, "MAX_MODEL_BYTES", 1000)
    learner = learner_of(nn.Linear(8, 8))
    fit(learner)
    assert learner.execution == "eager" and "MiB" in learner.execution.reason


def test_a_portable_loss_with_many_shapes_is_warned_of():
    learner = Learner(lambda w, x, ctx: (w * x).mean(), torch.ones(()), ag.optim.SGD(0.1))
    with pytest.warns(UserWarning, match="more than 64 shapes"):
        fit(learner, 1, [torch.ones(rows) for rows in range(1, 67)])


def test_a_skipped_step_leaves_what_the_model_writes_to():
    learner = learner_of(built(styles.Clamped))
    before = fit(learner, 1).model
    after = fit(learner, 2, [X[0] * np.nan])
    assert after.history[-1]["skipped"] == 1
    assert_close(after.model, before, rtol=0, atol=0)


def test_a_wrapped_loss_keeps_the_models_effects():
    native, model = built(styles.Clamped), built(styles.Clamped)
    for module in (native, model):
        module.idle, module.penalized = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    wrapped, scale = trainable(model, loss), nn.Parameter(torch.ones(()))

    def outer(params, x, ctx):
        value, aux = wrapped.loss_fn(params["net"], x * params["scale"], ctx)
        return 3 * value + params["net"]["penalized"].sum(), aux

    params = {"net": wrapped.params, "scale": torch.ones(())}
    result = fit(Learner(outer, params, ag.optim.SGD(0.1, weight_decay=0.1), wrapped.buffers))
    optimizer = torch.optim.SGD([*native.parameters(), scale], 0.1, weight_decay=0.1)
    for x in [*X, *X]:
        optimizer.zero_grad()
        (3 * loss(native, x * scale, None) + native.penalized.sum()).backward()
        optimizer.step()
    assert_close(result.model, {"net": dict(native.named_parameters()), "scale": scale})


def test_the_loss_function_is_an_ordinary_differentiable_function():
    def with_metric(model, x, ctx):
        y = checkpoint(model, x, use_reentrant=False) if ctx.step else model(x)
        return ((y - x) ** 2).mean(), Aux(metrics={"size": y.abs().mean()})

    model = built(styles.mlp)
    wrapped, ctx = trainable(model, with_metric), ag.train.Context(ag.random.key(0, be), 1, 0, {})

    def ours(params, x, step=1):
        value, aux = wrapped.loss_fn(params, x, ctx._replace(train=True, step=step))
        return value**2 + aux.metrics["size"]

    def theirs(params, x, step=None):
        y = torch.func.functional_call(model, params, x)
        return ((y - x) ** 2).mean() ** 2 + y.abs().mean()

    params = {name: x + 0.1 for name, x in wrapped.params.items()}
    for transform in (
        lambda fn: be.value_and_grad(fn)(params, X[0]),
        lambda fn: be.hvp(fn, params, params, X[0]),
        lambda fn: torch.vmap(torch.func.grad(fn), (None, 0, None))(params, X, 0),
    ):
        assert_close(transform(ours), transform(theirs))


@pytest.mark.parametrize(("name", "cause"), [("gradient_hooks", "hook"), ("Aliases", "list")])
def test_second_derivatives_that_would_be_wrong_are_refused(name, cause):
    wrapped = trainable(styles.STYLES[name][0](), loss)
    ctx = ag.train.Context(ag.random.key(0, be), True, 0, wrapped.buffers)
    with pytest.raises(ag.DataError, match=cause):
        be.hvp(lambda p: wrapped.loss_fn(p, X[0], ctx)[0], wrapped.params, wrapped.params)


def test_state_that_checkpoints_cannot_hold_is_warned_of(tmp_path):
    for make, name in {
        styles.WarmingUp: "'steps'",
        styles.StateInPlace: "'total'",
        styles.InitializedByData: "'ready'",
        styles.StateInASetting: "a Python object",
        styles.FirstBufferKept: "a reference to old",
        styles.NumPyNoise: "the random state of NumPy or Python",
    }.items():
        with pytest.warns(UserWarning, match=f"changes {name} as it trains") as seen:
            fit(learner_of(make(), directory=tmp_path / make.__name__))
        assert len(seen) == 1
    fit(learner_of(styles.hooked_reparametrizations(), directory=tmp_path / "none"))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("how", ["weight", "at once", "later", "from the start"])
def test_a_write_that_would_show_through_another_name_is_refused(how, compile):
    class Aliased(styles.Pair):
        def update(self, value):
            if how == "weight":
                self.old = self.a.bias.detach()
            elif how == "later" and self.old.sum() == 0:
                self.old = self.new
            else:
                self.new.copy_(value)
                if how == "at once":
                    self.old = self.new

    model = Aliased()
    if how == "from the start":
        model.old = model.new.detach()
    with pytest.raises(ag.DataError, match=r"'old'.* on the same memory"):
        fit(learner_of(model, compile=compile))


def test_parameters_that_the_loss_closes_over_are_not_taken_for_a_view():
    def distance(model, x, ctx):
        model(x)
        return (model.a.bias - anchor["a.bias"]).sum()

    wrapped = trainable(styles.BufferAssigned(), distance)
    anchor = {name: x.clone() for name, x in wrapped.params.items()}
    ctx = ag.train.Context(ag.random.key(0, be), True, 0, wrapped.buffers)
    for shift in 0, 1:
        params = {name: x + shift if shift else x.detach() for name, x in anchor.items()}
        assert float(wrapped.loss_fn(params, X[0], ctx)[0]) == pytest.approx(8 * shift)


def test_what_cannot_be_done_is_refused():
    model = styles.mlp()
    model[2].weight = nn.Parameter(model[0].weight.T)
    with pytest.raises(ag.DataError, match="same memory"):
        trainable(model, loss)
    model[0].weight, model[2].weight = map(nn.Parameter, torch.ones(8, 16).chunk(2, dim=1))
    model[0].bias.requires_grad_(False)
    learner = learner_of(model)
    model[0].bias.requires_grad_(True)
    with pytest.raises(ag.DataError, match=r"'0\.bias' was frozen"):
        fit(learner)

    model = styles.BufferAssigned()
    model.mean = mean = torch.zeros(1)
    with pytest.raises(ag.DataError, match=r"'mean' from float32\[1\] into float32\[8\]"):
        fit(learner_of(model))
    assert model.mean is mean

    wrapped = trainable(styles.Clamped(), loss)

    class Step(TrainStep):
        def step(self, params, x, ctx):
            (value, _), grads = be.value_and_grad(wrapped.loss_fn, has_aux=True)(params, x, ctx)
            return TrainOutput(grads, value)

    with pytest.raises(ag.DataError, match="a TrainStep cannot pass on"):
        fit(Learner(Step(), wrapped.params, ag.optim.SGD(0.1)))

    def closing_over(scale):
        wrapped = trainable(styles.mlp(), lambda *args: scale * loss(*args))
        ctx = ag.train.Context(ag.random.key(0, be), True, 0, {})
        params = {name: x * scale for name, x in wrapped.params.items()}
        return wrapped.loss_fn(params, X[0], ctx)[0]

    with pytest.raises(ag.BackendError, match="through a closure"):
        be.value_and_grad(closing_over)(torch.ones(()))


def test_a_dropped_learner_frees_its_model():
    gc.disable()
    try:
        model = styles.norms()
        alive, learner = weakref.ref(model[0].weight), learner_of(model)
        fit(learner, valid=[X[0]])
        del model, learner
        assert alive() is None
    finally:
        gc.enable()
