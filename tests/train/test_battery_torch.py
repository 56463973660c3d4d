"""Styles of PyTorch model, trained by PyTorch's own loop and by the learner."""

import random

import numpy as np
import pytest

import agnostic as ag
from support import BACKENDS

if "torch" in BACKENDS:
    import torch

    import agnostic_torch
    from torch_styles import STYLES
else:
    STYLES = {}

EPOCHS = 3
# A large eps keeps Adam from blowing up the rounding in a gradient that is truly zero.
SETTINGS = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-3}


def seeded(make):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return make()


def train_natively(model, loss, data, valid):
    optimizer, history = torch.optim.AdamW(model.parameters(), **SETTINGS), []
    was_training = model.training
    for _ in range(EPOCHS):
        model.train()
        losses = []
        for batch in data:
            optimizer.zero_grad()
            value = loss(model, batch, None)
            value.backward()
            optimizer.step()
            losses.append(value.item())
        model.eval()
        with torch.no_grad():
            scores = [loss(model, batch, None).item() for batch in valid]
        history.append((np.mean(losses), np.mean(scores)))
    model.train(was_training)
    return history


def compare(make, loss, data, valid, compile=True, tolerance=2e-5):
    """Returns how the learner ran, after checking its history and all of the model's state."""
    native = seeded(make)
    start = {name: x.clone() for name, x in native.state_dict().items()}
    expected = train_natively(native, loss, data, valid)

    model = seeded(make)
    flags = [part.training for part in model.modules()]
    wrapped = agnostic_torch.trainable(model, loss)
    rule = ag.optim.AdamW(**SETTINGS)
    learner = ag.train.Learner(
        wrapped.loss_fn, wrapped.params, rule, wrapped.buffers, compile=compile
    )
    result = learner.fit(data, EPOCHS, valid=valid, renderer="silent")
    torch.testing.assert_close(model.state_dict(), start, rtol=0, atol=0)
    assert flags == [part.training for part in model.modules()]
    assert all(p.grad is None for p in model.parameters())

    wrapped.assign(result.model, result.buffers)
    history = [(x["loss"], x["valid_loss"]) for x in result.history]
    np.testing.assert_allclose(history, expected, rtol=tolerance)
    torch.testing.assert_close(model.state_dict(), native.state_dict(), rtol=0, atol=tolerance)
    assert max(abs(x - start[name]).max() for name, x in native.state_dict().items()) > 0.02
    return learner.execution


def squared_error(model, batch, ctx):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


@pytest.fixture
def double():
    """So that rounding cannot hide a small difference."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("name", STYLES)
def test_a_style_of_model(name, compile, double):
    make, runs = STYLES[name]
    x, y = torch.randn(2, 6, 16, 8, generator=torch.Generator().manual_seed(1))
    batches = list(zip(x, y, strict=True))
    execution = compare(make, squared_error, batches[:4], batches[4:], compile, 1e-10)
    assert execution == (runs if compile else "plain"), execution.reason


def transformer(family):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}
    sizes["initializer_range"] = 0.2
    if family == "gpt2":
        off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(**sizes, **off, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config), "c_attn"
    if family == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=32, num_key_value_heads=1)
        return transformers.LlamaForCausalLM(config), "q_proj"
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**sizes, **off, intermediate_size=32)
    return transformers.BertForMaskedLM(config), "query"


@pytest.mark.parametrize(
    "options",
    ["", "masks", "checkpointing", "masks reentrant", "masks lora", "masks lora checkpointing"],
)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"] if "torch" in BACKENDS else [])
def test_a_transformer(family, options):
    import peft

    def make():
        model, target = transformer(family)
        model.config.use_cache = False
        if "checkpointing" in options or "reentrant" in options:
            model.activation_checkpointing_enable({"use_reentrant": "reentrant" in options})
        if "lora" in options:
            adapter = peft.LoraConfig(r=2, target_modules=[target], fan_in_fan_out=family == "gpt2")
            model = peft.get_peft_model(model, adapter)
        return model

    generator = torch.Generator().manual_seed(1)
    batches = []
    for at, tokens in enumerate(torch.randint(1, 32, (4, 4, 8), generator=generator)):
        # The first batch has no padding, for which a model takes a shorter way.
        lengths = torch.randint(3, 9, (4, 1), generator=generator) if at else torch.full((4, 1), 8)
        mask = torch.arange(8) < lengths
        padded = {"attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
        batches.append(
            {"input_ids": tokens, "labels": tokens, **(padded if "masks" in options else {})}
        )

    execution = compare(
        make, lambda model, batch, ctx: model(**batch).loss, batches[:3], batches[3:]
    )
    if "masks" in options:
        assert execution == "eager" and "eagerly" in execution.reason


@pytest.mark.parametrize("compile", [True, False] if "torch" in BACKENDS else [])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rotary_frequencies_that_follow_the_length(dtype, compile):
    """One buffer is bound to another at each short batch, and to float32 values at a long one."""
    import transformers

    def make():
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        config = transformer("llama")[0].config
        config.update({"max_position_embeddings": 6, "rope_parameters": rope, "use_cache": False})
        return transformers.LlamaForCausalLM(config).to(getattr(torch, dtype))

    generator = torch.Generator().manual_seed(1)
    batches = [torch.randint(1, 32, (4, n), generator=generator) for n in (4, 9, 12, 5, 8)]
    compare(make, lambda m, x, ctx: m(x, labels=x).loss, batches[:4], batches[4:], compile)
