import copy
import subprocess
import sys
from collections import namedtuple

import array_api_strict
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import agnostic as ag
from agnostic.backend._arrays import dtype_name
from agnostic.backend._registry import common_backend
from agnostic_torch import _primitives

be = ag.get_backend("torch")
xp = be.xp


def cubes(x):
    return xp.sum(xp.asarray(x) ** 3)


def identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def test_the_callers_tensors_keep_their_flags_and_gradients_flow():
    plain, trainable = torch.tensor([2.0]), torch.nn.Parameter(torch.tensor([2.0]))
    compiled = be.compile(be.value_and_grad(cubes))
    for fn in (be.value_and_grad(cubes), compiled, compiled):
        value, grad = fn(plain)
        assert not (value.requires_grad or grad.requires_grad or plain.requires_grad)
        grad = fn(ag.convert(trainable, be))[1]
        assert torch.autograd.grad(grad, trainable)[0].item() == 12
    assert trainable.requires_grad and trainable.grad is None


def test_gradients_flow_to_a_module_that_is_closed_over():
    weight = torch.nn.Parameter(torch.tensor(3.0), requires_grad=False)
    fn = be.compile(be.value_and_grad(lambda x: weight * x * x))
    assert not fn(torch.tensor(1.0))[1].requires_grad
    weight.requires_grad_()
    assert torch.autograd.grad(fn(torch.tensor(2.0))[1], weight)[0].item() == 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_work_where_autograd_is_off(mode):
    parameter, compiled = (
        torch.nn.Parameter(torch.tensor([2.0])),
        be.compile(be.value_and_grad(cubes)),
    )
    with mode():
        for fn in (be.value_and_grad(cubes), compiled, compiled):
            for x in (parameter, torch.tensor([2.0])):
                value, grad = fn(x)
                assert (value.item(), grad.item(), grad.requires_grad) == (8, 12, False)
        assert be.hvp(cubes, parameter, parameter.detach()).item() == 24


def test_gradients_are_dense_and_can_be_written_to():
    def loss(p):
        looked_up = torch.nn.functional.embedding(torch.tensor([0, 0]), p[3], sparse=True)
        return (p[0] + p[1]).square().sum() + p[2].sum() + looked_up.sum()

    grads = be.value_and_grad(loss)([torch.ones(2, 1) for _ in range(4)])[1]
    assert [g.add_(1).ravel().tolist() for g in grads] == [[5, 5], [5, 5], [2, 2], [3, 1]]


def test_a_replay_has_the_bits_and_effects_of_eager_modules():
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.MaxPool1d(2),
        nn.TransformerEncoderLayer(4, 2, 8), nn.Flatten(), nn.Linear(16, 3),
    ).requires_grad_(False)  # fmt: skip
    twin = copy.deepcopy(model)

    def loss(params, model, x):
        logits = torch.func.functional_call(model, params, x)
        return nn.functional.cross_entropy(logits, torch.tensor([0, 2, 1]))

    eager, params = be.value_and_grad(loss), dict(model.named_parameters())
    compiled = be.compile(eager)
    for seed, x in enumerate(torch.randn(3, 3, 2, 10)):
        torch.manual_seed(seed)
        expected = eager(params, model, x)
        torch.manual_seed(seed)
        identical(compiled(params, twin, x), expected)
    identical(twin.state_dict(), model.state_dict())


def test_writes_to_literals_views_and_constants_are_replayed():
    def fn(x):
        literal, filled = torch.tensor([1.0, 2.0]), torch.zeros(2, 2)
        before = filled + 1
        literal += x
        filled[0] += x * 0.1 + 2**30 + 1
        top, where = filled.max(0)
        return literal, filled / 3, before, top, where, torch.ones(2), torch.tensor(1.0), x < 0.1

    compiled = be.compile(fn)
    for x in torch.tensor([[0.1, 2.0], [3.0, 0.1], [-1.0, 0.0]]):
        results = compiled(x)
        identical(results, fn(x))
        for result in results:
            result.zero_()


def test_a_replay_follows_strides_and_closed_over_tensors():
    offset, x = torch.zeros(()), torch.arange(4.0).reshape(2, 2)
    fn = be.compile(lambda x: x.reshape(-1) + offset * 2)
    for view in (x, x.T, x, x.to_sparse(), x[:1].expand(2, 2)):
        offset += 1
        identical(fn(view), view.to_dense().reshape(-1) + offset * 2)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: torch.equal(x, x + 1),
        lambda x: x[: x.argmax()],
        lambda x: torch.zeros(2).add_(x).sum().item(),
        lambda x: torch.rand(()).item(),
        lambda x: x if x[0] else -x,
        torch.unique,
        torch.where,
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_torchs_own_ways_to_read_a_value_are_refused(read, mode):
    with mode(), pytest.raises(ag.BackendError, match="cannot branch"):
        be.compile(read)(torch.ones(2))


