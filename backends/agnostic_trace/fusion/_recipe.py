"""`Recipe`: an optimizer step as straight-line arithmetic, with tensors of one kind as a batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

PARAM, GRAD = "(parameter)", "(gradient)"
"""Names for a leaf's own arrays, beside the names of its slots."""

REDUCTIONS = ("sum", "max", "min")


class Value(NamedTuple):
    """One result. It is global, one for each tensor of a batch, or one for each element.

    `op` is an elementwise function of the standard, whose operands have one dtype (the condition
    of `where` aside), or one of these:

    - ``load``: the array or shared slot named `detail`;
    - ``number``: entry `detail` of the hyperparams followed by the recipe's constants;
    - ``literal``: `detail` itself;
    - ``size``: the number of elements of each tensor;
    - ``spread``: a scalar, for each element;
    - `REDUCTIONS`: from the elements of each tensor to a scalar;
    - ``total``: the sum of each operand over the tensors of its batch, and over the operands;
    - ``peak``: for each element, the largest magnitude in its block;
    - ``lane``: each element's position within its block.

    A slot that is held by blocks counts as per-element: each element sees its own code or its
    block's scale.
    """

    op: str
    args: tuple[int, ...]
    dtype: str
    batch: int | None
    per_element: bool
    """Whether there is one for each element."""
    detail: Any = None


class Recipe(NamedTuple):
    """A step. It leaves out the constants, so that it stays equal when only they change."""

    values: tuple[Value, ...]
    """Each comes after its operands."""
    batches: tuple[tuple[int, ...], ...]
    """The leaves of each batch."""
    stores: tuple[tuple[int | None, str, int], ...]
    """What changes, as (batch, name, value). The batch of a shared slot is `None`."""

    def needed(self, wanted: Iterable[int], *, only_per_element: bool = False) -> list[int]:
        """`wanted` and what it is computed from, in order; `only_per_element` stops at scalars."""
        found, pending = set(), list(wanted)
        while pending:
            index = pending.pop()
            if index not in found:
                found.add(index)
                if self.values[index].per_element or not only_per_element:
                    pending += self.values[index].args
        return sorted(found)

    def depths(self) -> list[int]:
        """For each value, how many passes over the elements must be finished to know it."""
        depths: list[int] = []
        for value in self.values:
            after = max((depths[arg] for arg in value.args), default=0)
            depths.append(after + (value.op in REDUCTIONS))
        return depths
