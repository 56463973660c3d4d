"""The whole page: one file with no script, that asks the network for nothing."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

import numpy as np

from agnostic import __version__
from agnostic._internal import Markup, document, tag
from agnostic.vae._report._figures import (
    Features,
    LabelGroup,
    curve,
    grouped,
    structure_plot,
    topic_card,
    topics_drawn,
)
from agnostic.vae._report._markup import palette, short, swatch

_MOST_WARNINGS, _MOST_HINTS, _SHORT_NAME = 6, 60, 16


@dataclass(frozen=True)
class Report:
    """What the page shows. All strings are plain text."""

    title: str
    proportions: np.ndarray
    features: Sequence[Sequence[Features]]
    """For each topic, one entry a modality."""
    llik: Sequence[float]
    kl: Sequence[float]
    labels: Sequence[str] | None = None
    label_name: str = "label"
    figures: Mapping[str, str] = field(default_factory=dict)
    """The few numbers under the title."""
    settings: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    duplicates: Sequence[tuple[int, int]] = ()
    unused: Sequence[int] = ()


def render(report: Report) -> str:
    """The page as HTML."""
    groups = grouped(report.proportions, report.labels)
    return document(
        f"Topics of {short(report.title)}",
        _style(len(report.features)),
        _title(report),
        *_warnings(report.warnings),
        _structure(report, groups),
        _topics(report, groups),
        _training(report),
        tag("footer", f"Made by agnostic {__version__}."),
        head=tag("link", rel="icon", href="data:,"),  # or a browser would ask for an icon
    )


def _style(topics: int) -> str:
    rules = [
        f".t{topic}{{--c:{colour}}}#pick-{topic}:checked~.structure .t{topic}{{fill:var(--c)}}"
        for topic, colour in enumerate(palette(topics))
    ]
    sheet = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return sheet + "\n".join(rules)


def _title(report: Report) -> Markup:
    return tag(
        "header",
        tag("p", "Topic model", class_="kicker"),
        tag("h1", short(report.title)),
        _pairs(report.figures, "figures"),
    )


def _warnings(messages: Sequence[str]) -> list[Markup]:
    if not messages:
        return []
    items = [tag("li", message) for message in messages]
    parts = [tag("h2", "Warnings"), tag("ul", *items[:_MOST_WARNINGS])]
    if rest := items[_MOST_WARNINGS:]:
        parts.append(tag("details", tag("summary", f"{len(rest):,} more"), tag("ul", *rest)))
    return [tag("section", *parts, id="warnings")]


def _structure(report: Report, groups: Sequence[LabelGroup]) -> Markup:
    # Radio buttons and the sibling selector single out a topic without any script.
    choices = [
        tag("input", type="radio", name="pick", id="pick-all", checked=""),
        tag("label", "All topics", for_="pick-all"),
    ]
    for topic, hint in enumerate(_hints(report)):
        choices.append(tag("input", type="radio", name="pick", id=f"pick-{topic}"))
        words = [tag("b", str(topic)), *([" ", tag("bdi", hint)] if hint else [])]
        choices.append(tag("label", swatch(topic), *words, for_=f"pick-{topic}"))
    named, most = report.labels is not None, topics_drawn(len(groups))
    grey = f"All but a panel's {most} largest topics are grey. " * (most < len(report.features))
    return _section(
        "structure",
        f"Topic proportions by {short(report.label_name)}" if named else "Topic proportions",
        "Each bar is a row, or the mean of a run of like rows, sorted by the largest topic. "
        f"{grey}Choose a topic to see it alone.",
        *choices,
        structure_plot(groups, named=named),
    )


def _hints(report: Report) -> list[str]:
    """A word to know each topic by: its first distinctive feature that no other topic lists."""
    lists = [features[0].distinctive for features in report.features]
    uses = Counter(name for names in lists for name in names)
    hints = [min(names, key=uses.__getitem__, default="") for names in lists]
    fit = len(hints) <= _MOST_HINTS
    return [x if fit and len(x) <= _SHORT_NAME and not x.isdigit() else "" for x in hints]


def _topics(report: Report, groups: Sequence[LabelGroup]) -> Markup:
    twins = defaultdict(list)
    for first, second in report.duplicates:
        twins[first].append(second)
        twins[second].append(first)
    shares, cards = report.proportions.mean(axis=0, dtype=np.float64), []
    for topic, features in enumerate(report.features):
        flags = ["unused"] if topic in report.unused else []
        if like := sorted(twins[topic]):
            flags.append(f"duplicates {', '.join(map(str, like[:3]))}{', …' * (len(like) > 3)}")
        cards.append(topic_card(topic, shares[topic], features, groups, flags))
    lengths = [len(name) for own in report.features for x in own for name, _ in x.top]
    # Wide enough for two columns of nearly all names, at about 7 pixels a letter.
    width = np.clip(120 + 14 * np.quantile(lengths, 0.98), 262, 480)
    return _section(
        "topics",
        "Topics",
        "Top features have the most weight in a topic. Distinctive ones set it apart from the "
        "other topics.",
        tag("div", *cards, class_="cards", style=f"--wide:{width:.0f}px"),
    )


def _training(report: Report) -> Markup:
    curves = (
        curve("Log-likelihood", "per count; higher is better", report.llik),
        curve("KL divergence", "per row, from the prior", report.kl),
    )
    return _section(
        "training",
        "Training",
        "Means over each epoch of the training rows.",
        tag("div", *curves, class_="curves"),
        _pairs(report.settings, "settings"),
    )


def _section(name: str, heading: str, note: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", heading), tag("p", note, class_="note"), *content, id=name)


def _pairs(pairs: Mapping[str, str], kind: str) -> Markup:
    entries = [tag("div", tag("dt", name), tag("dd", value)) for name, value in pairs.items()]
    return tag("dl", *entries, class_=kind)
