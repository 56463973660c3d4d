"""Each kind of layer gives the same outputs after a move, and the same bits after the way back."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from keras import layers
from torch import nn

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from port import kit, models
from port.models import Wrapped


def randomized(model):
    """Norms start as ones and zeros, and biases as zeros, which would hide a mix-up."""
    with torch.no_grad():
        for x in model.state_dict().values():
            if x.is_floating_point():
                x.uniform_(0.1, 0.6).mul_(torch.randn_like(x).sign() if x.ndim > 1 else 1)
    return model


def self_attention(layer, x):
    return layer(x, x, x)[0]


def attending(x):
    return layers.MultiHeadAttention(2, 2)(x, x)


def conv_pair(axes, groups=1):
    window = (2, 3, 2)[:axes]
    return (
        (*[4] * axes, 4),
        lambda: Wrapped(getattr(nn, f"Conv{axes}d")(4, 4, window, groups=groups)),
        lambda r: nnx.Conv(4, 4, window, padding="VALID", feature_group_count=groups, rngs=r),
        lambda x: getattr(layers, f"Conv{axes}D")(4, window, groups=groups)(x),
    )


def transposed(axes, **flax):
    window = (2, 3)[:axes]
    return (
        (*[3] * axes, 4),
        lambda: Wrapped(getattr(nn, f"ConvTranspose{axes}d")(4, 4, window, 2)),
        lambda r: nnx.ConvTranspose(4, 4, window, (2,) * axes, padding="VALID", rngs=r, **flax),
        lambda x: getattr(layers, f"Conv{axes}DTranspose")(4, window, 2)(x),
    )


# The shape of an input, and the layer in PyTorch, NNX and Keras.
CASES = {
    "conv1d": conv_pair(1),
    "conv3d": conv_pair(3),
    "grouped": conv_pair(2, groups=2),
    "depthwise": (
        (4, 4, 2),
        lambda: Wrapped(nn.Conv2d(2, 4, 2, groups=2)),
        lambda r: nnx.Conv(2, 4, (2, 2), padding="VALID", feature_group_count=2, rngs=r),
        lambda x: layers.DepthwiseConv2D(2, depth_multiplier=2)(x),
    ),
    "separable": (
        (4, 2),
        lambda: Wrapped(
            nn.Sequential(nn.Conv1d(2, 2, 3, groups=2, bias=False), nn.Conv1d(2, 3, 1))
        ),
        None,
        lambda x: layers.SeparableConv1D(3, 3)(x),
    ),
    "transposed1d": transposed(1),
    "transposed2d": transposed(2),
    "transposed_kernel": (*transposed(2, transpose_kernel=True)[:3], None),
    "group_norm": (
        (3, 4),
        lambda: Wrapped(nn.GroupNorm(2, 4)),
        lambda r: nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=r),
        lambda x: layers.GroupNormalization(2, epsilon=1e-5)(x),
    ),
    "rms_norm": (
        (4,),
        lambda: nn.RMSNorm(4, 1e-6),
        lambda r: nnx.RMSNorm(4, rngs=r),
        lambda x: layers.RMSNormalization(epsilon=1e-6)(x),
    ),
    "attention": (
        (3, 4),
        lambda: Wrapped(nn.MultiheadAttention(4, 2, batch_first=True), self_attention),
        None,
        attending,
    ),
    "split_attention": (
        (3, 4),
        lambda: Wrapped(
            nn.MultiheadAttention(4, 2, kdim=2, vdim=2, batch_first=True),
            lambda layer, x: layer(x, x[..., :2], x[..., 2:])[0],
        ),
        None,
        lambda x: layers.MultiHeadAttention(2, 2)(x, x[..., 2:], x[..., :2]),
    ),
    "gru": (
        (3, 4),
        lambda: models.TorchRecurrent(nn.GRU),
        None,
        lambda x: layers.GRU(4, return_sequences=True, unroll=True)(x),
    ),
    "bidirectional": (
        (3, 4),
        lambda: models.TorchRecurrent(nn.GRU, bidirectional=True),
        None,
        lambda x: layers.Bidirectional(layers.GRU(4, return_sequences=True, unroll=True))(x),
    ),
}


def functional(shape, body):
    inputs = keras.Input(shape)
    return keras.Model(inputs, body(inputs))


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        (name, x)
        for name, case in CASES.items()
        for x, y in zip(("jax", "keras"), case[2:], strict=True)
        if y
    ],
)
def test_layer(name, framework):
    shape, in_torch, in_jax, in_keras = CASES[name]
    builders = {
        "torch": in_torch,
        "jax": lambda rngs: nnx.eval_shape(lambda: in_jax(nnx.Rngs(0))),
        "keras": lambda: functional(shape, in_keras),
    }
    source, target, back = (kit.make(x, builders) for x in ("torch", framework, "torch"))
    randomized(source.model)
    target.load(source.export())
    x = kit.batch(shape, 0)
    np.testing.assert_allclose(target.predict(x), source.predict(x), atol=2e-6)
    back.load(target.export())
    kit.assert_same_bits(back.export(), source.export())


def test_a_grouped_transposed_kernel_holds_each_group_as_an_ungrouped_one_would():
    whole, half = nn.ConvTranspose1d(4, 6, 2, groups=2), nn.ConvTranspose1d(2, 3, 2)
    half.weight.data = whole.weight.data[2:]
    a, b = (agnostic_torch.export_run(x)["layers"][""]["tensors"]["kernel"] for x in (whole, half))
    np.testing.assert_array_equal(a["value"][..., 3:], b["value"])


@pytest.mark.parametrize(
    ("kind", "cell"), [(nn.LSTM, linen.OptimizedLSTMCell), (nn.GRU, linen.GRUCell)]
)
def test_stacked_cells_of_linen(kind, cell):
    source = kit.Torch(models.TorchRecurrent(kind, num_layers=2))
    module, x = linen.Sequential([linen.RNN(cell(4)), linen.RNN(cell(4))]), kit.batch((3, 4), 0)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    variables, _ = agnostic_jax.import_run(source.export(), shapes)
    np.testing.assert_allclose(jax.jit(module.apply)(variables, x), source.predict(x), atol=1e-6)


def test_packed_cells_of_nnx():
    source = kit.Torch(models.TorchRecurrent())
    target = kit.Jax(nnx.RNN(nnx.OptimizedLSTMCell(4, 4, rngs=nnx.Rngs(0))))
    target.load(source.export())
    x = kit.batch((3, 4), 0)
    np.testing.assert_allclose(target.predict(x), source.predict(x), atol=1e-6)


def test_the_gru_of_nnx_lacks_a_bias():
    source = kit.Torch(models.TorchRecurrent(nn.GRU))
    target = kit.Jax(nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0))))
    with pytest.raises(ag.PortError, match="no place for the run's hidden_bias_n"):
        target.load(source.export())
    source.load(target.export())
    x = kit.batch((3, 4), 0)
    np.testing.assert_allclose(target.predict(x), source.predict(x), atol=1e-6)


def test_a_gru_that_resets_first_is_another_function():
    target = kit.Keras(models.keras_recurrent(layers.GRU(4, reset_after=False)))
    with pytest.raises(ag.PortError, match="needs reset_after=True"):
        target.load(kit.Torch(models.TorchRecurrent(nn.GRU)).export(), approximate=True)


class Conv1D(nn.Module):
    """A dense layer with the name and layout of GPT-2's."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight, self.bias = (
            nf,
            *map(nn.Parameter, (torch.randn(nx, nf), torch.randn(nf))),
        )


