"""The ``agnostic`` command."""

from agnostic.cli._main import main

__all__ = ["main"]
