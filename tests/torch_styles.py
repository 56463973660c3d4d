"""Ways that people write PyTorch models. Each function makes one that maps 8 columns to 8."""

import random
import types
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

STYLES = {}


def style(runs):
    """Enters a model in the battery, with whether it should stay recorded or run eagerly."""

    def enter(make):
        STYLES[make.__name__] = make, runs
        return make

    return enter


recorded, eager = style("fused"), style("eager")


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 8))


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)


# Layers


@recorded
def norms():
    return mlp(nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.GroupNorm(2, 8))


@eager
def cumulative_batch_norm():
    return mlp(nn.Tanh(), nn.BatchNorm1d(8, momentum=None))


@recorded
def convolutions():
    norm = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    layers = nn.Conv1d(1, 4, 3, padding=1), nn.ReLU(True), norm, nn.MaxPool1d(4)
    return mlp(nn.Unflatten(1, (1, 8)), *layers, nn.Flatten())


@recorded
def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return mlp(nn.Unflatten(1, (2, 4)), layer, nn.Flatten())


@recorded
class PaddedEncoder(nn.TransformerEncoder):
    """Its fast path, for evaluation, gives zeros at the padding."""

    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)

    def forward(self, x):
        padding = torch.tensor([[False, False], [False, True]]).repeat(8, 1)
        with warnings.catch_warnings(action="ignore"):  # that nested tensors are a prototype
            return super().forward(x.view(-1, 2, 4), src_key_padding_mask=padding).flatten(1)


@recorded
class SparseAndExpandedBuffers(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("graph", torch.eye(16).roll(1, 0).to_sparse(), persistent=False)
        self.register_buffer("shift", torch.arange(8.0).expand(16, 8))

    def forward(self, x):
        return self.b(torch.sparse.mm(self.graph, self.a(x)) + self.shift)


@recorded
class InnerStep(Two):
    @torch.enable_grad()
    def forward(self, x):
        (g,) = torch.autograd.grad(self.a(x).square().mean(), self.a.weight, create_graph=True)
        return self.b(F.linear(x, self.a.weight - g))


@recorded
def compiled():
    return torch.compile(mlp(nn.Tanh(), nn.BatchNorm1d(8)), backend="eager")


@recorded
class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(2, 4, batch_first=True, bidirectional=True)

    def forward(self, x):
        return super().forward(x.view(-1, 4, 2))[0][:, -1]


@eager
class Packed(nn.GRU):
    def __init__(self):
        super().__init__(2, 8, batch_first=True)

    def forward(self, x):
        lengths = (x[:, :3] > 0).sum(1) + 1
        packed = rnn.pack_padded_sequence(x.view(-1, 4, 2), lengths, True, enforce_sorted=False)
        return super().forward(packed)[1][0]


@recorded
class RenormalizedEmbedding(nn.Embedding):
    def __init__(self):
        super().__init__(40, 8, max_norm=1.0, padding_idx=20)

    def forward(self, x):
        return super().forward((x[:, 0] * 8 + 20).long().clamp(0, 39))


@recorded
def spectral_and_orthogonal():
    model = mlp()
    parametrizations.spectral_norm(model[0])
    parametrizations.orthogonal(model[2], orthogonal_map="cayley")
    return model


@eager
def hooked_reparametrizations():
    model = mlp(nn.Linear(8, 8))
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model[0])
    nn.utils.spectral_norm(model[1])
    prune.l1_unstructured(model[3], "weight", 0.5)
    return model


@eager
def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(mlp(nn.Tanh(), nn.BatchNorm1d(8)))


@recorded
class MixedPrecision(Two):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            h = F.linear(x.float(), self.a.weight.float())
        return self.b(h.to(x.dtype))


# Activation checkpointing


class Checkpointed(Two):
    reentrant = False

    def __init__(self):
        super().__init__()
        self.block = mlp(nn.Tanh(), nn.BatchNorm1d(8))

    def forward(self, x):
        with warnings.catch_warnings(action="ignore"):  # that validation needs no gradient
            return self.b(checkpoint(self.block, self.a(x), use_reentrant=self.reentrant))


recorded(Checkpointed)


@recorded
class Reentrant(Checkpointed):
    reentrant = True


@recorded
class CheckpointedInSegments(Checkpointed):
    def forward(self, x):
        return checkpoint_sequential(self.block, 2, self.a(x), use_reentrant=False)


