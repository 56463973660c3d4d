"""A run goes with its ported model and comes back, and training goes on as if it were unbroken."""

import copy
import io
import os
from pathlib import Path

import equinox as eqx
import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
import transformers
from flax import nnx
from torch import nn

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from export import architectures, kit

LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Mixed(nn.Module):
    """Packed, square, tied, frozen and custom weights, and both kinds of buffer."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.token, self.mix = nn.Parameter(torch.randn(1, 1, 4)), nn.Parameter(torch.randn(4, 4))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.attention = nn.MultiheadAttention(4, 2, bias=False, batch_first=True)
        self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout(dropout)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("table", torch.randn(3, 4), persistent=False)

    def forward(self, x):
        x = self.frozen(x + self.table) * self.token
        x = self.norm(self.attention(x, x, x, need_weights=False)[0].mean(1) + x[:, 0])
        return self.second(self.drop(torch.tanh(self.first(x) @ self.mix)))


def batches(steps, shape=(3, 4)):
    draws = [np.random.default_rng(step) for step in steps]
    return [tuple(x.normal(size=(8, *s)).astype("float32") for s in (shape, (4,))) for x in draws]


def grouped(model):
    """AdamW as a `Trainer` makes it, but for one parameter that is in no group."""
    named = [(k, x) for k, x in model.named_parameters() if x.requires_grad and k != "norm.bias"]
    groups = [
        {"params": [x for _, x in named if x.ndim > 1], "weight_decay": 0.5},
        {"params": [x for _, x in named if x.ndim <= 1], "weight_decay": 0.0, "lr": 0.02},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01)
    return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 4, 40)


def started(seed=0, optimizer=grouped):
    torch.manual_seed(seed)
    model = Mixed()
    return model, *optimizer(model)


def train(model, optimizer, scheduler, data):
    losses = []
    for x, y in data:
        model.zero_grad()
        loss = ((model(torch.from_numpy(x)) - torch.from_numpy(y)) ** 2).mean()
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def learner_for(ported, rule, **options):
    def loss_fn(params, batch, ctx):
        y, buffers = ported.apply(params, ctx.buffers, batch[:1], train=True, key=ctx.key)
        return ag.array_namespace(y).mean((y - batch[1]) ** 2), ag.train.Aux(buffers=buffers)

    return ag.train.Learner(loss_fn, ported.params, rule, ported.buffers, **options)


@pytest.fixture(scope="module")
def ported():
    """Exported before any training, so that the run must bring all that has changed."""
    return agnostic_torch.export_model(started()[0], (torch.zeros(8, 3, 4),), free={})


def unbroken_run(optimizer):
    source = started(0, optimizer)
    train(*source, batches(range(6)))
    run = agnostic_torch.export_run(*source)
    return run, train(*source, batches(range(6, 30))), source[0].state_dict()


@pytest.fixture(scope="module")
def unbroken():
    """The run after 6 steps, the losses of 24 more, and the weights then."""
    return unbroken_run(grouped)


def assert_finishes(run, unbroken, optimizer=grouped):
    """`run`, of 18 steps, ends in the source as the unbroken run does."""
    source = started(0, optimizer)
    agnostic_torch.import_run(run, *source)
    np.testing.assert_allclose(train(*source, batches(range(18, 30))), unbroken[1][12:], rtol=1e-4)
    assert kit.gap(source[0].state_dict(), unbroken[2]) <= 1e-4


def test_into_a_learner_and_back(ported, unbroken, be, tmp_path):
    ag.snapshot.save(tmp_path / "run", unbroken[0])
    learner = learner_for(
        ported.to(be), ag.port.rule_of(tmp_path / "run"), compile=be.name == "jax"
    )
    ag.port.import_run(tmp_path / "run", learner)
    learner.fit(batches(range(6, 18)), renderer="silent")
    ag.snapshot.save(tmp_path / "run", ag.port.export_run(learner))
    assert_finishes(tmp_path / "run", unbroken)


def test_factored_moments_of_packed_tensors_go_too(ported):
    def adafactor(model):
        return transformers.Adafactor([x for x in model.parameters() if x.requires_grad]), None

    unbroken = unbroken_run(adafactor)
    learner = learner_for(ported.to("numpy"), ag.port.rule_of(unbroken[0]), compile=False)
    ag.port.import_run(unbroken[0], learner)
    learner.fit(batches(range(6, 18)), renderer="silent")
    assert_finishes(ag.port.export_run(learner), unbroken, adafactor)


def test_a_schedule_without_a_formula_goes_as_a_list_of_rates(be, tmp_path):
    def noam(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: (t + 1) ** -0.5)

    def loss_fn(params, batch, ctx):
        y = ag.nn.linear(batch[0], params["weight"], params["bias"])
        return ag.array_namespace(y).mean((y - batch[1]) ** 2)

    torch.manual_seed(0)
    source, back = ((model, *noam(model)) for model in (nn.Linear(4, 4), nn.Linear(4, 4)))
    data, params = batches(range(9), (4,)), ag.convert(back[0].state_dict(), be)
    train(*source, data[:3])
    run = agnostic_torch.export_run(*source)
    with pytest.warns(UserWarning, match="next 10,000 rates, and then stays"):
        rule = ag.port.rule_of(run)
    learner = ag.train.Learner(loss_fn, dict(params), rule, directory=tmp_path, compile=LONG)
    ag.port.import_run(run, learner)
    learner.fit(data[3:6], renderer="silent")
    agnostic_torch.import_run(ag.port.export_run(learner), *back)
    np.testing.assert_allclose(train(*back, data[6:]), train(*source, data[3:])[3:], rtol=1e-5)


def test_a_learner_may_accumulate_what_the_loop_did(ported, unbroken):
    rule = ag.port.rule_of(unbroken[0])
    learner = learner_for(ported.to("numpy"), rule, accumulate=2, compile=False)
    with pytest.warns(UserWarning, match="See that the PyTorch loop accumulates likewise"):
        ag.port.import_run(unbroken[0], learner)
    learner.fit(batches([6, 6]), renderer="silent")
    source, run = started(), ag.port.export_run(learner)
    with pytest.warns(UserWarning, match="accumulates"):
        agnostic_torch.import_run(run, *source)
    np.testing.assert_allclose(train(*source, batches([7, 8])), unbroken[1][1:3], rtol=1e-4)


@pytest.mark.parametrize("holder", ["a bound rule", "optax"])
def test_an_optimizer_alone_holds_no_buffers(ported, holder):
    source, back = (started(0, lambda m: (torch.optim.Adam(m.parameters()), None)) for _ in "12")
    train(*source, batches(range(2)))
    run, params, tx = agnostic_torch.export_run(*source), ported.to("jax").params, optax.adam(1e-3)
    with pytest.warns(UserWarning, match=r"'norm\.running_mean'.*not moved, as the target"):
        if holder == "optax":
            moved = agnostic_jax.import_run(run, params, tx.init(params), tx=tx)
            run = agnostic_jax.export_run(*moved, tx=tx)
        else:
            ag.port.import_run(run, bound := ag.port.rule_of(run).bind(params, compile=False))
            run = ag.port.export_run(bound)
    with pytest.warns(UserWarning, match=r"'norm\.running_mean'.*not moved, as the run"):
        agnostic_torch.import_run(run, *back)
    assert train(*back, batches(range(2, 5))) == train(*source, batches(range(2, 5)))


def test_into_a_module_and_back(ported, unbroken):
    module = agnostic_torch.as_module(ported)
    training = grouped(module)
    agnostic_torch.import_run(unbroken[0], module, *training)
    losses = train(module, *training, batches(range(6, 18)))
    np.testing.assert_allclose(losses, unbroken[1][:12], rtol=1e-4)
    assert_finishes(agnostic_torch.export_run(module, *training), unbroken)


def test_into_nnx_and_back(ported, unbroken):
    def adamw(lr, decay):
        return optax.adamw(optax.warmup_cosine_decay_schedule(0, lr, 4, 40), weight_decay=decay)

    def labels(params):
        def label(path, x):
            return "none" if "norm.bias" in str(path) else "matrix" if x.ndim > 1 else "vector"

        return jax.tree.map_with_path(label, params)

    @nnx.jit
    def step(module, optimizer, x, y):
        optimizer.update(module, nnx.grad(lambda m: ((m(x) - y) ** 2).mean())(module))

    parts = {"matrix": adamw(0.01, 0.5), "vector": adamw(0.02, 0.0), "none": optax.set_to_zero()}
    module = agnostic_jax.as_nnx(ported)
    optimizer = nnx.Optimizer(module, optax.partition(parts, labels), wrt=nnx.Param)
    agnostic_jax.import_run(unbroken[0], module, optimizer)
    for x, y in batches(range(6, 18)):
        step(module, optimizer, x, y)
    assert_finishes(agnostic_jax.export_run(module, optimizer), unbroken)


def test_into_keras_and_back(ported):
    def sgd(model):
        return torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.05, 0.9), None

    unbroken, model = unbroken_run(sgd), agnostic_tensorflow.as_keras(ported)
    model.compile(keras.optimizers.SGD(0.05, 0.9), "mse", jit_compile=False)
    agnostic_tensorflow.import_run(unbroken[0], model, model.optimizer)
    for x, y in batches(range(6, 18)):
        model.train_on_batch(x, y)
    assert_finishes(agnostic_tensorflow.export_run(model, model.optimizer), unbroken, sgd)


def test_from_equinox_into_a_module_and_back():
    tx, data = optax.adamw(0.01), batches(range(12), (4,))

    @eqx.filter_jit
    def step(model, state, x, y):
        loss, grads = eqx.filter_value_and_grad(lambda m: ((jax.vmap(m)(x) - y) ** 2).mean())(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    model = eqx.nn.MLP(4, 4, 4, 1, jax.nn.tanh, key=jax.random.key(0))
    states, losses = [(model, tx.init(eqx.filter(model, eqx.is_array)))], []
    for batch in data:
        *state, loss = step(*states[-1], *batch)
        states.append(state)
        losses.append(float(loss))
    ported = agnostic_jax.export_model(model, data[0][:1], in_axes=0)
    module = agnostic_torch.as_module(ported)
    assert [*dict(module.named_parameters())] == [*ported.params]
    optimizer = torch.optim.AdamW(module.parameters(), 0.01, weight_decay=1e-4)
    agnostic_torch.import_run(agnostic_jax.export_run(*states[4], tx=tx), module, optimizer)
    np.testing.assert_allclose(train(module, optimizer, None, data[4:8]), losses[4:8], rtol=1e-5)
    back = agnostic_jax.import_run(agnostic_torch.export_run(module, optimizer), *states[0], tx=tx)
    for batch, expected in zip(data[8:], losses[8:], strict=True):
        *back, loss = step(*back, *batch)
        assert float(loss) == pytest.approx(expected, rel=1e-5)


def test_from_keras_into_a_learner_and_back():
    def compiled():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.BatchNormalization(), keras.layers.GRU(4), keras.layers.Dense(4)]
        model = keras.Sequential([keras.Input((3, 4)), *layers])
        model.compile(keras.optimizers.Muon(0.02), "mse", run_eagerly=True)
        return model

    def losses(model, steps):
        found = []
        for x, y in batches(steps):
            model.reset_metrics()
            found.append(model.train_on_batch(x, y))
        return found

    source = compiled()
    losses(source, range(2))
    run = agnostic_tensorflow.export_run(source, source.optimizer)
    ported = agnostic_tensorflow.export_model(source, (tf.zeros((8, 3, 4)),), free={})
    learner = learner_for(ported.to("numpy"), ag.port.rule_of(run), compile=False)
    ag.port.import_run(run, learner)
    learner.fit(batches(range(2, 6)), renderer="silent")
    back = compiled()
    agnostic_tensorflow.import_run(ag.port.export_run(learner), back, back.optimizer)
    np.testing.assert_allclose(
        losses(back, range(6, 8)), losses(source, range(2, 8))[4:], rtol=1e-4
    )


@pytest.mark.parametrize(
    "name", ["vit", "t5", "gpt2", "gemma", "resnet"] if LONG else ["vit", "t5"]
)
def test_a_model_of_transformers_needs_no_roles(name):
    source, inputs = architectures.transformer(name, dropout=False)[:2]
    optimizer = torch.optim.AdamW(source.parameters())
    for x in source.parameters():
        x.grad = torch.randn_like(x)
    optimizer.step()
    run = agnostic_torch.export_run(source, optimizer)
    trees = [dict(x) for x in (source.named_parameters(), source.named_buffers())]
    if LONG:
        ported = agnostic_torch.export_model(source, (), inputs(2, 6))
        trees = ported.params, ported.buffers
    params, buffers = ag.tree.map(np.zeros_like, ag.convert(trees, "numpy"))
    learner = ag.train.Learner(lambda *_: 0.0, params, ag.port.rule_of(run), buffers, compile=False)
    ag.port.import_run(run, learner)
    layers = ag.port.export_run(learner)["layers"]
    for name, x in source.named_parameters():
        held = layers[name]["tensors"]["value"]
        np.testing.assert_array_equal(held["value"], x.detach())
        np.testing.assert_array_equal(held["state"]["v"], optimizer.state[x]["exp_avg_sq"])


def test_a_target_written_by_hand_is_asked_for_roles(unbroken):
    class Rewritten(Mixed):
        pass

    with pytest.raises(ag.PortError, match="'token', 'mix': unknown role, and a shape cannot tell"):
        agnostic_torch.import_run(unbroken[0], Rewritten())
    target = Rewritten()
    with pytest.raises(ag.PortError, match=r"'mix': unknown role\. Export the run again"):
        agnostic_torch.import_run(unbroken[0], target, roles={"token": "array", "mix": "dense"})
    agnostic_torch.import_run(unbroken[0], target, roles={"token": "array", "mix": "array"})
    np.testing.assert_array_equal(
        target.mix.detach(), ag.port.unpack(unbroken[0])[0]["mix"]["value"]
    )


def test_what_does_not_fit_changes_nothing(ported, unbroken):
    module, other = agnostic_torch.as_module(ported), Mixed()
    other.mix, other.more = nn.Parameter(torch.ones(4, 5)), nn.Linear(1, 1)
    del other.token
    with pytest.raises(ag.PortError) as caught:
        agnostic_torch.import_run(agnostic_torch.export_run(other), module)
    assert [line.partition(". A ported")[0] for line in caught.value.problems] == [
        "'mix': the shape is [4, 4], but in the run it is [4, 5].",
        "'more.weight', 'more.bias': the target lacks this tensor",
        "'token': the run lacks this tensor",
    ]
    with pytest.raises(ag.PortError, match="Leave names= out"):
        agnostic_torch.import_run(unbroken[0], module, names={"a": "b"})
    with pytest.raises(ag.PortError, match=r"version 1 .* export it again"):
        agnostic_torch.import_run(FIXTURES / "run-v1.safetensors", module)
    assert kit.gap(module.ported().params, ported.params) == 0
    with pytest.raises(ag.PortError, match="has no optimizer"):
        ag.port.rule_of(agnostic_torch.export_run(other))
    with pytest.raises(ag.PortError, match=r"flat params .* at 'a\.b'"):
        ag.port.export_run(ag.optim.SGD().bind({"a": {"b": np.ones(1)}}, compile=False))


def test_a_module_has_the_names_ties_and_flags_of_the_source(ported):
    source, module = started()[0], agnostic_torch.as_module(ported)
    flags = [{k: x.requires_grad for k, x in m.named_parameters()} for m in (source, module)]
    assert flags[0] == flags[1]
    assert set(module.state_dict()) == {*source.state_dict(), "table"}
    assert module.second.weight is module.first.weight
    x = torch.randn(8, 3, 4, requires_grad=True)
    for mode in (True, True, False):
        ours, theirs = (m.train(mode)(x) for m in (module, source))
        slopes = [torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)]
        assert kit.gap((ours, slopes[0]), (theirs, slopes[1])) <= 1e-5
    assert kit.gap(dict(module.named_buffers()), dict(source.named_buffers())) <= 1e-5


def test_copies_of_a_module_are_their_own(ported):
    module, x, saved = agnostic_torch.as_module(ported).eval(), torch.randn(8, 3, 4), io.BytesIO()
    torch.save(module, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    copies = [
        copy.deepcopy(module).to("cpu"),
        loaded,
        kit.reloaded(module.ported()),
        module.ported(),
    ]
    before = module(x)
    train(module.train(), *grouped(module), batches(range(3)))
    assert kit.gap(module.eval()(x), before) > 1e-2
    assert max(kit.gap(other(x), before) for other in (*copies, ported)) <= 1e-5
    assert copies[0].second.weight is copies[0].first.weight
    assert kit.gap(module.ported()(x), module(x)) <= 1e-6
    assert all(x.is_meta for x in module.to("meta").parameters())


def test_dropout_is_fresh_and_follows_the_seed():
    x = torch.ones(64)
    module = agnostic_torch.as_module(agnostic_torch.export_model(nn.Dropout(0.5), (x,), free={}))
    draws = [(torch.manual_seed(seed), module(x), module(x))[1:] for seed in (0, 0, 1)]
    assert all(map(torch.equal, draws[0], draws[1]))
    assert not torch.equal(*draws[0])
    assert not torch.equal(draws[0][0], draws[2][0])
    assert torch.equal(module.eval()(x), x)


def test_a_module_under_gradient_checkpointing(ported):
    module, x = agnostic_torch.as_module(ported), torch.randn(8, 3, 4)
    outputs = module(x), torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)
    assert torch.equal(*[torch.autograd.grad(y.sum(), module.mix)[0] for y in outputs])


def test_what_a_module_cannot_do_is_refused(ported):
    module, x = agnostic_torch.as_module(ported), torch.randn(8, 3, 4)
    with pytest.raises(ag.PortError, match=r"torch\.float32 cannot become torch\.bfloat16"):
        module.to(torch.bfloat16)
    with torch.autocast("cpu"):
        assert kit.gap(module(x).float(), started()[0](x).float()) <= 0.1
    module.norm.eval()
    with pytest.raises(ag.PortError, match="one mode, but 'norm'"):
        module(x)
    module.train().first = nn.Identity()
    with pytest.raises(ag.PortError, match=r"no longer has 'first\.weight'"):
        module(x)
    with pytest.raises(ag.PortError, match="Expected a ported model"):
        agnostic_torch.as_module(module)
