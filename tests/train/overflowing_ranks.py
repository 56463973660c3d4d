"""A job in float16 whose last rank alone has the rows that overflow."""

import copy

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import agnostic as ag
import agnostic_torch

torch.manual_seed(0)
MODEL = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
DATA = [
    (torch.randn(4, 4), torch.randn(4, 2) * torch.tensor([[1], [1], [1], [40]])) for _ in range(24)
]


def loss(model, batch, ctx):
    out = model(batch[0])
    assert out.dtype == torch.float16
    return (out - batch[1]).square().mean()


def trained(module):
    it = agnostic_torch.trainable(module, loss)
    rule = ag.optim.Clip(ag.optim.SGD(lr=0.1), global_norm=1.0)
    options = {"precision": "float16", "accumulate": 2, "max_skipped": 1}
    learner = ag.train.Learner(it.loss_fn, it.params, rule, it.buffers, **options)
    result = learner.fit(DATA, renderer="silent")
    it.assign(result.model, result.buffers)
    return result.history[0]["skipped"], [p.detach() for p in module.parameters()]


def by_hand(ranks):
    """Each rank's share goes through its own scaled backward pass."""
    module, scale, skipped, group = copy.deepcopy(MODEL), 2.0**16, 0, []
    params = list(module.parameters())
    for at, batch in enumerate(DATA):
        module.zero_grad()
        for share in zip(*(x.chunk(ranks) for x in batch), strict=True):
            with torch.autocast("cpu", torch.float16):
                value = loss(module, share, None)
            (value * scale).backward()
        if not all(p.grad.isfinite().all() for p in params):
            scale, skipped = scale / 2, skipped + 1
            continue
        group.append([p.grad / scale / ranks for p in params])
        if len(group) == 2 or at == len(DATA) - 1:
            for p, *grads in zip(params, *group, strict=True):
                p.grad = sum(grads) / len(grads)
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            torch.optim.SGD(params, 0.1).step()
            group = []
    return skipped, [p.detach() for p in params]


torch.distributed.init_process_group("gloo")
expected = by_hand(2)
assert expected[0] > 2
torch.testing.assert_close(trained(copy.deepcopy(MODEL)), expected, rtol=0, atol=2.0**-11)
skipped, shards = trained(fully_shard(copy.deepcopy(MODEL), mesh=init_device_mesh("cpu", (2,))))
torch.testing.assert_close(
    (skipped, [x.full_tensor() for x in shards]), expected, rtol=0, atol=2.0**-11
)
torch.distributed.destroy_process_group()
