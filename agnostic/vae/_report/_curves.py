"""A training curve as SVG."""

import math
from collections.abc import Sequence

import numpy as np

from agnostic._internal import Markup, tag

_WIDTH, _HEIGHT = 440, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 424, 12, 178
_MOST_POINTS, _MOST_DOTS = 600, 30


def curve(title: str, note: str, values: Sequence[float]) -> Markup:
    """A figure of one value an epoch. Values that are not finite are left out."""
    finite = np.isfinite(values)
    epochs, heights = np.flatnonzero(finite) + 1, np.asarray(values, float)[finite]
    if not finite.any():
        caption = tag("figcaption", tag("b", title))
        return tag("figure", caption, tag("p", "No epoch to show.", class_="note"), class_="card")
    last = tag("span", _number(heights[-1], f"{heights[-1]:#.5g}"), class_="last")
    caption = tag("figcaption", tag("b", title), last, tag("span", note, class_="note"))
    plot = tag(
        "svg",
        *_plot(*_thinned(epochs, heights), len(values)),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{title}: from {heights[0]:.5g} to {heights[-1]:.5g} in {len(values)} epochs",
    )
    return tag("figure", caption, plot, class_="card curve")


def _plot(epochs: np.ndarray, heights: np.ndarray, total: int) -> list[Markup]:
    low, high = heights.min(), heights.max()
    margin = max((high - low) * 0.06, abs(high) * 1e-4) or 1.0
    low, high = low - margin, high + margin
    span = (1, total) if total > 1 else (0, 2)
    parts = []
    step = _step(high - low)
    for value in _multiples(step, low, high):
        y = round(np.interp(value, (low, high), (_BOTTOM, _TOP)), 1)
        text = _number(value, f"{value:,.{max(0, -math.floor(math.log10(step)))}f}")
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
        parts.append(tag("text", text, x=_LEFT - 8, y=y, dy="0.35em", text_anchor="end"))
    for value in _multiples(max(_step(total), 1), 1, total):
        x = round(np.interp(value, span, (_LEFT, _RIGHT)), 1)
        parts.append(tag("text", f"{value:,.0f}", x=x, y=_BOTTOM + 18, text_anchor="middle"))
    parts.append(tag("text", "epoch", x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 5, text_anchor="middle"))
    xs, ys = (
        np.interp(epochs, span, (_LEFT, _RIGHT)),
        np.interp(heights, (low, high), (_BOTTOM, _TOP)),
    )
    points = [(f"{x:.1f}", f"{y:.1f}") for x, y in zip(xs, ys, strict=True)]
    parts.append(tag("path", d="M" + "L".join(map(" ".join, points))))
    dots = points if len(points) <= _MOST_DOTS else points[-1:]
    return parts + [tag("circle", cx=x, cy=y, r=2.5) for x, y in dots]


def _thinned(epochs: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends, and the lowest and highest point of each stretch, so that no spike is lost."""
    if len(epochs) <= _MOST_POINTS:
        return epochs, heights
    kept = {0, len(epochs) - 1}
    for part in np.array_split(np.arange(len(epochs)), _MOST_POINTS // 2):
        kept |= {part[heights[part].argmin()], part[heights[part].argmax()]}
    return epochs[sorted(kept)], heights[sorted(kept)]


def _step(span: float) -> float:
    """The round distance that puts two to six ticks on an axis."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= 6)


def _multiples(step: float, low: float, high: float) -> list[float]:
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _number(value: float, text: str) -> str:
    return (text.rstrip(".") if len(text) <= 8 else f"{value:.3g}").replace("-", "−")
