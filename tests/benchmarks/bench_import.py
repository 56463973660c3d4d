"""What ``import agnostic`` costs beyond NumPy, in new processes."""

import statistics
import subprocess
import sys

from timing import print_table, verdict

PROGRAM = "import time, numpy; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def seconds(code):
    command = [sys.executable, "-c", PROGRAM.format(code)]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(7))


def main():
    rows = [["import agnostic", verdict(seconds("import agnostic"), 0.3)]]
    rows += [[x, f"{seconds(x):.2f}"] for x in ("import agnostic.optim", "import agnostic.vae")]
    print_table(["Statement", "Seconds"], rows)


if __name__ == "__main__":
    main()
