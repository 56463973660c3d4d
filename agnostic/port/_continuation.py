"""Whether a target's optimizer would take the steps that the run's would, and which rule does."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from agnostic.optim import Groups, Muon, Rule, Schedule
from agnostic.optim._internal import CLEARED_AT, Wrapper, innermost
from agnostic.port import _traits
from agnostic.port._findings import Findings
from agnostic.port._links import Link
from agnostic.port._matrices import (
    ROUGH_MUON,
    lies_along,
    line_numbers,
    matrix_axes,
    muon_ratio,
)
from agnostic.port._model import Shape, Spec
from agnostic.port._optimizer import SPARSE_ROWS, Group, OptimizerInfo, settings_of
from agnostic.port._rates import (
    capped,
    is_steady,
    placed,
    rate_difference,
    rate_of,
    sped_up,
    upcoming,
)

_ONE_BIAS = "One model has two recurrent biases where the other has one"


class Continuation:
    """Compares, tensor by tensor, and works out what the counters of `target` must become."""

    def __init__(
        self,
        source: OptimizerInfo,
        target: OptimizerInfo,
        links: dict[str, list[Link]],
        tensors: dict[str, Spec],
        findings: Findings,
    ) -> None:
        self._source, self._target, self._findings = source, target, findings
        self.placed = functools.cache(placed)
        self.rates = functools.cache(upcoming)
        self._compared = functools.cache(self._compare)
        self._counts: dict[Hashable, list[tuple[int, bool, str]]] = {}
        self._packing(links)
        for tensor, its_links in links.items():
            for link in its_links:
                self._follow(tensor, tensors[tensor].shape, link)
            self._check_matrices(tensor, tensors[tensor].shape, its_links)
        for ours, theirs, who in ((source, target, "run"), (target, source, "target")):
            for caveat in [x for x in ours.caveats if x not in theirs.caveats]:
                remarks = (
                    findings.notes if caveat in (ROUGH_MUON, SPARSE_ROWS) else findings.inexact
                )
                remarks.add(f"The {who}'s optimizer {caveat}.")
        self.counters = {label: self._agreed(given) for label, given in self._counts.items()}

    def _follow(self, tensor: str, shape: Shape, link: Link) -> None:
        inexact, theirs = self._findings.inexact, self._target.groups.get(tensor)
        ours = link.group
        if link.lead is None or ours is None or theirs is None:
            if ours or theirs:
                who = "the run but not by the target" if ours else "the target but not by the run"
                inexact.add(f"trained by {who}.", tensor)
            return
        if not _traits.shares_state(ours.rule, theirs.rule):
            self._findings.problems.add(
                f"The run's optimizer is {_traits.family(ours.rule)}, whose state means nothing to "
                f"{_traits.family(theirs.rule)}. Leave the optimizer out to move only the weights."
            )
            return
        self._check_sum(tensor, link, ours)
        self._check_shift(tensor, link, ours)
        if any(name.endswith(CLEARED_AT) for name in link.lead.state):
            inexact.add("a moment was cleared on the way, and its age is not moved.", tensor)
        why = f" {_ONE_BIAS}, so the run's rate counts ×{link.scale:g}." if link.scale != 1 else ""
        ratio = muon_ratio(ours.rule, link.lead.source_shape, theirs.rule, shape)
        if ratio != 1:
            why = f" Muon's factors for this shape differ, so the run's rate counts ×{ratio:.4g}."
        for text in self._compared(ours, theirs, link.scale * ratio):
            inexact.add(f"{text}.{why}", tensor)
        steps = step_of(link), _traits.counts_steps(ours.rule), tensor
        self._counts.setdefault(self._target.counter(tensor), []).append(steps)
        if ours.count is not None:
            position = ours.count, not is_steady(self.rates(ours)), tensor
            self._counts.setdefault(theirs.clock, []).append(position)

    def _compare(self, ours: Group, theirs: Group, scale: float) -> list[str]:
        rates, their_rates = self.rates(ours) * scale, self.rates(self.placed(theirs, ours))
        unseen = self._unseen(ours, theirs)
        a, b = innermost(ours.rule), innermost(theirs.rule)
        if type(a) is Muon and (a.eps, a.like or "torch") != (b.eps, b.like or "torch"):
            self._findings.notes.add(
                "Muon's eps enters in another way, which shows where a gradient's norm is near it."
            )
        adaptive = [
            isinstance(x := rate_of(g), Schedule) and bool(x._slots()) for g in (ours, theirs)
        ]
        found = _traits.differences(
            rescaled(ours.rule, scale),
            theirs.rule,
            steady=is_steady(rates) and not adaptive[0],
            ignored=unseen,
        )
        if adaptive[0] != adaptive[1]:
            found.append(f"only the {'run' if adaptive[0] else 'target'}'s rate follows a metric")
        start = ours.count or 0
        gap = rate_difference(start, capped(a, rates, start), capped(b, their_rates, start))
        if getattr(a, "weight_decay", 0):  # which is never capped
            gap = gap or rate_difference(start, rates, their_rates)
        return [*found, gap] if gap else found

    def _unseen(self, ours: Group, theirs: Group) -> tuple[str, ...]:
        """The traits that one side has, and that the other's loop may have. They are reported."""
        both = [_traits.traits(x.rule) for x in (ours, theirs)]
        seen = self._source.sees_clipping, self._target.sees_clipping
        between_steps = not ours.shared.get("micro_steps")
        unseen = []
        for name, verb in ((_traits.CLIPPING, "clips"), (_traits.ACCUMULATION, "accumulates")):
            a, b = (x[name] for x in both)
            if a != b and between_steps and ("absent", False) in zip((a, b), seen, strict=True):
                unseen.append(name)
                self._findings.notes.add(
                    f"{name.capitalize()} is {a} in the run's optimizer and {b} in the target's. "
                    f"See that the PyTorch loop {verb} likewise."
                )
        return tuple(unseen)

    def _check_shift(self, tensor: str, link: Link, ours: Group) -> None:
        """A scale and that scale less 1 take the same steps only if no step reads them."""
        fact = (
            f"only the {'run' if link.shift > 0 else 'target'}'s norm multiplies by 1 + its scale"
        )
        way_out = "Write both norms alike, with the role 'rms_norm:1+scale' for one of your own."
        if link.shift and _traits.may_hold_weights(ours.rule):
            self._findings.problems.add(f"{fact}, which the state may hold. {way_out}", tensor)
        elif link.shift and _traits.reads_weights(ours.rule):
            self._findings.inexact.add(
                f"{fact}, so weight decay would draw one gain to 1 and the other to 0, and their "
                f"norms differ. {way_out}",
                tensor,
            )

    def _check_matrices(self, tensor: str, shape: Shape, links: list[Link]) -> None:
        theirs = self._target.groups.get(tensor)
        if theirs and not same_matrices(links, theirs.rule, shape):
            self._findings.inexact.add(
                f"{_traits.family(theirs.rule)} would take other rows and columns than in the run.",
                tensor,
            )

    def _check_sum(self, tensor: str, link: Link, ours: Group) -> None:
        """A sum of biases goes on exactly only if each part's step ignores the part's value."""
        moving = [part.group.rule for part in link.parts if part.group]
        decays = getattr(innermost(ours.rule), "weight_decay", 0)
        if link.scale != 1 and (not _traits.adds_up(ours.rule) or len(set(moving)) > 1):
            why = "which this optimizer does not step as one"
        elif decays and any(not part.group and part.value.any() for part in link.parts):
            why = "and only one of the two decays"
        else:
            return
        self._findings.inexact.add(
            f"{_ONE_BIAS}, {why}. In PyTorch, hold each bias_hh at zero and frozen.", tensor
        )

    def _packing(self, links: dict[str, list[Link]]) -> None:
        """Norms of whole tensors differ if the models cut their tensors differently."""
        homes: dict[str, set[str]] = {}
        leads = {k: [x.lead for x in own if x.lead and x.lead.group] for k, own in links.items()}
        for tensor, own in leads.items():
            for lead in own:
                homes.setdefault(lead.source, set()).add(tensor)
        for tensor, own in leads.items():
            recut = len({x.source for x in own}) > 1 or any(len(homes[x.source]) > 1 for x in own)
            if recut and any(x.group and _traits.measures_tensors(x.group.rule) for x in own):
                self._findings.inexact.add(
                    "packed differently than in the run, whose optimizer takes each tensor's norm.",
                    tensor,
                )

    def _agreed(self, given: list[tuple[int, bool, str]]) -> int:
        binding = {count for count, matters, _ in given if matters}
        if len(binding) > 1:
            self._findings.inexact.add(
                f"the run has unequal step counts, {min(binding)} to {max(binding)}, where the "
                "target keeps one.",
                *[tensor for count, matters, tensor in given if matters and count < max(binding)],
            )
        return max(binding or [count for count, _, _ in given])


