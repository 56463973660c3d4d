"""Styles of Flax model, each trained by Flax's own loop and by the learner, with validation."""

import contextlib
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Learner
from learner_run import At
from support import BACKENDS

if "jax" in BACKENDS:
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen, nnx
    from flax.core import freeze
    from flax.training.train_state import TrainState

    from agnostic_jax import trainable
else:
    __test__ = False

RANDOM = np.random.default_rng(0)
BATCHES = [tuple(RANDOM.normal(size=(2, 4, 4)).astype("float32")) for _ in range(4)]
TRAIN, VALID, EPOCHS = BATCHES[:3], BATCHES[3:], 2
X = TRAIN[0][0]
ADAMW = {"eps": 1e-3, "weight_decay": 0.5}
STYLES = {}


@pytest.fixture(autouse=True, scope="module")
def quick_compiling():
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def mse(model, batch, ctx):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


@dataclass
class Style:
    build: object
    loss: object = mse
    engines: tuple = ("whole",)
    still: tuple = ()
    """Parts of the paths of the variables that must not move. All others must."""
    calls_train: bool = False
    """Whether the native loop begins with `model.train()`."""
    evaluated: object = None
    """What the native loop validates, if not a view with the attributes that `eval` sets."""
    eager: str | None = None
    warns: str | None = None


def style(**options):
    def register(build):
        STYLES[build.__name__] = Style(build, **options)
        return build

    return register


def module_of(call, methods=None, **attributes):
    """A module with these attributes, whose `__call__` is `call`."""
    kind = type(nnx.Module)("Custom", (nnx.Module,), {"__call__": call, **(methods or {})})
    module = kind()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def linear(rngs):
    return nnx.Linear(4, 4, rngs=rngs)


def norm(rngs, **options):
    return nnx.BatchNorm(4, momentum=0.5, rngs=rngs, **options)


@style(still=("1.mean", "1.var"), engines=("whole", "staged"))
def frozen_norm_and_dropout(rngs):
    dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
    frozen = norm(rngs, use_running_average=True)
    return nnx.Sequential(linear(rngs), frozen, dropout, jnp.tanh, norm(rngs))


@style(still=("mean", "var"), warns="Every dropout and norm")
def only_norm_is_frozen(rngs):
    return nnx.Sequential(linear(rngs), norm(rngs, use_running_average=True))


@style(calls_train=True)
def train_and_eval_overridden(rngs):
    def train(self):
        nnx.Module.train(self)
        self.gain = 2.0

    def evaluate(self):
        self.gain = 3.0  # and the norm goes on using the batch's statistics

    def call(self, x):
        # The norm comes first: on saturated values its variance would be mostly rounding.
        return self.gain * jnp.tanh(self.a(self.norm(self.gain * x)))

    methods, frozen = {"train": train, "eval": evaluate}, norm(rngs, use_running_average=True)
    return module_of(call, methods, a=linear(rngs), norm=frozen, gain=1.0)


@style(calls_train=True, still=("w",))
def adapter_that_is_folded_in_for_evaluation(rngs):
    def fold(self, folded):
        if folded != self.folded:
            self.w[...] += (1 if folded else -1) * self.a[...] @ self.b[...]
            self.folded = folded

    @nnx.remat  # which hands back every variable as if it were written to
    def call(self, x):
        return x @ (self.w[...] + (0 if self.folded else self.a[...] @ self.b[...]))

    methods = {"train": lambda self: fold(self, False), "eval": lambda self: fold(self, True)}
    a, b = nnx.Param(rngs.normal((4, 2))), nnx.Param(rngs.normal((2, 4)))
    return module_of(call, methods, w=nnx.Variable(rngs.normal((4, 4))), a=a, b=b, folded=True)


@style(evaluated=lambda model: nnx.view(model, deterministic=True))
def layer_with_a_view(rngs):
    def set_view(self, deterministic=None):
        self.gain = 1.0 if deterministic else 2.0

    layer = module_of(lambda self, x: self.gain * x, {"set_view": set_view}, gain=2.0)
    return nnx.Sequential(linear(rngs), layer)


