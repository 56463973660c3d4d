"""Sums over the rows of a count matrix, and the batch null that follows from them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from agnostic.data._internal import BLOCK

SHRINKAGE = 2.0
"""Counts added to both what a batch has of a feature and what it is expected to have."""


def row_blocks(matrix: sparse.csr_array) -> Iterator[tuple[slice, sparse.csr_array]]:
    """The matrix in float64, a few rows at a time, so that no temporary is as large as it is."""
    rows = matrix.shape[0]
    step = max(1, 4 * BLOCK * rows // max(matrix.nnz, 1))
    for start in range(0, rows, step):
        yield slice(start, start + step), matrix[start : start + step].astype(np.float64)


def totals_by_batch(matrix: sparse.csr_array, index: np.ndarray, batches: int) -> np.ndarray:
    """The counts of each feature in each batch, where `index` gives each row's batch."""
    totals = np.zeros((batches, matrix.shape[1]))
    for rows, block in row_blocks(matrix):
        present, local = np.unique(index[rows], return_inverse=True)
        places = np.repeat(local * matrix.shape[1], np.diff(block.indptr)) + block.indices
        sums = np.bincount(places, block.data, len(present) * matrix.shape[1])
        totals[present] += sums.reshape(len(present), -1)
    return totals


def null_table(by_batch: np.ndarray, overall: np.ndarray) -> np.ndarray:
    """Each feature's share within a batch over its share of `overall`, near 1 if it is rare."""
    expected = by_batch.sum(axis=1, keepdims=True) * (overall / (overall.sum() or 1.0))
    return ((by_batch + SHRINKAGE) / (expected + SHRINKAGE)).astype(np.float32)


def moments(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and standard deviation, which is 1 for a constant feature."""
    rows, features = matrix.shape
    mean = totals_by_batch(matrix, np.zeros(rows, np.intp), 1)[0] / rows
    squares, zeros = np.zeros(features), np.full(features, rows)
    for _, block in row_blocks(matrix):
        squares += np.bincount(block.indices, (block.data - mean[block.indices]) ** 2, features)
        zeros -= np.bincount(block.indices, minlength=features)
    deviation = np.sqrt((squares + zeros * mean**2) / rows)
    return mean, np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)
