"""SciPy's .npz files."""

import zipfile

import numpy as np
import pytest
from scipy import sparse

import agnostic as ag
from agnostic.data import read_counts

X = np.array([[0, 2, 1], [5, 0, 0]])
PARTS = {
    "format": "csr",
    "shape": (2, 3),
    "data": [2, 1, 5],
    "indices": [1, 2, 0],
    "indptr": [0, 2, 3],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "counts.npz"


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
@pytest.mark.parametrize("compressed", [False, True])
def test_what_scipy_writes(path, kind, compressed):
    sparse.save_npz(path, kind(X.astype(float)), compressed)
    assert read_counts(path).matrix.dtype == np.int32
    np.testing.assert_array_equal(read_counts(path).matrix.toarray(), X)
    np.testing.assert_array_equal(read_counts(path, features_in_rows=True).matrix.toarray(), X.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": np.array([2, 1, 5], object)}, "pickles are never loaded"),
        ({"indices": [1, 3, 0]}, "an index is 3"),
        ({"indptr": [0, 4, 3]}, "indptr should rise"),
        ({"shape": (2, 10**12)}, "limit of 50,000,000"),
        ({"shape": (2, 10**7)}, "limit of 1,048,576"),
        ({"shape": (2, np.nan)}, "damaged"),
        ({"format": "dia", "data": [[1, 2, 3]], "offsets": [0]}, r"Save matrix.tocsr\(\)"),
        ({"format": "coo", "row": [0, 0, 2], "col": [1, 2, 0]}, "damaged.*index 2"),
        ({"format": "coo"}, "damaged.*row is not"),
    ],
)
def test_refusals_name_the_cause(path, change, message):
    np.savez(path, **PARTS | change)
    with pytest.raises(ag.DataError, match=message):
        read_counts(path)


def test_a_dense_archive_is_refused(path):
    np.savez(path, counts=X)
    with pytest.raises(ag.DataError, match=r"save_npz, but the archive holds 'counts.npy'"):
        read_counts(path)


def test_a_small_archive_cannot_declare_a_huge_array(path):
    np.savez(path, **{name: part for name, part in PARTS.items() if name != "data"})
    with zipfile.ZipFile(path, "a") as archive, archive.open("data.npy", "w") as member:
        header = {"descr": "<i8", "fortran_order": False, "shape": (10**11,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ag.DataError, match="declares 800,000,000,000 bytes"):
        read_counts(path)
