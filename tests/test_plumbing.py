"""The helpers that every package shares: patterns, versions and fingerprints."""

import hashlib
import itertools
import re

import numpy as np
import pytest

import agnostic as ag
from agnostic._fingerprint import digest_values
from agnostic._formats import check_version
from agnostic._text import match_stars
from agnostic.port._names import matches


def words(letters, longest):
    return ["".join(x) for n in range(longest + 1) for x in itertools.product(letters, repeat=n)]


def test_stars_match_as_lazy_regular_expressions_do():
    for pattern, name in itertools.product(words("a.*", 4)[1:], words("ab.", 4)):
        lazy = "(.*?)".join(map(re.escape, pattern.split("*")))
        whole, subtree = re.fullmatch(lazy, name), re.fullmatch(lazy + r"(?:\.(.*))?", name)
        assert match_stars(pattern, name) == (whole and list(whole.groups()))
        *stars, rest = subtree.groups() if subtree else [None]
        assert matches(pattern, name) == (subtree and (stars, rest or ""))


@pytest.mark.parametrize("found", [None, 0, "1", True, 1.0, [1]])
def test_only_a_newer_version_asks_for_an_upgrade(found):
    check_version("It", 1, 2, ag.DataError)
    with pytest.raises(ag.DataError, match=r"version 3, .* up to version 2\. Upgrade"):
        check_version("It", 3, 2, ag.DataError)
    with pytest.raises(ag.DataError, match="damaged"):
        check_version("It", found, 2, ag.DataError)


def test_a_digest_is_that_of_the_values_in_the_given_dtype():
    x = np.arange(3 * 2**19).reshape(-1, 3)
    expected = hashlib.sha256(x.astype("<f4").tobytes() + np.float64(2).tobytes()).hexdigest()
    pairs = [(np.asfortranarray(x), "<f4"), (np.ones((0, 2)), "<f4"), (np.array(2), "<f8")]
    assert digest_values(pairs, hashlib.sha256()) == expected
