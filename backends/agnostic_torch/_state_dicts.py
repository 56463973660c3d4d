"""The state dict of `Optimizer`: writing it, and reading it or one of PyTorch's own."""

from __future__ import annotations

from typing import Any

import torch

from agnostic import optim, tree
from agnostic.backend._internal import describe_array, placed_like
from agnostic.errors import OptimError
from agnostic.optim._internal import RESIDUAL, cores, innermost
from agnostic.tree._internal import describe, describe_mismatch
from agnostic_torch._averages import Averages
from agnostic_torch._native import SLOTS, native_settings, plain
from agnostic_torch._param_groups import (
    OPTIONS,
    Group,
    is_scheduled,
    listed,
    rule_of,
    scheduled_names,
    setting_names,
)
from agnostic_torch._running import Running, State

IN_STATE_DICT = "in state_dict()"
"""What the first group holds as ``"shared"`` until it is saved. The flattened form of
`torch.distributed.checkpoint` loads only the keys that a group has."""

_OURS = ("shared", "shared_in_eval", "averages_shown")
_SCHEDULE = "a schedule"


def saved_state(
    native: dict[str, Any], rule: optim.Rule, params: list[Any], shared: Any, averages: Averages
) -> dict[str, Any]:
    """A copy of PyTorch's state dict with the shared state in its first group.

    `torch.distributed.checkpoint` would drop a key beside ``"state"`` and ``"param_groups"``. It
    also skips saved slots that the loading optimizer lacks, as it would the training weights of
    eval mode. The shared state then has another key, so that such a load fails.
    """
    state = dict(native["state"])
    first, *others = [_as_data(group, rule) for group in native["param_groups"]]
    first.pop("shared", None)
    own = {"shared" if averages.aside is None else "shared_in_eval": shared}
    if averages.shown:
        own["averages_shown"] = averages.shown
    for index, p in zip(listed(native["param_groups"]), params, strict=True):
        if averages.aside and p in averages.aside:
            weights, checksum = averages.aside[p]
            aside = {"training_weights": weights, "average_checksum": torch.tensor(checksum)}
            state[index] = {**state.get(index, {}), **aside}
    return copied({**native, "state": state, "param_groups": [{**first, **own}, *others]})


def _as_data(group: Group, main: optim.Rule) -> Group:
    """`group` with words for its rule and schedules, so that it loads with ``weights_only``."""
    rule = rule_of(group, main)
    names = [*setting_names(rule), *scheduled_names(rule)]
    words = {name: _SCHEDULE for name in names if is_scheduled(group.get(name))}
    return {**group, **words, **({} if group.get("rule") is None else {"rule": _label(group)})}


def _label(group: Group) -> str | None:
    rule = group.get("rule")
    return type(innermost(rule)).__name__ if isinstance(rule, optim.Rule) else rule


def copied(state_dict: Any) -> Any:
    """`state_dict` with tensors of its own."""
    return tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, state_dict)


def is_native(saved: Any) -> bool:
    """Whether `saved` has PyTorch's layout without our shared state."""
    match saved:
        case {"state": _, "param_groups": [{} as first, *_]}:
            return not first.keys() & _OURS
    return False


def is_ours(saved: Any) -> bool:
    """Whether an `Optimizer` wrote `saved`."""
    match saved:
        case {"param_groups": [{"shared": dict() | None} | {"shared_in_eval": dict()}, *_]}:
            return True
    return False


