"""Checks the GPU backends for correctness and speed, and writes one report.

Exits with 1 if a check fails, crashes, misses its speed target or runs out of time, or if an
installed framework cannot use the device. `--device cpu` rehearses at small sizes, without targets.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpu_check.driver import TESTS, Check, Driver

BROUGHT = TESTS.parent / ".gpu-packages"
"""Where `make gpu-packages` puts what a GPU machine usually lacks."""
NEEDED = ("array_api_compat", "ml_dtypes", "numba", "numpy", "psutil", "rich", "scipy", "xxhash")
SHOWN = ("torch", "jax", "cupy", "tensorflow", "optax", "transformers", "cuda-bindings", *NEEDED)
SHARDS = {"jax": 12, "cupy": 6, "tensorflow": 6, "torch": 2}
"""The backends, and the processes that share each one's conformance, which is mostly compiling."""
MIB_A_JOB = 4096


def missing(*modules):
    absent = [name for name in modules if find_spec(name) is None]
    return f"not installed: {', '.join(absent)}" if absent else None


def plan(named, device):
    """All checks. One starts when a core is free and those that it needs have passed."""
    checks, rehearsal = {}, device == "cpu"
    no_cuda = "needs CUDA" if rehearsal else None

    def add(name, function, backend, *arguments, needs=(), **options):
        needs = [x for x in (f"{backend}: device", *needs) if x != f"{backend}: {name}"]
        reasons = [checks[x].skip for x in needs]
        options["skip"] = next(filter(None, [*reasons, options.get("skip")]), None)
        name, arguments = f"{backend}: {name}", [backend, device, *arguments]
        checks[name] = Check(name, f"gpu_check.{function}", arguments, needs=needs, **options)

    for name in SHARDS:
        skip = None if named else missing(name)
        if named and name not in named:
            skip = "not named by --backend"
        skip = skip or (no_cuda if name == "cupy" else None)
        add("device", "backends:computes", name, skip=skip, limit=90)
    add("export a Llama", "llama:export", "torch", skip=missing("transformers"))
    # PyTorch's products are in full precision by default, so JAX's are for the comparison.
    variables = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "JAX_COMPILATION_CACHE_DIR": "xla"}
    llama = {"needs": ["torch: export a Llama"], "variables": variables}
    for name, function, hide in (
        ("the cuda engine, without CuPy", "cuda_engine", ["cupy"]),
        ("the foreach engine, without cuda.bindings", "foreach_engine", ["cupy", "cuda.bindings"]),
        ("launches of a clipped step", "step_launches", ["cupy"]),
        ("launches and bits of draws", "draws", ["cupy"]),
        ("a steady learner never waits", "steady_learner", []),
        ("a side stream", "side_stream", []),
        ("a second thread", "second_thread", []),
        ("cuDNN's recurrent layers", "recurrent", []),
    ):
        add(name, f"torch_cuda:{function}", "torch", hide=hide, skip=no_cuda)
    add("two ranks", "ranks:two_ranks", "torch")
    add("a module in half precision", "half:module", "torch", skip=missing("transformers"))
    add("FSDP2", "sharding:fsdp", "torch", skip=missing("transformers"))
    add("a mesh", "sharding:mesh", "jax", variables={"JAX_DEFAULT_MATMUL_PRECISION": "highest"})
    for name, shards in SHARDS.items():
        add("Llama's losses", "llama:losses", name, **llama)
        add("topic model", "backends:topic_model", name, limit=300)
        add("sparse products", "backends:sparse_products", name)
        add("casts", "half:casts", name)
        add("a loss in half precision", "half:portable_loss", name)
        add("moves", "backends:moves", name, skip=no_cuda)
        shards = 1 if rehearsal else shards
        for at in range(shards):
            title = f"conformance {at + 1}/{shards}"
            add(title, "backends:conformance", name, at, shards, limit=300)
        for at in range(parts := min(shards, 3)):
            title = f"layers {at + 1}/{parts}"
            add(title, "backends:layers", name, at, parts, skip=missing("torch"), limit=200)

    alone = {"alone": True, "limit": 300 if rehearsal else 90}
    peer = {"needs": ["torch: device"], **alone}
    add("speed of AdamW", "speed:torch_adamw", "torch", **alone)
    add("speed of the other rules", "speed:torch_rules", "torch", **alone)
    add("speed of AdamW", "speed:against_torch", "cupy", **peer)
    add("speed of AdamW", "speed:against_optax", "jax", skip=missing("optax"), **alone)
    add("speed of AdamW", "speed:against_torch", "tensorflow", **peer)
    for name in ("jax", "cupy"):
        add("speed of Llama", "llama:speed", name, **llama, **alone)
    for name in SHARDS:
        add("memory probe", "backends:memory_probe", name, skip=no_cuda, **alone)
    return list(checks.values())


def chosen(checks, patterns):
    """Skip what no pattern matches, unless a check that does match needs it."""
    wanted = {x.name for x in checks if any(fnmatchcase(x.name, f"*{p}*") for p in patterns)}
    for check in reversed(checks):
        if check.name in wanted:
            wanted.update(check.needs)
        else:
            check.skip = check.skip or "not named by --only"
    return checks


def cards():
    """The name, driver and free MiB of each GPU."""
    query = ["--query-gpu=name,driver_version,memory.free", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=15)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.rsplit(", ", 2) for line in lines.strip().splitlines()]


def versions():
    starts = tuple(name.replace("_", "-") for name in SHOWN)
    found = {(x.name or "").replace("_", "-"): x.version for x in metadata.distributions()}
    return ", ".join(f"{name} {x}" for name, x in sorted(found.items()) if name.startswith(starts))


def main():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default="gpu-report.md", help="default: %(default)s")
    add("--device", choices=("gpu:0", "cpu"), default="gpu:0", help="default: %(default)s")
    add("--backend", action="append", choices=SHARDS, help="default: all that are installed")
    add("--only", action="append", metavar="TEXT", help="the checks with this in their names")
    add("--budget", type=float, default=540, help="seconds in all (default: %(default)s)")
    add("--jobs", type=int, help="checks at once (default: by cores and free GPU memory)")
    args = parser.parse_args()
    if args.report.is_dir() or not args.report.parent.is_dir():
        parser.error(f"--report must be a file in a folder that exists, not {args.report}")
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if BROUGHT.is_dir():
        sys.path.insert(0, str(BROUGHT))
        paths = [str(BROUGHT), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    checks, gpus = chosen(plan(args.backend, args.device), args.only or [""]), cards()
    cores = len(os.sched_getaffinity(0))
    room = [int(free) // MIB_A_JOB for *_, free in gpus if free.isdecimal()]
    jobs = args.jobs or max(min([cores, *room]), 1)
    facts = {
        "Device": args.device + (", a rehearsal at small sizes" if args.device == "cpu" else ""),
        "GPU": "; ".join(f"{x[0]}, driver {x[1]}" for x in gpus) or "nvidia-smi lists none",
        "Host": f"Python {platform.python_version()}, {cores} cores, {jobs} checks at once",
        "Versions": versions(),
    }
    if lacking := missing(*NEEDED):
        names = lacking.partition(": ")[2].replace(",", "").replace("_", "-")
        facts["Cannot run"] = advice = (
            f"{lacking}. Install that, or run `make gpu-packages GPU_PACKAGES='{names}'` on a "
            f"machine with a network, and bring the folder {BROUGHT.name} along."
        )
        print(advice, file=sys.stderr)
        for check in checks:
            check.skip = lacking
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return Driver(checks, args.report, Path(scratch), facts).run(args.budget, jobs)


if __name__ == "__main__":
    sys.exit(main())
