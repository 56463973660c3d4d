"""Time and peak memory of `read_counts`, beside the usual reader of each format. Needs Linux."""

import gzip
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.io import mmread, mmwrite
from timing import interleaved, print_table

from agnostic.data import read_counts

SHAPE, DENSITY = (8000, 3000), 0.15


def with_anndata(path):
    return sparse.csr_array(anndata.read_h5ad(path).X)


def with_mmread(path):
    return mmread(path).tocsr()


def with_pandas(path):
    return sparse.csr_array(pd.read_csv(path, index_col=0).to_numpy())


PEERS = {
    "sparse.h5ad": ("anndata", with_anndata),
    "dense.h5ad": ("anndata", with_anndata),
    "counts.npz": ("scipy.sparse.load_npz", sparse.load_npz),
    "counts.mtx": ("scipy.io.mmread", with_mmread),
    "counts.mtx.gz": ("scipy.io.mmread", with_mmread),
    "counts.csv": ("pandas", with_pandas),
}


def write_files(folder):
    """Write one matrix in each format, and return its size in bytes."""
    rng = np.random.default_rng(0)
    dense = (rng.random(SHAPE, np.float32) < DENSITY).astype(np.int32)
    dense[dense > 0] = rng.geometric(0.4, dense.sum())
    matrix = sparse.csr_array(dense)
    anndata.AnnData(matrix.astype(np.float32)).write_h5ad(
        folder / "sparse.h5ad", compression="gzip"
    )
    anndata.AnnData(dense.astype(np.float32)).write_h5ad(folder / "dense.h5ad")
    sparse.save_npz(folder / "counts.npz", matrix)
    mmwrite(folder / "counts.mtx", matrix)
    with (
        open(folder / "counts.mtx", "rb") as plain,
        gzip.open(folder / "counts.mtx.gz", "wb", 1) as packed,
    ):
        shutil.copyfileobj(plain, packed)
    digits = np.array([str(n) for n in range(dense.max() + 1)], object)
    with open(folder / "counts.csv", "w") as file:
        print("cell", *(f"g{j}" for j in range(SHAPE[1])), sep=",", file=file)
        file.writelines(f"c{i},{','.join(digits[row])}\n" for i, row in enumerate(dense))
    return matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak(path, reader):
    """The most memory that a read takes beyond the imports, in a process of its own."""
    return int(subprocess.check_output([sys.executable, __file__, path, reader]))


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        size = write_files(Path(folder))
        for name, (label, peer) in PEERS.items():
            path = Path(folder, name)
            readers = {"ours": lambda p=path: read_counts(p), "peer": lambda p=path, f=peer: f(p)}
            seconds = interleaved(readers, rounds=3, warmup=0)
            ours, theirs = (f"{seconds[r]:.2f} s, {peak(path, r) / size:.1f}×" for r in readers)
            rows.append([name, ours, f"{theirs} ({label})"])
    print(f"Time, and peak memory over the {size / 1e6:.0f} MB of the CSR matrix.\n")
    print_table(["File", "`read_counts`", "Usual reader, to CSR"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        file, before = Path(sys.argv[1]), resident("VmRSS")
        (read_counts if sys.argv[2] == "ours" else PEERS[file.name][1])(file)
        print(resident("VmHWM") - before)