@style(
    engines=("whole", "eager"),
    loss=lambda model, batch, ctx: mse(model, batch, ctx) + abs(model.bias[...]).sum(),
)
def lora_with_a_penalty_at_its_kink(rngs):
    return nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)


@style()
def variables_with_hooks(rngs):
    class Bounded(nnx.Param):
        def get_value(self, **options):
            return jnp.tanh(super().get_value(**options))

    def call(self, x):
        self.seen[...] = x.mean()
        return x @ self.w[...] * self.scale[...] + self.seen[...]

    w = nnx.Param(rngs.normal((4, 4)), on_get_value=lambda _, x: x / 2, tag="matrix")
    seen = nnx.BatchStat(jnp.zeros(()), on_set_value=lambda _, x: x + 1)
    return module_of(call, w=w, scale=Bounded(jnp.ones(4)), seen=seen)


@style(engines=("whole", "staged"))
def spectral_norm(rngs):
    return nnx.Sequential(nnx.SpectralNorm(linear(rngs), rngs=rngs), jnp.tanh, linear(rngs))


@style(still=("scales",))
def weight_norm(rngs):
    return nnx.WeightNorm(linear(rngs), rngs=rngs)


@style()
def shared_variables_and_modules(rngs):
    first, second, shared = linear(rngs), linear(rngs), norm(rngs)
    second.kernel = first.kernel
    return nnx.Sequential(first, jnp.tanh, shared, second, jnp.tanh, shared)


def sowing(rngs):
    def call(self, x):
        hidden = self.a(x)
        self.sow(nnx.Intermediate, "size", (hidden**2).mean())
        return self.perturb("probe", hidden)

    return module_of(call, a=linear(rngs))


def with_captured(model, batch, ctx):
    loss, sown = nnx.capture(mse, nnx.Intermediate)(model, batch, ctx)
    return loss + sum(jax.tree.leaves(sown))


def with_sown(model, batch, ctx):
    with warnings.catch_warnings(action="ignore"):  # sowing without capture is deprecated
        return mse(model, batch, ctx) + model.size.get_value()[-1]


STYLES["captured"] = Style(sowing, with_captured)
STYLES["sown"] = Style(sowing, with_sown)


@style(engines=("staged",))
def scanned_and_rematerialized(rngs):
    @nnx.vmap
    def blocks(key):
        return nnx.Sequential(linear(nnx.Rngs(key)), jnp.tanh, norm(nnx.Rngs(key)))

    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    @nnx.remat
    def forward(block, x):
        return block(x)

    stacked = blocks(jax.random.split(rngs(), 2))
    return module_of(lambda self, x: forward(self.blocks, x), blocks=stacked)