def same_matrices(links: list[Link], theirs: Rule, shape: Shape) -> bool:
    """Whether a tensor of the target has the rows and columns of the run's, in either role."""
    lead, wanted = links[0].lead, matrix_axes(theirs, shape)
    if lead is None or lead.group is None or not _traits.shares_state(lead.group.rule, theirs):
        return True
    axes = matrix_axes(lead.group.rule, lead.source_shape)
    if not axes or not wanted or links[0].verbatim:
        return set(axes) == set(wanted)
    sources = {x.lead and x.lead.source for x in links}
    if sources != {lead.source} or math.prod(shape) != math.prod(lead.source_shape):
        return False
    for axis in axes:
        numbers, moved = line_numbers(lead.source_shape, axis), np.empty(shape, np.int32)
        for link in links:
            assert link.lead is not None
            link.piece.layout.write(moved, link.rows(link.lead.part_of(numbers)))
        if not any(lies_along(moved, x) for x in wanted):
            return False
    return True


def step_of(link: Link) -> int:
    """How many steps a trained tensor has taken. Without a count, any state stands for one."""
    assert link.lead is not None and link.lead.group is not None
    known = [x for x in (link.lead.step, link.lead.group.count) if x is not None]
    return known[0] if known else int(bool(link.lead.state))


