"""Optimizers on DTensors against the same on whole tensors. Each argument names a check."""

import datetime
import itertools
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import agnostic as ag
import agnostic_torch as at
from agnostic import optim
from agnostic.extend import TensorRule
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
    MIXED["across"] = (5, 6), GRID, [Replicate(), Shard(0)]  # its mesh is met first
    MIXED["tiles"] = (5, 7), GRID, [Shard(0), Shard(1)]
ROWS = {name: MIXED[name] for name in ("uneven", "empty", "vector", "replicated", "plain")}
# Quantized blocks that follow the shards, that cross them, and that leave a rank with none.
BLOCKS = {name: MIXED[name] for name in ("uneven", "vector", "columns", "empty")}
BLOCKS["aligned"] = (4 * RANKS, 64), LINE, [Shard(0)]
BLOCKS["single"] = (128,), LINE, [Shard(0)]
if GRID is not None:
    BLOCKS["hybrid"] = (9, 70), GRID, [Replicate(), Shard(0)]
    BLOCKS["tiles"] = (9, 70), GRID, [Shard(0), Shard(1)]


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
    for name, slots in opt.state_dict()["leaves"].items():
        shape, mesh, placements = layout[name]
        p = opt.params[name]
        assert type(p) is torch.Tensor if mesh is None else list(p.placements) == placements
        for x in slots.values():
            assert isinstance(x, DTensor) == (mesh is not None and x.ndim > 0)
            if isinstance(x, DTensor) and x.shape == shape:
                assert list(x.placements) == placements
            elif isinstance(x, DTensor):
                assert [y.is_shard() for y in x.placements] == [y.is_shard() for y in placements]
    assert {type(x) for x in opt.state_dict()["shared"].values()} == {torch.Tensor}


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
            assert_close(opt.state_dict(), reference.state_dict(), exact)
            opt.load_state_dict(ag.convert(reference.state_dict(), "numpy"))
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
    follows(optim.BFloat16State(optim.AdamW(0.1)), BLOCKS, "fused", True, torch.bfloat16)
    follows(optim.Average(optim.Quantized(optim.AdamW(0.1))), BLOCKS, "fused", exact=True)


def call_by_call():
    follows(optim.Clip(optim.Muon(0.1), global_norm=0.5), MIXED, "plain")
    follows(optim.Adafactor(), MIXED, "plain")
    for rule in optim.Quantized(optim.AdamW(0.1), 4), optim.BFloat16State(optim.AdamW(0.1)):
        follows(rule, BLOCKS, "plain", compile=False)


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
        assert opt.state_dict()["shared"]["skipped"] == 3
        assert_close(opt.params, drawn(MIXED, 0), exact=True)


def collectives():
    grads = spread(ROWS, drawn(ROWS, 1))
    clipped = optim.Clip(optim.AdamW(0.1), global_norm=0.5)
    for rule, count in (optim.AdamW(0.1), 0), (clipped, 2), (optim.Muon(), 2):  # 2 split matrices
        opt, group = rule.bind(spread(ROWS, drawn(ROWS, 0))), LINE.get_group()
        before = group._get_sequence_number_for_group()
        opt.step(grads)
        assert group._get_sequence_number_for_group() - before == count


def to_host():
    backend, tree = ag.get_backend("torch"), spread(MIXED, values := drawn(MIXED, 0))
    np.testing.assert_array_equal(backend.to_numpy(tree["replicated"]), values["replicated"])
    with pytest.raises(ag.BackendError, match="full_tensor"):
        backend.to_numpy(tree["uneven"])


def model(sharded=True, seed=0):
    """In float64, so that no rounding is amplified by a step."""
    torch.manual_seed(seed)
    layers = nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 1), nn.Tanh(), nn.Linear(1, 8)
    net = nn.Sequential(*layers).double()
    if sharded:
        fully_shard(net[0], mesh=LINE)
        fully_shard(net, mesh=LINE)
    return net


def backward(net, optimizer, step):
    """Each rank of a sharded model takes its own rows of a batch."""
    x = drawn({"x": [(2 * RANKS, 8)]}, step, torch.float64)["x"]
    x = x.chunk(RANKS)[RANK] if isinstance(net, FSDPModule) else x
    optimizer.zero_grad()
    (loss := (net(x) - x).square().mean()).backward()
    return loss


def train(net, optimizer, steps):
    for step in steps:
        backward(net, optimizer, step)
        optimizer.step()


def drop_in(rule, sharded=True, seed=0):
    net = model(sharded, seed)
    return net, at.Optimizer(net.named_parameters(), rule, compile=sharded)


def assert_same_weights(net, reference):
    assert_close(dict(net.named_parameters()), whole_weights(reference))


def whole_weights(net):
    return {name: whole(p) for name, p in net.named_parameters()}


