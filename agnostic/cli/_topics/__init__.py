"""``agnostic topics``. Only the parser is imported until an action runs."""

from agnostic.cli._topics._parser import register

__all__ = ["register"]
