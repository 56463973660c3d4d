"""Mistakes in a hand-written port of the Llama of `transformers`, each of which must be named."""

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import agnostic as ag
import agnostic_jax
import agnostic_torch

WORDS, WIDTH, HEADS, SHARED, SIZE, HIDDEN, PAD = 50, 48, 6, 2, 8, 40, 1
ROLES = {"*norm": "rms_norm"}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 512}


class Case(NamedTuple):
    """The original and its data."""

    side: str | None = None
    """Where the padding is."""
    scored: bool = False
    """Whether the loss counts padded positions."""
    mask_recorded: bool = True
    spread: float = 0.02
    rescaled: bool = False


class Code(NamedTuple):
    """How the port is written. The defaults are right."""

    layout: str | None = "halves"
    base: float = 1e4
    rescaled: bool = False
    rotates_keys: bool = True
    tile: bool = False
    causal: bool = True
    window: int = 99
    padding: str | None = "keys"
    scale: float = SIZE**-0.5
    activation: Any = "silu"
    swapped: bool = False
    swapped_weights: bool = False


@functools.cache
def original(case):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=SHARED,
        initializer_range=case.spread,
        rope_parameters={"rope_theta": 1e4, **(LLAMA_3 if case.rescaled else {})},
    )
    return transformers.LlamaForCausalLM(config)


def data(case):
    """Tokens, their mask, and each position's weight in the loss."""
    tokens = np.random.default_rng(0).integers(2, WORDS, (3, 11))
    mask = np.arange(11) < np.array([[11], [7], [9]] if case.side else [[11]] * 3)
    mask = mask[:, ::-1] if case.side == "left" else mask
    weights = (mask | case.scored).astype("float32")
    return np.where(mask, tokens, PAD), mask.astype("int64"), weights / weights.sum()


def loss_of(logits, weights):
    return (((logits - 1) ** 2).mean(-1) * weights).sum()


