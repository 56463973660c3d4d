"""A card for each topic: its share, where it is found, and its features."""

from collections.abc import Sequence
from typing import NamedTuple

from agnostic._internal import Markup, tag
from agnostic.vae._report._groups import LabelGroup
from agnostic.vae._report._markup import percent, short, swatch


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
