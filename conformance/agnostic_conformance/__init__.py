"""The conformance suite: the proof that a backend, or your own function, gives the same numbers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agnostic_conformance._same import assert_same

__all__ = ["assert_same"]


if not TYPE_CHECKING:  # so that a type checker reports a misspelt name

    def __getattr__(name: str) -> Any:
        """pytest imports this package in every project, so it loads nothing until it is used."""
        if name == "assert_same":
            from agnostic_conformance._same import assert_same

            return assert_same
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
