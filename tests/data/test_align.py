"""Matching new data to the trained features."""

import numpy as np
import pytest

import agnostic as ag
from agnostic.data import Counts
from agnostic.data._coerce import align_features


def aligned(given, trained):
    """One row, whose value in each given feature is that feature's place from 1."""
    counts = Counts([np.arange(len(given)) + 1], ["row"], given, {"batch": ["a"]})
    result = align_features(counts, trained)
    assert (result.rows, result.features, list(result.obs)) == (["row"], list(trained), ["batch"])
    assert counts.matrix.indices.tolist() == list(range(len(given)))
    return result.matrix.toarray()[0].tolist()


def test_features_are_reordered_and_unknown_ones_dropped():
    assert aligned("CXAB", "ABC") == [3, 4, 1]


def test_the_same_features_cost_nothing():
    counts = Counts([[1, 2, 3]], features="ABA")
    assert align_features(counts, np.array(list("ABA"))) is counts


def test_missing_features_are_filled_and_reported():
    with pytest.warns(UserWarning, match=r"1 of the 3 trained.*filled with zeros: 'B'") as caught:
        assert aligned("AC", "ABC") == [1, 0, 2]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("given", "message"), [("XYZ", "none of the 5"), ("AYZ", "only 1 of the 5")]
)
def test_too_few_matches_are_an_error(given, message):
    with pytest.raises(ag.DataError, match=f"'A', 'B', 'C'.*{message}.*'Y', 'Z'"):
        aligned(given, "ABCDE")


def test_repeated_names_go_in_order_of_appearance():
    assert aligned("BAA", "ABA") == [2, 1, 3]
    with pytest.warns(UserWarning, match="repeat a different number of times.*'A'"):
        assert aligned("ABA", "BA") == [2, 1]


@pytest.mark.parametrize(("given", "trained"), [("012", "ABC"), ("CBA", "012")])
def test_without_names_features_go_by_position(given, trained):
    assert aligned(given, trained) == [1, 2, 3]
    with pytest.raises(ag.DataError, match="trained on 3 features, but the data has 2"):
        aligned(given[:2], trained)
