"""Resizing and warping images."""

from __future__ import annotations

from typing import Any

import numpy as np

from agnostic.port._internal import Node, noted
from agnostic_tensorflow._export._folding import executed
from agnostic_tensorflow._export._lowering import GraphLowering, lowers
from agnostic_tensorflow._export._values import NotLowered, Value, sizes


@lowers("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(t: GraphLowering, x: Value, size: Value, *, op: Any, half_pixel_centers: bool) -> Node:
    if not half_pixel_centers:
        return _resample(t, x, size, op=op)
    mode = "bilinear" if op.type == "ResizeBilinear" else "nearest-exact"
    images = t.cast(
        t.move(x, -1, 1), "float32" if "int" in x.dtype or mode == "bilinear" else x.dtype
    )
    y = t.g.nn.interpolate(images, sizes(size), mode=mode)
    y = noted(y, (*images.shape[:2], *sizes(size)), images.dtype)
    return t.cast(t.move(y, 1, -1), op.outputs[0].dtype.name)


@lowers("ResizeArea", "ResizeBicubic", "ScaleAndTranslate")
def _resample(t: GraphLowering, x: Value, size: Value, *geometry: Value, op: Any) -> Node:
    """Each axis is multiplied by a matrix: what TensorFlow's own kernel makes of the identity."""
    new, out = t.static(size), op.outputs[0].dtype.name
    y = t.cast(x, "float32")
    for axis, equation in enumerate(("nhwc,ih->niwc", "nhwc,iw->nhic")):
        old, along = t.lengths.fixed(x.shape[1 + axis]), np.arange(2) == axis
        identity = np.expand_dims(np.eye(old, dtype=np.float32), (0, 2 - axis))
        others = [
            np.where(along, t.static(given), neutral).astype(np.float32)
            for given, neutral in zip(geometry, (1, 0), strict=False)
        ]
        (matrix,) = executed(op, [identity, np.where(along, new, 1).astype(np.int32), *others])
        y = t.g.special.einsum(equation, y, t.g.constant(matrix.reshape(new[axis], old)))
    return t.cast(noted(y, (x.shape[0], *new, x.shape[3]), "float32"), out)


@lowers("ImageProjectiveTransformV3")
def _warp(
    t: GraphLowering,
    x: Value,
    transforms: Value,
    size: Value,
    fill: Value,
    *,
    interpolation: str,
    fill_mode: str,
) -> Node:
    """What `RandomRotation`, `RandomZoom` and their like end in."""
    if "float" not in x.dtype:
        raise NotLowered("of integers")
    xp, images, (rows, height, width, depth) = t.g.xp, t.node(x), x.shape
    a = [t.node(transforms)[:, at, None, None] for at in range(8)]
    down, across = t.arange(sizes(size)[0], "float32")[:, None], t.arange(sizes(size)[1], "float32")
    scale = a[6] * across + a[7] * down + 1.0
    at_x = _folded_in(xp, (a[0] * across + a[1] * down + a[2]) / scale, width, fill_mode)
    at_y = _folded_in(xp, (a[3] * across + a[4] * down + a[5]) / scale, height, fill_mode)

    def pixels(y: Node, x: Node) -> Node:
        i, j = (t.g.cast(xp.clip(at, 0, n - 1), "int32") for at, n in ((y, height), (x, width)))
        found = t.g.call("index", images, (t.arange(rows)[:, None, None], i, j))
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return xp.where(inside[..., None], found, t.cast(fill, images.dtype))

    def blend(first: Node, second: Node, share: Node) -> Node:
        share = t.g.cast(share[..., None], images.dtype)
        return (1.0 - share) * first + share * second

    if interpolation == "NEAREST":
        y = pixels(*(xp.sign(at) * xp.floor(xp.abs(at) + 0.5) for at in (at_y, at_x)))
    else:
        top, left = xp.floor(at_y), xp.floor(at_x)
        upper, lower = [
            blend(pixels(i, left), pixels(i, left + 1.0), at_x - left) for i in (top, top + 1.0)
        ]
        y = blend(upper, lower, at_y - top)
    return noted(y, (rows, *sizes(size), depth), x.dtype)


def _folded_in(xp: Any, at: Node, length: Any, mode: str) -> Node:
    """Where a position outside the image reads from."""
    if mode == "CONSTANT":
        return at
    if mode == "REFLECT":
        period = xp.where(at < 0, at + 2 * length * xp.floor(-at / (2 * length)), at % (2 * length))
        before = xp.where(period < -length, period + 2 * length, -period - 1.0)
        at = xp.where(at < 0, before, xp.where(period >= length, 2 * length - 1 - period, period))
    elif mode == "WRAP":
        last = xp.clip(xp.full_like(at, length - 1), 1.0, None)
        turns = xp.where(at < 0, xp.floor(-at / last) + 1.0, -xp.floor(at / last))
        at = xp.where((at < 0) | (at > length - 1), at + turns * length, at)
    return xp.clip(at, 0, length - 1)
