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
    statements = ["import agnostic", "import agnostic.optim", "import agnostic.vae"]
    print_table(["Statement", "Seconds"], [[x, verdict(seconds(x), 0.3)] for x in statements])


if __name__ == "__main__":
    main()
