"""Mixed precision: a step that computes in half precision, on parameters that stay as they are."""

from __future__ import annotations

from typing import Any


def in_precision(precision: str | None, rule: Any, *code: Any) -> tuple[Any, ...]:
    """`rule` and the learner's `step`, `inference` and `hessian_loss`, under `precision`."""
    return rule, *code