@recorded
class Offloaded(Two):
    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.half(), lambda x: x.double()):
            return self.b(self.a(x).tanh())


# Modes


@recorded
class FrozenByTrain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval().requires_grad_(False)
        return self


class Folding(nn.Linear):
    """LoRA that adds its term to the frozen weight for evaluation."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(8, 2) / 9)
        self.folded = False

    def train(self, mode=True):
        if mode == self.folded:
            self.weight.data += (self.up @ self.down).detach() * (-1 if mode else 1)
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.folded else x @ self.down.T @ self.up.T)


recorded(Folding)


@recorded
def folded_at_the_start():
    return mlp(Folding()).eval()


@recorded
class CachedForEvaluation(Two):
    cache = None

    def train(self, mode=True):
        self.cache = None
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return x @ self.a.weight @ self.b.weight
        if self.cache is None:
            self.cache = self.a.weight @ self.b.weight
        return x @ self.cache


# Hooks


@eager
def gradient_hooks():
    model = mlp()
    model[0].weight.register_hook(lambda g: g * (torch.arange(8) % 2))
    model[2].weight.register_hook(lambda g: g.clamp(-0.01, 0.01) - 1e-3 * model[2].weight.detach())
    return model


@eager
def hook_after_accumulation():
    def center(p):
        p.grad -= p.grad.mean(1, keepdim=True)

    model = mlp()
    model[0].weight.register_post_accumulate_grad_hook(center)
    return model


@eager
def module_hooks():
    model, calls = mlp(), []
    model[0].register_forward_hook(lambda m, x, y: calls.append(1) or y * len(calls) ** 0.5)
    model[2].register_forward_pre_hook(lambda m, x: x[0] + 1)
    model[2].register_full_backward_hook(lambda m, into, out: (into[0].sign() / 50,))
    return model


@eager
class HookInForward(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("sizes", torch.zeros(8))

    def note(self, g):
        self.sizes += g.abs().sum(0)

    def forward(self, x):
        h = self.a(x)
        if h.requires_grad:
            h.register_hook(self.note)
        return self.b(h + self.sizes)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, through_numpy):
        ctx.through_numpy = through_numpy
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return (torch.from_numpy(np.tanh(-g.numpy())) if ctx.through_numpy else -g), None


@recorded
class CustomBackward(Two):
    through_numpy = False

    def forward(self, x):
        return self.b(Reversal.apply(self.a(x), self.through_numpy))


@eager
class BackwardInNumPy(CustomBackward):
    through_numpy = True


@recorded
class GradientPenalty(Two):
    @torch.enable_grad()
    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(self.b(self.a(x).tanh()).sum(), x, create_graph=True)[0]


# Other ways to reach a weight


@recorded
def tied():
    model = mlp()
    model[2].weight = model[0].weight
    return model


@recorded
class Aliases(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(8))
        weight = self.b.weight
        self.listed, self.closure = [self.a.weight, self.shift], lambda x: x @ weight
        self.row = self.a.weight.detach()[3]

    def forward(self, x):
        self.listed[1].add_(0.1 * self.training)
        return self.closure(x @ self.listed[0]) + self.shift + self.row


@recorded
class TransposedView(Two):
    def __init__(self):
        super().__init__()
        self.transposed = self.a.weight.T

    def forward(self, x):
        return self.a(x).tanh() @ self.transposed


@recorded
class UnusedHead(Two):
    def forward(self, x):
        return self.a(x)


@eager
class Routed(Two):
    def forward(self, x):
        return self.a(x) if x[0, 0] > 0 else self.b(x)


# Writes


@eager
class MaxNorm(Two):
    def forward(self, x):
        self.a.weight.data = torch.renorm(self.a.weight.data, 2, 0, 0.3)
        return self.b(self.a(x))


@recorded
class Clamped(Two):
    def forward(self, x):
        self.a.weight.data.clamp_(-0.1, 0.1)
        with torch.no_grad():
            self.b.bias.mul_(0.9)
        return self.b(self.a(x))


@eager
class Binarized(Two):
    def forward(self, x):
        h = self.a(x)
        h.data = h.data.sign()
        return self.b(h)


@recorded
class MomentumTeacher(Two):
    def __init__(self):
        super().__init__()
        self.b.requires_grad_(False)

    def forward(self, x):
        torch._foreach_lerp_(
            [p.data for p in self.b.parameters()], [p.data for p in self.a.parameters()], 0.2
        )
        return self.a(x) - self.b(x)


class Averaged(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        h = self.a(x)
        self.update(0.9 * self.mean + 0.1 * h.detach().mean(0))
        return self.b(h - self.mean)


@recorded
class BufferAssigned(Averaged):
    def update(self, value):
        self.mean = value


@eager
class BufferDataAssigned(Averaged):
    def update(self, value):
        self.mean.data = value


@eager
class Queue(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(4, 8))
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        h, at = self.a(x), int(self.at)
        self.queue[at], self.at[0] = h.detach()[0], (at + 1) % 4
        return self.b(h) + self.queue.mean(0)


class Pair(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("old", torch.zeros(8))
        self.register_buffer("new", torch.ones(8))

    def forward(self, x):
        h = self.a(x + self.old) - self.new
        self.update(h.detach().mean(0).cos())
        return self.b(h)


@recorded
class BuffersShifted(Pair):
    def update(self, value):
        self.old, self.new = self.new, value


@recorded
class BuffersSwapped(Pair):
    def update(self, value):
        self.old, self.new = self.new, self.old.copy_(value)


@recorded
class BuffersFromOneTensor(Pair):
    def update(self, value):
        self.old, self.new = torch.stack([self.old.mul_(0.5) + value, value], 1).unbind(1)


@eager
class BufferShiftedToAttribute(BuffersShifted):
    def __init__(self):
        super().__init__()
        del self.old
        self.old = torch.zeros(8)


@recorded
class FirstBufferKept(Pair):
    """Under a second name, in a list and as a view."""

    def __init__(self):
        super().__init__()
        self.new = self.old
        self.kept = [self.old, self.old[2]]

    def update(self, value):
        self.old = value + self.kept[0] + self.kept[1]

    def forward(self, x):
        return super().forward(x) + self.old


@eager
class ViewOfReplacedData(Pair):
    def __init__(self):
        super().__init__()
        self.first = self.new[2]

    def update(self, value):
        self.new.data = value * self.first


@eager
class ViewTakenAtEachStep(Pair):
    view = 0

    def forward(self, x):
        self.new.add_(0.1)
        y, self.view = self.b(self.a(x) + self.view), self.new[2]
        return y


@recorded
class ViewsTakenOnce(Pair):
    views = None

    def forward(self, x):
        if self.views is None:
            self.old = x[0].clone()
            self.views = {"weight": self.a.weight.detach()[1], "new": self.new[2], "old": self.old}
        self.new.add_(0.1), self.old.mul_(0.9)
        return self.b(self.a(x) + sum(self.views.values()))


@recorded
class GrowingCache(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1, 1), persistent=False)

    def forward(self, x):
        if len(self.table) < len(x):
            self.table = torch.arange(len(x))[:, None].cos()
        return self.b(self.a(x) + self.table[: len(x)])


# State in Python


@eager
class WarmingUp(Two):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return self.b(self.a(x)) * (2 if self.steps > 5 else 1)


@eager
class CountingFromTrain(WarmingUp):
    def __init__(self):
        super().__init__()
        self.training = False

    def train(self, mode=True):
        self.steps = self.steps or 1
        return super().train(mode)


@recorded
class InitializedByData(Two):
    def __init__(self):
        super().__init__()
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.a.bias.data.copy_(-self.a(x).mean(0))
            self.ready = True
        return self.b(self.a(x))


@eager
class CarriedState(Two):
    state = None

    def forward(self, x):
        h = self.a(x) + (0 if self.state is None else self.state)
        self.state = h.detach().mean(0)
        return self.b(h)


@eager
class StateInPlace(Two):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(8)

    def forward(self, x):
        self.total += x.mean(0)
        return self.b(self.a(x + self.total))


@eager
class StateInASetting(Two):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(counts={"calls": 0})

    def forward(self, x):
        self.config.counts["calls"] += 1
        return self.b(self.a(x)) * (1 + self.config.counts["calls"] // 7)


# Random numbers that are not drawn from the key


@eager
class LayerDrop(Two):
    def forward(self, x):
        return self.b(self.a(x)) if random.random() < 0.5 else self.b(x)


@eager
class NumPyNoise(Two):
    def forward(self, x):
        return self.b(self.a(x)) * np.random.uniform(0.5, 1.5)


@eager
class OwnGenerators(Two):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return self.b(self.a(x)) * (2 if self.rng.random() < 0.2 else 1)


@eager
class FixedNoise(Two):
    def forward(self, x):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.b(F.dropout(self.a(x)))
