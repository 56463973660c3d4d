"""What the tests of ``agnostic topics`` share."""

import csv
import subprocess
import sys
from typing import NamedTuple

import numpy as np

ROWS, WIDTH = 48, 12
FEATURES = [f"{letter}{number}" for letter in "abc" for number in range(4)]
NAMES = [f"doc{number}" for number in range(ROWS)]
KINDS = ["abc"[number % 3] for number in range(ROWS)]
"""The first letter of the features that each row uses."""
RESULTS = ["model.safetensors", "proportions.csv", "report.html", "topics.csv", "trace.csv"]
SMALL = ("--topics", "3", "--epochs", "3", "--quiet")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def planted(seed=0):
    """Rows that each use one of three disjoint sets of features."""
    rates = np.array([[8.0 * (name[0] == kind) for name in FEATURES] for kind in KINDS])
    return np.random.default_rng(seed).poisson(rates)


def write_table(path, matrix, rows=NAMES, features=FEATURES):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["", *features])
        writer.writerows([name, *row] for name, row in zip(rows, matrix, strict=True))


def write_h5ad(path, matrix, obs=None, layers=None, rows=NAMES, features=FEATURES):
    import anndata
    import pandas as pd

    obs, var = pd.DataFrame(obs, index=rows), pd.DataFrame(index=features)
    anndata.AnnData(matrix, obs, var, layers=layers).write_h5ad(path)


def read_table(path, names=1):
    """The header, the first column, and the numbers after `names` columns."""
    with open(path, newline="", encoding="utf-8") as file:
        header, *body = csv.reader(file)
    return header, [row[0] for row in body], np.array([row[names:] for row in body], float)


def contents(folder):
    """The bytes of every file under a folder."""
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def start(*args, before="", **options):
    """The command as a real process, after the Python statements `before`."""
    code = f"import sys\n{before}\nfrom agnostic.cli import main\nsys.exit(main())"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code, *args], text=True, **pipes | options)


def run_process(*args, **options):
    with start(*args, **options) as process:
        out, err = process.communicate()
    return Outcome(process.returncode, out, err)
