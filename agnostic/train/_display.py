"""Choosing a renderer by name."""

import os
import sys
from typing import Any

from agnostic.errors import DataError
from agnostic.optim._settings import suggest
from agnostic.train._live import LiveRenderer
from agnostic.train._renderers import PlainRenderer, Renderer


def renderer_of(choice: Any) -> Renderer:
    """The renderer itself, or a new one by name."""
    if isinstance(choice, Renderer):
        return choice
    names = ("auto", "live", "plain", "silent")
    if not isinstance(choice, str) or choice not in names:
        raise DataError(
            f"renderer must be an ag.train.Renderer or a name, not {choice!r}. "
            f"{suggest(choice, names)}"
        )
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if choice == "live" or (choice == "auto" and on_terminal and os.environ.get("TERM") != "dumb"):
        return LiveRenderer()
    return Renderer() if choice == "silent" else PlainRenderer()