@style()
def ensemble_with_a_custom_gradient(rngs):
    @jax.custom_vjp
    def rounded(x):
        return jnp.round(x)

    rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (g,))

    def call(self, x):
        return nnx.vmap(lambda member: rounded(member(x)))(self.members).mean(0)

    members = nnx.vmap(lambda key: linear(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
    return module_of(call, members=members)


@style()
def constant_noise(rngs):
    def call(self, x):
        fixed = jax.random.normal(self.key[...], (4,)) + nnx.clone(self.rngs).normal((4,))
        return self.a(x + fixed)

    stream = nnx.Rngs(5)
    stream()
    return module_of(call, a=linear(rngs), key=nnx.RngKey(rngs()), rngs=stream)


@style(still=("table",), evaluated=lambda model: model)
def plain_arrays_numbers_and_keys(rngs):
    def call(self, x):
        self.key, key = jax.random.split(self.key)
        self.total = self.total + x.mean()
        self.calls.set_value(self.calls.get_value() + 1)
        noise = jax.random.normal(key, (4,))
        return self.a(x @ self.table + noise) + self.total + 0.1 * self.calls.get_value()

    state = {"key": rngs(), "total": jnp.zeros(()), "calls": nnx.Variable(0)}
    return module_of(call, a=linear(rngs), table=np.eye(4, dtype="float32")[::-1], **state)


@style(eager="sets the attribute 'calls'")
def python_state(rngs):
    def call(self, x):
        self.calls += not self.deterministic
        return self.a(x) * (1 + 0.1 * min(self.calls, 4))

    return module_of(call, a=linear(rngs), calls=0, deterministic=False)


@style()
def attention_and_an_unused_head(rngs):
    def call(self, x):
        return self.norm(x + self.attention(x, mask=jnp.tri(4, dtype=bool)))

    attention = nnx.MultiHeadAttention(2, 4, use_bias=False, decode=False, rngs=rngs)
    spare = nnx.Param(jnp.ones(4))  # optax decays it
    return module_of(call, attention=attention, norm=nnx.LayerNorm(4, rngs=rngs), spare=spare)


def values_of(model):
    state = nnx.state(model, nnx.Not((nnx.RngState, nnx.Intermediate, nnx.Perturbation)))
    pure = {".".join(map(str, path)): nnx.as_pure(x) for path, x in nnx.to_flat_state(state)}
    return {path: ag.get_backend("jax").to_host(jnp.asarray(x)) for path, x in pure.items()}


def by_nnx(model, kind):
    optimizer, history = nnx.Optimizer(model, optax.adamw(0.05, **ADAMW), wrt=nnx.Param), []

    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(kind.loss)(model, batch, None)
        optimizer.update(model, grads)
        nnx.pop(model, nnx.Intermediate)
        return loss

    validate = nnx.jit(kind.loss)
    for _ in range(EPOCHS):
        history.append(np.mean([step(model, optimizer, batch) for batch in TRAIN]))
        if kind.calls_train:
            model.eval()
            history.append(validate(model, VALID[0], None))
            model.train()
        else:
            switches = {"deterministic": True, "use_running_average": True}
            view = kind.evaluated or partial(
                nnx.with_attributes, raise_if_not_found=False, **switches
            )
            history.append(validate(view(model), VALID[0], None))
    return history


def by_learner(adapted, engine="whole"):
    rule = ag.optim.AdamW(0.05, like="optax", **ADAMW)
    loss_fn, buffers = adapted.loss_fn, adapted.buffers
    if engine == "staged":  # a model this large has its update as a call of its own

        def loss_fn(params, batch, ctx):
            loss, aux = adapted.loss_fn(params, batch, ctx._replace(buffers=ctx.buffers[0]))
            return loss, aux._replace(buffers=[aux.buffers or {}, ctx.buffers[1]])

        buffers = [buffers, jnp.zeros(2**20)]
    learner = Learner(loss_fn, adapted.params, rule, buffers, compile=engine != "eager")
    result = learner.fit(TRAIN, EPOCHS, valid=VALID, renderer="silent")
    adapted.assign(result.model, result.buffers[0] if engine == "staged" else result.buffers)
    return learner, [x[name] for x in result.history for name in ("loss", "valid_loss")]


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for path, x in expected.items():
        np.testing.assert_allclose(got[path], x, atol=2e-5, err_msg=path)


def assert_moved(after, before, still=()):
    for path, x in before.items():
        moved = np.abs(after[path].astype(float) - x).max() > 1e-3
        assert moved != any(part in path for part in still), path


@pytest.mark.filterwarnings("ignore:Variable hooks are deprecated")
@pytest.mark.parametrize("name", STYLES)
def test_nnx_style(name):
    kind = STYLES[name]
    native = kind.build(nnx.Rngs(0))
    if kind.calls_train:
        native.train()
    start = values_of(native)
    expected = by_nnx(native, kind)
    assert_moved(values_of(native), start, kind.still)
    if kind.calls_train:
        native.eval()  # as it came
    for engine in kind.engines:
        model = kind.build(nnx.Rngs(0))
        with pytest.warns(match=kind.warns) if kind.warns else contextlib.nullcontext():
            adapted = trainable(model, kind.loss)
        learner, history = by_learner(adapted, engine)
        np.testing.assert_allclose(history, expected, rtol=2e-5)
        assert_close(values_of(model), values_of(native))
        if kind.eager:
            assert kind.eager in learner.execution.reason
            assert model.calls == native.calls
        elif engine != "eager":
            assert learner.execution == {"whole": "compiled", "staged": "fused"}[engine]


def test_variables_that_are_references():
    def trained(ref):
        rngs = nnx.Rngs(0)
        with nnx.var_defaults(ref=ref):
            model = nnx.Sequential(linear(rngs), jnp.tanh, norm(rngs))
        by_learner(trainable(model, mse))
        return values_of(model)

    assert_close(trained(ref=True), trained(ref=False))


def test_what_an_earlier_call_sowed_is_not_seen():
    def loss(model, batch, ctx):
        with_sown(model, batch, ctx)
        return sum(model.size.get_value())

    fresh, used = (sowing(nnx.Rngs(0)) for _ in range(2))
    with_sown(used, VALID[0], None)
    histories = [by_learner(trainable(model, loss), "eager")[1] for model in (fresh, used)]
    assert histories[0] == histories[1]


@pytest.mark.parametrize("compile", [True, False])
def test_an_attribute_that_a_callback_sets_takes_effect(compile):
    module = module_of(lambda self, x: self.gain * self.w[...], w=nnx.Param(1.0), gain=2.0)
    model = trainable(module, lambda m, batch, ctx: m(batch))
    learner = Learner(model.loss_fn, model.params, ag.optim.SGD(0.0), compile=compile)
    callback = At(1, lambda run: setattr(module, "gain", 3.0))
    history = learner.fit(VALID, 2, valid=VALID, callbacks=[callback], renderer="silent").history
    assert [(x["loss"], x["valid_loss"]) for x in history] == [(2, 3), (3, 3)]


def test_a_new_attribute_takes_effect_and_a_write_to_a_variable_is_warned_of():
    def call(self, x):
        return getattr(self, "gain", 2.0) * self.w[...] * self.table[1]

    def edit(run):
        module.gain = 3.0
        module.w.set_value(jnp.asarray(5.0))

    module = module_of(call, w=nnx.Param(jnp.ones(())), table=np.arange(2))
    model = trainable(module, lambda m, batch, ctx: m(batch))
    learner = Learner(model.loss_fn, model.params, ag.optim.SGD(0.0), model.buffers)
    with pytest.warns(UserWarning, match="own 'w' changed"):
        result = learner.fit(VALID, 2, callbacks=[At(1, edit)], renderer="silent")
    assert [x["loss"] for x in result.history] == [2, 3]
    model.assign(result.model, result.buffers)
    assert module(None) == 3


def test_a_variable_that_is_made_in_the_call_is_refused():
    def call(self, x):
        self.late = nnx.data(nnx.BatchStat(x.mean()))
        return self.a(x)

    with pytest.raises(ag.DataError, match="creates the variable 'late'"):
        by_learner(trainable(module_of(call, a=linear(nnx.Rngs(0))), mse))


def test_variables_that_a_call_makes_one_are_refused():
    def call(self, x):
        self.old = self.new
        return self.a(x)

    old, new = nnx.BatchStat(jnp.zeros(2)), nnx.BatchStat(jnp.ones(2))
    with pytest.raises(ag.DataError, match="removes the variable 'old'"):
        by_learner(trainable(module_of(call, a=linear(nnx.Rngs(0)), old=old, new=new), mse))


def losses_at_rate_zero(adapted):
    learner = Learner(adapted.loss_fn, adapted.params, ag.optim.SGD(0.0), adapted.buffers)
    return [x["loss"] for x in learner.fit(VALID, 3, renderer="silent").history]


def test_nnx_draws_as_in_the_first_release():
    rngs = nnx.Rngs(0, dropout=1)

    def call(self, x):
        return self.dropout(self.a(x)) + self.rngs.normal((4,))

    module = module_of(call, a=linear(rngs), dropout=nnx.Dropout(0.5, rngs=rngs), rngs=rngs)
    assert losses_at_rate_zero(trainable(module, mse)) == pytest.approx(
        [3.078456, 4.094304, 3.609887], rel=1e-5
    )


def test_dropout_differs_among_scanned_layers_and_steps():
    @nnx.split_rngs(splits=2)
    @nnx.scan(in_axes=(nnx.StateAxes({nnx.RngState: 0, ...: None}),), out_axes=0, length=2)
    def masks(dropout):
        return dropout(jnp.ones(1024))

    def loss(model, batch, ctx):
        first, second = masks(model.dropout)
        return ((first - second) ** 2).mean() + 0 * model.w[...]

    module = module_of(None, dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(0)), w=nnx.Param(1.0))
    losses = losses_at_rate_zero(trainable(module, loss))
    assert losses == pytest.approx([2, 2, 2], abs=0.3) and len(set(losses)) > 1


# Linen


def linen_module(call):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            return call(self, x, train)

    return Net()


def counting_and_sowing(self, x, train):
    calls = self.variable("counts", "calls", jnp.zeros, ())
    calls.value += train
    x = linen.BatchNorm(not train, momentum=0.5)(jnp.tanh(linen.Dense(4)(x)))
    self.sow("losses", "size", (x**4).mean())
    return x + 0.1 * calls.value


def partitioned_and_rematerialized(self, x, train):
    start = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
    return linen.remat(linen.Dense)(4, kernel_init=start)(x)


def spectral(self, x, train):
    return linen.SpectralNorm(linen.Dense(4))(x, update_stats=train)


def float8(self, x, train):
    return linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)(x)


