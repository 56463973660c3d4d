"""What only a GPU can confirm of the PyTorch adapter: engines, launches, waits and streams."""

import json
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

import agnostic as ag
from gpu_check.backends import load
from gpu_check.speed import RULES
from gpu_check.worker import record

SHAPES = [(), (0,), (7,), (33, 65), (1031, 257)]
CLIPPED = ag.optim.Clip(ag.optim.AdamW(lr=0.01), global_norm=1.0)


def tensors(device, seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    arrays = [np.asarray(rng.standard_normal(shape), "float32") for shape in shapes]
    return ag.convert(arrays, "torch", device=device)


def assert_close(found, expected):
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x.cpu(), y)


def follows_the_plain_path(device, engine):
    """Every rule, and `Clip` with a gradient that it has to skip, against calls on the CPU."""
    rules = [getattr(ag.optim, name)(**options) for name, options, _ in RULES]
    for rule in [ag.optim.AdamW(), *rules, CLIPPED]:
        print(rule)
        opt, plain = rule.bind(tensors(device, 0)), rule.bind(tensors("cpu", 0), compile=False)
        assert opt.execution.engine == engine, (opt.execution.engine, opt.execution.reason)
        for step in range(1, 8):
            for each, where in ((opt, device), (plain, "cpu")):
                grads = tensors(where, step)
                if rule is CLIPPED and step == 3:
                    grads[-1][-1, -1] = torch.nan
                each.step(grads)
        assert_close(opt.params, plain.params)


def cuda_engine(name, device):
    follows_the_plain_path(device, "cuda")


def foreach_engine(name, device):
    follows_the_plain_path(device, "foreach")


@contextmanager
def profiled(title):
    """The names of the kernels and of the copies to the host in a block, known after it."""
    kernels, reads = [], []
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        yield kernels, reads
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    kernels += [x["name"][:80] for x in events if x.get("cat") == "kernel"]
    copies = [x["name"] for x in events if x.get("cat") in ("gpu_memcpy", "gpu_memset")]
    reads += [name for name in copies if "DtoH" in name]
    if title:
        row = {"Call": title, "Kernels": len(kernels), "Copies to the host": len(reads)}
        record("Launches on PyTorch", {**row, "Other copies and fills": len(copies) - len(reads)})


def check_the_profiler(device):
    x = tensors(device, 0)[-1]
    with profiled(None) as (kernels, reads):
        x.add_(1).cpu()
    assert len(kernels) == len(reads) == 1, f"The profiler cannot count here: {kernels}, {reads}"


def step_launches(name, device):
    check_the_profiler(device)
    # Each step's gradients lie elsewhere, as after a backward pass.
    params, *grads = (tensors(device, seed, [(32, 32)] * 200) for seed in range(5))
    opt = CLIPPED.bind(params)
    for warm in grads[:-1]:
        opt.step(warm)
    with profiled("Clipped AdamW, 200 tensors") as (kernels, reads):
        opt.step(grads[-1])
    assert 1 <= len(kernels) <= 6 and not reads, (len(kernels), kernels[:20], reads)


def draws(name, device):
    check_the_profiler(device)
    calls = {
        "uniform": lambda key: ag.random.uniform(key, (1025, 1023)),
        "normal": lambda key: ag.random.normal(key, (1025, 1023)),
        "fold": lambda key: ag.random.fold(key, 7),
    }
    launches = {}
    for title, call in calls.items():
        call(ag.random.key(0, "torch", device=device))
        key = ag.random.key(1, "torch", device=device)
        with profiled(f"`ag.random.{title}`") as (kernels, reads):
            found = call(key)
        launches[title] = len(kernels), len(reads)
        assert found.device == key.device
        found, expected = ag.convert(found, "numpy"), call(ag.random.key(1))
        if title == "normal":
            np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-6)
        else:
            np.testing.assert_array_equal(found, expected)
    assert set(launches.values()) == {(1, 0)}, f"Kernels and copies to the host: {launches}"


