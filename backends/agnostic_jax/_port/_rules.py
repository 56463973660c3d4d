"""The rule of ours that a sequence of optax's stages amounts to."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic import optim
from agnostic.errors import OptimError
from agnostic.optim import Rule
from agnostic.port._internal import Group, number, scaled
from agnostic_jax._port._stages import Transformation, formula, opened

CLIPS = {"clip_by_global_norm": ("global_norm", "max_norm"), "clip": ("value", "max_delta")}
_MOMENTS = {"m": "mu", "v": "nu", "step": "count"}
# Our rule for each stage that scales, and the field of its state that holds each slot.
_CORES: dict[str, tuple[type[Rule], dict[str, str]]] = {
    "trace": (optim.SGD, {"m": "trace"}),
    "scale_by_adam": (optim.Adam, _MOMENTS),
    "scale_by_amsgrad": (optim.Adam, {**_MOMENTS, "v_max": "nu_max"}),
    "scale_by_radam": (optim.RAdam, _MOMENTS),
    "scale_by_adamax": (optim.Adamax, _MOMENTS),
    "scale_by_lion": (optim.Lion, {"m": "mu", "step": "count"}),
    "scale_by_rss": (optim.Adagrad, {"v": "sum_of_squares"}),
    "scale_by_adadelta": (optim.Adadelta, {"v": "e_g", "u": "e_x"}),
    "scale_by_rms": (optim.RMSprop, {"v": "nu"}),
    "scale_by_stddev": (optim.RMSprop, {"v": "nu", "g_mean": "mu"}),
}
# Options that our rules have at one value only.
_FIXED = {
    "eps_root": 0,
    "threshold": 5,
    "mode": "hard",
    "bias_correction": False,
    "bias_correction_mu": True,
    "bias_correction_nu": True,
    "min_norm": 0,
    "trust_coefficient": 1,
}


@dataclass
class OptaxGroup:
    """A group, and where optax keeps its slots."""

    group: Group
    homes: dict[str, Any] = field(default_factory=dict)
    """For each slot, a tree of positions in the state, or one position for all tensors."""
    negated: bool = False
    """Whether the momentum has the opposite sign of our rule's."""


def recipe_of(stages: list[Transformation]) -> OptaxGroup:
    """Raises an `OptimError` if no rule of ours does what `stages`, without clipping, do."""
    rest = list(stages)

    def take(*makers: str) -> Transformation | None:
        return rest.pop(0) if rest and rest[0].maker in makers else None

    coupled, core = take("add_decayed_weights"), take(*_CORES)
    decoupled, trusted = take("add_decayed_weights"), take("scale_by_trust_ratio")
    scales = list(iter(lambda: take("scale", "scale_by_schedule"), None))
    late_momentum = take("trace")
    if rest:
        order = " then ".join(stage.maker for stage in stages)
        raise OptimError(f"{rest[0].maker} has no counterpart here, in {order}.")
    for stage in stages:
        for name, value in _FIXED.items():
            if stage.settings.get(name, value) != value:
                raise OptimError(f"{stage.maker} has a counterpart only with {name}={value!r}.")
    cls, fields = _CORES[core.maker] if core else (optim.SGD, {})
    settings = {"like": "optax", "weight_decay": 0.0, **(_settings(core) if core else {})}
    homes = {slot: getattr(core.state, name) for slot, name in fields.items()} if core else {}
    if cls is optim.Adam and settings.pop("nesterov", False):
        cls = optim.NAdam
    if trusted:
        _require(cls is optim.Adam and "amsgrad" not in settings, "a trust ratio without Adam")
        cls = optim.LAMB
    if late_momentum:
        rms = (
            cls is optim.RMSprop
            and settings["like"] == "optax"
            and not late_momentum.settings["nesterov"]
        )
        _require(rms or not (core or coupled), "this momentum after the learning rate")
        settings.update(
            {"momentum": _settings(late_momentum)["momentum"]}
            if rms
            else {**_settings(late_momentum), "like": "keras"}
        )
        homes["m"] = late_momentum.state.trace
    cls = _with_decay(cls, settings, _decay(coupled), _decay(decoupled))
    group = _rated(cls(**settings), scales)
    homes = {slot: x for slot, x in homes.items() if slot in group.rule._leaf_slots("")}
    return OptaxGroup(group, homes, negated=late_momentum is not None and cls is optim.RMSprop)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise OptimError(f"{what} has no counterpart here.")


def _settings(core: Transformation) -> dict[str, Any]:
    s, found = core.settings, dict[str, Any]()
    decay = "momentum" if core.maker == "trace" else "alpha"
    names = {"eps": "eps", "rho": "rho", "decay": decay}
    found.update({ours: number(s[theirs]) for theirs, ours in names.items() if theirs in s})
    if "b1" in s:
        found["betas"] = number(s["b1"]), number(s["b2"])
    if s.get("nesterov") and found.get("momentum") != 0:
        _require(core.maker != "scale_by_radam", "RAdam with nesterov=True")
        found["nesterov"] = True
    if not s.get("eps_in_sqrt", True):
        found["like"] = "torch"
    flag = {"scale_by_amsgrad": "amsgrad", "scale_by_stddev": "centered"}.get(core.maker)
    return {**found, flag: True} if flag else found


def _decay(stage: Transformation | None) -> float:
    _require(not (stage and callable(stage.settings["weight_decay"])), "a schedule of weight decay")
    return number(stage.settings["weight_decay"]) if stage else 0.0


def _with_decay(cls: type[Rule], settings: dict[str, Any], coupled: float, decoupled: float) -> Any:
    """Enter the weight decay in `settings`. Returns the rule that applies it in that place."""
    always_after = cls in (optim.Lion, optim.LAMB)
    _require(not coupled or not (decoupled or always_after), "weight decay in this place")
    settings["weight_decay"] = coupled or decoupled
    if not decoupled or always_after:
        return cls
    if cls in (optim.NAdam, optim.RAdam, optim.Adamax):
        settings["decoupled_weight_decay"] = True
    elif cls is not optim.Adam:
        # Keras has these formulas with the decay taken from the weights.
        _require("momentum" not in settings and settings["like"] == "optax", "this weight decay")
        settings["like"] = "keras"
    return optim.AdamW if cls is optim.Adam else cls


def _rated(rule: Rule, scales: list[Transformation]) -> Group:
    """`rule` at the rate that the scaling stages multiply to."""
    factor = -math.prod(number(x.settings["step_size"]) for x in scales if x.maker == "scale")
    scheduled = [x for x in scales if x.maker != "scale"]
    _require(len(scheduled) < 2, "a product of schedules")
    if not scheduled:
        return Group(rule.replace(lr=factor))
    stage = scheduled[0]
    schedule = stage.settings["step_size_fn"]
    maker, held = opened(schedule)
    if maker == "scale_by_learning_rate":
        schedule, factor = held["learning_rate"], factor * held["m"]

    @functools.cache
    def sample(start: int, length: int) -> np.ndarray:
        steps = np.arange(start, start + length, dtype=np.int32)
        try:
            rates = jax.jit(jax.vmap(lambda t: jnp.asarray(schedule(t))))(steps)
        except TypeError:  # plain Python, which works in a loop that is not compiled
            rates = [schedule(int(t)) for t in steps]
        return factor * np.asarray(rates, np.float64)

    known = formula(schedule) if factor > 0 else None
    lr = 0.0 if known is None else known if factor == 1 else scaled(known, factor)
    return Group(rule.replace(lr=lr), sample=sample, clock=(stage.state.count, *stage.clocks))
