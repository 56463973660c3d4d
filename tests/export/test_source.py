"""`source()` gives the model's own numbers, bit for bit, in code that someone can take over."""

import ast
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import agnostic as ag
from agnostic.port._internal import Size, formula
from export import graphs, kit
from export.graphs import BATCH, LENGTH, WIDTH, built, sample

LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"


def layers_of(model):
    """The code of the layers, without what every file has."""
    return model.source().partition("# What any")[0].partition("\ndef apply")[2]


def functions_of(model):
    return re.findall(r"^def (\w+)", layers_of(model), re.MULTILINE)


def applied(model):
    names = {}
    exec(compile(model.source(), "source.py", "exec"), names)
    return names["apply"]


def assert_same(ours, theirs):
    assert ag.tree.flatten(ours)[1] == ag.tree.flatten(theirs)[1]
    for x, y in zip(ag.tree.leaves(ours), ag.tree.leaves(theirs), strict=True):
        assert type(x) is type(y)
        if hasattr(x, "dtype"):
            x, y = (ag.get_backend(z).to_numpy(z) for z in (x, y))
            assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())
        else:
            assert x == y


def check(model, *args, **kwargs):
    """Compare both modes, and return the code."""
    apply, args = applied(model), args if args or kwargs else (sample(),)
    for train in (False, True):
        call = model.params, model.buffers, args, kwargs
        options = {"train": train, "key": ag.random.key(3)}
        assert_same(apply(*call, **options), model.apply(*call, **options))
    return layers_of(model)


def test_every_backend_gives_the_models_numbers(be_or_mlx):
    check(built(graphs.everything).to(be_or_mlx), sample(3, 2))


def test_it_compiles_and_gives_the_models_gradients(be):
    def gradient(model, apply, transform):
        be = ag.get_backend(model.params)

        def loss(params, x, key):
            outputs, buffers = apply(params, model.buffers, (x,), train=True, key=key)
            return be.xp.sum(outputs["all"] ** 2) + be.xp.sum(outputs["last"][0]), buffers

        call = model.params, be.asarray(sample()), ag.random.key(1, be)
        return transform(be.value_and_grad(loss, has_aux=True))(*call)

    model = built(graphs.everything)
    expected = gradient(model, model.apply, lambda function: function)
    assert kit.gap(gradient(model.to(be), applied(model), be.compile), expected) < 1e-5


