"""PyTorch's parameter groups as a rule."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import torch

from agnostic.optim import Groups, Rule, Schedule
from agnostic.optim._wrappers._quantized import Quantized
from agnostic.optim._wrappers._wrapper import Wrapper, innermost

Group = dict[str, Any]


def setting_names(rule: Rule) -> list[str]:
    """The settings of `rule` that are plain values, and so can stand in a group."""
    core = innermost(rule)
    names = [field.name for field in dataclasses.fields(core) if field.init]
    return [name for name in names if name == "lr" or _is_plain(getattr(core, name))]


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
    return (
        _ParamGroups(first, tuple(zip(map(tuple, paths[1:]), others, strict=True)))
        if others
        else first
    )


def _with_settings(rule: Rule, settings: Group) -> Rule:
    """`rule` with these settings for its innermost rule, even if a wrapper has one of the name."""
    if isinstance(rule, Wrapper):
        return rule.replace(rule=_with_settings(rule.rule, settings))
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
