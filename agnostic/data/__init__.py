"""Count matrices, read from the files that single-cell and text tools write."""

from agnostic.data._counts import Counts
from agnostic.data._read import read_counts

__all__ = ["Counts", "read_counts"]
