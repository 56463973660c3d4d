"""Cell Ranger's folders and HDF5 files."""

import gzip
import io

import h5py
import numpy as np
import pytest
from scipy import sparse
from scipy.io import mmwrite

import agnostic as ag
from agnostic.data import read_counts

X = np.array([[0, 2, 1, 9], [0, 0, 0, 0], [5, 0, 3, 0]])
CELLS, NAMES = ["AA-1", "AC-1", "AG-1"], ["A", "CD3", "B", "A"]
TYPES = ["Gene Expression", "Antibody Capture", "Gene Expression", "Gene Expression"]


def write_folder(folder, prefix="", kind="genes", end="", types=None, matrix=X.T):
    folder.mkdir(exist_ok=True)
    mmwrite(text := io.BytesIO(), sparse.csc_array(matrix))
    columns = [[f"ENS{i}" for i in range(4)], NAMES, *([types] if types else [])]
    files = {
        "matrix.mtx": text.getvalue(),
        "barcodes.tsv": "\n".join(CELLS).encode(),
        f"{kind}.tsv": "".join("\t".join(r) + "\r\n" for r in zip(*columns, strict=True)).encode(),
    }
    for name, content in files.items():
        (folder / f"{prefix}{name}{end}").write_bytes(gzip.compress(content) if end else content)
    return folder


def write_hdf5(path, groups, texts):
    matrix = sparse.csc_array(X.T)
    with h5py.File(path, "w") as file:
        for scale, name in enumerate(groups, 1):
            group = file.create_group(name)
            group.update(data=matrix.data * scale, indices=matrix.indices, indptr=matrix.indptr)
            group["shape"] = matrix.shape
            for key, values in {"barcodes": CELLS, **texts}.items():
                group[key] = np.array(values, "S")
    return path


def check(counts, columns=(0, 1, 2, 3), scale=1):
    assert (counts.rows, counts.features) == (CELLS, [NAMES[i] for i in columns])
    np.testing.assert_array_equal(counts.matrix.toarray(), X[:, columns] * scale)


@pytest.mark.parametrize("prefix", ["", "GSM1_", "run.1."])
@pytest.mark.parametrize("kind", ["genes", "features"])
@pytest.mark.parametrize("end", ["", ".gz"])
def test_a_folder_gives_cells_by_genes(tmp_path, prefix, kind, end):
    write_folder(tmp_path, prefix, kind, end)
    check(read_counts(tmp_path))
    check(read_counts(tmp_path / f"{prefix}matrix.mtx{end}"))


def test_the_names_settle_the_orientation(tmp_path):
    check(read_counts(write_folder(tmp_path, matrix=X)))


@pytest.fixture(params=["folder", "hdf5"])
def mixed(request, tmp_path):
    if request.param == "folder":
        return write_folder(tmp_path, kind="features", types=TYPES)
    texts = {"features/name": NAMES, "features/feature_type": TYPES}
    return write_hdf5(tmp_path / "x.h5", ["matrix"], texts)


def test_other_feature_types_are_reported_and_can_be_chosen(mixed):
    with pytest.warns(UserWarning, match="left out 1 of 'Antibody Capture'"):
        check(read_counts(mixed), [0, 2, 3])
    check(read_counts(mixed, feature_type="Gene Expression"), [0, 2, 3])
    check(read_counts(mixed, feature_type="Antibody Capture"), [1])
    check(read_counts(mixed, feature_type="all"))
    with pytest.raises(ag.DataError, match=r"no features of type 'Peaks'.*'Antibody Capture'"):
        read_counts(mixed, feature_type="Peaks")


def test_a_single_type_needs_no_choice_but_several_without_genes_do(tmp_path):
    check(read_counts(write_folder(tmp_path, types=["Peaks"] * 4)))
    with pytest.raises(ag.DataError, match="Choose feature_type= from 'Peaks', 'Custom'"):
        read_counts(write_folder(tmp_path, types=["Peaks", "Custom"] * 2))


def test_genomes_of_the_old_layout(tmp_path):
    check(read_counts(write_hdf5(tmp_path / "one.h5", ["hg19"], {"gene_names": NAMES})))
    path = write_hdf5(tmp_path / "two.h5", ["hg19", "mm10"], {"gene_names": NAMES})
    check(read_counts(path, genome="mm10"), scale=2)
    with pytest.raises(ag.DataError, match=r"several genomes: 'hg19', 'mm10'.*genome="):
        read_counts(path)
    with pytest.raises(ag.DataError, match="no genome 'hg38'"):
        read_counts(path, genome="hg38")


def test_genomes_of_the_current_layout(tmp_path):
    texts = {"name": NAMES, "feature_type": TYPES, "genome": ["hg19", "", "mm10", "hg19"]}
    path = write_hdf5(tmp_path / "x.h5", ["matrix"], {f"features/{k}": v for k, v in texts.items()})
    check(read_counts(path, genome="mm10", feature_type="all"), [1, 2])


def test_genomes_as_subfolders(tmp_path):
    write_folder(tmp_path / "hg19")
    check(read_counts(tmp_path))
    write_folder(tmp_path / "mm10", matrix=X.T * 2)
    check(read_counts(tmp_path, genome="mm10"), scale=2)
    with pytest.raises(ag.DataError, match=r"several subfolders.*'hg19', 'mm10'"):
        read_counts(tmp_path)


def test_several_samples_in_a_folder(tmp_path):
    write_folder(tmp_path, "a_")
    write_folder(tmp_path, "b_", matrix=X.T * 2)
    check(read_counts(tmp_path / "b_matrix.mtx"), scale=2)
    with pytest.raises(ag.DataError, match=r"several matrices: 'a_matrix.mtx', 'b_matrix.mtx'"):
        read_counts(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("genes.tsv", None, "no features.tsv or genes.tsv"),
        ("barcodes.tsv", None, "no barcodes.tsv"),
        ("matrix.mtx", None, "Expected a 10x folder.*'barcodes.tsv', 'genes.tsv'"),
        ("barcodes.tsv", b"AA-1\nAC-1\n", "3 cells and 4 features, but 'barcodes.tsv' names 2"),
        ("barcodes.tsv", b"A\n" * 50, "In 'barcodes.tsv': It has more names"),
        ("barcodes.tsv", gzip.compress(b"A\nB\nC\n")[:-6], "In 'barcodes.tsv'.*cut off"),
        ("matrix.mtx", b"", "In 'matrix.mtx': Expected the banner"),
    ],
)
def test_an_incomplete_folder_is_refused(tmp_path, name, content, message):
    write_folder(tmp_path)
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ag.DataError, match=message):
        read_counts(tmp_path)
