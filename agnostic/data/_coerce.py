"""Whatever a user hands to a model, as checked `Counts`."""

from collections.abc import Iterator
from typing import Any

from scipy import sparse

from agnostic.data._counts import Counts
from agnostic.data._matrix import is_frame
from agnostic.data._values import check_values, holds_counts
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
