"""A module in mixed precision, against PyTorch's own loop with autocast and a `GradScaler`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import agnostic as ag
import agnostic_torch
from support import only_if_long


class Net(nn.Module):
    """Batch statistics, attention, and an adapter beside a frozen bfloat16 weight."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8)
        self.base = nn.Linear(8, 8, dtype=torch.bfloat16).requires_grad_(False)
        self.adapter, self.head = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        h = self.norm(self.conv(x)).relu().mT
        h = self.base(h) + self.adapter(h)
        return self.head(F.scaled_dot_product_attention(h, h, h).mean(1))


def batches(count):
    draws = torch.Generator().manual_seed(0)
    return [
        (torch.randn(6, 3, 7, generator=draws), torch.randint(4, (6,), generator=draws))
        for _ in range(count)
    ]


def classified(model, batch, ctx=None):
    return F.cross_entropy(model(batch[0]), batch[1])


def native(model, loss, data, precision, *, lr=0.125, **scaling):
    """Trains `model`, and returns the steps that were skipped and the validation loss."""
    trained, dtype = [p for p in model.parameters() if p.requires_grad], getattr(torch, precision)
    optimizer, skipped = torch.optim.SGD(trained, lr), 0
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "float16", **scaling)
    for batch in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            value = loss(model, batch)
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        skipped += not all(p.grad.isfinite().all() for p in trained)
        nn.utils.clip_grad_value_(trained, 0.05)
        scaler.step(optimizer)
        scaler.update()
    with torch.no_grad(), torch.autocast("cpu", dtype):
        return skipped, loss(model.eval(), data[0]).item()


def check(model, loss, data, precision, *, lr=0.125, compile=True, **scaling):
    """The update is exact, so that no last bit can round a weight the other way."""
    own, rule = copy.deepcopy(model), ag.optim.Clip(ag.optim.SGD(lr=lr), value=0.05)
    skipped, valid = native(own, loss, data, precision, lr=lr, **scaling)
    rule = ag.optim.LossScale(rule, **scaling) if scaling else rule
    it = agnostic_torch.trainable(model, loss)
    learner = ag.train.Learner(
        it.loss_fn, it.params, rule, it.buffers, precision=precision, compile=compile, max_skipped=2
    )
    result = learner.fit(data, valid=data[:1], renderer="silent")
    ours, expected = result.model | result.buffers, own.state_dict()
    for name in expected.keys() & ours.keys():
        torch.testing.assert_close(ours[name], expected[name], rtol=0, atol=0)
    assert result.history[0]["skipped"] == skipped
    assert result.history[0]["valid_loss"] == pytest.approx(valid, abs=1e-6)
    return learner, skipped


@pytest.mark.parametrize("compile", [True, False])
def test_bfloat16_follows_autocast(compile):
    torch.manual_seed(0)
    learner, _ = check(Net(), classified, batches(30), "bfloat16", compile=compile)
    assert learner.execution != "eager"


@pytest.mark.parametrize("compile", [True, False])
def test_float16_follows_a_grad_scaler_through_overflows(compile):
    torch.manual_seed(0)
    scaling = {"init_scale": 2.0**23, "growth_interval": 4}
    _, skipped = check(Net(), classified, batches(40), "float16", compile=compile, **scaling)
    assert 6 < skipped < 20


def test_float16_scales_the_loss_before_the_backward_pass():
    """Unscaled, all of these gradients would be 0."""

    def faint(model, batch, ctx=None):
        return 1e-8 * classified(model, batch)

    torch.manual_seed(0)
    check(Net(), faint, batches(3), "float16", lr=2.0**20)


@only_if_long
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_llama_with_lora(precision, stored):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(stored)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4)).train()
    model.activation_checkpointing_enable()

    def loss(model, tokens, ctx=None):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    check(model, loss, list(torch.randint(50, (8, 2, 12))), precision)