def test_a_packed_dense_layer_becomes_query_key_and_value():
    source = nn.ModuleDict({"c_attn": Conv1D(12, 4), "c_proj": Conv1D(4, 4)})
    target = nn.MultiheadAttention(4, 2)
    run = agnostic_torch.export_run(source, roles={"c_attn": "qkv"})
    agnostic_torch.import_run(run, target, names={"c_attn": "", "c_proj": "out"})
    assert torch.equal(target.in_proj_weight, source["c_attn"].weight.T)
    assert torch.equal(target.in_proj_bias, source["c_attn"].bias)
    assert torch.equal(target.out_proj.weight, source["c_proj"].weight.T)


def language_model(tied=True, bias=False):
    model = nn.ModuleDict({"head": nn.Linear(4, 4, bias), "words": nn.Embedding(4, 4)})
    if tied:
        model["head"].weight = model["words"].weight
    return model


class TestTies:
    def test_a_tied_tensor_is_held_once_and_stays_tied(self):
        source, target = language_model(), language_model()
        run = agnostic_torch.export_run(source)
        assert run["layers"]["head"]["tensors"]["kernel"]["tied"] == ["words", "embedding"]
        agnostic_torch.import_run(run, target)
        assert target["head"].weight is target["words"].weight
        assert torch.equal(target["head"].weight, source["head"].weight)

    def test_the_other_model_may_have_only_the_embedding_and_a_bias(self):
        source, back = language_model(bias=True), language_model(bias=True)
        like = {"embed": {"embedding": jnp.zeros((4, 4))}, "logit_bias": jnp.zeros(4)}
        params, _ = agnostic_jax.import_run(agnostic_torch.export_run(source), like)
        np.testing.assert_array_equal(params["embed"]["embedding"], source["words"].weight.data)
        agnostic_torch.import_run(agnostic_jax.export_run(params), back)
        assert all(map(torch.equal, back.parameters(), source.parameters()))

    def test_an_untied_target_gets_a_copy_but_would_train_differently(self):
        source, target = language_model(), language_model(tied=False)
        run = agnostic_torch.export_run(source, torch.optim.Adam(source.parameters()))
        with pytest.raises(ag.PortError, match="in the run it is tied to 'words'"):
            agnostic_torch.import_run(run, target, torch.optim.Adam(target.parameters()))
        with pytest.warns(UserWarning, match="tied"):
            agnostic_torch.import_run(run, target)
        assert torch.equal(target["head"].weight, source["words"].weight)

    def test_two_tensors_do_not_fit_in_one(self):
        run = agnostic_torch.export_run(language_model(tied=False))
        with pytest.raises(ag.PortError, match="the run has two tensors"):
            agnostic_torch.import_run(run, language_model(), approximate=True)


