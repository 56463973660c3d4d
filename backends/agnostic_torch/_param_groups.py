"""PyTorch's parameter groups as a rule."""

from __future__ import annotations

import dataclasses
import warnings
from functools import cached_property
from typing import Any

import torch

from agnostic.errors import OptimError
from agnostic.extend import Wrapper
from agnostic.optim import Adam, AdamW, Groups, Muon, Quantized, Rule, Schedule
from agnostic.optim._internal import innermost, needs_no_gradients

Group = dict[str, Any]

OPTIONS = ("maximize", "differentiable", "decoupled_weight_decay")
"""What a group of PyTorch's may hold that changes results, and that its rule has no setting for.

The rest (`foreach`, `fused`, `capturable`) only choose among PyTorch's kernels.
"""


def setting_names(rule: Rule) -> list[str]:
    """The settings of `rule` that are plain values, and so can stand in a group."""
    core = innermost(rule)
    names = [field.name for field in dataclasses.fields(core) if field.init]
    return [name for name in names if name == "lr" or _is_plain(getattr(core, name))]


def option_names(rule: Rule) -> list[str]:
    """The other keys that mean something in a group: `OPTIONS`, and the other rules' settings."""
    inner = [name for part in rule._walk() if not part._parts() for name in setting_names(part)]
    own = setting_names(rule)
    return [name for name in dict.fromkeys([*OPTIONS, *inner]) if name not in own]


def check_options(rule: Rule, group: Group) -> None:
    """Refuse those of `OPTIONS` that `rule` cannot obey."""
    core, decoupled = innermost(rule), group.get("decoupled_weight_decay")
    if group.get("differentiable"):
        raise OptimError(
            "A group cannot have differentiable=True, as autograd does not see the step. "
            "Differentiate through rule.update, which is a pure function."
        )
    if group.get("maximize") and needs_no_gradients(rule):
        raise OptimError(
            f"A group cannot have maximize=True, as {type(core).__name__} searches for a lower "
            "loss. Negate the loss."
        )
    if isinstance(core, Adam) and decoupled is not None:
        keras = core.like == "keras"
        fixed = keras or type(core) not in (Adam, AdamW)
        if fixed and bool(decoupled) != (keras or core._decoupled):
            raise OptimError(
                f"A group cannot have decoupled_weight_decay={decoupled!r} with {core!r}. "
                "Use ag.optim.Adam or AdamW, without like='keras'."
            )


def warn_of_muons_decay(core: Rule, group: Group) -> None:
    """The usual group of biases and norms without decay sets only the decay of Muon's matrices."""
    if (
        isinstance(core, Muon)
        and group["weight_decay"] not in (core.weight_decay, group["adam_weight_decay"])
        and group["adam_weight_decay"] == core.adam_weight_decay
        and any(p.ndim != 2 for p in group["params"])
    ):
        warnings.warn(
            f"A group has weight_decay={group['weight_decay']}, but Muon decays its tensors that "
            f"are not matrices by adam_weight_decay={core.adam_weight_decay}. Set that too.",
            RuntimeWarning,
            stacklevel=2,
        )


def group_defaults(rule: Rule) -> Group:
    """What a group holds unless it says otherwise. For a schedule, `lr` shows the current rate."""
    defaults = {name: getattr(innermost(rule), name) for name in setting_names(rule)}
    if callable(lr := defaults.get("lr")):
        defaults["lr"] = lr(0) if isinstance(lr, Schedule) else float(lr(torch.tensor(0)))
    return defaults


def grouped(rule: Rule, settings: list[Group], paths: list[list[str]]) -> Rule:
    """`rule` with each group's settings for that group's paths, inside the wrappers they share."""
    if isinstance(rule, Wrapper) and not isinstance(rule, (Groups, Quantized)):
        return rule.replace(rule=grouped(rule.rule, settings, paths))
    first, *others = [_with_settings(rule, group) for group in settings]
    if others and (whole := [x for x in rule._walk() if x._across_leaves]):
        raise OptimError(
            f"{type(whole[0]).__name__} updates all parameters together, and each parameter group "
            "would get sums of its own. Use one group, and choose by leaf.path in update_leaves."
        )
    return (
        _ParamGroups(first, tuple(zip(map(tuple, paths[1:]), others, strict=True)))
        if others
        else first
    )


def _with_settings(rule: Rule, settings: Group) -> Rule:
    """`rule` with these settings for its innermost rule, even if a wrapper has one of the name."""
    if isinstance(rule, Wrapper):
        return rule.replace(rule=_with_settings(rule.rule, settings))
    if type(rule) in (Adam, AdamW) and "decoupled_weight_decay" in settings:
        settings = {**vars(rule), **settings}
        return (AdamW if settings.pop("decoupled_weight_decay") else Adam)(**settings)
    return rule.replace(**settings)


class _ParamGroups(Groups):
    """Groups that list their members' exact paths, and may be empty."""

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {path: index + 1 for index, (paths, _) in enumerate(self.groups) for path in paths}

    def _index(self, path: str) -> int:
        return self._indices.get(path, 0)

    def _prefix(self, index: int) -> str:
        return f"param_group_{index}/" if index else ""

    def _check_paths(self, paths: list[str]) -> None:
        self.rule._check_paths(paths)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str))