def checkpointed():
    """Through `torch.distributed.checkpoint`: into a sharded run, and into an unsharded one."""
    for rule in optim.AdamW(0.05), optim.Quantized(optim.AdamW(0.05)), optim.Muon(0.05):
        first, reference = drop_in(rule), drop_in(rule, sharded=False)
        train(*first, range(2))
        train(*reference, range(4))
        folder = Path(os.environ["FOLDER"], type(rule).__name__)
        dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
        for sharded in (True, False):
            resumed = drop_in(rule, sharded, seed=1)
            saved = dict(zip("mo", get_state_dict(*resumed), strict=True))
            dcp.load(saved, checkpoint_id=folder)
            set_state_dict(*resumed, model_state_dict=saved["m"], optim_state_dict=saved["o"])
            train(*resumed, range(2, 4))
            assert_same_weights(resumed[0], reference[0])


def whole_state_dict():
    rule = optim.Quantized(optim.AdamW(0.05))
    (net, optimizer), reference = drop_in(rule), drop_in(rule, sharded=False)
    train(*reference, range(2))
    at.import_run(at.export_run(reference[0]), net)
    optimizer.load_state_dict(reference[1].state_dict())
    assert optimizer.state[net[0].weight]["m"].placements == (Shard(0),)
    train(net, optimizer, range(2, 4))
    train(*reference, range(2, 4))
    assert_same_weights(net, reference[0])


def replacements():
    """Each takes over from PyTorch's own, and hands back to it."""
    net, reference = model(), model()
    theirs, ours = torch.optim.AdamW(net.parameters(), 0.05), at.optim.AdamW(net.parameters(), 0.05)
    train(net, ours, range(1))
    for step, (old, new) in enumerate([(ours, theirs), (theirs, ours)], 1):
        assert ours.execution == "fused", ours.execution.reason
        new.load_state_dict(old.state_dict())
        train(net, new, [2 * step - 1, 2 * step])
    assert ours.execution == "fused", ours.execution.reason
    train(reference, own := torch.optim.AdamW(reference.parameters(), 0.05), range(5))
    assert_same_weights(net, reference)
    assert_close(ours.state_dict()["state"], ag.tree.map(whole, own.state_dict()["state"]))


def averaged():
    """A state dict of eval mode is the same on every rank, and as without sharding."""
    rule = optim.Average(optim.AdamW(0.05), decay=0.5)
    (net, optimizer), reference = drop_in(rule), drop_in(rule, sharded=False)
    for run in (net, optimizer), reference:
        train(*run, range(3))
        run[1].eval()
    assert_same_weights(net, reference[0])
    at.import_run(at.export_run(reference[0]), net)
    optimizer.load_state_dict(reference[1].state_dict())
    for run in (net, optimizer), reference:
        run[1].train()
    assert_same_weights(net, reference[0])


def flagged():
    net, optimizer = drop_in(optim.Clip(optim.AdamW(0.05)))
    net(torch.ones(2, 8, dtype=torch.float64)).sum().backward()
    optimizer.step(finite=RANK > 0)
    assert_same_weights(net, model(sharded=False))


def differing_inputs():
    """One rank's `finite=False` makes all skip. Any other number must be the same on all."""
    rule = optim.Clip(optim.Accumulate(optim.SGD(0.1), 1))
    start, grads = drawn(MIXED, 0), spread(MIXED, drawn(MIXED, 1))
    opt, params = rule.bind(spread(MIXED, start)), spread(MIXED, start)

    def bound(**inputs):
        opt.step(grads, **inputs)
        return opt.params

    def pure(**inputs):
        return rule.update(params, grads, rule.init(params), **inputs)[0]

    for step in bound, pure:
        for inputs in {"weight": RANK + 1}, {"last": torch.tensor(RANK == 0), "weight": 2}:
            with pytest.raises(ag.OptimError, match=f"same {next(iter(inputs))} on all ranks"):
                step(**inputs)
        with pytest.raises(ag.OptimError, match="same last on all ranks"):
            step(**[{"last": True}, {"weight": 1}, {}][min(RANK, 2)])
        assert_close(step() if RANK else step(finite=False), start, exact=True)
        assert_close(step(finite=torch.tensor(RANK == 0), weight=3), start, exact=True)
        moved = {name: start[name] - 0.1 * g for name, g in drawn(MIXED, 1).items()}
        assert_close(step(finite=True, weight=np.float32(0.5), last=True), moved)
    net, optimizer = drop_in(rule)
    backward(net, optimizer, 0)
    with pytest.raises(ag.OptimError, match="same weight on all ranks"):
        optimizer.step(weight=RANK + 1)


def ported():
    """A run leaves a sharded model after a forward pass, and enters one."""

    def native(sharded, seed=0):
        return (net := model(sharded, seed)), torch.optim.AdamW(net.parameters(), 0.05)

    for make in native, partial(drop_in, optim.AdamW(0.05)):
        first, reference = make(True), make(False)
        train(*first, range(2))
        train(*reference, range(4))
        first[0](torch.ones(2, 8, dtype=torch.float64))
        run = at.export_run(*first)
        for sharded in (True, False):
            at.import_run(run, *(resumed := make(sharded, 1)))
            train(*resumed, range(2, 4))
            assert_same_weights(resumed[0], reference[0])


