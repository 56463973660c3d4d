"""The settings of a convolution in one convention, with its padding as cells on each side."""

from __future__ import annotations

from typing import Any, NamedTuple

_MODES = ("circular", "reflect")
"""Flax's names for a padding to the same size that is not of zeros."""


class ConvWindow(NamedTuple):
    """How a kernel moves. Each field is None for 1, a number, or a number for each axis."""

    size: Any
    stride: Any
    dilation: Any

    def each(self, x: Any, default: int = 1) -> list[Any]:
        """`x` as a list with an entry for each axis."""
        axes = 1 if isinstance(self.size, int) else len(self.size)
        return [default if x is None else x] * axes if x is None or isinstance(x, int) else list(x)

    @property
    def reach(self) -> list[int]:
        """How far its last cell is from its first."""
        pairs = zip(self.each(self.size), self.each(self.dilation), strict=True)
        return [int((size - 1) * dilation) for size, dilation in pairs]

    def sides(self, padding: Any) -> list[list[int]]:
        """The cells before and after each axis. An entry of `padding` is a pair, or one number."""
        pairs = [(x, x) if isinstance(x, int) else x for x in self.each(padding, 0)]
        return [[int(before), int(after)] for before, after in pairs]


def conv_settings(
    window: ConvWindow, groups: int, padding: Any, mode: str = "zeros"
) -> dict[str, Any]:
    """The settings of a convolution. `padding` is cells, or any framework's name for them."""
    name = padding.lower() if isinstance(padding, str) else None
    strides = window.each(window.stride)
    if name is None or name == "valid":
        cells: Any = window.sides(None if name else padding)
    elif name not in ("causal", *_MODES) and any(
        stride > 1 and reach for stride, reach in zip(strides, window.reach, strict=True)
    ):
        cells = name  # the cells depend on the size of the input
    else:
        lower = {"causal": window.reach, "same_lower": [x - x // 2 for x in window.reach]}
        before = lower.get(name, [x // 2 for x in window.reach])
        cells = [[x, reach - x] for x, reach in zip(before, window.reach, strict=True)]
    return _settings(window, groups, cells, name if name in _MODES else mode)


def transposed_settings(
    window: ConvWindow, groups: int, padding: Any, output_padding: Any = None
) -> dict[str, Any]:
    """The settings of a transposed convolution, whose padding is cut from its full output.

    `padding` is those cells, as in PyTorch, or a name of Flax or Keras.
    """
    name = padding.lower() if isinstance(padding, str) else None
    added = window.each(output_padding, 0)
    if name is None:
        cells = [[a, b - x] for (a, b), x in zip(window.sides(padding), added, strict=True)]
        return _settings(window, groups, cells, "zeros")
    cells = []
    for reach, stride, more in zip(window.reach, window.each(window.stride), added, strict=True):
        if output_padding is None:
            cut = reach + 1 - stride if name == "same" else min(reach + 1 - stride, 0)
        else:
            cut = 2 * ((reach + 1) // 2) * (name == "same") - more
        cells.append([max(cut, 0) // 2, cut - max(cut, 0) // 2])
    if name in _MODES:  # the full output is wrapped around
        return _settings(window, groups, name, name)
    return _settings(window, groups, cells, "zeros")


def _settings(window: ConvWindow, groups: int, cells: Any, mode: Any) -> dict[str, Any]:
    pads = isinstance(cells, str) or any(map(any, cells))
    return {
        "stride": [*map(int, window.each(window.stride))],
        "dilation": [*map(int, window.each(window.dilation))],
        "groups": int(groups),
        "padding": cells,
        **({"padding_mode": mode} if pads else {}),
    }
