"""Whatever a user hands to a model: checked `Counts`, in its order of features, and labels."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
from scipy import sparse

from agnostic.data._columns import as_column
from agnostic.data._counts import (
    Counts,
    are_named,
    check_length,
    check_values,
    holds_counts,
    locate,
)
from agnostic.data._matrix import is_frame
from agnostic.data._messages import listing, quote, warn
from agnostic.errors import DataError


def as_counts(
    data: Any, *, fractions: bool = False, real: bool = False, name: str | None = None
) -> Counts:
    """`data` as `Counts` whose values have been checked. `data` itself is never changed.

    `data` is `Counts`, a SciPy matrix, an array of any backend, nested lists, a DataFrame or an
    AnnData. A matrix that is canonical CSR already is shared, in its own dtype, so treat the
    result as read-only. `fractions` admits any finite value from zero up, and `real` any finite
    value. `name`, such as "modality 'rna'", stands in errors.
    """
    source = data.source if isinstance(data, Counts) else None
    try:
        counts = _convert(data)
        check_values(counts, fractions=fractions, real=real, alternatives=lambda: _layers(data))
    except DataError as error:
        subject = " from ".join(part for part in (name, source and repr(source)) if part)
        if not subject:
            raise
        raise DataError(f"Cannot use {subject}. {error}") from None
    return counts


def _convert(data: Any) -> Counts:
    if isinstance(data, Counts):
        return Counts(data.matrix, data.rows, data.features, data.obs, data.source)
    if is_frame(data):
        return Counts(data, data.index, data.columns)
    if _is_anndata(data):
        if data.X is None:
            places = " or ".join(_layers(data)) or "the matrix of counts"
            raise DataError(f"The AnnData has no X. Set its X to {places}.")
        return Counts(data.X, data.obs_names, data.var_names, getattr(data, "obs", None))
    return Counts(data)


def _is_anndata(data: Any) -> bool:
    return hasattr(data, "obs_names") and hasattr(data, "var_names")


def _layers(data: Any) -> Iterator[str]:
    """The other matrices of an AnnData that hold counts."""
    if not _is_anndata(data):
        return
    others = {f".layers[{key!r}]": layer for key, layer in getattr(data, "layers", {}).items()}
    if getattr(data, "raw", None) is not None:
        others[".raw.X"] = data.raw.X
    for place, matrix in others.items():
        if holds_counts(matrix.tocsr().data if sparse.issparse(matrix) else matrix[:1]):
            yield place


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


def row_labels(
    counts: Counts, labels: Any, *, what: str = "batch", missing: str | None = None
) -> list[str]:
    """The label of each row as a string, from the name of a column of `obs` or from a sequence.

    A missing or blank label is an error, unless `missing` gives the text to put in its place.
    `what` names the labels in errors.
    """
    origin = f" of {counts.source!r}" if counts.source else ""
    if isinstance(labels, str):
        if labels not in counts.obs:
            near = get_close_matches(labels, counts.obs, n=1)
            raise DataError(
                f"There is no column {quote(labels)} in the obs{origin} to take the {what} from."
                + (f" Did you mean {quote(near[0])}?" if near else "")
                + f" Its columns are: {listing(counts.obs, 20)}. Name one, or give one label a row."
            )
        origin, labels = f"{origin} in column {quote(labels)}", counts.obs[labels]
    texts = [_text(label) for label in as_column(labels).tolist()]
    check_length(len(texts), counts.shape[0], "rows", f"{what} labels")
    if missing is None and "" in texts:
        raise DataError(
            f"The {what} label is missing for {locate('row', counts.rows, texts.index(''))}"
            f"{origin}; {texts.count(''):,} of {len(texts):,} rows have none. "
            "Give those rows a label, or leave them out."
        )
    return [text or str(missing) for text in texts]


def _text(label: Any) -> str:
    if isinstance(label, float):
        # A column of integers becomes floats as soon as one value is missing.
        return "" if label != label else str(int(label) if label.is_integer() else label)
    return "" if label is None or not str(label).strip() else str(label)