@pytest.mark.parametrize(
    "call", [counting_and_sowing, partitioned_and_rematerialized, spectral, float8]
)
def test_linen_style(call):
    module, scales = linen_module(call), "_overwrite_with_gradient"
    variables = module.init(jax.random.key(0), X)
    rest = {name: x for name, x in variables.items() if name not in ("params", "losses", scales)}
    mutable = [*rest, "losses"]

    def loss(model, batch, train):
        out, changed = model(batch[0], train, mutable=mutable)
        return ((out - batch[1]) ** 2).mean() + sum(jax.tree.leaves(changed.get("losses"))), changed

    def native_loss(params, rest, batch, train):
        given = {**(params if scales in params else {"params": params}), **rest}
        value, changed = loss(lambda *a, **k: module.apply(given, *a, **k), batch, train)
        return value, {name: changed[name] for name in rest}

    @jax.jit
    def step(state, rest, batch):
        (value, rest), grads = jax.value_and_grad(native_loss, has_aux=True)(
            state.params, rest, batch, True
        )
        return state.apply_gradients(grads=grads), rest, value

    def flat(values):
        kept = linen.unbox({name: x for name, x in values.items() if name != "losses"})
        return {path: np.asarray(x) for path, x in ag.tree.to_paths(kept).items()}

    params = variables if scales in variables else variables["params"]
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adamw(0.05, **ADAMW))
    start, structure, expected = flat(variables), jax.tree.structure(variables), []
    for _ in range(EPOCHS):
        losses = []
        for batch in TRAIN:
            state, rest, value = step(state, rest, batch)
            losses.append(value)
        valid = jax.jit(native_loss, static_argnums=3)(state.params, rest, VALID[0], False)[0]
        expected += [np.mean(losses), valid]
    adapted = trainable(
        module, lambda model, batch, ctx: loss(model, batch, ctx.train)[0], variables
    )
    learner, history = by_learner(adapted)
    np.testing.assert_allclose(history, expected, rtol=2e-5)
    native = {**(state.params if scales in variables else {"params": state.params}), **rest}
    assert_close(flat(variables), flat(native))
    assert_moved(flat(variables), start)
    assert (jax.tree.structure(variables), learner.execution) == (structure, "compiled")