def test_it_runs_by_itself_from_the_saved_weights(tmp_path):
    model = built(graphs.everything)
    model.save(tmp_path / "model.safetensors")
    text = ag.port.load_model(tmp_path / "model.safetensors").source()
    assert text == model.source()
    (tmp_path / "net.py").write_text(text)
    ag.snapshot.save(tmp_path / "x", sample())
    script = (
        "import sys, agnostic as ag, net; saved = ag.snapshot.load('model.safetensors')\n"
        "y, _ = net.apply(saved['params'], saved['buffers'], (ag.snapshot.load('x'),))\n"
        "ag.snapshot.save('y', y['all']); assert 'agnostic.port' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same(ag.snapshot.load(tmp_path / "y"), model(sample())["all"])


def test_it_uses_only_public_names_and_the_standard_library():
    text = built(graphs.everything).source()
    for x in ast.walk(ast.parse(text)):
        if isinstance(x, ast.Import):
            assert {y.name for y in x.names} <= {"agnostic", *sys.stdlib_module_names}
        elif isinstance(x, ast.ImportFrom) and x.module == "agnostic":
            assert {y.name for y in x.names} <= set(ag.__all__)
        elif isinstance(x, ast.ImportFrom):
            assert x.module.partition(".")[0] in sys.stdlib_module_names
    assert re.findall(r"(?<!self)\._\w+", text) == []


@pytest.mark.parametrize("seed", range(400 if LONG else 30))
def test_drawn_models_whose_blocks_nearly_repeat(seed):
    check(built(graphs.drawn(seed)), sample(2, 2))


def stack(count, block):
    def forward(net, x):
        values = [x * 2, x * 3]
        for at in range(count):
            with net.layer(f"blocks.{at}", "Block"):
                values.append(block(net, at, values))
        return values[-1]

    return built(forward)


def residual(net, x, scale=0.5):
    return x + net.dropout(net.g.xp.tanh(net.linear("up", x))) * scale


@pytest.mark.parametrize(
    "odd",
    [
        lambda net, values: residual(net, values[-1], 0.25),
        lambda net, values: residual(net, values[-2]),
        lambda net, values: residual(net, values[0]) + values[-1],
        lambda net, values: residual(net, values[-1]) * -1,
        lambda net, values: (net.g.key(), residual(net, values[-1]))[1],
        lambda net, values: values[-1] + net.dropout(net.linear("up", values[-1]), 0.5) * 0.5,
        lambda net, x: x[-1] + net.dropout(net.g.xp.tanh(net.linear("down", x[-1]))) * 0.5,
    ],
    ids=["number", "earlier", "first", "call", "unused draw", "dropout", "weight"],
)
@pytest.mark.parametrize("place", [0, 3, 6])
def test_a_block_that_only_looks_alike_is_not_merged(odd, place):
    model = stack(7, lambda net, at, x: odd(net, x) if at == place else residual(net, x[-1]))
    assert "for i in range(" in check(model)


def flat(count):
    """As a plain function of JAX is: no layers, and only the weights' names to go by."""

    def forward(net, x):
        for at in range(count):
            x = x + net.g.xp.tanh(x @ net.weight(f"layers[{2 * at + 1}].w", WIDTH, WIDTH))
        return x

    return built(forward)


def with_derived_keys(count):
    """As Flax does it: every key is folded from one, before the first layer runs."""

    def forward(net, x):
        g = net.g
        root = g.key()
        for at, key in enumerate([g.random.fold(root, 20 * at + 7) for at in range(count)]):
            with net.layer(f"blocks[{at}]", "Block"):
                x = g.xp.tanh(net.linear("up", x))
                x = g.nn.dropout(x, key=g.random.fold(key, "split")) if net.train else x
        return x

    return built(forward)


def with_states(count):
    def forward(net, x):
        states = [x]
        with net.layer("encoder", "Encoder"):
            for at in range(count):
                with net.layer(f"blocks.{at}", "Block"):
                    states.append(residual(net, states[-1]))
        return {"states": tuple(states)}

    return built(forward)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: stack(n, lambda net, at, x: net.batch_norm("norm", residual(net, x[-1]))),
        lambda n: stack(n, lambda net, at, x: residual(net, x[-1], [0.5, 0.25][at % 2])),
        lambda n: stack(n, lambda net, at, x: residual(net, x[-1], 0.5 if at else 0.25)),
        lambda n: stack(n, lambda net, at, x: net.linear("up", x[-1]) * x[-2] - x[0]),
        lambda n: stack(n, lambda net, at, x: net.recurrent("rnn", x[-1], dropout=True)),
        flat,
        with_states,
        with_derived_keys,
    ],
    ids=["alike", "alternating", "other first", "two back", "scans", "flat", "all states", "keys"],
)
def test_the_length_does_not_grow_with_the_blocks(make):
    short, long = check(make(8), sample() / 10), layers_of(make(40))
    assert re.sub(r"\d+", "0", long) == re.sub(r"\d+", "0", short)


def test_layers_that_differ_in_numbers_share_a_function():
    model = stack(4, lambda net, at, x: residual(net, x[-1], at / 4))
    assert 'block(m.at(f"blocks.{i}"), x, scale=(0.0, 0.25, 0.5, 0.75)[i])' in check(model)
    assert functions_of(model) == ["forward", "block"]


