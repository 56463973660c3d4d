"""The structure plot: each row's proportions as a stacked bar, in one panel for each label."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from agnostic._internal import Markup, tag
from agnostic.vae._report._groups import LabelGroup
from agnostic.vae._report._markup import percent, short, swatch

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
