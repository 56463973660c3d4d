"""Dividing a recipe into passes over the elements, and counting what they cost."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from agnostic.backend._internal import BLOCK, Cost
from agnostic.extend import numpy_dtype
from agnostic_trace.fusion._loop import Loop, Pass, make_pass
from agnostic_trace.fusion._recipe import REDUCTIONS, Recipe
from agnostic_trace.fusion._stages import stages

_NO_ARITHMETIC = ("load", "scalar", "astype", "positive", "where")


class BatchPass(NamedTuple):
    batch: int
    made: Pass
    reductions: list[int]
    """The value of the recipe that each of the loop's reductions gives."""


def rounds(recipe: Recipe) -> list[list[BatchPass]]:
    """The passes, by how many rounds must come before them. Only the last round writes."""
    values, depths = recipe.values, recipe.depths()
    needed = recipe.needed(index for _, _, index in recipe.stores)
    reducing = [index for index in needed if values[index].op in REDUCTIONS]
    result: list[list[BatchPass]] = [[] for _ in range(max([0, *(depths[i] for i in needed)]) + 1)]
    for depth, passes in enumerate(result):
        for batch in range(len(recipe.batches)):
            reductions = [i for i in reducing if (values[i].batch, depths[i]) == (batch, depth + 1)]
            stores = [(n, i) for b, n, i in recipe.stores if b == batch and values[i].per_element]
            stores = stores if depth == len(result) - 1 else []
            if reductions or stores:
                passes.append(BatchPass(batch, make_pass(recipe, stores, reductions), reductions))
    return result


@lru_cache(maxsize=16)
def cost(recipe: Recipe, sizes: tuple[int, ...]) -> Cost:
    """What all passes read, write and compute, on leaves of these sizes."""
    moved = operations = 0.0
    all_rounds = rounds(recipe)
    for passes in all_rounds:
        for batch, made, _ in passes:
            elements = sum(sizes[leaf] for leaf in recipe.batches[batch])
            moved += elements * _bytes(made.loop)
            operations += elements * _operations(made.loop)
    return Cost(round(moved), round(operations), len(all_rounds))


def _bytes(loop: Loop) -> float:
    rows = [line.args[0] for line in loop.lines if line.op == "load"]
    rows += [row for row, _ in loop.stores]
    shares = {**dict.fromkeys(loop.scales, 1 / BLOCK), **dict.fromkeys(loop.packed, 1 / 2)}
    return sum(numpy_dtype(loop.arrays[row]).itemsize * shares.get(row, 1) for row in rows)


def _operations(loop: Loop) -> int:
    """Each function with a floating-point result counts as one, a root as much as a sum."""
    lines = [loop.lines[n] for stage in stages(loop) for n in (*stage.each, *stage.peaks)]
    arithmetic = [x for x in lines if x.op not in _NO_ARITHMETIC and x.dtype.startswith("float")]
    return len(arithmetic) + len(loop.reductions)
