"""One label for each row."""

import numpy as np
import pandas as pd
import pytest

import agnostic as ag
from agnostic.data import Counts
from agnostic.data._coerce import row_labels

COUNTS = Counts(np.eye(3), rows="xyz", obs={"donor": [1, 2, 1]})


@pytest.mark.parametrize(
    "labels",
    [
        "donor",
        (1, 2, 1),
        np.array([1.0, 2.0, 1.0]),
        np.array([b"1", b"2", b"1"]),
        np.array(["1", "2", "1"]),
        pd.Series([1, 2, 1], dtype="category"),
        pd.array([1, 2, 1], "Int64"),
    ],
)
def test_labels_become_plain_strings(labels):
    result = row_labels(COUNTS, labels)
    assert result == ["1", "2", "1"]
    assert {type(label) for label in result} == {str}


def test_arrays_of_each_backend(be):
    assert row_labels(COUNTS, be.asarray([1, 2, 1])) == ["1", "2", "1"]


@pytest.mark.parametrize(
    "labels",
    [
        *([1, gap, 2] for gap in (None, np.nan, pd.NA, pd.NaT, "", " ")),
        np.array([1, np.nan, 2]),
        np.ma.masked_equal([1, 0, 2], 0),
        pd.Categorical([1, None, 2]),
        pd.Series(["1", None, "2"], dtype="string"),
    ],
)
def test_a_missing_label_is_an_error_unless_it_has_a_stand_in(labels):
    with pytest.raises(ag.DataError, match=r"batch label is missing for row 'y'.*1 of 3 rows"):
        row_labels(COUNTS, labels)
    assert row_labels(COUNTS, labels, missing="?") == ["1", "?", "2"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("Donor", r"no column 'Donor'.*Did you mean 'donor'\?"),
        ([1, 2], "3 rows, but there are 2 batch labels"),
        (np.ones((3, 2)), r"shape \(3, 2\)"),
        (pd.DataFrame(np.ones((3, 2))), r"shape \(3, 2\)"),
        (7, "one value for each row"),
        ({1, 2, 3}, "one value for each row"),
    ],
)
def test_refusals_name_the_cause(labels, message):
    with pytest.raises(ag.DataError, match=message):
        row_labels(COUNTS, labels)
