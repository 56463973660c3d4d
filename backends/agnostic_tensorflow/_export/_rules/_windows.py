"""Convolution and pooling, with the channels moved to where `ag.nn` has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from agnostic.port._internal import Node, formula, noted
from agnostic_tensorflow._export._lengths import Length, simplified
from agnostic_tensorflow._export._lowering import PATTERNS, GraphLowering, Match, lowers
from agnostic_tensorflow._export._values import NotLowered, Value, sizes

Pairs = list[tuple[Length, Length]]
CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


class WindowLayout(NamedTuple):
    """The attributes of an operation, for its spatial axes only."""

    channels: int
    strides: list[int]
    dilations: list[int]
    padding: str | Pairs

    @classmethod
    def of(cls, op: Any) -> WindowLayout:
        padding = op.get_attr("padding").decode()
        if padding == "EXPLICIT":
            amounts = op.get_attr("explicit_paddings")
            padding = _spatial(op, list(zip(amounts[::2], amounts[1::2], strict=True)))
        strides = _spatial(op, op.get_attr("strides"))
        dilated = "dilations" in op.node_def.attr
        dilations = _spatial(op, op.get_attr("dilations")) if dilated else [1] * len(strides)
        return cls(_channels(op), strides, dilations, padding)

    def pairs(self, lengths: Sequence[Length], kernel: Sequence[int]) -> Pairs:
        """The padding. Of an odd amount, "same" puts more at the end."""
        if self.padding != "SAME":
            return [(0, 0)] * len(kernel) if isinstance(self.padding, str) else self.padding
        found = []
        for n, span, stride in zip(lengths, self.spans(kernel), self.strides, strict=True):
            total = simplified(span - 1 - (n - 1) % stride)
            total = total if span >= stride else 0 if span == 1 else formula("max({}, 0)", total)
            found.append((simplified(total // 2), simplified(total - total // 2)))
        return found

    def counts(self, lengths: Sequence[Length], kernel: Sequence[int]) -> list[Length]:
        """How many windows there are."""
        if self.padding == "SAME":
            return [
                simplified((n - 1) // s + 1) for n, s in zip(lengths, self.strides, strict=True)
            ]
        axes = zip(
            lengths, self.pairs(lengths, kernel), self.spans(kernel), self.strides, strict=True
        )
        return [simplified((n + sum(pair) - span) // s + 1) for n, pair, span, s in axes]

    def spans(self, kernel: Sequence[int]) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(kernel, self.dilations, strict=True)]


def _channels(op: Any) -> int:
    first = "data_format" in op.node_def.attr and op.get_attr("data_format").startswith(b"NC")
    return 1 if first else -1


def _spatial(op: Any, values: list[Any]) -> list[Any]:
    return values[2:] if _channels(op) == 1 else values[1:-1]


def _options(**given: tuple[Any, Any]) -> dict[str, Any]:
    """Those that are not at their default, each given as `(value, default for each axis)`."""
    return {k: x for k, (x, usual) in given.items() if any(n != usual for n in tf.nest.flatten(x))}


def convolve(
    t: GraphLowering, x: Value, kernel: Value, layout: WindowLayout, depthwise: bool
) -> Node:
    """With Keras's `kernel[*window, in, out]`, or `kernel[*window, in, multiplier]`."""
    x, (*window, inputs, outputs) = (
        t.move(x, layout.channels, 1),
        map(t.lengths.fixed, kernel.shape),
    )
    groups, dims = t.lengths.fixed(x.shape[1]) // (1 if depthwise else inputs), len(window)
    if depthwise:
        kernel = t.reshape(kernel, (*window, 1, outputs := inputs * outputs))
    shape = (x.shape[0], outputs, *layout.counts(x.shape[2:], window))
    pairs, padding = layout.pairs(x.shape[2:], window), list[Any]([0])
    if all(before == after for before, after in pairs):
        padding = [before for before, _ in pairs]
    else:
        x = t.pad(x, pairs)
    options = _options(
        stride=(layout.strides, 1),
        padding=(padding, 0),
        dilation=(layout.dilations, 1),
        groups=(groups, 1),
    )
    weight = t.permute(kernel, (dims + 1, dims, *range(dims)))
    y = t.g.call(f"nn.conv{dims}d", x, weight, **options)
    return t.move(noted(y, shape, x.dtype), 1, layout.channels)


@lowers(*CONVOLUTIONS)
def _conv(t: GraphLowering, x: Value, kernel: Value, *, op: Any) -> Node:
    return convolve(t, x, kernel, WindowLayout.of(op), op.type.startswith("Depthwise"))


