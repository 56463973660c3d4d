"""Names, shares and colours as the page shows them."""

from agnostic._internal import Markup, tag

_LONGEST_NAME = 80


def short(name: str) -> str:
    """A name from the data, cut to a length that the layout can hold."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def percent(share: float) -> str:
    """A share with two or three significant digits."""
    if 0 < share < 0.0001:
        return "<0.01%"
    return f"{share:.{0 if share >= 0.0995 or share == 0 else 1 if share >= 0.00995 else 2}%}"


def swatch(topic: int) -> Markup:
    """A dot in a topic's colour."""
    return tag("i", class_=f"swatch t{topic}")
