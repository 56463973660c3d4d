"""`agnostic_torch.export_model`: what comes along, what is refused, and the way back."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import agnostic as ag
from agnostic_torch import export_model, import_weights
from export import kit


class Around(nn.Module):
    """A linear layer, and then any function of its result and of this module."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.linear(x), self)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def convolutional(p=0.0):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(p)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))


@pytest.fixture(scope="module")
def trained():
    """A ported model with a frozen weight, batches, and PyTorch's module after training on them."""
    torch.manual_seed(0)
    module, images, labels = convolutional(), torch.randn(20, 5, 1, 8, 8), torch.randint(3, (20, 5))
    module[0].bias.requires_grad_(False)
    model = export_model(module, (torch.randn(1, 1, 6, 6),))
    optimizer = torch.optim.AdamW(
        [x for x in module.parameters() if x.requires_grad], 0.01, weight_decay=0.5
    )
    for x, y in zip(images, labels, strict=True):
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()
    return model, list(zip(images.numpy(), labels.numpy(), strict=True)), module


def test_it_trains_in_the_learner_as_in_pytorch_and_the_weights_go_back(trained, be):
    model, batches, expected = trained
    model = kit.reloaded(model, be)

    def loss_fn(params, batch, ctx):
        out, buffers = model.apply(params, ctx.buffers, batch[:1], train=ctx.train, key=ctx.key)
        return ag.nn.cross_entropy(out, batch[1]), ag.train.Aux(buffers=buffers)

    rule = ag.optim.AdamW(lr=0.01, weight_decay=0.5)
    result = ag.train.Learner(loss_fn, model.params, rule, model.buffers).fit(
        batches, renderer="silent"
    )
    model.params, model.buffers = result.model, result.buffers
    assert model.frozen == ("0.bias",)
    back = import_weights(model, convolutional())
    assert kit.gap(back.state_dict(), expected.state_dict()) < 1e-4
    assert back[1].num_batches_tracked == 20


def test_dropout_draws_from_the_key_alike_on_every_backend(be):
    module = nn.Sequential(nn.Dropout(0.25), nn.Dropout1d(0.5), nn.PReLU())
    model, x = export_model(module, (torch.ones(2, 3, 4),)), np.ones((40, 30, 8), np.float32)

    def dropped(model, seed):
        key = ag.random.key(seed)
        return kit.arrays(model.apply(model.params, {}, (x,), train=True, key=key)[0])[""]

    y = dropped(model.to(be), 1)
    np.testing.assert_allclose(y, dropped(model.to("numpy"), 1), rtol=1e-6)
    assert not np.array_equal(y, dropped(model.to(be), 2))
    np.testing.assert_allclose(np.unique(y), [0, 1 / 0.75 / 0.5], rtol=1e-6)
    assert abs(y.any(-1).mean() - 0.5) < 0.05 and abs((y > 0).mean() - 0.375) < 0.04
    np.testing.assert_array_equal(kit.arrays(model.to(be)(x))[""], x)
    with pytest.raises(ag.PortError, match="key=key"):
        model.apply(model.params, {}, (x,), train=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.2),
        lambda: nn.GRU(4, 5, bias=False),
        lambda: nn.RNN(4, 5, 2, nonlinearity="relu", bidirectional=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(3, 2, 3, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    ],
    ids=["lstm", "gru", "rnn", "transformer", "weight_norm", "spectral_norm"],
)
def test_pytorchs_own_layers_keep_their_lengths_free(make):
    module = make().eval()
    x = torch.randn(5, 3, 9) if hasattr(module, "output_padding") else torch.randn(5, 9, 4)
    model = export_model(module, (torch.randn(2, 3, 4),))
    gaps = kit.torch_gaps(kit.reloaded(model), kit.torch_results(module, (x,)), (x,))
    assert max(gaps) < 1e-5


