"""Names, shares and colours as the page shows them. The colours suit red-green colour blindness."""

from itertools import product

import numpy as np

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


_FIRST = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
"""Okabe and Ito's palette, without its black."""

# Linear RGB as seen with full vision, protanopia and deuteranopia (Machado et al., 2009).
_VISIONS = np.array(
    [
        np.eye(3),
        [[0.1523, 1.0526, -0.2049], [0.1145, 0.7863, 0.0992], [-0.0039, -0.0481, 1.0520]],
        [[0.3673, 0.8606, -0.2280], [0.2801, 0.6725, 0.0474], [-0.0118, 0.0429, 0.9689]],
    ]
)
# The two steps from linear RGB to Oklab, in which distance follows perceived difference.
_CONES = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
_OKLAB = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])


def palette(size: int) -> list[str]:
    """`size` colours. Each added one is the farthest from the rest for whoever sees it least so."""
    grid = [f"#{r:02x}{g:02x}{b:02x}" for r, g, b in product(range(17, 256, 17), repeat=3)]
    lightness, a, b = appearance(grid)[0].T
    chroma = np.hypot(a, b)
    # These show on a light page and on a dark one, and are neither grey nor garish.
    suits = (lightness > 0.44) & (lightness < 0.87) & (chroma > 0.065) & (chroma < 0.14)
    suits &= (lightness > 0.64) | (b < 0.05)  # dark yellows look like mud
    suits &= (lightness < 0.8) | (chroma < 0.1)
    colours = [*_FIRST, *np.array(grid)[suits].tolist()]
    looks, nearest, chosen = appearance(colours), np.full(len(colours), np.inf), []
    for position in range(min(size, len(colours))):
        pick = position if position < len(_FIRST) else int(nearest.argmax())
        chosen.append(colours[pick])
        full, *dichromat = np.linalg.norm(looks - looks[:, [pick]], axis=-1)
        # Full vision counts for half, or the choice would lean on lightness and blue alone.
        nearest = np.minimum(nearest, np.min([full / 2, *dichromat], axis=0))
    return [chosen[position % len(chosen)] for position in range(size)]


def appearance(colours: list[str]) -> np.ndarray:
    """The Oklab coordinates of colours, as ``[kind of vision, colour, 3]``."""
    rgb = np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    seen = np.clip(linear @ _VISIONS.transpose(0, 2, 1), 0, 1)
    return np.cbrt(seen @ _CONES.T) @ _OKLAB.T
