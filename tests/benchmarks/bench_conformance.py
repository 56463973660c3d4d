"""``agnostic-conformance`` in full and with ``--quick``, each time as a new process, cold."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import print_table

COMMAND = Path(sys.executable).with_name("agnostic-conformance")
BACKENDS = ("numpy", "torch", "jax", "tensorflow")
FULL_SECONDS, QUICK_SECONDS = 300, 60


def conform(*flags):
    """The seconds that the command takes with empty caches, and its report on each backend."""
    with tempfile.TemporaryDirectory() as folder:
        # Given this folder, Numba starts empty, and the cache of fused loops is not used at all.
        cold = {**os.environ, "NUMBA_CACHE_DIR": folder, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        file, start = Path(folder, "report.json"), time.perf_counter()
        done = subprocess.run([COMMAND, *flags, "--json", file], env=cold, capture_output=True)
        seconds = time.perf_counter() - start
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return seconds, {x["name"]: x for x in json.loads(file.read_text())["backends"]}


def against(seconds, target):
    return f"{seconds:.0f} ({'meets' if seconds < target else 'MISSES'} {target})"


def row(name):
    seconds, reports = conform("--backend", name)
    runs = reports[name]["runs"]
    passed = sum(run["status"] == "passed" for run in runs)
    counts = [len({run["case"] for run in runs}), f"{passed} of {len(runs)}"]
    quick = conform("--backend", name, "--quick")[0]
    return [name, *counts, against(seconds, FULL_SECONDS), against(quick, QUICK_SECONDS)]


def main():
    seconds, reports = conform("--quick")
    ran = [name for name, report in reports.items() if report["status"] != "not run"]
    assert set(BACKENDS) <= set(ran), f"Only {ran} can run."
    rows = [row(name) if name in ran else [name, "", "not run", "", ""] for name in reports]
    rows.append([f"all {len(ran)} at once", "", "", "", against(seconds, QUICK_SECONDS)])
    print_table(["Backend", "Cases", "Runs passed", "Seconds in full", "With `--quick`"], rows)


if __name__ == "__main__":
    main()