def steady_learner(name, device):
    """The debug mode sees PyTorch's own waits, and the profiler any other read."""
    check_the_profiler(device)

    def loss_fn(params, batch, ctx):
        xp, (x, y) = ag.array_namespace(params), batch
        hidden = ag.nn.dropout(xp.tanh(x @ params[0]), p=0.1, training=ctx.train, key=ctx.key)
        return xp.mean((hidden @ params[1] - y) ** 2)

    class Window(ag.train.Callback):
        def on_step(self, run):
            if run.step == 10:
                self.block = profiled("10 steps of a `Learner` with dropout")
                self.seen = self.block.__enter__()
                torch.cuda.set_sync_debug_mode("error")
            elif run.step == 20:
                torch.cuda.set_sync_debug_mode("default")
                self.block.__exit__(None, None, None)

    params, data = tensors(device, 0, [(16, 32), (32,)]), tensors(device, 1, [(960, 16), (960,)])
    learner, window = ag.train.Learner(loss_fn, params, CLIPPED), Window()
    learner.fit(ag.train.Batches(tuple(data), 32), callbacks=[window], renderer="silent")
    kernels, reads = window.seen
    assert learner.execution == "fused", learner.execution.reason
    assert kernels and not reads, reads


def stepped(device, call):
    """Steps on the main thread's stream, and then through `call`, against calls on the CPU."""
    opt, plain = CLIPPED.bind(tensors(device, 0)), CLIPPED.bind(tensors("cpu", 0), compile=False)
    assert opt.execution == "fused", opt.execution.reason
    for seed in range(1, 7):
        plain.step(tensors("cpu", seed))
        if seed <= 2:  # compiling would outlast any race
            opt.step(tensors(device, seed))
        else:
            assert_close(call(opt, tensors(device, seed)), plain.params)


def side_stream(name, device):
    """The gradients are NaN until a slow kernel ends, so a launch on another stream is skipped."""

    def call(opt, values):
        grads, stream = [torch.full_like(x, torch.nan) for x in values], torch.cuda.Stream(on)
        torch.cuda.synchronize(on)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
            for grad, x in zip(grads, values, strict=True):
                grad.copy_(x)
            opt.step(grads)
            found = [x.clone() for x in opt.params]
        torch.cuda.synchronize(on)
        return found

    on = tensors(device, 0)[0].device
    stepped(device, call)


def second_thread(name, device):
    """A new thread has no current CUDA context."""

    def call(opt, grads):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(opt.step, grads).result()
        return opt.params

    stepped(device, call)


def recurrent(name, device):
    """Strided weights and states, with and without biases, against PyTorch's modules on the CPU."""

    def strided(x):
        return torch.stack([x, x], -1).to(on)[..., 0]

    def results(run, params, x, states):
        output, ends = run(x, tuple(states) if len(states) == 2 else states[0])
        found = [output, *ag.tree.leaves(ends)]
        return *found, *torch.autograd.grad(sum(y.sin().sum() for y in found), [*params.values()])

    load(name)
    on = tensors(device, 0)[0].device
    warnings.filterwarnings("error", "RNN module weights")
    for kind, count in (("LSTM", 2), ("GRU", 1)):
        for bias in (True, False):
            module = getattr(torch.nn, kind)(5, 6, 2, bias, bidirectional=True)
            x, *states = tensors("cpu", 0, [(7, 3, 5), *[(4, 3, 6)] * count])
            params = dict(module.named_parameters())
            expected = results(module, params, x, states)
            moved, x, states = ag.tree.map(strided, (params, x, states))
            ours = partial(lambda fn, p, x, hx: fn(x, p, hx), getattr(ag.nn, kind.lower()), moved)
            # cuDNN's kernels for narrow layers are off by up to 1e-5, and gradients sum rows.
            for found, y in zip(results(ours, moved, x, states), expected, strict=True):
                torch.testing.assert_close(found.cpu(), y, rtol=5e-5, atol=5e-5)