def loaded_state(
    saved: Any, groups: list[Group], rule: optim.Rule
) -> tuple[list[Group], State, Any, Averages]:
    """The groups, each parameter's state, the shared state and the mode that `saved` describes."""
    native, shared = is_native(saved), None
    match saved:
        case {"state": _, "param_groups": [{"shared": shared} as first, *_]} if (
            shared != IN_STATE_DICT
        ):
            averages = Averages()
        case {"state": _, "param_groups": [{"shared_in_eval": shared} as first, *_]}:
            averages = Averages({})
        case {"param_groups": [first, *_]} if native:
            averages = Averages()
        case _:
            raise OptimError(
                "Expected what state_dict() gives for an agnostic_torch.Optimizer or for one of "
                "PyTorch's own, with 'state' and 'param_groups', but got "
                f"{list(saved) if isinstance(saved, dict) else type(saved)} in another form."
            )
    if len(saved["param_groups"]) != len(groups):
        raise OptimError(
            f"The state dict has {len(saved['param_groups'])} parameter groups, but the optimizer "
            f"has {len(groups)}. Make the optimizer with the same groups."
        )
    shares = zip(saved["param_groups"], groups, strict=True)
    rates = {plain(theirs.get("lr")) for theirs, ours in shares if ours.get("rule") is None}
    if native and len(rates) > 1 and callable(getattr(innermost(rule), "lr", None)):
        raise OptimError(
            "The groups of the state dict have different rates, but the rule has one schedule for "
            "all. Give it a number as lr, and use one of PyTorch's schedulers."
        )
    averages.shown = list(first.get("averages_shown", ()))
    loaded, state = [], {}
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        for p, index in zip(ours["params"], _indices(number, theirs, ours), strict=True):
            if index in saved["state"]:
                slots = state[p] = dict(saved["state"][index])
                if averages.aside is not None and "training_weights" in slots:
                    weights = _like(p, slots.pop("training_weights"))
                    averages.aside[p] = weights, int(slots.pop("average_checksum"))
        kept = ["params", "param_names", "rule", *_OURS]
        if native:
            kept += _kept_from_native(theirs, rule_of(ours, rule))
        else:
            kept += _kept_as_code(number, theirs, ours)
        settings = {k: x for k, x in theirs.items() if k not in kept}
        # As in PyTorch, an option that the saved group lacks is off.
        stays = {k: x for k, x in ours.items() if k not in OPTIONS}
        stays |= {k: False for k in setting_names(rule_of(ours, rule)) if k in OPTIONS}
        loaded.append({**stays, **copied(settings)})
    return loaded, state, shared, averages


def _kept_as_code(number: int, theirs: Group, ours: Group) -> list[str]:
    """The settings for which a saved group has only a word, if our group can stand in."""
    if _label(theirs) != _label(ours):
        saved, own = [_label(x) or "no rule of its own" for x in (theirs, ours)]
        raise OptimError(
            f"Group {number} of the state dict has {saved}, but the optimizer's has {own}. Make "
            "the optimizer with the same rules."
        )
    names = [name for name, x in theirs.items() if isinstance(x, str) and x == _SCHEDULE]
    if lost := [name for name in names if not is_scheduled(ours.get(name))]:
        raise OptimError(
            f"Group {number} of the state dict had a schedule as {lost[0]}, which is not saved. "
            "Give the optimizer's group the same one."
        )
    return names


def _kept_from_native(theirs: Group, rule: optim.Rule) -> list[str]:
    """The settings that go on following our schedules, if PyTorch's group is one for `rule`."""
    core, kind = innermost(rule), _family(innermost(rule))
    # A state dict does not name its optimizer. It is the one with the most of these settings.
    found = {x: set(native_settings(x)) - {"decoupled_weight_decay"} for x in SLOTS}
    found = {x: names for x, names in found.items() if names <= theirs.keys()}
    if kind not in found or any(found[kind] < names for names in found.values()):
        raise OptimError(
            "The state dict is of PyTorch's own optimizer with the settings "
            f"{', '.join(x for x in theirs if x not in ('params', 'param_names'))}, which is not "
            f"{core!r}. Use the rule of the same name, without like='keras' or 'optax'. For LBFGS, "
            "use agnostic_torch.optim."
        )
    return [*scheduled_names(rule), *(["lr", "initial_lr"] if callable(core.lr) else [])]