class Branching(nn.Module):
    """Code that `torch.fx` cannot follow."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(2, 2, 2), nn.Linear(6, 3)

    def forward(self, x):
        x = self.conv(x.movedim(-1, 1))
        return self.head(x.flatten(1)) if x.sum() != 0 else x


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(2, (2,), padding="VALID", name="features")(x)
        return linen.Dense(3, name="classes")(x.reshape(len(x), -1))


class TestFlatten:
    x = kit.batch((4, 2), 0)

    def test_a_flatten_that_nobody_can_see_must_be_stated(self):
        source, shapes = (
            kit.Torch(Branching()),
            jax.eval_shape(LinenNet().init, jax.random.key(0), self.x),
        )
        with pytest.raises(ag.PortError, match=r"'classes': .* 'flatten:2'"):
            agnostic_jax.import_run(source.export(), shapes)
        variables, _ = agnostic_jax.import_run(
            source.export(), shapes, roles={"classes": "flatten:2"}
        )
        np.testing.assert_allclose(
            LinenNet().apply(variables, self.x), source.predict(self.x), atol=1e-6
        )
        kept, _ = agnostic_jax.import_run(source.export(), shapes, roles={"classes": "dense"})
        np.testing.assert_array_equal(
            kept["params"]["classes"]["kernel"], source.model.head.weight.data.T
        )

    @pytest.mark.parametrize("between", [[], [layers.Permute((2, 1))]], ids=["plain", "permuted"])
    def test_one_model_that_shows_its_flatten_is_enough(self, between):
        source = kit.Torch(Branching())
        steps = [
            keras.Input((4, 2)),
            layers.Conv1D(2, 2),
            *between,
            layers.Flatten(),
            layers.Dense(3),
        ]
        target = kit.Keras(keras.Sequential(steps))
        target.load(source.export())
        np.testing.assert_allclose(target.predict(self.x), source.predict(self.x), atol=1e-6)

    @pytest.mark.parametrize(
        ("between", "channels"),
        [
            (lambda x: x.view(x.size(0), -1), 2),
            (lambda x: torch.flatten(x.relu(), start_dim=1), 2),
            (lambda x: x.flatten(2), None),
            (lambda x: torch.cat([x, x], 1).flatten(1), None),
            (lambda x: nn.functional.adaptive_avg_pool1d(x, 1).flatten(1), 0),
        ],
    )
    def test_only_a_whole_map_counts_as_flattened(self, between, channels):
        parts = nn.ModuleDict({"conv": nn.Conv1d(2, 2, 2), "head": nn.Linear(6, 3)})
        model = Wrapped(parts, lambda parts, x: parts["head"](between(parts["conv"](x))))
        assert agnostic_torch.export_run(model)["layers"]["layer.head"]["channels"] == channels

    def test_a_norm_after_the_flatten_is_reordered_too(self):
        body = nn.Sequential(
            nn.Conv1d(2, 2, 2), nn.Flatten(), nn.LayerNorm(6, 1e-3), nn.Linear(6, 3)
        )
        source = kit.Torch(randomized(Wrapped(body, lambda layer, x: layer(x.permute(0, 2, 1)))))
        steps = [
            layers.Conv1D(2, 2),
            layers.Flatten(),
            layers.LayerNormalization(),
            layers.Dense(3),
        ]
        target = kit.Keras(keras.Sequential([keras.Input((4, 2)), *steps]))
        target.load(source.export())
        np.testing.assert_allclose(target.predict(self.x), source.predict(self.x), atol=2e-6)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.positions = (
            nn.Parameter(torch.randn(3, 3)),
            nn.Parameter(torch.randn(3, 3)),
        )
        self.gain = nn.Parameter(torch.randn(3))
        self.register_buffer("mask", torch.ones(3, 3))


@pytest.mark.parametrize(("role", "turned"), [("dense", True), ("dense:in,out", False)])
def test_roles_say_what_a_custom_layer_holds(role, turned):
    source = nn.ModuleDict({"mix": Custom()})
    roles = {"mix": role, "*.positions": "array", "*.mask": "skip"}
    like = {"mix": {"w": jnp.zeros((3, 3))}, "positions": jnp.zeros((3, 3)), "gain": jnp.zeros(3)}
    run = agnostic_torch.export_run(source, roles=roles)
    params, _ = agnostic_jax.import_run(run, like, roles={"mix": "dense", "positions": "array"})
    custom = source["mix"].requires_grad_(False)
    np.testing.assert_array_equal(params["mix"]["w"], custom.weight.T if turned else custom.weight)
    np.testing.assert_array_equal(params["positions"], custom.positions)
    np.testing.assert_array_equal(params["gain"], custom.gain)


def test_settings_that_differ_are_reported():
    source = nn.Sequential(nn.Conv1d(2, 2, 3, 2, 1), nn.BatchNorm1d(2), nn.GroupNorm(1, 2))
    steps = [
        layers.Conv1D(2, 3, 2, "same"),
        layers.BatchNormalization(),
        layers.GroupNormalization(2),
    ]
    with pytest.warns(UserWarning) as caught:
        agnostic_tensorflow.import_run(
            agnostic_torch.export_run(source), keras.Sequential([keras.Input((4, 2)), *steps])
        )
    (warning,) = caught
    assert warning.filename == __file__
    for text in (
        "'conv1d': padding, as far as the layer itself shows it, is [[1, 1]] in the run and same",
        "'batch_normalization', 'group_normalization': eps is 1e-05 in the run and 0.001",
        "as the weight of the new value, is 0.1 in the run and 0.01 in the target",
        "groups is 1 in the run and 2 in the target",
    ):
        assert text in str(warning.message)


class Upsampling(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.ConvTranspose(2, (2,), padding="VALID", transpose_kernel=True, name="up")(x)
        return linen.BatchNorm(True, momentum=0.9, epsilon=1e-3, name="bn")(x)


def test_a_linen_module_shows_what_its_variables_do_not():
    source = kit.Torch(
        randomized(Wrapped(nn.Sequential(nn.ConvTranspose1d(2, 2, 2), nn.BatchNorm1d(2, 1e-3)))),
        lambda model: torch.optim.Adam(model.parameters()),
    )
    x, tx = kit.batch((3, 2), 0), optax.adam(1e-3)
    source.train((3, 2), range(2))
    shapes = jax.eval_shape(Upsampling().init, jax.random.key(0), x)
    state = jax.eval_shape(tx.init, shapes["params"])
    names = {"layer.0": "up", "layer.1": "bn"}
    with pytest.raises(ag.PortError, match=r"is a conv layer, but .* is a conv_transpose layer"):
        agnostic_jax.import_run(source.export(), shapes, names=names)
    with pytest.warns(UserWarning, match="running_variance"):
        variables, state = agnostic_jax.import_run(
            source.export(), shapes, state, tx=tx, module=Upsampling(), example=x
        )
    np.testing.assert_allclose(Upsampling().apply(variables, x), source.predict(x), atol=2e-6)
    assert state[0].count == 2
