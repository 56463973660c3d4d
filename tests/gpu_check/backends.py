"""The checks that every backend gets. Each takes the names of the backend and of the device."""

import gc
import tempfile
from collections import Counter
from itertools import islice

import numpy as np
from scipy import sparse

import agnostic as ag
from agnostic.optim._wrappers._quantized import with_bits
from agnostic.train._source import Place
from agnostic.vae._feed import fitting_size
from agnostic_conformance._runner import select
from gpu_check.worker import record


def load(name):
    """The backend, with TF32 off where only a process-wide switch can do that."""
    be = ag.get_backend(name)
    if name == "torch":
        import torch

        torch.backends.cudnn.allow_tf32 = False
    elif name == "tensorflow":
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(False)
    return be


def computes(name, device):
    be = load(name)
    x = be.wrap(be.asarray(np.ones((2, 2), "float32"), device=device))
    assert be.device_of(x @ x + 1) == be.resolve_device(device)
    np.testing.assert_array_equal(be.to_host(x @ x + 1), 3)


def conformance(name, device, shard, shards):
    be, counts = load(name), Counter()
    gc.set_threshold(100_000)  # as the command does
    runs = select(quick=device == "cpu")
    # The modes of one case and dtype share compiled code, so they stay together.
    groups = sorted({(run.dtype, run.case.name) for run in runs})[shard::shards]
    for run in [run for run in runs if (run.dtype, run.case.name) in groups]:
        result = run.on(be, device)
        counts[result.status] += 1
        if result.status == "failed":
            where = result.traceback.splitlines()[-7:] if counts["failed"] <= 3 else []
            print("FAILED", result.title, result.message[:400], *[x[:200] for x in where], sep="\n")
        elif result.status == "skipped":
            record("Skipped conformance runs", {"Run": result.title, "Why": result.message})
    row = {status.capitalize(): counts[status] for status in ("passed", "failed", "skipped")}
    record("Conformance", {"Backend": name, "Part": f"{shard + 1}/{shards}", **row})
    assert counts["passed"] and not counts["failed"], dict(counts)


def layers(name, device, shard, shards):
    """Each function of `ag.nn` with drawn options and layouts, against PyTorch on the CPU."""
    from nn.draws import DRAWERS
    from nn.kit import Call, compare

    be, failed, count = load(name), 0, 0
    kinds = [("float32", 1), ("bfloat16", 1), ("float64", 2), ("float16", 1), ("float32", 0)]
    draws = 2 if device == "cpu" or name in ("jax", "tensorflow") else 20
    for function in [*DRAWERS][shard::shards]:
        calls = (Call(function, seed, *kinds[seed % 5]) for seed in range(1000))
        for call in islice((x for x in calls if x.traceable and not x.refusal), draws):
            count += 1
            try:
                with be._full_precision(device):
                    compare(be, [call], compiled=draws == 2 or call.seed % 2, device=device)
            except Exception as error:
                failed += 1
                print("FAILED", call, repr(error)[:500])
    row = {"Backend": name, "Part": f"{shard + 1}/{shards}", "Calls": count, "Failed": failed}
    record("`ag.nn` against PyTorch on the CPU", row)
    assert count and not failed


def topic_model(name, device):
    load(name)
    rng, (rows, features) = np.random.default_rng(0), (300, 60) if device == "cpu" else (4000, 2000)
    topics = rng.dirichlet(np.full(features, 0.05), 5)
    counts = sparse.csr_array(rng.poisson(300 * rng.dirichlet(np.full(5, 0.2), rows) @ topics))

    def fit(epochs, **options):
        settings = {"backend": name, "device": device, "minibatch_size": 128, "renderer": "silent"}
        return ag.vae.TopicModel(5, epochs=epochs, **settings).fit(counts, **options)

    unbroken = fit(12)
    assert unbroken.execution_ in ("fused", "compiled"), unbroken.execution_
    assert unbroken.trace_.llik[-1] > unbroken.trace_.llik[0], unbroken.trace_.llik
    matches = np.corrcoef(topics, unbroken.components_)[:5, 5:].max(axis=1)
    assert matches.min() > 0.9, f"The planted topics were not found: {matches}"
    with tempfile.TemporaryDirectory() as folder:
        fit(5, directory=folder)
        resumed = fit(12, directory=folder, resume=True)
    np.testing.assert_array_equal(resumed.trace_.llik, unbroken.trace_.llik)
    np.testing.assert_array_equal(resumed.components_, unbroken.components_)
    np.testing.assert_array_equal(resumed.transform(counts), unbroken.transform(counts))


def sparse_products(name, device):
    """Hundreds of entries meet in each row, where atomic adds would come in another order."""
    be, rng, size = load(name), np.random.default_rng(0), 256
    entries = 5000 if device == "cpu" else 200_000
    indices = rng.integers(0, size, (2, entries), np.int32)
    floats = [rng.random(entries, np.float32), *rng.random((2, size, 16), np.float32)]

    def products(floats, rows, cols):
        values, a, b = floats
        found = [
            ag.special.sparse_matmul(rows, cols, values, b, size),
            ag.special.sampled_matmul(rows, cols, a, b),
            ag.special.scatter_add(values, rows, size),
        ]
        return sum(ag.array_namespace(x).mean(x * x) for x in found), found

    def results(be, function, given):
        (_, found), grads = function(*given)
        return [be.to_host(x) for x in (*found, *grads)]

    host = ag.get_backend("numpy")
    wide = [x.astype("float64") for x in floats], *indices
    expected = results(host, host.value_and_grad(products, has_aux=True), wide)
    given = ag.convert((floats, *indices), be, device=device)
    eager = be.value_and_grad(products, has_aux=True)
    for function in (eager, be.compile(eager)):
        first, *later = (results(be, function, given) for _ in range(4))
        for at, x in enumerate(first):
            # Sums of up to a thousand positive terms: √1000 roundings of 6e-8, five times over.
            np.testing.assert_allclose(x, expected[at], rtol=1e-5)
            for again in later:
                np.testing.assert_array_equal(again[at], x)


def moves(name, device):
    """A quantized run that visits the device ends near one that stays on the host."""
    be = load(name)
    p, g = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    rule, host = with_bits(ag.optim.AdamW(lr=0.01), 8), be.counterpart or be.name
    opt = ag.hardware.GPUOptimizer(rule, ag.convert(p, host, device="cpu"))
    reference = rule.bind(p, compile=False)
    opt.optimize_for_hardware(device)
    assert opt.device == be.resolve_device(device)
    for _ in range(3):
        opt.step(be.asarray(g, device=device))
        reference.step(g)
    print(opt.compute_capability, opt.gpu_memory_usage(), opt.hardware_utilization())
    opt.to_cpu()
    assert opt.device == "cpu"
    np.testing.assert_allclose(ag.convert(opt.params, "numpy"), reference.params, atol=1e-3)


def memory_probe(name, device):
    """The probe stops at a batch that fits, when rows take a known share of the memory."""
    be = load(name)
    device = be.resolve_device(device)
    free = be.memory_info(device).free
    assert free is not None, "The device does not report its free memory."
    width = free // 4 // 4096  # so 4096 rows would take all that is free, and 0.05 of it 204
    row = be.wrap(be.asarray(np.ones((1, width), "float32"), device=device))

    def forward(rows):
        result = row * be.wrap(be.asarray(np.ones((rows, 1), "float32"), device=device))
        be.wait(result)
        return result

    size = fitting_size(Place(be, device), [forward], 8192, 0.1)
    assert 64 <= size <= 204, f"The probe chose {size} rows, where 204 fit its budget."