def test_frozen_collections_are_carried_from_call_to_call():
    def loss(model, batch, ctx):
        return (model(batch[0], True) - model(batch[1], True)).mean()

    module = linen_module(counting_and_sowing)
    variables = {name: freeze(x) for name, x in module.init(jax.random.key(0), X).items()}
    model = trainable(module, loss, variables)
    learner = Learner(model.loss_fn, model.params, ag.optim.SGD(), model.buffers)
    assert learner.fit(TRAIN, renderer="silent").buffers["counts"]["calls"] == 6


def linen_losses(call, loss=lambda model, batch, ctx: mse(lambda x: model(x, True), batch, ctx)):
    module = linen_module(call)
    return losses_at_rate_zero(trainable(module, loss, module.init(jax.random.key(0), X)))


def test_linen_draws_as_in_the_first_release():
    def call(self, x, train):
        first, second = (jax.random.normal(self.make_rng(name), (4,)) for name in ("a", "b"))
        return linen.Dropout(0.5)(linen.Dense(4)(x), not train) + first - second

    assert linen_losses(call) == pytest.approx([6.851852, 4.072577, 8.02003], rel=1e-5)


def test_a_linen_stream_is_there_when_asked_for_and_is_split_by_scan():
    class Cell(linen.Module):
        @linen.compact
        def __call__(self, noise, _):
            draw = jax.random.normal(self.make_rng("noise"), (64,))
            return draw - noise, None

    def call(self, x, train):
        splits = {"params": False, "noise": True}
        scan = linen.scan(Cell, variable_broadcast="params", split_rngs=splits, length=2)
        return (
            scan()(jnp.zeros(64), None)[0] * self.has_rng("dropout") + 0 * linen.Dense(1)(x).sum()
        )

    losses = linen_losses(call, lambda model, batch, ctx: (model(batch[0]) ** 2).mean())
    assert losses == pytest.approx([2, 2, 2], abs=0.9)


