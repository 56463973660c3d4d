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
from agnostic.port._internal import Group, at_rate, number, scaled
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


class _Rest:
    """The stages that have not been accounted for yet."""

    def __init__(self, stages: list[Transformation]) -> None:
        self._stages, self._left = stages, list(stages)

    def take(self, *makers: str) -> Transformation | None:
        return self._left.pop(0) if self._left and self._left[0].maker in makers else None

    def scales(self) -> list[Transformation]:
        return list(iter(lambda: self.take("scale", "scale_by_schedule"), None))

    def finish(self, fixed: dict[str, Any]) -> None:
        """Raise if a stage is left, or if any has another value for an option in `fixed`."""
        if self._left:
            order = " then ".join(stage.maker for stage in self._stages)
            raise OptimError(f"{self._left[0].maker} has no counterpart here, in {order}.")
        for stage in self._stages:
            for name, value in fixed.items():
                if stage.settings.get(name, value) != value:
                    raise OptimError(f"{stage.maker} has a counterpart only with {name}={value!r}.")


def recipe_of(stages: list[Transformation]) -> OptaxGroup:
    """Raises an `OptimError` if no rule of ours does what `stages`, without clipping, do."""
    rest = _Rest(stages)
    if core := rest.take("scale_by_muon"):
        return _muon(core, rest)
    if core := rest.take("scale_by_factored_rms"):
        return _adafactor(core, rest)
    coupled, core = rest.take("add_decayed_weights"), rest.take(*_CORES)
    decoupled, trusted = rest.take("add_decayed_weights"), rest.take("scale_by_trust_ratio")
    scales, late_momentum = rest.scales(), rest.take("trace")
    rest.finish(_FIXED)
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


def _muon(core: Transformation, rest: _Rest) -> OptaxGroup:
    shaped, decay, scales = (
        rest.take("scale_by_shape"),
        rest.take("add_decayed_weights"),
        rest.scales(),
    )
    rest.finish({"adaptive": False, "preconditioning": "frobenius"})
    s = core.settings
    if shaped is None or s["ns_coeffs"].ndim != 1:
        raise OptimError("Muon has a counterpart only with scale_by_shape and three ns_coeffs.")
    a, b, c = map(number, s["ns_coeffs"])
    rule = optim.Muon(
        weight_decay=_decay(decay),
        momentum=number(s["beta"]),
        nesterov=bool(s["nesterov"]),
        ns_coefficients=(a, b, c),
        eps=number(s["eps"]),
        ns_steps=int(s["ns_steps"]),
        adjust_lr_fn=None if shaped.settings["consistent_rms"] is None else "match_rms_adamw",
        like="optax",
    )
    group = at_rate(_rated(rule, scales), shaped.settings["factor"])
    return OptaxGroup(group, {"m": core.state.mu, "step": core.state.count})


def _adafactor(core: Transformation, rest: _Rest) -> OptaxGroup:
    clip, scales = rest.take("clip_by_block_rms"), rest.scales()
    relative, average = rest.take("scale_by_param_block_rms"), rest.take("ema")
    decay, last = rest.take("add_decayed_weights"), rest.scales()
    rest.finish({"step_offset": 0, "debias": False})
    s = core.settings
    _require(opened(s["decay_rate_fn"])[0] == "_decay_rate_pow", "this decay_rate_fn")
    negates = [stage.settings.get("step_size") for stage in last] == [-1]
    _require(negates or not (average or decay), "a rate after Adafactor's momentum or decay")
    rule = optim.Adafactor(
        beta2_decay=-number(s["decay_rate"]),
        eps=(number(s["epsilon"]), number(relative.settings["min_scale"]) if relative else 1e-3),
        d=number(clip.settings["threshold"]) if clip else None,
        weight_decay=_decay(decay),
        momentum=number(average.settings["decay"]) if average else 0.0,
        scale_parameter=relative is not None,
        min_dim_size_to_factor=int(s["min_dim_size_to_factor"]) if s["factored"] else 2**31 - 1,
        like="optax",
    )
    homes = {slot: getattr(core.state, slot) for slot in ("v", "v_row", "v_col")}
    homes.update({"m": average.state.ema} if average and rule.momentum else {})
    return OptaxGroup(_rated(rule, scales + last), {**homes, "step": core.state.count})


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
