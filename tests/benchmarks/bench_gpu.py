"""The optimizer step on each GPU backend. With --check, also conformance and the memory probe.

Usage: bench_gpu.py [--check] [--backend NAME] [--device D] [--sets NAME ...]

Each backend runs in a process of its own, since JAX and TensorFlow take most of a GPU's memory.
`--device cpu` rehearses this script itself on a machine without a GPU.
"""

import argparse
import math
import os
import subprocess
import sys

import numpy as np
from bench_optimizers import SETS, arrays
from timing import interleaved, print_table, verdict

import agnostic as ag
from agnostic.optim._wrappers._quantized import with_bits
from agnostic.train._source import Place
from agnostic.vae._feed import fitting_size
from agnostic_conformance._cli import main as conformance

BACKENDS = ("torch", "jax", "tensorflow", "cupy")
ABSENT = 3
"""The exit status of a backend's process that finds no such device."""
CALLS = 10
OUTCOMES = {True: "passed", False: "FAILED", None: "not run: the device does not report its memory"}


def memory_probe(be, device):
    """Whether the probe stops at a batch that fits, when rows take a known share of the memory.

    It is `None` on a device that does not report its free memory.
    """
    free = be.memory_info(device).free
    if free is None or device == "cpu":
        return None
    width = free // 4 // 4096  # so 4096 rows would take all that is free, and 0.05 of it 204
    row = be.wrap(be.asarray(np.ones((1, width), "float32"), device=device))

    def forward(rows):
        result = row * be.wrap(be.asarray(np.ones((rows, 1), "float32"), device=device))
        be.wait(result)
        return result

    size = fitting_size(Place(be, device), [forward], 8192, 0.1)
    print(f"Memory probe: chose {size} rows where 204 fit its budget.\n")
    return 64 <= size <= 204


def moves(be, device):
    """Whether a quantized run that visits the device ends near one that stays on the host."""
    p, g = (arrays("small", seed)["t000"] for seed in (0, 1))
    rule, host = with_bits(ag.optim.AdamW(lr=0.01), 8), be.counterpart or be.name
    opt = ag.hardware.GPUOptimizer(rule, ag.convert(p, host, device="cpu"))
    reference = rule.bind(p, compile=False)
    opt.optimize_for_hardware(device)
    for _ in range(3):
        opt.step(be.asarray(g, device=device))
        reference.step(g)
    print(f"Compute capability {opt.compute_capability}; {opt.gpu_memory_usage()}")
    print(f"{opt.hardware_utilization()}\n")
    opt.to_cpu()
    return np.allclose(ag.convert(opt.params, "numpy"), reference.params, atol=1e-3)


def torch_peer(rule, name, device):
    import torch

    params = list(ag.convert(arrays(name, 0), "torch", device=device).values())
    for p, g in zip(params, arrays(name, 1).values(), strict=True):
        p.grad = torch.tensor(g, device=p.device)
    options = {"fused": True} if rule == "AdamW" else {"foreach": True}
    return getattr(torch.optim, rule)(params, **options).step, params[-1]


def row(be, device, rule, target, name):
    params, grads = (ag.convert(arrays(name, seed), be, device=device) for seed in (0, 1))
    opt = getattr(ag.optim, rule)().bind(params, donate=True)

    def ours():
        for _ in range(CALLS):
            opt.step(grads)
        be.wait(opt.params["t000"])

    def peer():
        for _ in range(CALLS):
            step()
        ag.get_backend("torch").wait(last)

    contenders = {"ours": ours}
    try:
        step, last = torch_peer(rule, name, device)
        contenders["peer"] = peer
    except ag.BackendError:  # PyTorch is missing, or lacks this device
        pass
    times = {"peer": math.nan, **interleaved(contenders, rounds=9)}
    shown = [f"{1e3 * times[side] / CALLS:.3g}" for side in ("ours", "peer")]
    ratio = verdict(times["ours"] / times["peer"], target) if len(contenders) > 1 else ""
    return [be.name, opt.execution.engine, rule, name, *shown, ratio]


def run_backend(name, args):
    try:
        be = ag.get_backend(name)
        device = be.resolve_device(args.device)
    except ag.BackendError as error:
        print(f"{name}: not run. {error}")
        return ABSENT
    print(f"## {name} {be.version} on {device}\n", flush=True)
    checks = {}
    if args.check:
        checks["conformance"] = not conformance(
            ["--backend", name, "--device", device, *args.cases]
        )
        checks |= {"memory probe": memory_probe(be, device), "moves": moves(be, device)}
    targets = {"AdamW": 1.1, "NAdam": 0.5}
    rows = [row(be, device, *pair, tensors) for pair in targets.items() for tensors in args.sets]
    print_table(["Backend", "Engine", "Rule", "Tensors", "Ours, ms", "PyTorch's", "Ratio"], rows)
    for check, passed in checks.items():
        print(f"{name}: {check} {OUTCOMES[passed]}")
    return int(False in checks.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail unless a GPU passes the checks")
    parser.add_argument("--quick", dest="cases", action="append_const", const="--quick", default=[])
    parser.add_argument("--backend", action="append", choices=BACKENDS)
    parser.add_argument("--device", default="gpu:0")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.alone:
        return run_backend(args.alone, args)
    sharing = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    env = {**sharing, "TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}
    statuses = [
        subprocess.run([sys.executable, *sys.argv, "--alone", name], env=env).returncode
        for name in args.backend or BACKENDS
    ]
    if set(statuses) == {ABSENT}:
        print("No GPU backend was found, so nothing was checked or measured.")
        return int(args.check)
    return int(not set(statuses) <= {0, ABSENT})


if __name__ == "__main__":
    sys.exit(main())
