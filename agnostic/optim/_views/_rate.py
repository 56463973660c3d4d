"""Reading and setting the learning rate of a bound optimizer."""

from __future__ import annotations

from typing import Any

import numpy as np

from agnostic.backend._arrays import is_array
from agnostic.backend._registry import backend_of
from agnostic.errors import OptimError
from agnostic.optim._counts import below_limit
from agnostic.optim._schedule import Schedule
from agnostic.optim._step import scoped
from agnostic.optim._views._place import Place
from agnostic.optim._wrappers._composite import Composite


def number(x: Any) -> Any:
    """A zero-dimensional array of any backend as a Python number, and anything else as it is."""
    return backend_of(x).to_numpy(x).tolist() if is_array(x) and tuple(x.shape) == () else x


def lr_of(core: Place) -> Any:
    """The `lr` setting of a rule that wraps no other, or `None` if it has none."""
    return number(getattr(core.rule, "lr", None))


def current_rate(core: Place) -> float | None:
    """The rate that the next step will use."""
    lr = lr_of(core)
    if isinstance(lr, Schedule):
        shared = {name: np.asarray(x) for name, x in core.numbers().items()}
        lr = lr._at(np, shared["count"].astype(np.float64), shared)
    elif callable(lr):
        with core.binding.lock:
            backend = core.binding.backend
            count = backend.wrap(scoped(core.prefixes()[1], core.binding.shared())["count"])
            lr = number(lr(below_limit(backend.xp, count)))
    return None if lr is None else float(lr)


def set_rate(place: Place, lr: Any) -> None:
    """Give the main rule in `place` another rate or schedule."""
    targets, whole = _targets(place), place.binding.rule
    if any(lr_of(core) != lr_of(targets[0]) for core in targets):
        raise OptimError(
            "The components of this Composite have different learning rates, so one value cannot "
            "replace them. Set each by itself, as in opt.components[0].lr = 0.01."
        )
    for core in targets:
        whole = core.replaced(whole, {"lr": number(lr)})
    place.binding.set_rule(whole)


def _targets(place: Place) -> list[Place]:
    parts = place.parts() if isinstance(place.rule, Composite) else place.parts()[:1]
    return [core for part in parts for core in _targets(part)] or [place]
