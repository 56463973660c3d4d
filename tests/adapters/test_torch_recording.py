"""Whatever a compiled function reads, each call gives what the eager call gives, or is refused."""

import copy
import ctypes
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import agnostic as ag
import agnostic_torch

be = ag.get_backend("torch")
INPUTS = torch.tensor([[1.0, 2.0, 3.0], [3.0, 0.0, 1.0], [2.0, 1.0, 0.0], [0.0, 0.0, 2.0]] * 2)


def assigned(x):
    y = torch.zeros(3)
    y.data = x * 2
    return y + 1


def statistics(x):
    mean = torch.zeros(1)
    F.batch_norm(x[:, None], mean, torch.ones(1), training=True)
    return mean + 1


def seeded(x):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return x + torch.rand(3)


def twice(x):
    state, first = torch.get_rng_state(), torch.rand(3)
    torch.set_rng_state(state)
    return x + first - torch.rand(3)


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result() + 1


def padded(x):
    packed = rnn.pack_padded_sequence(torch.ones(4, 3, 1), x.long() + 1, enforce_sorted=False)
    return rnn.pad_packed_sequence(packed, total_length=4)[0]


def checkpointed(x):
    def squares(x):
        return F.dropout(x, 0.5) ** 2

    return be.value_and_grad(lambda x: checkpoint(squares, x, use_reentrant=False).sum())(x)


RIGHT = {
    "data": assigned,
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False) * 2,
    "legacy constructor": lambda x: torch.Tensor([x[0], x[1]]),
    "list of indices": lambda x: torch.eye(4)[:, [x[0].long(), x[1].long()]],
    "split": lambda x: torch.tensor_split(torch.arange(5), x.long()[:1])[0],
    "text": lambda x: x * repr(x).count("0."),
    "pointer": lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value,
    "capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)) * 2,
    "deep copy": lambda x: copy.deepcopy(x) * 2,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)) * 2,
    "sparse": lambda x: x * len(x.to_sparse().values()),
    "packed": padded,
    "statistics": statistics,
    "thread": in_a_thread,
    "seeded": seeded,
    "restored state": twice,
    "state as data": lambda x: x + torch.get_rng_state()[:24].float().sum(),
    "generator": lambda x: x + torch.rand(3, generator=torch.Generator().manual_seed(1)),
    "checkpointed dropout": checkpointed,
    "random": lambda x: x * random.random(),
    "numpy.random": lambda x: x * np.random.rand(),
}


@pytest.mark.parametrize("name", RIGHT)
def test_what_a_replay_would_freeze_runs_eagerly(name):
    def results(fn):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [(fn(x.clone()), torch.rand(())) for x in INPUTS]

    assert_close(results(be.compile(RIGHT[name])), results(RIGHT[name]), rtol=0, atol=0)


class ThroughNumPy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sum())
    backward = staticmethod(lambda ctx, g: torch.full((3,), g.tolist()))


def accumulated(x):
    total = torch.zeros(3)
    torch._foreach_add_([total], [x])
    return total.tolist()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.tensor(data=[x[0], x[1]]),
        lambda x: x.new([x[0]]),
        lambda x: x.untyped_storage()[3],
        accumulated,
        be.value_and_grad(lambda x: ThroughNumPy.apply(x) ** 2),
    ],
)
def test_plain_reads_are_refused_wherever_they_are(read):
    with pytest.raises(ag.BackendError, match="cannot branch"):
        be.compile(read)(torch.ones(3))


@pytest.mark.parametrize("read", [float, torch.Tensor.tolist, lambda t: (t + 0).numpy().item()])
def test_a_closed_over_tensor_that_is_read_is_read_at_each_call(read):
    scale = torch.ones(())
    fn = be.compile(lambda x: x * read(scale))
    assert [fn(torch.ones(())).item() for _ in range(4) if scale.add_(1)] == [2, 3, 4, 5]


def test_a_closed_over_tensor_may_be_replaced():
    calls, box = [], {}
    fn = be.compile(lambda x: calls.append(1) or x * box["scale"])
    for value in (2.0, 3.0, 4.0, 5.0):
        box["scale"] = torch.tensor(value)
        assert [fn(torch.ones(())).item() for _ in range(3)] == [value] * 3
    assert len(calls) == 4


def test_a_closed_over_tensor_may_be_resized():
    w = torch.ones(2)
    fn = be.compile(lambda x: x * w.sum() / len(w))
    fn(torch.ones(()))
    w.data = torch.ones(4)
    assert fn(torch.ones(())) == 1


def test_a_check_that_raises_is_replayed():
    fn = be.compile(torch.linalg.cholesky)
    fn(torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        fn(-torch.eye(2))


def copy_of_a_result_that_is_used_again(x):
    y = x * 2
    return y.clone().add_(1) * y


def copy_of_a_view_whose_base_is_returned(x):
    y = x * 2
    return y, y.view(3).clone().add_(1)


def two_copies(x):
    y = x * 2
    return y.clone().add_(1), y.clone().add_(2)


COPIES = [
    copy_of_a_result_that_is_used_again,
    copy_of_a_view_whose_base_is_returned,
    two_copies,
    lambda x: x.clone().add_(1),
    lambda x: (x * 2).clone().add_(1),
    lambda x: torch.ones(3).clone().add_(x),
    lambda x: (x * 2).expand(2, 3).clone().add_(1),
    lambda x: torch.outer(x, x + 1).t().contiguous().view(9),
    lambda x: (x / 3).to(torch.int32),
    lambda x: torch.view_as_real(torch.complex(x, x).conj().clone()),
]


@pytest.mark.parametrize("fn", COPIES)
def test_a_copy_is_replayed_wherever_it_matters(fn):
    compiled, inputs = be.compile(fn), INPUTS.clone()
    assert_close([compiled(x) for x in inputs], [fn(x) for x in INPUTS], rtol=0, atol=0)
    assert_close(inputs, INPUTS, rtol=0, atol=0)


def test_a_replay_copies_no_gradient_of_a_module():
    model = agnostic_torch.trainable(torch.nn.Linear(3, 2), lambda m, x, ctx: m(x).square().sum())
    ctx = ag.train.Context(ag.random.key(0, "torch"), True, torch.tensor(0), model.buffers)
    gradient = be.value_and_grad(lambda p, x: model.loss_fn(p, x, ctx)[0])
    compiled = be.compile(gradient)
    for _ in range(2):
        compiled(model.params, INPUTS)
    with torch.autograd.profiler.profile() as profile:
        found = compiled(model.params, INPUTS)
    assert_close(found, gradient(model.params, INPUTS), rtol=0, atol=0)
    names = {event.name for event in profile.function_events}
    assert "aten::mm" in names
    assert "aten::new_empty_strided" not in names


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("number", [3, -7, 2**24 + 1, 2**40, 0.5])
def test_integers_and_a_number_are_replayed_to_the_same_bits(dtype, number):
    def fn(x):
        return x + number, x * number, x / number, x < number, x[0] - number

    compiled = be.compile(fn)
    for x in (INPUTS * 2**23).to(dtype):
        assert_close(compiled(x), fn(x), rtol=0, atol=0)
