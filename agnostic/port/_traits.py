"""What a rule does, apart from whose convention it is written in, and its state in another's."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from agnostic import optim
from agnostic.errors import OptimError
from agnostic.optim import Accumulate, Clip, Rule, Schedule
from agnostic.optim._internal import Wrapper, innermost, map_rates
from agnostic.port._optimizer import settings_of

CLIPPING, ACCUMULATION = "clipping", "accumulation"
_SAME_MOMENTS = {"Adam", "NAdam", "RAdam", "LAMB"}
_UNDER_ROOT = ("optax", "keras")
_PLAIN = ("SGD", "Adam", "NAdam", "RAdam", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Lion")
"""Rules whose step is the rate times something that only the gradients of one entry decide."""
_NORMED = ("LAMB", "LARS", "NovoGrad", "Muon", "Adafactor")
_NO_EFFECT = ("lr", "like", "decoupled_weight_decay", "initial_accumulator_value")
_BY_SHAPE = ("adjust_lr_fn", "min_dim_size_to_factor")
"""Settings whose effect is compared tensor by tensor."""
_NO_EPS = 1e-30
"""The ε₁ with which Adafactor only avoids 0 / 0."""


def family(rule: Rule) -> str:
    """The name of the rule inside all wrappers. AdamW is Adam with another decay."""
    core = innermost(rule)
    return "Adam" if type(core) is optim.AdamW else type(core).__name__


def shares_state(a: Rule, b: Rule) -> bool:
    """Whether the state of one rule means anything to the other."""
    return family(a) == family(b) or {family(a), family(b)} <= _SAME_MOMENTS


def differences(
    ours: Rule, theirs: Rule, *, steady: bool = False, ignored: tuple[str, ...] = ()
) -> list[str]:
    """Why the rules take different steps at equal rates, which are constant if `steady`."""
    a, b = traits(ours, steady), traits(theirs, steady)
    names = ["the algorithm"] if family(ours) != family(theirs) else [x for x in a if x in b]
    return [
        f"{name} is {a[name]} in the run and {b[name]} in the target"
        for name in names
        if name not in ignored and not _close(a[name], b[name])
    ]


def traits(rule: Rule, steady: bool = False) -> dict[str, Any]:
    """All that decides the steps of `rule`, but its rate. Equal traits give equal steps."""
    core, name = innermost(rule), family(rule)
    settings, like = settings_of(core), getattr(core, "like", None) or "torch"
    found = {"the algorithm": name, **{k: x for k, x in settings.items() if k not in _NO_EFFECT}}
    if settings.get("weight_decay") and (name != "SGD" or core.momentum):
        where = "taken from the weights" if is_decoupled(core) else "added to the gradient"
        found["weight decay"] = where
    if settings.get("eps") and (place := _place_of_eps(name, like)):
        found["the eps term"] = place
    if settings.get("amsgrad"):
        when = "after" if like == "optax" else "before"
        found["AMSGrad's maximum"] = f"taken {when} bias correction"
    if name in ("SGD", "RMSprop") and core.momentum and not steady:
        inside = _momentum_unit(core, 2.0, 0) != 1
        found["the changing rate"] = f"{'inside' if inside else 'applied after'} the momentum"
    if type(core) in (optim.Muon, optim.Adafactor):
        found = {k: x for k, x in found.items() if k not in _BY_SHAPE and "adam_" not in k}
        found.update(_muon(core) if name == "Muon" else _adafactor(core))
    elif name not in (*_PLAIN, "LAMB") or name == "RAdam":  # optax rounds RAdam's ρ
        found["the convention"] = like
    if isinstance(lr := settings.get("lr"), Schedule) and lr._slots():
        followed = {k: x for k, x in settings_of(lr).items() if k != "lr"}
        found["the plateau schedule"] = {**followed, "like": followed.get("like") or "torch"}
    return {**found, **_wrapping(rule)}


def _muon(core: Any) -> dict[str, Any]:
    """Its eps only guards the division by a norm, and without Nesterov so does a correction."""
    corrected = "with" if core.like == "optax" else "without"
    nesterov = {"Nesterov's step": f"{corrected} bias correction"} if core.nesterov else {}
    return {"eps": None, **nesterov}


def _adafactor(core: Any) -> dict[str, Any]:
    first, second = core.eps
    acts = first is None or callable(first) or first > _NO_EPS
    found = {"eps": (first if acts else 0.0, second if core.scale_parameter else 0.0)}
    said: dict[str, str] = {}
    if acts:
        said["the eps term"] = "added to g²" if core.like in _UNDER_ROOT else "a lower limit"
    if core.weight_decay:
        said["weight decay"] = "not times the rate" if core.like == "optax" else "times the rate"
        if core.scale_parameter:
            said["the weights' RMS"] = (
                f"taken {'after' if core.like == 'keras' else 'before'} decay"
            )
    return {**found, **said}


def _place_of_eps(name: str, like: str) -> str | None:
    if name in ("RMSprop", "Adagrad"):
        return "under the root" if like in _UNDER_ROOT else "outside the root"
    if name == "Adamax":
        return "in the denominator" if like == "keras" else "inside the maximum"
    raw = {"Adam": like == "keras", "RAdam": like != "optax"}.get(name)
    return None if raw is None else f"added {'before' if raw else 'after'} bias correction"


def _wrapping(rule: Rule) -> dict[str, str]:
    clips, sums, others = list[str](), list[str](), list[str]()
    while isinstance(rule, Wrapper):
        own = {k: x for k, x in settings_of(rule).items() if k not in ("rule", "like")}
        shown = ", ".join(f"{k}={_short(x)}" for k, x in own.items() if x is not None)
        if isinstance(rule, Accumulate) and not (clips or others):
            sums.append(shown)
        elif type(rule) not in (Clip, optim.LossScale):
            others.append(f"{type(rule).__name__}({shown})")
        elif shown and type(rule) is Clip:
            clips.append(shown + (f" within {others[-1]}" if others else ""))
        rule = rule.rule
    found = {CLIPPING: " then ".join(clips), ACCUMULATION: " of ".join(sums)}
    return {k: x or "absent" for k, x in {**found, "wrapping": " of ".join(others)}.items()}


def _short(x: Any) -> str:
    return f"{x:.7g}" if type(x) in (int, float) else repr(x)


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_close, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-7)
    return bool(a == b)


def is_decoupled(core: Any) -> bool:
    """Whether weight decay is taken from the weights, as far as that varies within a family."""
    flagged = getattr(core, "decoupled_weight_decay", False)
    keras = getattr(core, "like", None) == "keras"
    return flagged or keras or isinstance(core, optim.AdamW | optim.Lion | optim.Muon)


def counts_steps(rule: Rule) -> bool:
    """Whether a tensor's step count enters its update."""
    core, name = innermost(rule), family(rule)
    if name in ("SGD", "Adagrad"):
        return bool(core.dampening if name == "SGD" else core.lr_decay)
    if name == "Muon":
        return bool(core.nesterov and core.like == "optax")
    return name not in ("RMSprop", "Adadelta", "Lion")