def test_a_linen_module_may_ask_what_is_mutable_and_which_streams_there_are():
    def call(self, x, train):
        frozen = not self.is_mutable_collection("batch_stats")
        return linen.BatchNorm(use_running_average=frozen)(x) + self.has_rng("noise")

    module = linen_module(call)
    variables = module.init(jax.random.key(0), X)
    model = trainable(module, lambda m, x, ctx: (m(x, rngs={}) ** 2).mean(), variables)
    learner = Learner(model.loss_fn, model.params, ag.optim.SGD(0.0), model.buffers)
    result = learner.fit([X + 3], valid=[X + 3], renderer="silent")
    model.assign(result.model, result.buffers)
    expected = 1, (module.apply(variables, X + 3) ** 2).mean()
    got = [result.history[0][name] for name in ("loss", "valid_loss")]
    np.testing.assert_allclose(got, expected, rtol=1e-3)


def test_a_linen_loss_may_give_keys_and_capture():
    def call(self, x, train):
        return linen.Dropout(0.5)(linen.Dense(4)(x), not train)

    def loss(model, batch, ctx):
        keys = {"dropout": jax.random.key(1)}
        _, seen = model(batch[0], True, rngs=keys, capture_intermediates=True)
        return (seen["intermediates"]["Dropout_0"]["__call__"][0] ** 2).mean()

    module = linen_module(call)
    out = module.apply(
        module.init(jax.random.key(0), X), VALID[0][0], True, rngs={"dropout": jax.random.key(1)}
    )
    assert linen_losses(call, loss) == pytest.approx([float((out**2).mean())] * 3, rel=1e-5)
