"""Spelled-out formulas become single calls, and those that only look alike do not."""

import math

import numpy as np
import pytest

import agnostic as ag
from agnostic.port._graph._model import run_graph
from agnostic.port._graph._simplify import simplified
from agnostic.port._internal import Builder, DType, Frame, Size, noted

ROWS, TIME = Size("x_0"), Size("x_1")
SHAPE = (ROWS, TIME, 8)


def ops(formula, length=5):
    """The calls that are left of `formula(g, x, w)`, whose results must stay as they were."""
    g, rng = Builder(), np.random.default_rng(0)
    g.scope = (Frame("layer", "Layer"),)
    x, w = g.input("x", SHAPE, "float32"), noted(g.weight("w"), (8,), "float32")
    y = formula(g, x, w)
    graph = g.graph({"x": x}, y, {})
    for node in graph.walk():
        node.dtype = node.dtype or "float32"
    params = {"w": rng.normal(size=8).astype("float32")}
    inputs = {"x": rng.normal(size=(2, length, 8)).astype("float32")}
    expected, _ = run_graph(graph, {}, params, {}, inputs, None)
    graph = simplified(graph)
    got, _ = run_graph(graph, {}, params, {}, inputs, None)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)
    calls = [node for node in graph.walk() if node.op not in ("input", "weight")]
    assert all(node.scope == g.scope for node in calls)
    return [node.op for node in calls]


def root(g, x, axis=-1, power=2.0):
    return g.xp.sqrt(g.xp.mean(x**power, axis=axis, keepdims=True) + 1e-2)


def tanh_gate(g, x, cubic=0.044715):
    return 1.0 + g.xp.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3.0))


def rms_then_gain(g, x, w):
    return w * noted(x * (1.0 / root(g, x)), SHAPE, "float32")


FORMULAS = [
    ("nn.rms_norm", rms_then_gain),
    ("nn.rms_norm", lambda g, x, w: x * (w / root(g, x, (2,)))),
    ("nn.rms_norm", lambda g, x, w: x / root(g, x)),
    ("nn.gelu", lambda g, x, w: 0.5 * x * tanh_gate(g, x)),
    ("nn.gelu", lambda g, x, w: x * (tanh_gate(g, x) / 2)),
    ("nn.gelu", lambda g, x, w: x * 0.5 * (1.0 + g.special.erf(x / math.sqrt(2)))),
    ("nn.gelu", lambda g, x, w: 0.5 * x * g.special.erfc(-x * math.sqrt(0.5))),
    ("nn.silu", lambda g, x, w: g.nn.sigmoid(x) * x),
]
NEAR_MISSES = [
    lambda g, x, w: x / root(g, x, axis=1),
    lambda g, x, w: x / root(g, x, power=4.0),
    lambda g, x, w: x * root(g, x),
    lambda g, x, w: x / root(g, x + 1.0),
    lambda g, x, w: x / (w * root(g, x)),
    lambda g, x, w: 0.5 * x * tanh_gate(g, x, 0.0447),
    lambda g, x, w: x * tanh_gate(g, x),
    lambda g, x, w: g.nn.sigmoid(1.702 * x) * x,
]


@pytest.mark.parametrize(("op", "formula"), FORMULAS)
def test_a_formula_becomes_one_call(op, formula):
    assert ops(formula) == [op]


@pytest.mark.parametrize("formula", NEAR_MISSES)
def test_a_formula_that_only_looks_alike_stays(formula):
    assert not {"nn.rms_norm", "nn.gelu", "nn.silu"} & set(ops(formula))


def test_calls_that_change_nothing_go():
    def formula(g, x, w):
        y = g.xp.astype(noted(x * 1.0, SHAPE, "float32"), DType("float32"))
        y = g.xp.permute_dims(g.xp.permute_dims(y, (1, 2, 0)), (2, 0, 1))
        return g.xp.sin(g.xp.reshape(g.xp.reshape(y, (-1,)), SHAPE))

    assert ops(formula) == ["xp.sin"]


def test_an_output_does_not_become_the_input_itself():
    assert ops(lambda g, x, w: x * 1.0) == ["xp.multiply"]


def test_the_body_of_a_scan_is_rewritten():
    def formula(g, x, w):
        def step(carry, xs):
            return [g.nn.sigmoid(carry[0]) * carry[0] * 1.0], []

        return g.scan(step, [x], [], 3)[0][0]

    assert ops(formula) == ["nn.silu", "scan", "item"]


def attention(axis=2, mask=lambda g, i, j: None):
    """Of four heads that share two. With `axis=1` those are tiled, and not repeated."""

    def formula(g, x, w):
        q = g.xp.permute_dims(g.xp.reshape(x, (ROWS, TIME, 4, 2)), (0, 2, 1, 3))
        k = noted(noted(q, (ROWS, 4, TIME, 2), "float32")[:, :2], (ROWS, 2, TIME, 2), "float32")
        k = g.xp.broadcast_to(g.xp.expand_dims(k, axis=axis), (ROWS, 2, 2, TIME, 2))
        k = noted(g.xp.reshape(k, q.shape), q.shape, "float32")
        j = noted(g.xp.arange(TIME, dtype=DType("int64")), (TIME,), "int64")
        if (allowed := mask(g, j[:, None], j)) is not None:
            allowed.dtype = "bool"
        return g.nn.scaled_dot_product_attention(q, k, k, attn_mask=allowed)

    return formula


@pytest.mark.parametrize("axis", [1, 2])
def test_only_repeated_heads_become_grouped(axis):
    assert ("xp.broadcast_to" in ops(attention(axis))) == (axis == 1)


@pytest.mark.parametrize(
    ("causal", "mask"),
    [
        (True, lambda g, i, j: j <= i),
        (True, lambda g, i, j: ~(i + 1 <= j)),
        (False, lambda g, i, j: j < i),
        (False, lambda g, i, j: (j <= i) & (j > i - 40)),
        (False, lambda g, i, j: (j <= i) & (j > i - 4096)),
        (False, lambda g, i, j: (j <= i) & g.xp.equal(j // 64, i // 64)),
        (False, lambda g, i, j: (j <= i) & (j + ROWS > i)),
    ],
)
def test_a_mask_goes_only_if_it_is_causal_at_every_size(causal, mask):
    assert ("xp.arange" not in ops(attention(mask=mask))) == causal


def test_a_llama_is_left_with_single_calls():
    import torch
    import transformers

    import agnostic_torch

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    source = transformers.LlamaModel(transformers.LlamaConfig(**sizes, **heads, use_cache=False))
    model = agnostic_torch.export_model(source.eval(), (torch.randint(16, (2, 3)),))
    nodes = model._graphs["eval"].nodes
    assert [x.op for x in nodes].count("nn.rms_norm") == 3
    (options,) = [x.kwargs for x in nodes if x.op == "nn.scaled_dot_product_attention"]
    assert options.keys() == {"scale", "is_causal", "enable_gqa"}
    tokens = torch.randint(16, (3, 7))
    got, expected = model.to("numpy")(ag.convert(tokens, "numpy")), source(tokens)[0].detach()
    np.testing.assert_allclose(got["last_hidden_state"], expected, atol=1e-5)