def test_autocast_is_not_frozen_into_a_replay():
    fn = be.compile(lambda x: x @ x)
    for enabled in (True, False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert fn(torch.eye(2)).dtype == (torch.bfloat16 if enabled else torch.float32)


def test_a_constant_may_be_read():
    assert be.compile(lambda x: x * int(torch.arange(3).sum()))(torch.tensor(2)) == 6


def test_the_namespace_has_the_standard_and_mends_its_gaps():
    own = ("array_api_strict", "ArrayAPIStrict", "Device", "__version__")
    assert [
        n for n in array_api_strict.__all__ if not (hasattr(xp, n) or any(s in n for s in own))
    ] == []
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    assert xp.take_along_axis(x, be.asarray([[1], [-2]]), axis=1).tolist() == [[2], [3]]
    assert xp.searchsorted(x[:, 0], x[:, 1]).tolist() == [1, 2]
    unique = xp.unique_all(torch.tensor([[7, 5], [7, 6]]))
    assert [part.tolist() for part in unique] == [[5, 6, 7], [1, 3, 0], [[2, 0], [2, 1]], [1, 1, 2]]
    assert xp.asarray(x) is x
    assert xp.asarray(x, dtype=xp.float64).requires_grad
    assert xp.asarray(np.broadcast_to(np.arange(2)[::-1], (1, 2))).tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="needs a copy"):
        xp.asarray(x, dtype=xp.float64, copy=False)


def test_the_operations_for_other_devices_equal_the_kernels():
    torch.manual_seed(0)
    rows, cols = torch.randint(0, 4, (2, 20), dtype=torch.int32)
    values, a, b = torch.randn(20), torch.randn(4, 3), torch.randn(4, 3)
    for name, arguments in {
        "scatter_add": (values, rows, 5),
        "sparse_matmul": (rows, cols, values, b, 5),
        "sampled_matmul": (rows, cols, a, b),
        "threefry": (rows[:2], cols.reshape(2, 10)),
        "uniform": (rows[:2], 37),
    }.items():
        expected = be.primitives[name](*arguments)
        assert_close(getattr(_primitives, f"native_{name}")(*arguments), expected)
        on_meta = ag.tree.map(lambda x: x.to("meta") if be.owns(x) else x, arguments)
        assert be.primitives[name](*on_meta).shape == expected.shape


def test_vmap_gives_a_gradient_for_each_row():
    gradient = be.value_and_grad(
        lambda x: cubes(ag.special.scatter_add(x, torch.tensor([0, 0]), 1))
    )
    assert torch.vmap(be.compile(gradient))(torch.tensor([[1.0, 1.0], [1.0, 2.0]]))[1].tolist() == [
        [12, 12],
        [27, 27],
    ]


Pair = namedtuple("Pair", "left right")


def update(tree, lr):
    leaves, structure = ag.tree.flatten(tree)
    backend = common_backend(leaves, structure)
    stepped = [
        backend.unwrap(backend.xp.asarray(backend.wrap(x)) - lr * len(path))
        for x, path in zip(leaves, structure.paths(), strict=True)
        if dtype_name(x.dtype) == "float32"
    ]
    return structure.unflatten(stepped)


def noisy_loss(x, key, i):
    x = x + ag.random.normal(ag.random.fold(key, "noise", 2**40, i[0]), (2, 2))
    values = ag.special.sampled_matmul(i, i, ag.special.softmax(x), x)
    product = ag.special.sparse_matmul(i, i, values, ag.special.softplus(x), 2)
    return ag.special.logsumexp(xp.take_along_axis(product, i[:, None], axis=1))


def test_trees_and_the_namespace_compile_once_under_torch_compile():
    compiled = torch.compile(update, fullgraph=True, backend="eager")
    tree = {"a.b": [torch.ones(2, requires_grad=True)], 3: Pair(torch.ones(1), (torch.ones(()),))}
    compiled(tree, torch.tensor(1.0))
    with torch.compiler.set_stance("fail_on_recompile"):
        for lr in torch.linspace(0, 1, 20).tolist():
            assert_close(compiled(tree, torch.tensor(lr)), update(tree, lr))


def test_random_special_and_transforms_work_under_torch_compile():
    x, rest = torch.eye(2, requires_grad=True), (ag.random.key(0, be), be.asarray([1, 0]))
    value, grad = be.value_and_grad(noisy_loss)(x, *rest)
    loss = torch.compile(noisy_loss, fullgraph=True, backend="aot_eager")(x, *rest)
    assert_close((loss, *torch.autograd.grad(loss, x)), (value, grad))
    nested = torch.compile(be.compile(be.value_and_grad(cubes)), fullgraph=True, backend="eager")
    assert nested(torch.tensor([2.0]))[1].item() == 12


FRESH_PROCESS = """
import sys, torch, agnostic as ag
fn = torch.compile(lambda x: ag.array_namespace(x).abs(x), fullgraph=True, backend="eager")
fn(torch.ones(2))
with torch.compiler.set_stance("fail_on_recompile"):
    fn(torch.ones(2))
"""
NO_COMPILER = """
import sys, torch, agnostic as ag
be = ag.get_backend("torch")
be.compile(be.value_and_grad(lambda x: ag.special.logsumexp(x)))(torch.ones(2))
assert not {"torch._dynamo", "sympy", "numba"} & set(sys.modules)
"""


@pytest.mark.parametrize(
    "script", [FRESH_PROCESS, NO_COMPILER], ids=["first use compiled", "quick start"]
)
def test_in_a_new_process(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_unusual_tensors_are_read_or_refused():
    assert be.to_numpy(torch.tensor([1j]).conj()).tolist() == [-1j]
    assert be.to_numpy(torch.eye(2).to_sparse()).tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ag.BackendError, match="meta"):
        be.to_numpy(torch.ones(1, device="meta"))