def rescaled(rule: Rule, scale: float) -> Rule:
    """`rule` with steps `scale` times as long, and the same decay."""
    exact = _traits.adds_up(rule) or type(innermost(rule)) is Muon
    return sped_up(rule, scale) if exact else rule


def joined(rules: dict[str, Rule | None]) -> Rule | None:
    """One rule that treats each path by its own, or None. Paths without a rule are frozen."""
    paths: dict[Any, list[str]] = {}
    for path, rule in rules.items():
        paths.setdefault(rule or "frozen", []).append(path)
    trained = sorted((x for x in paths if isinstance(x, Rule)), key=lambda x: -len(paths[x]))
    if not trained:
        return None
    main = trained[0]
    if len(paths) == 1:
        return main
    # A wrapper that all have goes around the groups, so that a global norm spans them.
    if isinstance(main, Wrapper) and len({_outside(x) for x in trained}) == 1:
        inner: Any = joined({path: getattr(rule, "rule", None) for path, rule in rules.items()})
        return dataclasses.replace(main, rule=inner)
    return Groups(main, {tuple(own): rule for rule, own in paths.items() if rule != main})


def _outside(rule: Rule) -> tuple[Any, ...]:
    return type(rule), tuple(x for name, x in settings_of(rule).items() if name != "rule")


def as_code(value: Any) -> str:
    """A rule or schedule as Python, without the settings that its convention implies."""
    if isinstance(value, Groups):
        groups = ", ".join(f"{as_code(paths)}: {as_code(x)}" for paths, x in value.groups)
        return f"ag.optim.Groups({as_code(value.rule)}, {{{groups}}})"
    if isinstance(value, tuple):
        return f"({', '.join(map(as_code, value))}{',' if len(value) == 1 else ''})"
    if not isinstance(value, Rule | Schedule):
        return repr(value.item() if isinstance(value, np.ndarray) else value)
    defaults = {x.name: x.default for x in dataclasses.fields(value)}
    given = [f"{k}={as_code(x)}" for k, x in settings_of(value).items() if x != defaults[k]]
    home = "ag.optim" if isinstance(value, Rule) else "ag.optim.schedules"
    return f"{home}.{type(value).__name__}({', '.join(given)})"
