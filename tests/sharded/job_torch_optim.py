"""Optimizers on DTensors against the same on whole tensors. Each argument names a check."""

import datetime
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import agnostic as ag
from agnostic import optim
from agnostic.tree import to_paths

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
warnings.simplefilter("error")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
LINE = init_device_mesh("cpu", (RANKS,))
GRID = init_device_mesh("cpu", (2, RANKS // 2)) if RANKS % 2 == 0 else None

# Uneven, with an empty shard, by columns, replicated, plain, a scalar, and on two axes.
MIXED = {
    "uneven": ((7, 33), LINE, [Shard(0)]),
    "empty": ((1, 5), LINE, [Shard(0)]),
    "vector": ((9,), LINE, [Shard(0)]),
    "columns": ((6, 41), LINE, [Shard(1)]),
    "replicated": ((4, 5), LINE, [Replicate()]),
    "plain": ((3, 4), None, None),
    "scalar": ((), LINE, [Replicate()]),
}
if GRID is not None:
    MIXED["hybrid"] = (5, 6), GRID, [Replicate(), Shard(0)]
    MIXED["tiles"] = (5, 7), GRID, [Shard(0), Shard(1)]
ROWS = {name: MIXED[name] for name in ("uneven", "empty", "vector", "replicated", "plain")}
ALIGNED = {"a": ((4 * RANKS, 64), LINE, [Shard(0)]), "small": MIXED["vector"]}


def drawn(layout, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(x[0], generator=generator).to(dtype) for k, x in layout.items()}


def spread(layout, tree):
    def one(x, mesh, placements):
        x = x.clone()
        return x if mesh is None else distribute_tensor(x, mesh, placements, src_data_rank=None)

    return {name: one(x, *layout[name][1:]) for name, x in tree.items()}


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def assert_close(sharded, reference, exact=False):
    sharded, reference = to_paths(sharded), to_paths(reference)
    assert sharded.keys() == reference.keys()
    limits = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-5}
    for path, x in sharded.items():
        torch.testing.assert_close(whole(x), reference[path], **limits, msg=f"{path}: {{}}".format)


def assert_placed(opt, layout):
    for name, slots in opt._binding.state()["leaves"].items():
        shape, mesh, placements = layout[name]
        p = opt.params[name]
        assert type(p) is torch.Tensor if mesh is None else list(p.placements) == placements
        for x in slots.values():
            assert isinstance(x, DTensor) == (mesh is not None and x.ndim > 0)
            if isinstance(x, DTensor) and x.shape == shape:
                assert list(x.placements) == placements
            elif isinstance(x, DTensor):
                assert [y.is_shard() for y in x.placements] == [y.is_shard() for y in placements]
    assert {type(x) for x in opt._binding.shared().values()} == {torch.Tensor}


def follows(rule, layout, execution, exact=False, dtype=torch.float32, **options):
    """Four steps, of which one lacks a gradient, and the last is from the unsharded state."""
    params = drawn(layout, 0, dtype)
    opt, reference = rule.bind(spread(layout, params), **options), rule.bind(params, compile=exact)
    assert opt.execution == execution, (rule, opt.execution.reason)
    for step in range(1, 5):
        grads = drawn(layout, step, dtype)
        missing = {next(iter(layout)): None} if step == 2 else {}
        opt.step(spread(layout, grads) | missing)
        reference.step(grads | missing)
        if step == 3:
            assert_placed(opt, layout)
            assert_close(opt._binding.state(), reference._binding.state(), exact)
            opt._binding.load_state(ag.convert(reference._binding.state(), "numpy"))
    assert_placed(opt, layout)
    assert_close(opt.params, reference.params, exact)
    assert_close(opt.eval_params, reference.eval_params, exact)


class Peaks(optim.ElementwiseRule):
    def update_leaf(self, xp, p, g, state, step):
        return p - g / (1 + xp.max(g) - xp.min(g)) - xp.mean(g), {}


def fused():
    follows(optim.Clip(optim.AdamW(0.1), global_norm=0.5), MIXED, "fused")
    follows(optim.Clip(optim.LAMB(0.1), tensor_norm=0.5), MIXED, "fused")
    follows(Peaks(), MIXED, "fused")


def foreach():
    from agnostic_torch import _stepper

    with mock.patch.object(_stepper, "make_stepper", _stepper.foreach_stepper):
        follows(optim.Clip(optim.LAMB(0.1), global_norm=0.5), MIXED, "fused")


def rounded():
    follows(optim.BFloat16State(optim.AdamW(0.1)), ROWS, "fused", True, torch.bfloat16)
    follows(optim.Quantized(optim.AdamW(0.1)), ALIGNED, "fused", exact=True)


def call_by_call():
    follows(optim.Clip(optim.Muon(0.1), global_norm=0.5), MIXED, "plain")
    follows(optim.Adafactor(), MIXED, "plain")
    follows(optim.Quantized(optim.AdamW(0.1), 4), MIXED, "plain")
    follows(optim.BFloat16State(optim.SGD(0.1, momentum=0.9)), MIXED, "plain")


def skipping():
    """A NaN that only the last rank has, even in a replica, makes all skip."""
    for compile in (True, False):
        opt = optim.Clip(optim.AdamW(0.1), global_norm=0.5)
        opt = opt.bind(spread(MIXED, drawn(MIXED, 0)), compile=compile)
        for name in ("uneven", "replicated", "plain"):
            grads = spread(MIXED, drawn(MIXED, 1))
            if RANK == RANKS - 1:
                (grads[name] if name == "plain" else grads[name].to_local())[0, 0] = torch.nan
            opt.step(grads)
        assert opt._binding.shared_number("skipped") == 3
        assert_close(opt.params, drawn(MIXED, 0), exact=True)


def collectives():
    grads = spread(ROWS, drawn(ROWS, 1))
    for rule, count in (optim.AdamW(0.1), 0), (optim.Clip(optim.AdamW(0.1), global_norm=0.5), 1):
        opt, group = rule.bind(spread(ROWS, drawn(ROWS, 0))), LINE.get_group()
        before = group._get_sequence_number_for_group()
        opt.step(grads)
        assert group._get_sequence_number_for_group() - before == count


def to_host():
    backend, tree = ag.get_backend("torch"), spread(MIXED, values := drawn(MIXED, 0))
    np.testing.assert_array_equal(backend.to_numpy(tree["replicated"]), values["replicated"])
    with pytest.raises(ag.BackendError, match="full_tensor"):
        backend.to_numpy(tree["uneven"])


for check in sys.argv[1:]:
    globals()[check]()
    print("passed", check, flush=True)
dist.destroy_process_group()