def test_ties_and_the_structure_of_arguments_and_outputs_are_kept():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, ids, extra, scale=1.0, unused=None):
            y = self.head(self.embed(ids) + extra["shift"][0]) * scale
            return {"logits": y, "rest": (None, [y.sum()], "text"), "object": object()}

    module, extra = Tied(), {"shift": [torch.randn(())]}
    model = kit.reloaded(export_model(module, (torch.randint(7, (1, 1)), extra), {"scale": 2.0}))
    assert list(model.params) == ["embed.weight"] and model.ties == {"head.weight": "embed.weight"}
    assert any("object" in note for note in model.report.notes)
    for shape in (1, 1), (3, 1), (4, 6):
        ids = torch.randint(7, shape)
        out, expected = model(extra=extra, ids=ids.int()), module(ids, extra, 2.0)
        assert kit.gap(out, expected) < 1e-6
        assert out["rest"][::2] == (None, "text") and out["object"] is None
    assert kit.gap(model(ids.tolist(), extra, 2.0, None), expected) < 1e-6
    for args, kwargs, message in [
        ((ids, extra, 3.0), {}, "with 'scale' as 2.0, but got 3.0"),
        ((ids, extra), {"unused": ids}, "without 'unused'"),
        ((ids,), {}, "with 'extra'"),
        ((ids, extra), {"ids": ids}, "both by position and by name"),
        ((ids.float(), extra), {}, r"as int64\[ids_0, ids_1\], but got float32"),
        ((ids[0], extra), {}, r"its shape is \[6\]"),
        ((ids[:0], extra), {}, "it is empty"),
    ]:
        with pytest.raises(ag.PortError, match=message):
            model(*args, **kwargs)
    with pytest.raises(ag.DataError, match="layer 'embed'"):
        model(ids + 7, extra)


def test_the_module_is_left_as_it_was_and_keeps_its_own_modes(capsys):
    module = convolutional(0.5)
    module[1].eval()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = export_model(module, (x := torch.arange(72.0).reshape(2, 1, 6, 6).sin(),))
    assert [layer.training for layer in module] == [True, False, *[True] * 5]
    assert kit.gap(module.state_dict(), before) == 0 and torch.equal(state, torch.get_rng_state())
    assert all(x.grad is None for x in module.parameters())
    assert kit.gap(kit.results(model, (x,), train=True)[1], model.buffers) == 0
    said = capsys.readouterr().err
    assert (
        "fixed axis 1 at 1" in said and "'1' stay in evaluation" in said and "Largest gap" in said
    )


def test_a_size_that_the_source_branches_on_or_fixes_is_refused_beyond_that():
    model = export_model(
        Around(lambda y, _: y * 2 if y.shape[1] > 8 else y), (torch.ones(2, 5, 4),)
    )
    assert model(torch.ones(3, 8, 4)).shape == (3, 8, 4)
    with pytest.raises(ag.PortError, match="only where x_1 <= 8, but x_1 is 9"):
        model(torch.ones(3, 9, 4))
    with pytest.warns(UserWarning, match="had to fix axis 0 of 'x' at 3"):
        model = export_model(Around(lambda y, _: y.reshape(12)), (torch.ones(3, 4),))
    with pytest.raises(ag.PortError, match="Axis 0 had to be fixed at 3"):
        model(torch.ones(2, 4))


def test_a_length_of_one_is_refused_where_the_source_treats_it_apart():
    module = Around(lambda y, _: y.squeeze(1) if y.shape[0] > 1 else -y.squeeze(1))
    model = export_model(module, (torch.ones(2, 3, 4),))
    for shape in (1, 3, 4), (2, 1, 4):
        with pytest.raises(ag.PortError, match=">= 2"):
            model(torch.ones(shape))
    with pytest.warns(UserWarning, match="had to fix"):
        model = export_model(module, (x := torch.ones(1, 3, 4),))
    assert kit.gap(model(x), module(x)) < 1e-6


def test_a_branch_on_several_lengths_of_one_is_a_condition():
    module = Around(lambda y, _: y * 2 if y.shape[0] * y.shape[1] == 1 else y)
    model = export_model(module, (torch.ones(2, 3, 4),))
    assert kit.gap(model(x := torch.randn(1, 5, 4)), module(x)) < 1e-6
    with pytest.raises(ag.PortError, match=r"x_0 \* x_1 >= 2"):
        model(torch.ones(1, 1, 4))


def test_a_gradient_of_its_own_is_found_behind_weights_of_zero():
    module = nn.Sequential(Around(lambda y, _: Reversed.apply(y)), nn.Linear(4, 2))
    nn.init.zeros_(module[1].weight)
    with pytest.raises(ag.PortError, match="defines itself"):
        export_model(module, (torch.randn(3, 4),))