READABLE = '''
def forward(m, x):
    """The whole model."""
    x = x * 3
    for i in range(3):
        x = block(m.at(f"blocks.{i}"), x)
    return x


def block(m, x):
    """Block: blocks.0, and 2 more."""
    x = x + dropout(m, nn.gelu(nn.linear(x, m["up.weight"])), 0.25)
    return batch_norm(m.at("norm"), x)


def batch_norm(m, x):
    """BatchNorm: blocks.0.norm, and 2 more."""
    xp = m.xp
    batch, x_1 = x.shape[:2]
    x, mean, var = nn.batch_norm(xp.reshape(x, (-1, 3)), m["mean"], m["var"], training=m.train)
    if m.train:
        m.update("mean", mean)
        m.update("var", var)
    return xp.reshape(x, (batch, x_1, 3))
'''


def test_how_a_block_reads():
    def block(net, at, values):
        x = values[-1] + net.dropout(net.g.nn.gelu(net.linear("up", values[-1])))
        return net.batch_norm("norm", x)

    assert READABLE in check(stack(3, block))


@pytest.mark.parametrize(
    "name",
    [
        *("m", "xp", "nn", "x", "i", "key", "range", "class", "None", "apply", "dropout", "Scope"),
        *("", "/", "/a", "0", "a.b", "{x}", "a}{", "ｍ", "é\U0001f600\ud800", "\\", "\0", "xp."),
        '"""\nraise SystemExit\n"""',
        '")\nraise SystemExit  # ',
        "'); raise SystemExit; ('\r\x0c\u2028",
    ],
    ids=ascii,
)
def test_names_stay_text(name):
    def forward(net, x):
        for at in range(3):
            with net.layer(f"{name}{at}", name), net.layer(name, name):
                x = net.dropout(net.batch_norm(name, x)) * net.weight(name, WIDTH)
                x = x + net.weight(name, WIDTH, absolute=True)
        return {name: x, "text": name}

    model = built(forward, name=name, notes=[name])
    check(model, sample())
    assert model.source().isascii()
    assert "SystemExit" not in {getattr(x, "id", "") for x in ast.walk(ast.parse(model.source()))}


def test_a_step_of_a_scan_reads_from_outside_in_one_mode_only():
    def forward(net, x):
        outside = net.g.xp.sin(x[0]) if net.train else None

        def step(carry, row):
            return [carry[0] * 0.5 + (outside if net.train else row[0])], []

        return net.g.scan(step, [x[0]], [x], BATCH)[0]

    check(built(forward))


def test_operators_keep_their_grouping():
    def forward(net, x):
        xp, y = net.g.xp, net.g.xp.abs(x) + 0.5
        return [
            x - (y - x * 3),
            x / (y * (y + 1)),
            (-y) ** 2,
            -(y**2),
            (y**0.5) ** y,
            xp.pow(-2.0, xp.round(y)),
            xp.equal(x < y, y < 1),
            ~((x > 0) & (y > 1)) | (x > 1),
            x * (LENGTH - 1) - formula("-{} if {} > 3 else 2", BATCH, LENGTH),
            (x + y)[:, : formula("ceil({} / 2)", LENGTH), ::2] % 0.7,
            x * formula("{} and 3 or 0", LENGTH),
        ]

    check(built(forward))


@pytest.mark.parametrize("size", [0, 5, 300])
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint64", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_constants_keep_every_bit(dtype, size):
    dtype = np.dtype(ag.get_backend("numpy").native_dtype(dtype))
    values = np.frombuffer(np.random.default_rng(0).bytes(size * 8), dtype)[:size].copy()
    if dtype.kind == "b":
        values = values.view(np.uint8) > 127
    elif dtype.kind not in "iu" and size:
        with np.errstate(invalid="ignore"):
            values[np.isnan(values)] = 1
        values[:4] = [-0.0, np.inf, -np.inf, np.nan]
    check(built(lambda net, x: net.g.constant(values.reshape(1, size))))


