"""``agnostic topics fit`` on pbmc_facs, as a whole process, on each backend and handed over."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from folders import DATA
from timing import print_table


def fit(folder, backend, epochs, *flags):
    """The seconds that the command takes, and its trace."""
    command = [sys.executable, "-m", "agnostic.cli", "topics", "fit", DATA / "pbmc_facs.h5ad"]
    command += ["--topics=10", f"--epochs={epochs}", "--seed=0", f"--backend={backend}", *flags]
    start = time.perf_counter()
    done = subprocess.run([*command, "--out", folder], check=True, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert "fused" in done.stdout + done.stderr
    return seconds, np.loadtxt(folder / "trace.csv", delimiter=",", skiprows=1)[:, 1]


def main():
    if not DATA.is_dir():
        return print("Needs the real data sets; set AGNOSTIC_DATA to their folder.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fit(folder / "handed", "torch", 5)  # this also fills the cache of kernels
        runs = {x: fit(folder / x, x, 10) for x in ("numpy", "torch", "jax", "tensorflow")}
        runs["5 epochs on torch, then jax"] = None, fit(folder / "handed", "jax", 10, "--resume")[1]
    rows = [
        [
            x,
            f"{t:.1f}" if t else "",
            f"{llik[-1]:.5f}",
            f"{abs(llik / runs['numpy'][1] - 1).max():.1g}",
        ]
        for x, (t, llik) in runs.items()
    ]
    print_table(["Backend", "Seconds", "Last llik", "Largest relative gap from NumPy"], rows)


if __name__ == "__main__":
    main()