def rotated(xp, x, code):
    rates = code.base ** -(np.arange(0, SIZE, 2) / SIZE)
    if code.rescaled:
        smooth = np.clip((512 * rates / (2 * np.pi) - 1) / 3, 0, 1)
        rates = rates * (smooth + (1 - smooth) / 8)
    angles = xp.asarray((np.arange(x.shape[2])[:, None] * rates).astype("float32"))
    halves = code.layout == "halves"
    a, b = (x[..., : SIZE // 2], x[..., SIZE // 2 :]) if halves else (x[..., ::2], x[..., 1::2])
    pairs = [a * xp.cos(angles) - b * xp.sin(angles), b * xp.cos(angles) + a * xp.sin(angles)]
    return xp.stack(pairs, -2 if halves else -1).reshape(x.shape) if code.layout else x


def forward(xp, nn, m, code, tokens, mask):
    """The port, in the words that PyTorch and JAX share."""
    x = m.embed_tokens(tokens)
    h = m.input_layernorm(x)
    v, k, q = (
        f(h).reshape(*tokens.shape, -1, SIZE).swapaxes(1, 2) for f in (m.v_proj, m.k_proj, m.q_proj)
    )
    q, k = rotated(xp, q, code), rotated(xp, k, code) if code.rotates_keys else k
    heads = np.arange(HEADS) % SHARED if code.tile else np.arange(HEADS) // (HEADS // SHARED)
    back = np.subtract.outer(*[np.arange(tokens.shape[1])] * 2)
    allowed = xp.asarray(((back >= 0) | (not code.causal)) & (back < code.window))
    allowed = allowed & (mask[:, None, None, :] > 0) if code.padding else allowed
    allowed = allowed & (mask[:, None, :, None] > 0) if code.padding == "both" else allowed
    weights = nn.softmax(xp.where(allowed, q @ k[:, heads].mT * code.scale, -1e30), -1)
    x = x + m.o_proj((weights @ v[:, heads]).swapaxes(1, 2).reshape(x.shape))
    h = m.post_attention_layernorm(x)
    gate, up = (m.gate_proj(h), m.up_proj(h))[:: -1 if code.swapped else 1]
    activation = (
        getattr(nn, code.activation) if isinstance(code.activation, str) else code.activation
    )
    return m.lm_head(m.norm(x + m.down_proj(activation(gate) * up)))


def layers(embedding, dense, norm):
    sizes = {"q_proj": (WIDTH, WIDTH), "o_proj": (WIDTH, WIDTH), "lm_head": (WIDTH, WORDS)}
    sizes |= dict.fromkeys(("k_proj", "v_proj"), (WIDTH, SHARED * SIZE))
    sizes |= dict.fromkeys(("gate_proj", "up_proj"), (WIDTH, HIDDEN))
    sizes |= {"down_proj": (HIDDEN, WIDTH)}
    norms = {name: norm(WIDTH) for name in ("input_layernorm", "post_attention_layernorm", "norm")}
    return {"embed_tokens": embedding(WORDS, WIDTH), **norms} | {
        k: dense(*x) for k, x in sizes.items()
    }


def names(swapped=False):
    found = {f"model.layers.0.{x}.*": "*" for x in ("self_attn", "mlp")}
    found |= {"model.layers.0.*": "*", "model.*": "*"}
    crossed = {"model.layers.0.mlp.gate_proj": "up_proj", "model.layers.0.mlp.up_proj": "gate_proj"}
    return found | (crossed if swapped else {})


def record_torch(path, model, logits, case, roles=None):
    tokens, mask, weights = map(torch.from_numpy, data(case))
    recorder = agnostic_torch.Recorder(path, model, steps=1, roles=roles)
    given = {"input_ids": tokens, "attention_mask": mask}
    recorder.begin(transformers.BatchEncoding(given) if case.mask_recorded else tokens)
    model.zero_grad()
    loss = loss_of(logits(tokens, mask), weights)
    loss.backward()
    recorder.end(loss)


def torch_port(path, run, case, code):
    nn = torch.nn
    dense, norm = functools.partial(nn.Linear, bias=False), functools.partial(nn.RMSNorm, eps=1e-6)
    model = nn.ModuleDict(layers(nn.Embedding, dense, norm))
    agnostic_torch.import_run(run, model, names=names(code.swapped_weights))
    record_torch(path, model, functools.partial(forward, torch, nn.functional, model, code), case)


class FlaxLlama(nnx.Module):
    def __init__(self):
        shared = {"rngs": nnx.Rngs(0)}
        zeros = nnx.initializers.zeros  # a draw would be compiled for each shape
        embedding = functools.partial(nnx.Embed, embedding_init=zeros, **shared)
        dense = functools.partial(nnx.Linear, use_bias=False, kernel_init=zeros, **shared)
        for name, x in layers(embedding, dense, functools.partial(nnx.RMSNorm, **shared)).items():
            setattr(self, name, x)


def flax_port(path, run, case, code):
    def loss_fn(model, tokens, mask):
        return loss_of(forward(jnp, jax.nn, model, code, tokens, mask), weights)

    tokens, mask, weights = data(case)
    model = FlaxLlama()
    agnostic_jax.import_run(run, model, names=names(code.swapped_weights))
    recorder = agnostic_jax.Recorder(path, model, steps=1)
    recorder.begin(loss_fn, model, tokens, mask)
    recorder.end()


@pytest.fixture
def compare(tmp_path):
    """Gives the diff with the original as A, and that with the port as A."""

    def both_ways(case, code, port=torch_port):
        a, b, model = tmp_path / "a", tmp_path / "b", original(case)
        record_torch(a, model, lambda *given: model(*given).logits, case, ROLES)
        port(b, agnostic_torch.export_run(model, roles=ROLES), case, code)
        found = ag.port.diff(a, b, names=names())
        return found, ag.port.diff(b, a, names={y: x for x, y in found.names.items()})

    return both_ways


PLAIN, SHARP, LEFT = Case(), Case(spread=0.3), Case("left", spread=0.1)
RIGHT, RESCALED = Case("right", scored=True), Case(spread=0.2, rescaled=True)
HALVES, INTERLEAVED = "pairs the two halves of a head", "pairs neighbouring features (interleaved)"
REPEAT = "repeats each key and value head in place (repeat: 0, 0, 1, 1)"
TILE = "cycles through the key and value heads (tile: 0, 1, 0, 1)"
STRETCHED = "has rescaled frequencies, the first two in the ratio of base 10000"
LAYOUT, BASE = "the layout of rotary embeddings", "the base of rotary embeddings"
MASK, NONE = "hides the keys where A's batch[1] is 0", "has none"

# fmt: off
ATTENTION = {
    "interleaved": (PLAIN, Code("interleaved"), LAYOUT, HALVES, INTERLEAVED),
    "interleaved, sharp": (SHARP, Code("interleaved"), LAYOUT, HALVES, INTERLEAVED),
    "interleaved, padded": (LEFT, Code("interleaved", padding="both"), LAYOUT, HALVES, INTERLEAVED),
    "interleaved, rescaled": (
        RESCALED, Code("interleaved", rescaled=True), LAYOUT, HALVES, INTERLEAVED),
    "no rotation": (PLAIN, Code(None), LAYOUT, HALVES, "has no rotary embeddings"),
    "base": (PLAIN, Code(base=5e5), BASE, "has 10000", "has 500000"),
    "odd base": (SHARP, Code(base=23_400), BASE, "has 10000", "has 23400"),
    "not rescaled": (RESCALED, Code(), BASE, STRETCHED, "has 10000"),
    "tile": (PLAIN, Code(tile=True), "the order of grouped heads", REPEAT, TILE),
    "not causal": (SHARP, Code(causal=False), "the causal mask", "hides later positions", NONE),
    "left padding": (LEFT, Code(padding=None), "the padding mask", MASK, NONE),
    "right padding": (RIGHT, Code(padding=None), "the padding mask", MASK, NONE),
    "padding, seen in the tokens": (
        LEFT._replace(mask_recorded=False), Code(padding=None),
        "the padding mask", "hides the keys where A's batch[0] is 1", NONE),
    "no scale": (
        PLAIN, Code(scale=1.0), "the scale of attention's scores", "uses 1/√head size", "uses 1"),
}
# fmt: on
LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
PORTS = [(x, torch_port) for x in ATTENTION]
PORTS += [(x, flax_port) for x in ATTENTION if x == "tile" or (LONG and "tokens" not in x)]


@pytest.mark.parametrize(("name", "port"), PORTS)
def test_a_setting_of_attention_is_named_with_both_values(name, port, compare):
    case, code, setting, right, wrong = ATTENTION[name]
    found, back = compare(case, code, port)
    assert found.first.tensor == "model.layers.0.self_attn.o_proj.input", str(found)
    assert found.cause == f"{setting}: A {right}, and B {wrong}."
    assert back.cause == f"{setting}: A {wrong}, and B {right}."


def test_several_mistakes_are_all_named(compare):
    for found in compare(SHARP, Code("interleaved", 1e6, tile=True, causal=False), flax_port):
        assert found.cause.count(" Also ") == 3
        for part in (INTERLEAVED, "has 1000000", TILE, "the causal mask"):
            assert part in found.cause


@pytest.mark.parametrize("case", [PLAIN, LEFT])
@pytest.mark.parametrize(("name", "said"), [("gelu", "the exact GELU"), ("relu", "ReLU")])
def test_the_activation_of_a_gate_is_named(name, said, case, compare):
    found, back = compare(case, Code(activation=name))
    gate = "the activation of the gate 'model.layers.0.mlp.gate_proj'"
    assert found.cause == f"{gate}: A applies SiLU and B {said}."
    assert back.cause == f"the activation of the gate 'gate_proj': A applies {said} and B SiLU."


def test_gate_and_up_swapped_in_the_code(compare):
    found, back = compare(PLAIN, Code(swapped=True))
    assert found.first.tensor == "model.layers.0.mlp.down_proj.input"
    assert found.cause.startswith("the gate and up projections are swapped: A applies SiLU to 'mod")
    assert back.cause.endswith("A applies SiLU to 'up_proj', and B applies SiLU to 'gate_proj'.")


def test_gate_and_up_swapped_in_the_weights(compare):
    for found in compare(PLAIN, Code(swapped_weights=True)):
        assert found.first.stage == "start"
        assert found.cause.startswith("the gate and up projections are swapped: B's gate has")


def test_gate_and_up_swapped_in_name_only(compare):
    for found in compare(PLAIN, Code(swapped=True, swapped_weights=True)):
        assert found.cause.endswith("each paired with the other's counterpart. Pass names=.")


@pytest.mark.parametrize(
    ("case", "code", "port"),
    [
        (LEFT, Code(), flax_port),
        (SHARP, Code(), torch_port),
        (RESCALED, Code(rescaled=True), torch_port),
        (Case("right"), Code(padding="both"), torch_port),
        (Case("right"), Code(padding=None), torch_port),  # the causal mask hides it all
    ],
)
def test_a_correct_port_has_no_difference(case, code, port, compare):
    for found in compare(case, code, port):
        assert (found.first, found.cause) == (None, None), str(found)


UNKNOWN = [Code(rotates_keys=False), Code(window=6), Code(scale=0.37)]
UNKNOWN += [Code(activation=lambda x: x * torch.sigmoid(1.1 * x))]


@pytest.mark.parametrize(
    ("case", "code"), [*zip([PLAIN, LEFT, SHARP, PLAIN], UNKNOWN, strict=True)]
)
def test_another_mistake_is_found_and_gets_no_false_cause(case, code, compare):
    for found in compare(case, code):
        assert found.first.stage == "forward"
        assert found.cause is None


def test_padded_positions_that_the_loss_counts(compare):
    for found in compare(LEFT._replace(scored=True), Code()):
        assert found.cause.startswith("padding: only the positions where A's batch[1] is 0 differ.")