def test_pytorchs_own_checks_of_values_cost_no_export():
    def forward(y, module):
        y = module.encoder(y, nn.Transformer.generate_square_subsequent_mask(y.shape[1]))
        return torch.distributions.Normal(y, y.exp()).log_prob(y.flip(1))

    module, x = Around(forward), torch.randn(3, 7, 4)
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    module.encoder = nn.TransformerEncoder(layer, 1)
    model = export_model(module, (torch.randn(2, 5, 4),))
    assert max(kit.torch_gaps(model, kit.torch_results(module, (x,)), (x,))) < 1e-5


def test_other_draws_have_pytorchs_distributions():
    def drawn(y, _):
        x = y * 0 + torch.arange(4.0)
        return (
            *(F.gumbel_softmax(x, hard=True), torch.normal(x, 2.0), torch.randint_like(x, 3, 9)),
            *(torch.multinomial(x, 2), torch.multinomial(x, 5, True)),
            torch.empty_like(x).exponential_(2.0),
            torch.randperm(x.shape[0]).view(-1, 1) / x.shape[0],
        )

    module, x = Around(drawn), torch.zeros(8000, 4)
    model = export_model(module, (x[:3],)).to("numpy")
    ours = model.apply(model.params, {}, (x,), key=ag.random.key(0))[0]
    for found, expected in zip(ours, kit.arrays(module(x)).values(), strict=True):
        assert found.dtype == expected.dtype and np.any(np.diff(found, axis=0) < 0)
        for moment in (np.mean, np.std):
            spread = 0.07 * expected.std()
            np.testing.assert_allclose(moment(found, 0), moment(expected, 0), atol=spread)


@pytest.mark.parametrize("factor", [1000003, torch.tensor([3, 1000003])])
def test_a_hash_that_jax_would_wrap_is_a_warning(factor):
    module = Around(lambda y, _: y.long()[:, :2] * factor * 1009 % 97)
    model = export_model(module, (x := 9 * torch.randn(3, 4),))
    assert kit.gap(model.to("numpy")(x), module(x)) == 0
    with pytest.warns(UserWarning, match="wrap them at 32 bits"):
        model.to("jax")


def test_a_report_shows_long_conditions_by_example():
    def by_chunks(y, _):
        y = F.pad(y, (0, 0, 0, (16 - y.shape[1] % 16) % 16))
        return sum(y.view(y.shape[0], -1, 16, 4).unbind(1))

    report = str(export_model(Around(by_chunks), (torch.ones(2, 5, 4),)).report)
    assert "x_1 may be [1, 2, 3, 5, 8" in report and "25, 32, 64" in report.partition("not [")[2]
    assert max(map(len, report.splitlines())) < 250


def test_a_length_that_must_be_a_multiple_stays_free():
    module = Around(lambda y, _: y.view(y.shape[0], -1, 3, 4).sum(2))
    model = export_model(module, (torch.ones(2, 6, 4),))
    assert kit.gap(model(x := torch.randn(3, 15, 4)), module(x)) < 1e-6
    with pytest.raises(ag.PortError, match="x_1"):
        model(torch.ones(3, 10, 4))


def test_unsupported_operations_are_listed_together_and_can_be_registered():
    first, second = Around(lambda y, _: torch.special.i0(y)), Around(lambda y, _: y.cummax(1)[0])
    module, x = nn.Sequential(first, second), torch.randn(3, 4)
    with pytest.raises(ag.PortError, match="operations=") as caught:
        export_model(module, (x,))
    assert caught.value.problems == (
        "'0': aten::special_i0 is unsupported.",
        "'1': aten::cummax is unsupported.",
    )

    def bessel(y):
        return sum(
            (y / 2) ** (2 * k) / float(np.prod(np.arange(1.0, k + 1))) ** 2 for k in range(12)
        )

    def cummax(y, dim):
        earlier = torch.ones(y.shape[dim], y.shape[dim], dtype=torch.bool).tril()
        return y[:, None].masked_fill(~earlier, -torch.inf).max(2)

    operations = {"aten::special_i0": bessel, torch.ops.aten.cummax: cummax}
    model, x = export_model(module, (x,), operations=operations), torch.randn(5, 4)
    assert max(kit.torch_gaps(kit.reloaded(model), kit.torch_results(module, (x,)), (x,))) < 1e-5
    with pytest.raises(ag.PortError, match="differs from the source's"):
        export_model(module, (x,), operations=operations | {"aten::special_i0": torch.exp})


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


