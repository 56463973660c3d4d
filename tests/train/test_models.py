"""Models of PyTorch, Flax and Keras in the learner, against their frameworks' own training."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, Learner
from learner_run import At, assert_same_bits, data
from support import BACKENDS

X = data(8)[0]
BATCHES = [X[:4], X[4:]]


def on(backend):
    """Leaves a test out of a run that does not name its backend."""
    return lambda cls: cls if backend in BACKENDS else None


def learner_of(model, folder=None, rate=0.1):
    return Learner(model.loss_fn, model.params, ag.optim.SGD(rate), model.buffers, 0, folder)


def train(model, folder=None, *callbacks):
    options = {"callbacks": callbacks, "resume": bool(folder), "renderer": "silent"}
    return learner_of(model, folder).fit(BATCHES, 2, **options)


def check_dropout(make, folder):
    """Dropout varies by step, is off in evaluation, and resumes in a model that is built anew."""
    learner = learner_of(make(), rate=0.0)
    history = learner.fit([X], 3, valid=[X], renderer="silent").history
    assert len({record["loss"] for record in history}) == 3
    assert len({record["valid_loss"] for record in history}) == 1
    repository = ag.snapshot.Repository(folder)
    expected = train(make(), repository)
    repository.path(4).unlink()
    steps = []
    assert_same_bits(train(make(), repository, At(3, steps.append), At(1, steps.append)), expected)
    assert len(steps) == 1


def assert_close(got, expected):
    got, expected = (ag.tree.leaves(ag.convert(x, "numpy")) for x in (got, expected))
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6)


@on("torch")
class TestPyTorch:
    @pytest.fixture(autouse=True)
    def framework(self):
        import torch

        import agnostic_torch

        self.torch, self.nn, self.trainable = torch, torch.nn, agnostic_torch.trainable
        torch.manual_seed(0)

    @staticmethod
    def loss(model, batch, ctx):
        return ((model(batch) - batch) ** 2).mean()

    def test_batch_norm_ties_and_frozen_parts(self):
        nn = self.nn
        norms = nn.BatchNorm1d(5), nn.BatchNorm1d(5).eval()
        module = nn.Sequential(nn.Linear(5, 5), norms[0], nn.Tanh(), nn.Linear(5, 5), norms[1])
        module[3].weight = module[0].weight
        module[3].bias.requires_grad_(False)
        native, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
        optimizer = self.torch.optim.SGD(native.parameters(), 0.1)
        for batch in BATCHES * 2:
            optimizer.zero_grad()
            self.loss(native, self.torch.from_numpy(batch), None).backward()
            optimizer.step()
        model = self.trainable(module, self.loss)
        result = train(model)
        assert_close(module.state_dict(), before)
        model.assign(result.model, result.buffers)
        assert_close(module.state_dict(), native.state_dict())
        assert module.training and not norms[1].training

    @pytest.mark.parametrize("kind", ["dropout", "attention", "noise"])
    def test_dropout(self, kind, tmp_path):
        torch, nn = self.torch, self.nn

        class Noise(nn.Linear):
            def forward(self, x):
                draws = torch.randn_like(x) + torch.rand(5) + torch.empty(5).uniform_(1, 2)
                return super().forward(x + self.training * draws * torch.empty(5).normal_())

        def make():
            torch.manual_seed(0)
            module = {
                "dropout": lambda: nn.Sequential(nn.Linear(5, 5), nn.Dropout(), nn.Dropout1d()),
                "attention": lambda: nn.TransformerEncoderLayer(5, 1, 8, dropout=0.5),
                "noise": lambda: Noise(5, 5),
            }[kind]()
            torch.seed()
            return self.trainable(module.eval(), self.loss)

        check_dropout(make, tmp_path)

    def test_draws_have_their_distributions(self):
        from agnostic_torch._keyed_draws import KeyedDraws

        torch, n = self.torch, 20_000
        before = torch.get_rng_state()
        with KeyedDraws(ag.random.key(0, "torch")):
            draws = [
                (torch.nn.functional.dropout(torch.ones(n), 0.2), 1, 0.5),
                (torch.native_dropout(torch.ones(n), 0.2, True)[0], 1, 0.5),
                (torch.bernoulli(torch.full((n,), 0.2)), 0.2, 0.4),
                (torch.empty(n).uniform_(1, 4), 2.5, 0.75**0.5),
                (torch.empty(n).normal_(3, 0.5), 3, 0.5),
                (torch.randn(n, dtype=torch.float64), 0, 1),
            ]
        assert torch.equal(torch.get_rng_state(), before)
        with KeyedDraws(ag.random.key(0, "torch")), pytest.warns(match="a resumed run will differ"):
            torch.randperm(3)
        for x, mean, deviation in draws:
            assert (float(x.mean()), float(x.std())) == pytest.approx((mean, deviation), abs=0.03)

    def test_bad_input(self):
        nn = self.nn
        with pytest.raises(ag.DataError, match=r"Expected a torch\.nn\.Module"):
            self.trainable(len, self.loss)
        with pytest.raises(ag.DataError, match="lazy"):
            self.trainable(nn.LazyLinear(2), self.loss)
        model = self.trainable(nn.BatchNorm1d(5), self.loss)
        with pytest.raises(ag.DataError, match=r"buffers=model\.buffers"):
            Learner(model.loss_fn, model.params, ag.optim.SGD()).fit(BATCHES, renderer="silent")
        with pytest.raises(ag.DataError, match="missing 'running_mean'"):
            model.assign({name: x + 1 for name, x in model.params.items()}, None)
        assert model.params["bias"].tolist() == [0] * 5


@on("jax")
class TestFlax:
    @pytest.fixture(autouse=True)
    def framework(self):
        import jax
        from flax import linen, nnx

        import agnostic_jax

        self.jax, self.linen, self.nnx, self.trainable = jax, linen, nnx, agnostic_jax.trainable

    @staticmethod
    def loss(model, batch, ctx):
        error = model(batch) - batch
        return (error**2).mean(), Aux(metrics={"largest": abs(error).max(axis=1)})

    def test_nnx_with_batch_norm(self):
        import optax

        nnx, rngs = self.nnx, self.nnx.Rngs(0)
        module = nnx.Sequential(nnx.Linear(5, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs))
        native = nnx.clone(module)
        optimizer = nnx.Optimizer(native, optax.sgd(0.1), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, batch):
            optimizer.update(model, nnx.grad(lambda m: self.loss(m, batch, None)[0])(model))

        for batch in BATCHES * 2:
            step(native, optimizer, batch)
        model = self.trainable(module, self.loss)
        result = train(model)
        model.assign(result.model, result.buffers)
        assert_close(*[nnx.to_pure_dict(nnx.state(x)) for x in (module, native)])
        assert result.history[0]["largest"] > 0

    def test_nnx_dropout(self, tmp_path):
        def make():
            nnx, rngs = self.nnx, self.nnx.Rngs(0)
            module = nnx.Sequential(nnx.Linear(5, 5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
            return self.trainable(module, self.loss)

        check_dropout(make, tmp_path)

    def linen_model(self, norm):
        linen = self.linen

        class Net(linen.Module):
            @linen.compact
            def __call__(self, x, train=False):
                return (linen.BatchNorm(not train) if norm else linen.Dropout(0.5, (), not train))(
                    linen.Dense(5)(x)
                )

        def loss(model, batch, ctx):
            return ((model(batch, train=ctx.train) - batch) ** 2).mean()

        variables = Net().init(self.jax.random.key(0), X)
        return Net(), variables, self.trainable(Net(), loss, variables)

    def test_linen_with_batch_norm(self):
        jax, (module, variables, model) = self.jax, self.linen_model(norm=True)

        @jax.jit
        def step(given, batch):
            def loss(params):
                out, stats = module.apply(
                    {**given, "params": params}, batch, True, mutable="batch_stats"
                )
                return ((out - batch) ** 2).mean(), stats

            grads, stats = jax.grad(loss, has_aux=True)(given["params"])
            return {
                "params": jax.tree.map(lambda p, g: p - 0.1 * g, given["params"], grads),
                **stats,
            }

        native = variables
        for batch in BATCHES * 2:
            native = step(native, batch)
        result = train(model)
        model.assign(result.model, result.buffers)
        assert_close(jax.tree.leaves(variables), jax.tree.leaves(native))

    def test_linen_dropout(self):
        learner = learner_of(self.linen_model(norm=False)[2], rate=0.0)
        history = learner.fit([X], 3, renderer="silent").history
        assert len({record["loss"] for record in history}) == 3

    def test_bad_input(self):
        with pytest.raises(ag.DataError, match=r"variables=module\.init"):
            self.trainable(self.linen.Dense(2), self.loss)

    def test_flax_is_imported_only_when_it_is_used(self):
        program = "import sys; from agnostic_jax import trainable; assert 'flax' not in sys.modules"
        subprocess.run([sys.executable, "-c", program], check=True)


@on("tensorflow")
class TestKeras:
    @pytest.fixture(autouse=True)
    def framework(self):
        import keras

        import agnostic_tensorflow

        self.keras, self.trainable = keras, agnostic_tensorflow.trainable

    def loss(self, model, batch, ctx):
        return self.keras.ops.mean((model(batch, training=ctx.train) - batch) ** 2)

    def build(self, *layers):
        keras = self.keras
        start = keras.initializers.GlorotUniform(seed=0)
        dense = keras.layers.Dense(5, kernel_initializer=start, kernel_regularizer="l2")
        return keras.Sequential([keras.Input((5,)), dense, *layers])

    def test_batch_norm_and_regularizers(self):
        module, native = (self.build(self.keras.layers.BatchNormalization()) for _ in range(2))
        native.compile(self.keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        for batch in BATCHES * 2:
            native.train_on_batch(batch, batch)
        model = self.trainable(module, self.loss)
        assert list(model.params)[:3] == ["dense.kernel", "dense.bias", "batch_normalization.gamma"]
        result = train(model)
        model.assign(result.model, result.buffers)
        assert_close(module.get_weights(), native.get_weights())

    def test_dropout(self, tmp_path):
        def make():
            return self.trainable(self.build(self.keras.layers.Dropout(0.5)), self.loss)

        check_dropout(make, tmp_path)

    def test_a_model_that_is_not_built(self):
        with pytest.raises(ag.DataError, match="not built"):
            self.trainable(self.keras.Sequential([self.keras.layers.Dense(2)]), self.loss)
