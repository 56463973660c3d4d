"""Norms of any class, and padding: an import is silent just where the outputs agree."""

import itertools

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P
from transformers.models.t5.modeling_t5 import T5LayerNorm

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from port import kit, models
from port.optimizers import moved, ox, pt


class OwnNorm(nnx.Module):
    """Gemma's, as a port would write it."""

    def __init__(self):
        self.scale = nnx.Param(np.zeros(4, "float32"))

    def __call__(self, x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + self.scale)


class Vector(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.weight, self.function, self.calls = nn.Parameter(torch.ones(4)), forward, 0

    def forward(self, x):
        self.calls += 1
        return self.function(x) * self.weight


def described(norm):
    (layer,) = agnostic_torch.export_run(norm)["layers"].values()
    return layer["kind"], layer["settings"]


def test_a_norm_is_known_by_what_it_computes():
    hidden = Vector(lambda x: nn.functional.rms_norm(x, [4], eps=3e-12))
    assert described(hidden) == ("rms_norm", {"eps": 3e-12})
    assert hidden.calls == 0
    assert described(LlamaRMSNorm(4, 1e-5).bfloat16()) == ("rms_norm", {"eps": 1e-5})
    assert described(T5LayerNorm(4, 2.0**-23)) == ("rms_norm", {"eps": 2.0**-23})
    assert described(GemmaRMSNorm(4)) == ("rms_norm", {"eps": 1e-6, "scale_offset": 1})
    assert described(NemotronLayerNorm1P(4)) == ("layer_norm", {"eps": 1e-5, "scale_offset": 1})


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x,
        lambda x: x * 0,
        lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda x: x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt(),
        lambda x: x.view(7),
        torch.rand_like,
    ],
)
def test_what_only_looks_like_one_stays_an_array(forward):
    before = torch.get_rng_state()
    assert described(Vector(forward)) == ("array", {})
    assert torch.equal(torch.get_rng_state(), before)


def test_another_eps_is_reported():
    with pytest.warns(UserWarning, match="eps is 1e-05 in the run and 1e-06"):
        agnostic_jax.import_run(
            agnostic_torch.export_run(LlamaRMSNorm(4, 1e-5)), nnx.RMSNorm(4, rngs=nnx.Rngs(0))
        )


GEMMA = {"torch": lambda: GemmaRMSNorm(4), "jax": lambda rngs: nnx.RMSNorm(4, rngs=rngs)}


@pytest.mark.parametrize("back", [False, True])
def test_one_plus_the_scale_moves_as_the_scale(back):
    sides = pt("Adam"), ox(optax.adam(0.05))
    assert moved(*(sides[::-1] if back else sides), GEMMA, (4,)) == (pytest.approx(0, abs=1e-4), "")
    source, target = (kit.make(x[0], GEMMA, x[1]) for x in (sides[::-1] if back else sides))
    source.train((4,), range(2))
    target.load(source.export())
    x = kit.batch((4,), 0)
    np.testing.assert_allclose(target.predict(x), source.predict(x), rtol=1e-5)


def test_but_its_weight_decay_needs_a_norm_of_the_same_kind():
    source, tx = (
        kit.make("torch", GEMMA, pt("AdamW", weight_decay=0.5)[1]),
        optax.adamw(0.05, weight_decay=0.5),
    )
    source.train((4,), range(3))
    run = source.export()
    with pytest.raises(
        ag.PortError, match="weight decay would draw one gain to 1 and the other to 0"
    ):
        kit.make("jax", GEMMA, tx).load(run)
    target = kit.Jax(OwnNorm(), tx)
    target.load(run, roles={"": "rms_norm:1+scale"})
    np.testing.assert_allclose(*(x.train((4,), range(3, 9)) for x in (target, source)), rtol=1e-5)
    averaged = ag.optim.Lookahead(ag.optim.SGD(0.1))
    with pytest.raises(ag.PortError, match="which the state may hold"):
        kit.make("jax", GEMMA, averaged).load(
            kit.make("torch", GEMMA, averaged).export(), approximate=True
        )


def test_a_norm_of_an_unknown_class_takes_the_vector_as_it_is():
    source = nn.ModuleDict({"a": GemmaRMSNorm(4), "b": LlamaRMSNorm(4)})
    nn.init.constant_(source["a"].weight, 0.25)
    run, target = agnostic_torch.export_run(source), nnx.Dict(a=OwnNorm(), b=OwnNorm())
    for names in ({"*.weight": "*.scale"}, {"a": "a", "b": "b"}):
        with pytest.warns(UserWarning, match=r"'a\.scale': the run's norm multiplies by 1 \+ its"):
            agnostic_jax.import_run(run, target, names=names)
        assert [float(target[x].scale[0]) for x in "ab"] == [0.25, 1.0]
    assert ag.port.unpack(run)[0]["a"]["scale"][0] == 1.25