def counting(y, module):
    module.calls = getattr(module, "calls", 0) + 1
    return y * module.calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, _: y if y.sum() > 0 else -y, r"'0' \(.*test_torch.py:\d+\): control flow"),
        (lambda y, _: y[y > 0].mean(), "'0': aten::index: control flow or a size depends"),
        (lambda y, _: y * y.max().item(), "'0': .*depends on an array's values"),
        (lambda y, _: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), "'0': control flow"),
        (lambda y, _: torch.fft.fft(y), "'0': a complex number cannot be an output"),
        (lambda y, _: y * random.random(), "Python's or NumPy's generator"),
        (lambda y, _: Reversed.apply(y), "the gradient of '0.linear.* defines itself"),
        (counting, "depend on earlier calls, through '0.calls'"),
        (lambda y, _: y @ y, "does not run on the example"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(function, message):
    with pytest.raises(ag.PortError, match=message):
        export_model(nn.Sequential(Around(function)), (torch.randn(3, 4),))


def test_a_training_mode_that_cannot_be_exported_is_a_warning_and_then_an_error():
    module = Around(lambda y, own: y * 0 if own.training and torch.rand([]) < 0.1 else y)
    with pytest.warns(UserWarning, match="Only evaluation mode"):
        model = kit.reloaded(export_model(module, (x := torch.randn(3, 4),)))
    assert kit.gap(model(x), module.eval()(x)) < 1e-6
    with pytest.raises(ag.PortError, match=r"no training mode.*control flow"):
        kit.results(model, (x,), train=True)


def test_weights_are_those_of_the_export_or_an_error():
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    copied, shared = export_model(module, (x,)), export_model(module, (x,), copy=False)
    moved, expected = shared.to("numpy"), module(x)
    assert shared.params["weight"].data_ptr() == module.weight.data_ptr()
    nn.init.zeros_(module.weight)
    assert kit.gap(copied(x), expected) < 1e-6 and kit.gap(moved(x), expected) < 1e-6
    with pytest.raises(ag.PortError, match="'weight' has changed since the export"):
        shared(x)
    shared.params = moved.params
    assert kit.gap(shared(x), expected) < 1e-6


def test_bad_arguments_and_weights_change_nothing():
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    model, other = export_model(module, (x,)), nn.Linear(5, 2)
    before = copy.deepcopy(other.state_dict())
    for call, message in [
        (lambda: export_model(torch.relu, (x,)), "Expected a torch.nn.Module"),
        (lambda: export_model(module, x), r"such as \(x,\)"),
        (lambda: export_model(module), "got no tensor"),
        (lambda: export_model(module, (x,), free={"x": 0}), "some of 'input'"),
        (lambda: export_model(module, (x,), free={"input": 2}), "Expected axes of input"),
        (lambda: export_model(nn.LazyLinear(2), (x,)), "lazy"),
        (lambda: import_weights(model, other), r"'weight' is float32\[2, 5\]"),
        (lambda: model.apply({"weight": x}, None, (x,)), "missing: 'bias'"),
        (
            lambda: setattr(model, "params", ag.convert(model.params, "numpy", dtype="float16")),
            "float16",
        ),
    ]:
        with pytest.raises(ag.PortError, match=message):
            call()
    assert kit.gap(other.state_dict(), before) == 0 and kit.gap(model(x), module(x)) < 1e-6


def test_a_unit_that_rounding_puts_across_a_kink_is_no_fault():
    def forward(x, module):
        return x + 30 * torch.relu(torch.special.i0(module.linear.bias) - kinks)

    def nearly_i0(x):
        return sum((x * x / 4) ** k / factorial**2 for k, factorial in enumerate((1, 1, 2, 6, 24)))

    module, x = Around(forward), torch.randn(3, 4)
    kinks = torch.special.i0(module.linear.bias.detach())
    own = {"aten::special_i0": lambda x: nearly_i0(x) + 5e-7}
    model = export_model(module, (x,), operations=own)
    assert kit.torch_gaps(model, kit.torch_results(module, (x,)), (x,))[1] > 1e-2
    assert model.report.gradient_gap < 1e-4
