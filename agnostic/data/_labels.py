"""One label for each row, such as its batch."""

from difflib import get_close_matches
from typing import Any

from agnostic.data._columns import as_column
from agnostic.data._counts import Counts, check_length, locate
from agnostic.data._messages import listing, quote
from agnostic.errors import DataError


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