@lowers("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _conv_transpose(t: GraphLowering, shape: Value, kernel: Value, x: Value, *, op: Any) -> Node:
    layout, wanted = WindowLayout.of(op), _spatial(op, sizes(shape))
    x, (*window, outputs, inputs) = t.move(x, layout.channels, 1), kernel.shape
    dims, _ = len(window), t.lengths.same(x.shape[1], inputs)
    options = _options(stride=(layout.strides, 1), dilation=(layout.dilations, 1))
    weight = t.permute(kernel, (dims + 1, dims, *range(dims)))
    y = t.g.call(f"nn.conv_transpose{dims}d", x, weight, **options)
    axes = zip(x.shape[2:], layout.strides, layout.spans(window), strict=True)
    full = [simplified((n - 1) * stride + span) for n, stride, span in axes]
    cuts = zip(layout.pairs(wanted, window), wanted, full, strict=True)
    margins = [(-before, n + before - whole) for (before, _), n, whole in cuts]
    y = t.pad(noted(y, (x.shape[0], outputs, *full), x.dtype), margins)
    return t.move(y, 1, layout.channels)


def _dilated(t: GraphLowering, op: Any) -> Match | None:
    """TensorFlow dilates by moving space into the batch and back, around a plain convolution."""
    squeezed = op.inputs[0].op
    conv = squeezed.inputs[0].op if (flat := squeezed.type == "Squeeze") else squeezed
    if conv.type not in CONVOLUTIONS:
        return None
    spread = conv.inputs[0].op.inputs[0].op if flat else conv.inputs[0].op
    layout = WindowLayout.of(conv)
    if spread.type != "SpaceToBatchND" or layout.padding != "VALID" or max(layout.strides) > 1:
        return None

    def rule(
        t: GraphLowering, x: Value, kernel: Value, block: Value, pads: Value, crops: Value
    ) -> Node:
        count = x.ndim - 2
        kernel = t.reshape(kernel, kernel.shape[1:]) if flat else kernel
        margins = zip(sizes(pads)[-count:], sizes(crops)[-count:], strict=True)
        pairs = [(simplified(a - c), simplified(b - d)) for (a, b), (c, d) in margins]
        whole = WindowLayout(layout.channels, [1] * count, t.static(block)[-count:], pairs)
        return convolve(t, x, kernel, whole, conv.type.startswith("Depthwise"))

    return rule, [spread.inputs[0], conv.inputs[1], *spread.inputs[1:], op.inputs[2]]


PATTERNS["BatchToSpaceND"] = _dilated


@lowers("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(t: GraphLowering, x: Value, *, op: Any, ksize: list[int], strides: list[int]) -> Node:
    layout, window, maxima = WindowLayout.of(op), _spatial(op, ksize), op.type.startswith("Max")
    if math.prod(ksize + strides) != math.prod(window + layout.strides):
        raise NotLowered("over the batch or the channels")
    x, name = t.move(x, layout.channels, 1), f"nn.{op.type[:3].lower()}_pool{len(window)}d"
    pairs, shape = layout.pairs(x.shape[2:], window), layout.counts(x.shape[2:], window)
    if all(before == after for before, after in pairs):
        options = _options(padding=([before for before, _ in pairs], 0))
        options |= {"count_include_pad": False} if options and not maxima else {}
        y = t.g.call(name, x, window, layout.strides, **options)
    else:
        y = t.g.call(name, t.pad(x, pairs, -math.inf if maxima else 0), window, layout.strides)
        if not maxima:  # the padding does not count
            ones = t.pad(t.g.full((1, 1, *x.shape[2:]), 1.0, x.dtype), pairs)
            y = y / t.g.call(name, ones, window, layout.strides)
    return t.move(noted(y, (*x.shape[:2], *shape), x.dtype), 1, layout.channels)


@lowers("ExtractImagePatches")
def _patches(t: GraphLowering, x: Value, *, op: Any, ksizes: list[int], rates: list[int]) -> Node:
    layout, window = WindowLayout.of(op)._replace(dilations=rates[1:3]), ksizes[1:3]
    counts = layout.counts(x.shape[1:3], window)
    x = t.pad(x, [*layout.pairs(x.shape[1:3], window), (0, 0)])
    for at in (1, 0):
        starts = t.arange(counts[at])[:, None] * layout.strides[at]
        positions = starts + t.arange(window[at]) * layout.dilations[at]
        x = t.take(x, noted(positions, (counts[at], window[at]), "int32"), 1 + at)
    return t.reshape(t.permute(x, (0, 1, 3, 2, 4, 5)), (x.shape[0], *counts, -1))


@lowers("LRN")
def _local_response(
    t: GraphLowering, x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Node:
    x = t.node(x)
    squares = t.pad(t.like(x * x, x), [(depth_radius, depth_radius)])
    sums = sum(t.part(squares, -1, at, x.shape[-1]) for at in range(2 * depth_radius + 1))
    return t.like(x / (bias + alpha * sums) ** beta, x)
