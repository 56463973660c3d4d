"""Layers that take a flattened feature map, whose order differs between frameworks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np

from agnostic.port._findings import Remarks
from agnostic.port._forms import Unit
from agnostic.port._model import NORMS, UNKNOWN, Layer, Model

UNCLEAR = -1
"""As `Layer.channels`: a feature map is rearranged on its way, and the user must say how."""

Reorder = Callable[[str, np.ndarray], np.ndarray]
"""Takes a role and a canonical tensor of one layer, and gives it in the row order of another."""


class Upstream(NamedTuple):
    """Something on the way back from a layer's input, as an adapter reads it from a graph."""

    does: Literal["flatten", "permute", "conv", "dense", "pool", "other"]
    channels: int = 0
    """Of a convolution's output."""
    channels_first: bool = False
    """Where a convolution has its channels."""
    axes: tuple[int, ...] = ()
    """Of a permutation, the batch axis included."""


def follow(unit: Unit, stages: Iterable[Upstream]) -> None:
    """Note on `unit` whether its input is a flattened map. `stages` go backwards from there."""
    flattened, permutations = False, []
    for stage in stages:
        if stage.does == "flatten":
            flattened = True
        elif stage.does == "permute":
            permutations.append(stage.axes)
        elif stage.does == "conv" and flattened:
            unit.channels, unit.channels_first = _order(stage, permutations[::-1])
            return
        else:
            if stage.does in ("dense", "pool"):
                unit.channels = 0
            return


def _order(conv: Upstream, permutations: list[tuple[int, ...]]) -> tuple[int, bool]:
    if not permutations:
        return conv.channels, conv.channels_first
    rank = len(permutations[0])
    first, last = (0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)
    if permutations == [last if conv.channels_first else first]:
        return conv.channels, not conv.channels_first
    return UNCLEAR, conv.channels_first


def reorder(source: Model, ours: Layer, target: Model, theirs: Layer, problems: Remarks) -> Reorder:
    """How the tensors of `ours` must be reordered to serve `theirs`."""
    seen = {layer.channels for layer in (ours, theirs)} - {None}
    if ours.kind not in ("dense", *NORMS) or len(ours.size) > 2 or 0 in seen or not ours.size:
        return _unchanged
    width, channels = ours.size[0], max(x or 0 for x in (*seen, 0))
    if theirs.channels == UNCLEAR or (ours.channels == UNCLEAR and channels <= 0):
        problems.add(_ask("is rearranged and flattened", "CHANNELS"), theirs.name)
    elif ours.channels_first == theirs.channels_first:
        return _unchanged
    elif not seen:
        if channels := _suspected(source, ours) or _suspected(target, theirs):
            problems.add(_ask(f"may be {channels} channels, flattened", channels), theirs.name)
    elif len(seen - {UNCLEAR}) > 1 or width % channels:
        problems.add(
            f"its {width} inputs cannot be {sorted(map(str, seen))} channels.", theirs.name
        )
    else:
        blocks = (channels, -1) if ours.channels_first else (-1, channels)
        rows = np.arange(width).reshape(blocks).T.ravel()
        moves = ("kernel",) if ours.kind == "dense" else ("scale", "bias", "mean", "variance")
        return lambda role, x: x[rows] if role in moves and x.ndim else x
    return _unchanged


def _unchanged(role: str, x: np.ndarray) -> np.ndarray:
    return x


def _ask(what: str, channels: int | str) -> str:
    return (
        f"its input {what}, in an order that cannot be seen. In roles= call it "
        f"'flatten:{channels}' if each model flattens in its framework's usual order, or 'dense' "
        "to keep the rows as they are."
    )


def _suspected(model: Model, layer: Layer) -> int:
    """The channels of a convolution whose flattened output would fit a dense layer, or 0."""
    if layer.kind != "dense":
        return 0
    weighted = [x for x in model.layers.values() if x.kind not in ("array", UNKNOWN, *NORMS)]
    position, width = [x.name for x in weighted].index(layer.name), layer.size[0]
    convs = [x.size[-1] for x in weighted if x.kind.startswith("conv")]
    if model.ordered and position and weighted[position - 1].kind.startswith("conv"):
        convs = [weighted[position - 1].size[-1]]
    elif any(x.size[-1] == width for x in weighted if x is not layer):
        return 0
    return next((n for n in reversed(convs) if 1 < n < width and width % n == 0), 0)
