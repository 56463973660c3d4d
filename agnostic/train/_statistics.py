"""The learning rate and the gradient norm of a step."""

from __future__ import annotations

from typing import Any


def statistics(setup: Any, grads: Any, opt_state: Any, inputs: Any) -> dict[str, Any]:
    return {}


class StepStatistics:
    def __init__(self, setup: Any) -> None:
        self._setup = setup

    def __call__(self, grads: Any, engine: Any, inputs: Any) -> dict[str, Any]:
        return {}
