"""Modules whose forward pass changes them: caches, counters and constrained weights."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import agnostic as ag
from agnostic_torch import export_model
from export import kit


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.function = nn.Linear(4, 4), function
        self.teacher = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("table", torch.zeros(16, 4))
        self.register_buffer("mean", torch.zeros(4))
        self.filled, self.plain, self.log = 0, torch.zeros(4), []

    def forward(self, x):
        return self.function(self, x)


def unchanged(module, function):
    fresh = Stateful(function)
    own = [(x.filled, x.log, x.plain.tolist(), x.training) for x in (module, fresh)]
    kinds = [{k: type(x) for k, x in m.state_dict(keep_vars=True).items()} for m in (module, fresh)]
    values = kit.gap(module.state_dict(), fresh.state_dict())
    return own[0] == own[1] and kinds[0] == kinds[1] and values == 0


def cached_in_place(m, x):
    if m.filled < x.shape[1]:
        m.table[: x.shape[1]], m.filled = torch.arange(x.shape[1]).cos()[:, None], x.shape[1]
    return m.linear(x) * m.table[: x.shape[1]]


def cached_anew(m, x):
    if getattr(m, "bias", None) is None or m.bias.shape[0] < x.shape[1]:
        m.register_buffer("bias", torch.arange(x.shape[1]).sin()[:, None], persistent=False)
    m.last = m.linear(x)
    return m.last + m.bias[: x.shape[1]]


def averaged(m, x):
    y, old = m.linear(x), m.mean
    if m.training:
        m.mean = 0.5 * m.mean + y.detach().mean((0, 1))
        m.table.data = 0.5 * m.table + 1
    return y - old + m.table[0], old


def checkpointed(m, x):
    return checkpoint(m.linear, m.linear(x), use_reentrant=True)


@pytest.mark.parametrize("function", [cached_in_place, cached_anew, averaged, checkpointed])
def test_caches_and_assigned_buffers_follow_pytorch(function):
    module = Stateful(function)
    model = kit.reloaded(export_model(module, (torch.randn(2, 5, 4),)))
    assert unchanged(module, function)
    for length in 3, 9, 4:
        x = torch.randn(3, length, 4)
        y, model.buffers = model.apply(model.params, model.buffers, (x,), train=True)
        assert kit.gap(y, module(x)) < 1e-6


def test_a_layer_under_two_names_is_tied_and_keeps_its_parameters():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    module, weight = nn.Sequential(layer, nn.Tanh(), layer), layer.weight
    model = export_model(module, (x[:2],))
    assert layer.weight is weight and model.ties == {"2.weight": "0.weight", "2.bias": "0.bias"}
    assert max(kit.torch_gaps(model, kit.torch_results(module, (x,)), (x,))) < 1e-6


def renormed(m, x):
    m.linear.weight.data = m.linear.weight.data.clamp(-0.1, 0.1)
    return m.linear(x)


def clamped(m, x):
    m.linear.bias.data.clamp_(-0.1, 0.1)
    return m.linear(x)


def taught(m, x):
    m.teacher.weight.data = 0.9 * m.teacher.weight + 0.1 * m.linear.weight
    return m.linear(x) - m.teacher(x)


def shifted(m, x):
    m.plain += 1
    return m.linear(x)


def remembering(m, x):
    m.plain = 0.5 * m.plain + x.mean(0)
    return m.linear(x) + m.plain


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (renormed, "'linear.weight': it is written to"),
        (clamped, "'linear.bias': it is written to"),
        (taught, "'teacher.weight': it is written to"),
        (shifted, "'plain': it is written to"),
        (remembering, "earlier calls, through 'plain'"),
    ],
)
def test_other_state_is_refused_and_left_as_it_was(function, message):
    module = Stateful(function)
    with pytest.raises(ag.PortError, match=message):
        export_model(module, (torch.randn(2, 4),))
    assert unchanged(module, function)


def test_a_counter_that_may_matter_later_is_a_warning():
    def warming_up(m, x):
        m.filled += m.training
        m.log += [x.shape[1]] * m.training
        return m.linear(x) * (1 if m.filled < 15 else 2)

    module, x = Stateful(warming_up), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="Each call changes 'filled'.*'log'"):
        model = export_model(module, (x,))
    assert unchanged(module, warming_up)
    assert kit.gap(model(x), copy.deepcopy(module)(x)) < 1e-6