def test_adding_one_in_half_precision_is_a_rounding():
    source = GemmaRMSNorm(4).bfloat16()
    nn.init.constant_(source.weight, 2.0**-10)
    with pytest.raises(ag.PortError, match="rounded to bfloat16"):
        agnostic_torch.import_run(agnostic_torch.export_run(source), nn.RMSNorm(4, 1e-6).bfloat16())


def flax_conv(size, stride, padding, layer=nnx.Conv, **options):
    return kit.Jax(layer(1, 1, (size,), stride, padding=padding, rngs=nnx.Rngs(0), **options))


def keras_conv(*steps):
    return kit.Keras(keras.Sequential([keras.Input((None, 1)), *steps]))


def torch_conv(layer):
    return kit.Torch(models.Wrapped(layer))


def convolutions():
    layers = keras.layers
    for padding, mode in [
        (0, "zeros"),
        (1, "zeros"),
        (1, "circular"),
        (1, "reflect"),
        (1, "replicate"),
    ]:
        yield torch_conv(nn.Conv1d(1, 1, 3, padding=padding, padding_mode=mode))
    for padding in ("SAME", "SAME_LOWER", "CIRCULAR", "REFLECT", "CAUSAL", [(2, 0)], 1):
        yield flax_conv(3, 1, padding)
    for padding in ("valid", "same", "causal"):
        yield keras_conv(layers.Conv1D(1, 3, padding=padding))
    yield keras_conv(layers.ZeroPadding1D((2, 0)), layers.Conv1D(1, 3))


def strided():
    yield from (torch_conv(nn.Conv1d(1, 1, 3, 2, padding)) for padding in (0, 1))
    yield from (flax_conv(3, 2, padding) for padding in ("SAME", "VALID"))
    yield keras_conv(keras.layers.Conv1D(1, 3, 2, "same"))


def transposed():
    for padding, more in [(0, 0), (1, 0), (1, 1), (0, 1)]:
        yield torch_conv(nn.ConvTranspose1d(1, 1, 3, 2, padding, more))
    for padding in ("SAME", "VALID", [(1, 2)], "CIRCULAR"):
        yield flax_conv(3, 2, padding, nnx.ConvTranspose)
    for padding, more in [("same", None), ("valid", None), ("same", 0), ("same", 1), ("valid", 1)]:
        yield keras_conv(keras.layers.Conv1DTranspose(1, 3, 2, padding, output_padding=more))


@pytest.mark.parametrize("family", [convolutions, strided, transposed])
def test_padding_is_reported_just_where_the_outputs_differ(family):
    sides, x = list(family()), kit.batch((6, 1), 0)
    with kit.reported():
        for side in sides:
            side.load(sides[0].export())
    outputs = [
        np.asarray(side.model(x)) if isinstance(side, kit.Jax) else side.predict(x)
        for side in sides
    ]
    runs = [side.export() for side in sides]
    for (i, a), (j, b) in itertools.combinations(enumerate(outputs), 2):
        with kit.reported() as said:
            sides[j].load(runs[i])
        assert ("padding" in said[0]) != (a.shape == b.shape and np.allclose(a, b, atol=1e-6)), (
            i,
            j,
        )


def test_a_keras_normalization_takes_the_runs_statistics():
    source, target = (
        keras.Sequential([keras.Input((3,)), keras.layers.Normalization()]) for _ in range(2)
    )
    source.layers[0].adapt(x := 5 * kit.batch((3,), 0) + 2)
    agnostic_tensorflow.import_run(agnostic_tensorflow.export_run(source), target)
    np.testing.assert_array_equal(target(x), source(x))


@pytest.mark.filterwarnings("ignore:The gradient of .* is sparse")
@pytest.mark.parametrize(("name", "differs"), [("SGD", False), ("Adagrad", True)])
def test_kerass_sparse_gradients_are_reported_just_where_the_steps_differ(name, differs):
    source = keras.Sequential([keras.Input((3,), dtype="int32"), keras.layers.Embedding(2, 2)])
    source.compile(getattr(keras.optimizers, name)(0.5), "mse")
    target = keras.models.clone_model(source)
    rule = getattr(ag.optim, name)(0.5, like="keras")
    target.compile(agnostic_tensorflow.KerasOptimizer(rule), "mse")
    with kit.reported() as said:
        run = agnostic_tensorflow.export_run(source, source.optimizer)
        agnostic_tensorflow.import_run(run, target, target.optimizer)
    for model in (source, target):
        model.train_on_batch(np.array([[0, 0, 1]]), np.ones((1, 3, 2)))
    alike = np.allclose(source.get_weights(), target.get_weights(), atol=1e-5)
    assert ("an index repeats" in said[0]) == differs == (not alike)