def reads_weights(rule: Rule) -> bool:
    """Whether a tensor's value enters its step."""
    core = innermost(rule)
    scales = family(rule) in ("LAMB", "LARS") or getattr(core, "scale_parameter", False)
    return bool(scales or getattr(core, "weight_decay", 0))


def may_hold_weights(rule: Rule) -> bool:
    """Whether a tensor's state may hold anything like its value, as an average of it does."""
    wrappers = [x for x in rule._walk() if isinstance(x, Wrapper)]
    known = family(rule) in (*_PLAIN, *_NORMED, "Rprop", "Yogi", "AdaBelief")
    return not known or not all(isinstance(x, Clip | Accumulate) for x in wrappers)


def measures_tensors(rule: Rule) -> bool:
    """Whether the norm of each whole tensor enters its update."""
    clipped = any(isinstance(x, Clip) and x.tensor_norm for x in rule._walk())
    if clipped or family(rule) in _NORMED:
        return True
    known = all(isinstance(x, Clip | Accumulate) for x in rule._walk() if x._parts())
    return not (known and family(rule) in _PLAIN) and _minds_packing(rule)


def _minds_packing(rule: Rule) -> bool:
    """Whether two unlike rows step otherwise as one tensor than as two, or it cannot be tried."""
    draws = np.random.default_rng(0).normal(size=(9, 2, 8)) * [[1e-2], [1e2]]

    def stepped(packed: Callable[[np.ndarray], list[np.ndarray]]) -> np.ndarray:
        params = packed(draws[0])
        state = steps.init(params)
        for g in draws[1:]:
            params, state = steps.update(params, packed(g), state)
        return np.concat(params) - draws[0]

    try:
        with warnings.catch_warnings(action="ignore"):
            steps = map_rates(_without_accumulation(rule), lambda lr: 0.1)
            apart = stepped(lambda x: [x[:1], x[1:]])
            return not np.allclose(stepped(lambda x: [x]), apart, rtol=1e-9, atol=0)
    except OptimError:
        return True


