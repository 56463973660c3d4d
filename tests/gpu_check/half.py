"""Half precision: casts that round, and the learner's `precision=`."""

import numpy as np

import agnostic as ag
from agnostic.extend import numpy_dtype
from gpu_check.backends import load
from gpu_check.worker import record

ULP = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
EDGES = np.float32([1 + 2**-8, 1 + 3 * 2**-11, -np.pi, 1e-5, -3e-8, 7e4, -0.0, np.inf, np.nan])
"""Ties, and values that are subnormal or overflow in float16."""


def casts(name, device):
    be = load(name)
    for half in ULP:

        def there_and_back(x, half=half):
            return be.xp.astype(be.xp.astype(x, be.native_dtype(half)), be.xp.float32)

        found = be.to_host(be.compile(there_and_back)(be.asarray(EDGES, device=device)))
        with np.errstate(over="ignore"):
            expected = EDGES.astype(numpy_dtype(half))
        np.testing.assert_array_equal(found, expected.astype("float32"), half)


RATE = 0.03
"""At ten times this, the Llama's training is chaotic: a change of one bit grows to 0.1."""


def rule(half):
    """In float16, the first steps overflow."""
    clipped = ag.optim.Clip(ag.optim.SGD(lr=RATE, momentum=0.5), global_norm=1.0)
    return ag.optim.LossScale(clipped, init_scale=2.0**20) if half == "float16" else clipped


def portable_loss(name, device):
    """30 steps end where NumPy's do, and skip as many."""
    load(name)
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(shape, np.float32) / 3 for shape in [(6, 16), (16, 5)]]
    x = rng.standard_normal((360, 6), np.float32)
    data = ag.train.Batches((x, np.argmax(x[:, :5], 1).astype("int32")), 12)

    def loss(p, batch, ctx):
        return ag.nn.cross_entropy(ag.array_namespace(p).tanh(batch[0] @ p[0]) @ p[1], batch[1])

    for half, ulp in ULP.items():
        found, expected = (
            ag.train.Learner(loss, start, rule(half), precision=half).fit(data, renderer="silent")
            for start in (ag.convert(params, name, device=device), params)
        )
        skipped = expected.history[0]["skipped"]
        assert found.history[0]["skipped"] == skipped and bool(skipped) == (half == "float16")
        for ours, theirs in zip(ag.convert(found.model, "numpy"), expected.model, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=ulp, err_msg=half)


def module(name, device):
    """A Llama against PyTorch's own loop, with `autocast` and `GradScaler`."""
    import torch

    import agnostic_torch
    from sharded.fsdp_models import llama, token_batches

    def loss(module, batch, ctx):
        return module(batch[0], labels=batch[0]).loss

    data = ag.convert(token_batches([8] * 30, 67, 16), name, device=device)
    on = data[0][0].device
    for half in ULP:
        model, peer = agnostic_torch.trainable(llama().to(on), loss), llama().to(on)
        learner = ag.train.Learner(
            model.loss_fn, model.params, rule(half), model.buffers, precision=half
        )
        result, skipped = learner.fit(data, renderer="silent"), 0
        optimizer = torch.optim.SGD(peer.parameters(), RATE, 0.5)
        scaler = torch.amp.GradScaler(on.type, 2.0**20, enabled=half == "float16")
        for batch in data:
            optimizer.zero_grad()
            with torch.autocast(on.type, getattr(torch, half)):
                value = loss(peer, batch, None)
            scaler.scale(value).backward()
            scaler.unscale_(optimizer)
            skipped += not torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0).isfinite()
            scaler.step(optimizer)
            scaler.update()
        gap = max((result.model[k] - p).abs().max().item() for k, p in peer.named_parameters())
        row = {"Precision": half, "Skipped": skipped, "Largest difference": f"{gap:.1e}"}
        record("A Llama's weights against PyTorch's loop, after 30 steps in half precision", row)
        # The weights move by 2e-2, and by 6e-5 more or less if their first values differ by a bit.
        assert result.history[0]["skipped"] == skipped and gap < 3e-4, (result.history, row)