def _family(core: Any) -> str | None:
    """The optimizer of PyTorch's whose state means to `core` what it meant there."""
    kind = type(core).__name__
    same = kind in SLOTS and type(core) is getattr(optim, kind) and core.like in (None, "torch")
    return ("Adam" if kind == "AdamW" else kind) if same else None


def from_native(running: Running, native: State) -> tuple[State, dict[str, torch.Tensor]]:
    """Our slots and shared state for the entries that PyTorch keeps."""
    binding, state = running.binding, {}
    fresh = binding.state()
    for path, p in zip(binding.tree.paths, running._bound, strict=True):
        if entries := {k: x for k, x in native.get(p, {}).items() if x is not None}:
            state[p] = _slots(cores(binding.rule, path), path, entries, fresh["leaves"][path])
    steps = [int(entries["step"]) for entries in native.values() if "step" in entries]
    rules = [x for x in binding.rule._walk() if not isinstance(x, optim.Groups)]
    scheduled = [x for x in rules if any(map(is_scheduled, vars(x).values()))]
    if scheduled and state and not steps:
        raise OptimError(
            f"PyTorch's own state has no count of steps, so the schedule of "
            f"{type(scheduled[0]).__name__} cannot go on from it. Give the rule numbers, and use "
            "PyTorch's scheduler."
        )
    counts = {name: x for name, x in fresh["shared"].items() if name.split("/")[-1] == "count"}
    return state, {name: torch.full_like(x, max(steps, default=0)) for name, x in counts.items()}


def _slots(rules: list[Any], path: str, entries: dict[str, Any], fresh: Any) -> dict[str, Any]:
    keys = SLOTS.get(_family(rules[0]) or "", {}) if len(rules) == 1 else {}
    unknown = entries.keys() - {"step", "mu", *keys.values()}
    slots = {**fresh, "step": torch.full_like(fresh["step"], int(entries.get("step", 1)))}
    lacking = []
    for name, like in fresh.items():
        if keys.get(name) in entries and like.is_floating_point():
            slots[name] = torch.as_tensor(entries[keys[name]]).to_dense().to(like.dtype)
        elif like.ndim and name != RESIDUAL:
            lacking.append(name)
    if unknown or lacking:
        raise OptimError(
            f"PyTorch's own state for {describe(path)} has {', '.join(entries)}, from which the "
            f"slots {', '.join(fresh)} cannot be made. Use the rule of the same name as PyTorch's "
            "optimizer, without wrappers that keep arrays of their own."
        )
    return slots


def _like(p: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if (weights.shape, weights.dtype) != (p.shape, p.dtype):
        raise OptimError(
            f"The state dict has training weights of {describe_array(weights)} for a parameter of "
            f"{describe_array(p)}. Use the state that was made for these parameters."
        )
    return placed_like(weights, p)


def _names(group: Group) -> list[str]:
    """The names of a group's parameters, without what `torch.compile` adds to them."""
    names = [str(name).split(".") for name in group.get("param_names", ())]
    return [".".join(x for x in parts if x != "_orig_mod") for parts in names]


def _indices(number: int, theirs: Group, ours: Group) -> list[int]:
    """Where the saved state has each parameter of one of our groups."""
    names, saved_names = _names(ours), _names(theirs)
    if names and saved_names and len(set(names)) == len(names):
        if mismatch := describe_mismatch(names, saved_names):
            raise OptimError(f"Group {number} of the state dict has other parameters: {mismatch}.")
        by_name = dict(zip(saved_names, theirs["params"], strict=True))
        return [by_name[name] for name in names]
    if len(theirs["params"]) != len(ours["params"]):
        raise OptimError(
            f"Group {number} of the state dict has {len(theirs['params'])} parameters, but the "
            f"optimizer's has {len(ours['params'])}. Make the optimizer with the same parameters."
        )
    return list(theirs["params"])
