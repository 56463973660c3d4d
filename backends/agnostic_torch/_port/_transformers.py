"""The Adafactor and the schedules of `transformers`, which is not imported to recognise them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from agnostic import optim
from agnostic.optim import schedules
from agnostic.port._internal import Group, capped, matrix_axes, upcoming

_MODULE = "transformers.optimization"


def is_adafactor(optimizer: Any) -> bool:
    """Whether `optimizer` is the Adafactor of `transformers`."""
    return type(optimizer) is getattr(sys.modules.get(_MODULE), "Adafactor", None)


def adafactor_rule(group: dict[str, Any], axes: int) -> optim.Rule:
    """The rule for a tensor with so many `axes`, as far as `adafactor_caveats` has none."""
    lr, relative = group["lr"], group["relative_step"]
    if relative:
        lr = schedules.Linear(1e-6, 9_999, 1e-2) if group["warmup_init"] else 1e-2
    # Only optax's convention leaves the rate uncapped, but it decays and factors in its own way.
    uncapped = not relative and not group["weight_decay"] and axes <= 2
    return optim.Adafactor(
        lr,
        beta2_decay=group["decay_rate"],
        eps=tuple(group["eps"]),
        d=group["clip_threshold"],
        weight_decay=group["weight_decay"],
        momentum=group["beta1"] or 0.0,
        scale_parameter=group["scale_parameter"],
        min_dim_size_to_factor=1,
        like="optax" if uncapped else "keras",
    )


def adafactor_caveats(settings: dict[str, Any], group: Group) -> list[str]:
    """What the parameter group with these `settings` does beyond the rule of `group`."""
    if settings["weight_decay"] and (settings["scale_parameter"] or settings["relative_step"]):
        return ["multiplies its weight decay by a relative step size"]
    rates = upcoming(group)
    if settings["relative_step"] or np.all(capped(group.rule, rates, group.count or 0) == rates):
        return []
    return ["does not hold Adafactor's rate below 1 / √step"]


def adafactor_keys(rule: optim.Rule, shape: tuple[int, ...]) -> dict[str, str]:
    """Its name for each slot of `rule`."""
    keys = {"m": "exp_avg", "v": "exp_avg_sq"}
    for slot, axis in zip(("v_row", "v_col"), matrix_axes(rule, shape), strict=False):
        keys[slot] = "exp_avg_sq_row" if axis == len(shape) - 1 else "exp_avg_sq_col"
    return keys


def schedule_of(factor: Any, lr: float) -> Any:
    """The schedule for a function that `transformers` gives to `LambdaLR`, or None."""
    function, s = getattr(factor, "func", factor), getattr(factor, "keywords", {})
    if getattr(function, "__module__", None) != _MODULE:
        return None
    warmup = s.get("num_warmup_steps", 0)
    steps = s.get("num_training_steps", 0) - warmup
    after: Any
    match function.__name__.removeprefix("_get_").partition("_schedule_with_warmup_lr_lambda")[0]:
        case "constant" | "constant_lambda":
            after = schedules.Constant(lr)
        case "linear":
            after = schedules.Linear(lr, steps, 0.0)
        case "cosine" if s["num_cycles"] == 0.5:
            after = schedules.Cosine(lr, steps, lr * s.get("min_lr_rate", 0.0), like="torch")
        case "polynomial_decay":
            after = schedules.Polynomial(
                lr, steps, lr * s["lr_end"] / s["lr_init"], power=s["power"]
            )
        case _:
            return None
    return schedules.Warmup(after, warmup, 0.0) if warmup else after
