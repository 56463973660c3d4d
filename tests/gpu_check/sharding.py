"""Sharded runs on all the GPUs there are, against unsharded ones, and resumed from a checkpoint."""

import sys
import tempfile

import numpy as np

import agnostic as ag
from distributed.jobs import succeed
from gpu_check.backends import load
from gpu_check.worker import record

STEPS = 20
RULES = {
    "AdamW": ag.optim.Clip(ag.optim.AdamW(1e-3), global_norm=1.0),
    "Muon": ag.optim.Muon(1e-3),
}


def compare(title, make, data, host, folder):
    """`make(rule, sharded, **options)` is a learner, and `host` gives an array whole."""

    def weights(learner, steps=STEPS, **options):
        result = learner.fit(data, steps=steps, valid_every=5, renderer="silent", **options)
        return np.concatenate([host(x).ravel() for x in ag.tree.leaves(result.model)])

    gaps, engines = {}, []
    for name, rule in RULES.items():
        learner = make(rule, True)
        found, expected = weights(learner), weights(make(rule, False))
        engines.append(learner.execution.engine)
        gaps[name] = np.abs(found - expected).max()
        weights(make(rule, True, directory=f"{folder}/{name}"), STEPS // 2)
        resumed = weights(make(rule, True, directory=f"{folder}/{name}"), resume=True)
        np.testing.assert_array_equal(resumed, found, f"{name}, resumed")
    # Each step moves a weight by about 1e-3.
    assert max(gaps.values()) < 1e-5, gaps
    return " | ".join([title, f"`{engines[0]}`", *(f"{gap:.1e}" for gap in gaps.values())])


def report(line):
    title = f"Sharded against unsharded weights: the largest difference after {STEPS} steps"
    record(title, dict(zip(["Run", "AdamW's engine", *RULES], line.split(" | "), strict=True)))


def mesh(name, device):
    import jax

    devices = jax.devices(device.partition(":")[0])
    rows = jax.NamedSharding(
        jax.make_mesh((len(devices),), ("fsdp",), devices=devices), jax.P("fsdp")
    )
    rng, width = np.random.default_rng(0), 16 * len(devices)
    params = [*rng.standard_normal((2, width, width), np.float32) / width]
    data = [*rng.standard_normal((STEPS, width, width), np.float32)]

    def loss(p, x, ctx):
        return jax.numpy.mean((jax.numpy.tanh(x @ p[0]) @ p[1] - x) ** 2)

    def make(rule, sharded, **options):
        placed = jax.device_put(params, rows if sharded else devices[0])
        return ag.train.Learner(loss, placed, rule, **options)

    with tempfile.TemporaryDirectory() as folder:
        report(compare(f"JAX, a mesh of {len(devices)}", make, data, np.asarray, folder))


def fsdp(name, device):
    ranks = 2 if device == "cpu" else len(load(name).devices()) - 1
    with tempfile.TemporaryDirectory() as folder:
        job = ("torch by hand", ranks, "-m", __name__, device, folder)
        output = succeed(*job, timeout=140, NCCL_SOCKET_IFNAME="lo")
    report(next(line for line in output.splitlines() if line.startswith("FSDP2, ")))


def fsdp_rank(device, folder):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    from agnostic_torch import trainable
    from sharded.fsdp_models import llama, sharded, token_batches

    kind, engine = ("cpu", "gloo") if device == "cpu" else ("cuda", "nccl")
    dist.init_process_group(engine)
    if kind == "cuda":
        torch.cuda.set_device(dist.get_rank())
    group = init_device_mesh(kind, (dist.get_world_size(),))

    def loss(module, batch, ctx):
        return module(batch[0], labels=batch[0]).loss

    def make(rule, shard, **options):
        module = llama().to(kind)
        model = trainable(sharded(module, mesh=group) if shard else module, loss)
        options |= {} if shard else {"communicator": ag.distributed.Communicator()}
        return ag.train.Learner(model.loss_fn, model.params, rule, model.buffers, **options)

    def host(x):
        return (x.full_tensor() if isinstance(x, DTensor) else x).numpy(force=True)

    title = f"FSDP2, {group.size()} over {engine}"
    print(compare(title, make, token_batches([8] * STEPS, 67, 16), host, folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    fsdp_rank(*sys.argv[1:])