def conditional(net, x):
    net.g.require(LENGTH <= 6)
    net.g.require(formula("12 % ({} - 1) == 0", LENGTH))
    if net.train:
        net.g.require(BATCH >= 2)
    return net.dropout(x * net.weight("scale", WIDTH))


@pytest.mark.parametrize(
    ("args", "kwargs", "options"),
    [
        ((sample(2, 7),), {}, {}),
        ((sample(2, 6),), {}, {}),
        ((sample(2, 1),), {}, {}),
        ((sample(1, 4),), {}, {"train": True, "key": ag.random.key(0)}),
        ((sample(0, 4),), {}, {}),
        ((sample()[..., :1],), {}, {}),
        ((sample()[0],), {}, {}),
        ((sample().astype(np.float64),), {}, {}),
        ((sample(),), {}, {"train": True}),
        ((sample(),), {"x": sample()}, {}),
        ((sample(),), {"mask": sample()}, {}),
        ((sample(), sample()), {}, {}),
        (sample(), {}, {}),
        ((), {}, {}),
    ],
)
def test_it_refuses_what_the_model_refuses(args, kwargs, options):
    model = built(conditional)
    for apply in (model.apply, applied(model)):
        assert apply(model.params, {}, (sample(1, 4),), {"mask": None})[0].shape == (1, 4, 3)
        with pytest.raises(ag.PortError):
            apply(model.params, {}, args, kwargs, **options)


def test_nested_inputs_fixed_values_and_axes_that_follow_from_others():
    def forward(net, x):
        pair = net.g.input("more.ids", (Size("x_0"), LENGTH * 2), "int64"), 1.5
        net.inputs |= {"more": {"ids": pair}, "flag": False}
        return x[..., 0] + net.g.cast(pair[0][:, ::2], "float32")

    model, ids = built(forward), np.ones((2, 8), np.int32)
    check(model, sample(), more={"ids": (ids, 1.5)})
    check(model, sample().tolist(), more={"ids": [ids.tolist(), 1.5]}, flag=False)
    for wrong in (
        {"more": {"ids": (ids[:, 1:], 1.5)}},
        {"more": {"ids": (ids[1:], 1.5)}},
        {"more": {"ids": (ids, 2.5)}},
        {"more": {"ids": (ids,)}},
        {"more": {"ids": (ids, 1.5), "other": None}},
        {"more": {"ids": (ids, 1.5)}, "flag": True},
    ):
        for apply in (model.apply, applied(model)):
            with pytest.raises(ag.PortError):
                apply({}, {}, (sample(),), wrong)


def test_a_model_without_a_training_mode_refuses_it():
    model = built(conditional, modes=["eval"])
    with pytest.raises(ag.PortError, match="only evaluation"):
        applied(model)(model.params, {}, (sample(),), train=True, key=ag.random.key(0))


ARCHITECTURES = {
    "llama": "llama_model llama_decoder_layer llama_attention llama_mlp",
    "resnet": "res_net_stage res_net_conv_layer batch_norm2d",
    "gpt2": "gpt2_model gpt2_block gpt2_attention conv1d gpt2_mlp",
    "bert": "bert_embeddings bert_layer bert_self_attention",
    "t5": "t5_layer_ff t5_dense_act_dense",
}


@pytest.mark.parametrize("name", list(ARCHITECTURES)[: None if LONG else 1])
def test_models_of_transformers(name):
    import agnostic_torch
    from export import architectures

    module, inputs = architectures.transformer(name)
    model = agnostic_torch.export_model(module, (), inputs(2, 8))
    code = check(model, **inputs(3, 11))
    check(model, **inputs(1, 5))
    assert set(ARCHITECTURES[name].split()) <= set(functions_of(model))
    assert max(map(len, model.source().splitlines())) <= 100
    assert "m.sizes" not in code.partition("\ndef ")[2]
    assert ("for i in range(" in code) == (name not in ("resnet", "t5"))
