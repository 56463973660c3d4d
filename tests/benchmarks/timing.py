"""Interleaved timing, shared by the benchmarks."""

import statistics
import time


def interleaved(contenders, *, rounds, calls=1, warmup=2):
    """Median seconds per call of each function in `contenders`, a dict by name.

    The contenders take turns, in an order that rotates, so drift in the machine's speed falls on
    all of them alike. Each turn times `calls` calls in a row.
    """
    names = list(contenders)
    samples = {name: [] for name in names}
    for turn in range(-warmup, rounds):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            if turn >= 0:
                samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def verdict(ratio, target):
    """A ratio beside its target, for a table."""
    return f"{ratio:.2f} ({'meets' if ratio <= target else 'MISSES'} {target})"


def print_table(header, rows):
    """Print rows as a Markdown table, ready for the manual."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(str(cell) for cell in row) + " |")
    print(flush=True)
