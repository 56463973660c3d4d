"""`π ∝ (z β) × null`, kept as its factors so that only the entries that are needed get computed."""

from __future__ import annotations

from typing import NamedTuple

from agnostic.backend import array_namespace, get_backend
from agnostic.backend._internal import Array
from agnostic.tree._internal import Tree
from agnostic.vae._batch import BatchNull, Entries


class Dictionary(NamedTuple):
    """`β = softmax(W + bias)` as `(table / totals).T`. Dividing `z` instead is much cheaper."""

    table: Array
    """Features by topics."""
    totals: Array

    @classmethod
    def of(cls, params: Tree) -> Dictionary:
        logits = params["weight"] + params["bias"]
        backend = get_backend(logits)
        xp = backend.xp
        table = xp.exp(logits - xp.max(backend.stop_gradient(logits), axis=1, keepdims=True))
        # Reshaping lays the transpose out in memory once, not in each product that uses it.
        flat = xp.reshape(table.T, (-1,))
        return cls(xp.reshape(flat, tuple(table.shape)[::-1]), xp.sum(table, axis=1))

    def masses(self, null: BatchNull | None, weights: Array | None = None) -> Array:
        """`Σ β × null × weights` over features, in a shape that broadcasts to rows by topics."""
        xp = array_namespace(self.table)
        if null is None:
            return (self.totals if weights is None else weights @ self.table) / self.totals
        factors = xp.astype(null.table, self.table.dtype, copy=False)  # it is kept in float32
        factors = factors if weights is None else factors * weights
        return xp.take(factors @ self.table / self.totals, null.index, axis=0)


class Mixture:
    """Each row's distribution over features."""

    def __init__(self, dictionary: Dictionary, z: Array, null: BatchNull | None) -> None:
        self._xp, self._dictionary, self._null = array_namespace(z), dictionary, null
        if null is not None:
            z = z / self._xp.sum(z * dictionary.masses(null), axis=1, keepdims=True)
        self.z = z
        """The proportions, divided by what the null makes of the row's total."""

    def at(self, y: Entries, scale: Array | None = None) -> Array:
        """`π` at the entries of `y`, times each row's `scale`."""
        pi = y.sampled(self._left(scale), self._dictionary.table)
        return pi if self._null is None else pi * y.factors(self._null)

    def everywhere(self, scale: Array) -> Array:
        """`π` as rows by features, times each row's `scale`."""
        pi = self._left(scale) @ self._dictionary.table.T
        return pi if self._null is None else pi * self._null.to_dense()

    def total(self, weights: Array | None) -> Array | float:
        """`Σ π × weights` for each row."""
        if weights is None:
            return 1.0
        return self._xp.sum(self.z * self._dictionary.masses(self._null, weights), axis=1)

    def _left(self, scale: Array | None) -> Array:
        left = self.z / self._dictionary.totals
        return left if scale is None else left * scale[:, None]
