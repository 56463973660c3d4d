"""The page's figures: training curves, the structure plot by label, and a card for each topic."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from agnostic._internal import Markup, tag
from agnostic.vae._report._markup import percent, short, swatch

MOST_GROUPS = 200


class LabelGroup(NamedTuple):
    """The rows that share a label."""

    name: str
    proportions: np.ndarray
    mean: np.ndarray


def grouped(proportions: np.ndarray, labels: Sequence[str] | None) -> list[LabelGroup]:
    """The groups in natural order. Beyond `MOST_GROUPS`, the smallest are pooled in a last one."""
    if labels is None:
        return [_group("All rows", proportions)]
    rows: dict[str, list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        rows[label].append(row)
    names = sorted(rows, key=lambda name: -len(rows[name]))
    kept = len(names) if len(names) <= MOST_GROUPS else MOST_GROUPS - 1
    groups = [_group(name, proportions[rows[name]]) for name in sorted(names[:kept], key=_natural)]
    if pooled := [row for name in names[kept:] for row in rows[name]]:
        groups.append(_group(f"{len(names) - kept:,} other labels", proportions[pooled]))
    return groups


def _group(name: str, proportions: np.ndarray) -> LabelGroup:
    return LabelGroup(name, proportions, proportions.mean(axis=0, dtype=np.float64))


def _natural(name: str) -> tuple[float, list[str]]:
    """Sorts names that start with a number by it, and "day 2" before "day 10"."""
    number = re.match(r"-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?", name)
    parts = re.split("([0-9]+)", name.casefold())
    padded = [part.zfill(20) if index % 2 else part for index, part in enumerate(parts)]
    return float(number[0]) if number else np.inf, padded


_WIDTH, _CURVE_HEIGHT = 440, 220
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
        viewBox=f"0 0 {_WIDTH} {_CURVE_HEIGHT}",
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
    parts.append(
        tag("text", "epoch", x=(_LEFT + _RIGHT) // 2, y=_CURVE_HEIGHT - 5, text_anchor="middle")
    )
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


_HEIGHT = 200
_CELLS = 20_000
"""Bars times topics in the whole plot, which bounds the size of the page."""
_BARS, _FEWEST_BARS = 1_200, 8
_MOST_BANDS = 4_000
_ACROSS, _MANY = 5, 40


def structure_plot(groups: Sequence[LabelGroup], *, named: bool) -> Markup:
    """The panels, in a grid that wraps to the width of the screen."""
    size = "few" if len(groups) <= _ACROSS else "some" if len(groups) <= _MANY else "many"
    panels = [_panel(group, len(groups), named) for group in groups]
    return tag("div", *panels, class_=f"structure {size}")


def topics_drawn(panels: int) -> int:
    """The most topics in each of so many panels. The rest of a panel is left grey."""
    return _MOST_BANDS // panels


def bars(group: LabelGroup, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean proportions of at most `most` runs of like rows, and the runs' edges.

    Rows are ordered by their largest topic, the group's largest first, and then by its share.
    """
    rows = group.proportions
    rank = np.argsort(np.argsort(-group.mean, kind="stable"))
    order = np.lexsort((-rows.max(axis=1), rank[rows.argmax(axis=1)]))
    edges = np.linspace(0, len(rows), min(most, len(rows)) + 1).round().astype(int)
    sums = np.add.reduceat(rows[order], edges[:-1], dtype=np.float64)
    return sums / np.diff(edges)[:, None], edges


def _panel(group: LabelGroup, panels: int, named: bool) -> Markup:
    topics = np.argsort(-group.mean, kind="stable")[: topics_drawn(panels)]
    most = min(_CELLS // (panels * len(topics)), _BARS // min(panels, 2 * _ACROSS))
    heights, edges = bars(group, max(most, _FEWEST_BARS))
    tops = np.rint(np.cumsum(heights[:, topics], axis=1) * _HEIGHT).astype(int)
    visible = np.diff(tops, axis=1, prepend=0).any(axis=0)
    # Each band is filled down to the axis and the next is painted over it, which leaves no seams.
    bands = [
        _band(topic, group.mean[topic], edges, top)
        for topic, top in zip(topics[visible], tops.T[visible], strict=True)
    ]
    name, rows = short(group.name), len(group.proportions)
    main = [topics[0], *(x for x in topics[1:2] if group.mean[x] >= 0.1 and panels <= _MANY)]
    words = ", ".join(f"topic {topic} {percent(group.mean[topic])}" for topic in main)
    plot = tag(
        "svg",
        *reversed(bands),
        viewBox=f"0 0 {rows} {_HEIGHT}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{name}: {words}",
    )
    if not named:
        return tag("figure", plot)
    shares = [
        tag("span", swatch(topic), tag("b", str(topic)), f": {percent(group.mean[topic])}")
        for topic in main
    ]
    size = tag("span", f"n = {rows:,}", class_="size")
    caption = tag("figcaption", tag("bdi", name), tag("span", *shares, size, class_="shares"))
    return tag("figure", plot, caption)


def _band(topic: int, share: float, edges: np.ndarray, top: np.ndarray) -> Markup:
    steps, start, level = [], 0, 0
    for height, run in groupby(top.tolist()):
        end = start + len(list(run))
        steps.append(f"v{level - height}h{edges[end] - edges[start]}")
        start, level = end, height
    tip = [tag("title", f"Topic {topic}: {percent(share)}")] if share >= 0.05 else []
    return tag("path", *tip, class_=f"t{topic}", d=f"M0 {_HEIGHT}{''.join(steps)}v{level}z")


class Features(NamedTuple):
    """What one modality says of one topic."""

    modality: str | None
    top: Sequence[tuple[str, float]]
    """Names and weights, the largest first."""
    distinctive: Sequence[str]
    are_shares: bool = True
    """Whether the weights are parts of a whole, and not means or probabilities."""


def topic_card(
    topic: int,
    share: float,
    features: Sequence[Features],
    groups: Sequence[LabelGroup],
    flags: Sequence[str],
) -> Markup:
    """The card of one topic. `flags` are short warnings."""
    heading = tag(
        "header",
        tag("h3", swatch(topic), f"Topic {topic}"),
        *[tag("span", flag, class_="flag") for flag in flags],
        tag("span", percent(share), class_="last", title="Mean proportion over all rows"),
    )
    parts = [heading]
    if len(groups) > 1:
        home = max(groups, key=lambda group: group.mean[topic])
        where = tag("bdi", short(home.name)), f" ({percent(home.mean[topic])})"
        parts.append(tag("p", "Highest in ", *where, class_="note"))
    for entry in features:
        if entry.modality is not None:
            parts.append(tag("p", short(entry.modality), class_="modality"))
        parts.append(_lists(entry))
    return tag("article", *parts, class_=f"card topic t{topic}", id=f"topic-{topic}")


def _lists(features: Features) -> Markup:
    largest = max((abs(weight) for _, weight in features.top), default=0) or 1
    top = [
        tag(
            "li",
            tag("bdi", short(name)),
            tag("span", percent(weight) if features.are_shares else f"{weight:.3g}"),
            style=f"--w:{max(weight, 0) / largest:.0%}",
        )
        for name, weight in features.top
    ]
    distinctive = [tag("li", tag("bdi", short(name))) for name in features.distinctive]
    return tag(
        "div",
        tag("div", tag("h4", "Top"), tag("ol", *top, class_="top")),
        tag("div", tag("h4", "Distinctive"), tag("ol", *distinctive)),
        class_="lists",
    )
