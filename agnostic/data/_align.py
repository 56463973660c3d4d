"""Putting new data into the feature order that a model was trained on."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from agnostic.data._counts import Counts, are_named
from agnostic.data._messages import listing, warn
from agnostic.errors import DataError

LEAST_SHARE = 0.25


def align_features(counts: Counts, trained_features: Sequence[str]) -> Counts:
    """`counts` with exactly the trained features, in their order.

    Unknown features are dropped. Missing ones become zeros, with a warning, as long as a quarter
    of the trained features are there. A name that repeats is matched in order of appearance. If
    either side has no names (see `are_named`), features go by position.
    """
    trained = [str(name) for name in trained_features]
    if counts.features == trained:
        return counts
    subject = repr(counts.source) if counts.source else "the data"
    if are_named(trained) and are_named(counts.features):
        matrix = _select(counts.matrix, _match(counts.features, trained, subject))
    elif len(trained) == counts.shape[1]:
        matrix = counts.matrix
    else:
        raise DataError(
            f"The model was trained on {len(trained):,} features, but {subject} has "
            f"{counts.shape[1]:,}. Without names on both sides they cannot be matched: give the "
            "same features in the same order."
        )
    return Counts(matrix, counts.rows, trained, counts.obs, counts.source)


def _match(given: list[str], trained: list[str], subject: str) -> np.ndarray:
    """For each trained feature its position among the given ones, or -1."""
    places: dict[str, deque[int]] = defaultdict(deque)
    wanted = Counter(trained)
    for position, name in enumerate(given):
        if name in wanted:
            places[name].append(position)
    unclear = [name for name, found in places.items() if len(found) != wanted[name]]
    columns = np.array([places[name].popleft() if places.get(name) else -1 for name in trained])
    missing = [trained[position] for position in np.flatnonzero(columns < 0)]
    matched = len(trained) - len(missing)
    if matched < LEAST_SHARE * len(trained):
        raise DataError(
            f"Expected the features that the model was trained on ({listing(trained, 3)}), but "
            f"{subject} has {f'only {matched:,}' if matched else 'none'} of the {len(trained):,}, "
            f"and at least {LEAST_SHARE:.0%} are needed. Its features are {listing(given, 3)}. "
            "Check that both use the same kind of name, and that features are in columns."
        )
    if missing:
        warn(
            f"{len(missing):,} of the {len(trained):,} trained features are missing from "
            f"{subject} and were filled with zeros: {listing(missing)}."
        )
    if unclear:
        warn(
            f"Some names repeat a different number of times in {subject} than in training, and "
            f"were matched in order of appearance: {listing(unclear)}."
        )
    return columns


def _select(matrix: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    present = np.flatnonzero(columns >= 0).astype(matrix.indices.dtype)
    chosen = matrix[:, columns[present]]
    shape = (matrix.shape[0], len(columns))
    spread = sparse.csr_array((chosen.data, present[chosen.indices], chosen.indptr), shape)
    spread.sort_indices()
    return spread