def _without_accumulation(rule: Any) -> Any:
    inner = rule._with_parts(tuple(map(_without_accumulation, rule._parts())))
    return inner.rule if isinstance(rule, Accumulate) else inner


def adds_up(rule: Rule) -> bool:
    """Whether two tensors with one gradient move, in sum, as one does at twice the rate."""
    core = innermost(rule)
    coupled = getattr(core, "weight_decay", 0) and not is_decoupled(core)
    wrappers = [x for x in rule._walk() if x is not core]
    harmless = all(isinstance(x, Clip) and not (x.global_norm or x.tensor_norm) for x in wrappers)
    return family(rule) in _PLAIN and harmless and not coupled


def converted(
    state: dict[str, np.ndarray], ours: Rule, theirs: Rule, step: int, rates: tuple[float, float]
) -> dict[str, np.ndarray]:
    """The slots of the rule `ours` as `theirs` holds them. `rates` are those of their next step."""
    a, b, state = innermost(ours), innermost(theirs), dict(state)
    units = _momentum_unit(a, rates[0], step), _momentum_unit(b, rates[1], step)
    if "m" in state and not math.isclose(*units, rel_tol=1e-9):
        state["m"] = state["m"] * (units[1] / units[0] if units[0] else 0.0)
    if getattr(b, "amsgrad", False) and "v" in state and step:
        corrected = "v_max" in state and a.like == "optax", b.like == "optax"
        largest, c2 = state.get("v_max", state["v"]), 1 - _at(b.betas[1], step - 1) ** step
        factor = c2 ** (corrected[0] - corrected[1])
        state["v_max"] = largest if factor == 1 else largest * factor
    if getattr(b, "momentum_decay", None) is not None and "mu_product" not in state:
        t = np.arange(1, min(step, 100_000) + 1)
        beta, decay = (_at(x, t - 1) for x in (b.betas[0], b.momentum_decay))
        state["mu_product"] = np.prod(beta * (1 - 0.96 ** (decay * t) / 2))
    return state


def _at(setting: Any, count: Any) -> Any:
    """A setting that may be scheduled, in the step after `count` others."""
    return np.asarray(setting(count), np.float64) if callable(setting) else setting


def _momentum_unit(core: Any, rate: float, step: int) -> float:
    """What the momentum buffer holds for each unit that PyTorch's would."""
    if isinstance(core, optim.SGD) and core.like == "keras":
        return -rate
    if isinstance(core, optim.Muon) and core.like == "keras":
        return 1 / (1 - _at(core.momentum, step))
    return rate if isinstance(core, optim.RMSprop) and core.like in _UNDER_ROOT else 1.0