def tensor_parallel():
    """FSDP2 over tensor parallelism, whose rows are cut by the later axis first."""
    grid = init_device_mesh("cpu", (2, RANKS // 2), mesh_dim_names=("data", "tensor"))
    for rule in optim.Clip(optim.Quantized(optim.AdamW(0.05)), global_norm=0.1), optim.Muon(0.05):
        nets = []
        for sharded in (True, False):
            torch.manual_seed(0)
            layers = nn.Linear(8, 36), nn.Tanh(), nn.Linear(36, 8), nn.Tanh()
            nets.append(net := nn.Sequential(*layers).double())
            if sharded:
                plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
                fully_shard(parallelize_module(net, grid["tensor"], plan), mesh=grid["data"])
            optimizer = at.Optimizer(net.named_parameters(), rule, compile=sharded)
            for x in torch.randn(3, 4, 8, dtype=torch.float64):
                optimizer.zero_grad()
                (net(x) - x).square().mean().backward()
                optimizer.step()
        assert_same_weights(*nets)


def refusals():
    with pytest.raises(ag.PortError, match="sharded module"):
        at.export_model(model(), (torch.ones(2, 8),))
    with pytest.raises(ag.OptimError, match="DTensors"):
        at.OptimizerInBackward(model().parameters(), optim.AdamW())
    with pytest.raises(ag.OptimError, match="one vector"):
        optim.LBFGS().bind(spread(ROWS, drawn(ROWS, 0)))


def every_rule():
    kinds = [x for x in vars(optim).values() if isinstance(x, type) and issubclass(x, TensorRule)]
    fisher = {"estimator": "empirical_fisher", "batch_size": 2}
    settings = {optim.AdamMini: {"axis": 0}, optim.Sophia: fisher}
    rules = [x(**settings.get(x, {})) for x in kinds if x is not optim.ElementwiseRule]
    rules += [x(optim.AdamW(0.1)) for x in (optim.Cautious, optim.Lookahead, optim.Average)]
    rules += [optim.Accumulate(optim.Muon(0.1), 2), optim.Quantized(optim.Muon(0.1))]
    for rule in rules:
        follows(rule, ROWS, "plain", dtype=torch.float64, compile=False)


def pure():
    rule, params = optim.Clip(optim.Quantized(optim.Muon(0.1)), tensor_norm=0.5), drawn(ROWS, 0)
    sharded, grads = spread(ROWS, params), drawn(ROWS, 1)
    result = rule.update(sharded, spread(ROWS, grads), rule.init(sharded))
    assert result[0]["uneven"].placements == (Shard(0),)
    assert_close(result, rule.update(params, grads, rule.init(params)))


def edited():
    """A setting that brings a slot, new values that come whole, and a gradient of partial sums."""
    params, grads, rule = drawn(ROWS, 0), drawn(ROWS, 1), optim.AdamW(0.1)
    opt, reference = rule.bind(spread(ROWS, params)), rule.bind(params, compile=False)
    sums = {"replicated": DTensor.from_local(grads["replicated"] / RANKS, LINE, [Partial()])}
    for x, given in (opt, spread(ROWS, grads) | sums), (reference, grads):
        x.step(given)
        x._binding.set_rule(rule.replace(amsgrad=True))
        x.params = drawn(ROWS, 2)
        x.step(given)
        x.step(given)
    assert_placed(opt, ROWS)
    assert_close((opt.params, opt.state_dict()), (reference.params, reference.state_dict()))


def closures():
    runs = [drop_in(optim.SAM(optim.AdamW(0.05)), sharded) for sharded in (True, False)]
    for (net, optimizer), step in itertools.product(runs, range(2)):
        optimizer.step(partial(backward, net, optimizer, step))
    assert_same_weights(runs[0][0], runs[1][0])


def prodigy():
    follows(optim.Prodigy(), MIXED, "fused")


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 51, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=67, num_hidden_layers=2, **sizes)
    for rule in optim.Clip(optim.AdamW(1e-3), global_norm=0.5), optim.Muon.for_transformer():
        nets = []
        for sharded in (True, False):
            torch.manual_seed(0)
            nets.append(net := LlamaForCausalLM(config))
            for module in [*net.model.layers, net] if sharded else ():
                fully_shard(module, mesh=LINE)
            optimizer = at.Optimizer(net.named_parameters(), rule, compile=sharded)
            for tokens in torch.randint(67, (5, 2 * RANKS, 16)):
                tokens = tokens.chunk(RANKS)[RANK] if sharded else tokens
                optimizer.zero_grad()
                net(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
        assert_same_weights(*nets)


ag.distributed.connect()  # which lets Gloo's threads finish at exit
for check in sys.argv[1:]:
    globals()[check]()
    if RANK == 0:
        print(f"passed {check}", flush=True)
dist.destroy_process_group()
