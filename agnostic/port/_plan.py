"""An import, checked in full before anything is written, that then gives one tensor at a time."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from agnostic.backend._internal import HALF, widened
from agnostic.errors import PortError
from agnostic.optim import Rule
from agnostic.optim._internal import FLAG, RESIDUAL, checked, classes_in
from agnostic.port._continuation import (
    Continuation,
    as_code,
    joined,
    rescaled,
    same_matrices,
    step_of,
)
from agnostic.port._findings import Findings, refusal
from agnostic.port._links import Link, doubts_left, link_by_name, link_tensors
from agnostic.port._matrices import (
    FACTORS,
    expanded,
    factored,
    matrix_axes,
    muon_ratio,
    slot_shapes,
)
from agnostic.port._model import Model, Shape, host
from agnostic.port._names import match_names
from agnostic.port._optimizer import Group, OptimizerInfo
from agnostic.port._rates import by_shape
from agnostic.port._run import ExportedRun, read_run
from agnostic.port._traits import converted

_LONGEST_CODE = 2_000


class ImportPlan:
    """What `model` and `optimizer` must hold to continue `run`. Raises if they cannot.

    `findings` holds what the adapter has met so far, so that one error tells of everything.
    """

    def __init__(
        self,
        run: Any,
        model: Model,
        optimizer: OptimizerInfo | None,
        findings: Findings,
        *,
        names: Any,
        approximate: bool,
    ) -> None:
        checked("approximate", approximate, FLAG, PortError)
        if optimizer is not None:  # a tensor that `roles` skips keeps its state
            optimizer.groups = by_shape(optimizer.groups, model.tensors)
        self._groups = optimizer.groups if optimizer else {}
        classes = classes_in(tuple(group.rule for group in set(self._groups.values())))
        self.run = run if isinstance(run, ExportedRun) else read_run(run, classes)
        self._model, self._optimizer = model, optimizer
        doubts, proposed = list[str](), dict[str, str]()
        if self.run.model.ported or model.ported:
            self._links = link_by_name(self.run, model, findings)
            if names is not None:
                findings.problems.add("A ported model has its source's names. Leave names= out.")
        else:
            pairs, proposed = match_names(self.run.model, model, names, findings.problems)
            self._links = link_tensors(self.run, model, pairs, self._groups, findings)
            doubts = doubts_left(self.run.model, model, pairs)
        self._continuation: Continuation | None = None
        before = len(findings.inexact.lines())
        if self._groups and self.run.optimizer is None:
            findings.problems.add("The run has no optimizer. Leave the target's out as well.")
        elif optimizer and self.run.optimizer and self._groups:
            self._continuation = Continuation(
                self.run.optimizer, optimizer, self._links, model.tensors, findings
            )
        problems, inexact = doubts + findings.problems.lines(), findings.inexact.lines()
        if problems or (inexact and not approximate):
            raise self._refusal(problems, [] if approximate else inexact, len(inexact) > before)
        if proposed:
            print(f"Layers were matched as names={proposed!a}", file=sys.stderr)
        findings.report()

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that get a value."""
        return list(self._links)

    def value(self, tensor: str) -> np.ndarray:
        """A new array in the target's layout and dtype."""
        spec = self._model.tensors[tensor]
        result = _aligned(spec.shape, spec.dtype)
        for link in self._links[tensor]:
            link.piece.layout.write(result, link.value())
        return result

    def counter(self, label: Hashable) -> int:
        """What a counter of the target must hold."""
        return self._continuation.counters.get(label, 0) if self._continuation else 0

    def shared(self) -> dict[Group, dict[str, np.ndarray]]:
        """The shared slots that the run has for each group of the target, the count included."""
        found = {}
        for tensor, theirs in self._groups.items():
            for link in self._links.get(tensor, ()):
                if self._continuation and link.group:
                    shared = self._continuation.placed(theirs, link.group).shared
                    found[theirs] = {**shared, "count": np.asarray(self.counter(theirs.clock))}
        return found

    def rule_shared(self, current: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The shared state for one of our optimizers, which now holds `current`."""
        found = {name: np.array(host(x)) for name, x in current.items()}
        for group, slots in self.shared().items():
            for name in slots.keys() & group.keys.keys():
                found[group.keys[name]][...] = slots[name]
        return found

    def slots(self, tensor: str, *, residual: bool = False) -> dict[str, np.ndarray]:
        """New arrays for the state of a trained tensor, under the names of the target's rule."""
        assert self._optimizer is not None
        spec, theirs = self._model.tensors[tensor], self._groups[tensor]
        wide, links = widened(spec.dtype), self._links[tensor]
        special, axes = slot_shapes(theirs.rule, spec.shape), matrix_axes(theirs.rule, spec.shape)
        names = [x for x in theirs.rule._leaf_slots("") if x not in ("step", *special)]
        names += [RESIDUAL] if residual and spec.dtype in HALF else []
        slots = {name: np.zeros(shape or (), wide) for name, shape in special.items()}
        slots["step"] = np.asarray(self.counter(self._optimizer.counter(tensor)), np.int32)
        given = links[0].lead.state if self._continuation and links[0].lead else {}
        if special.get(FACTORS[0]) and links[0].verbatim and _has_factors(given, special):
            slots.update({name: given[name].astype(wide) for name in FACTORS})
        elif special.get(FACTORS[0]):  # through the estimate for each entry, which any layout has
            slots.update(factored(self._gathered(tensor, ["v"])["v"], axes))
        return {**slots, **self._gathered(tensor, names)}

    def _gathered(self, tensor: str, names: list[str]) -> dict[str, np.ndarray]:
        """Slots that are kept for each entry, or as one number, from all pieces of a tensor."""
        spec, slots = self._model.tensors[tensor], dict[str, np.ndarray]()
        wide = widened(spec.dtype)
        for link in self._links[tensor]:
            state = self._state(link, self._groups[tensor], names, wide)
            for name in names:
                x = np.asarray(state[name])
                if x.shape == link.piece.layout.shape and x.ndim:
                    if name not in slots:
                        slots[name] = _aligned(spec.shape, wide)
                    link.piece.layout.write(slots[name], link.rows(x))
                else:
                    slots[name] = x.astype("int32" if x.dtype.kind == "i" else wide)
        return slots

    def _state(self, link: Link, theirs: Group, names: list[str], dtype: str) -> dict[str, Any]:
        """The canonical state of one piece. What the run lacks starts as it would at first."""
        state, rule, lead = {}, theirs.rule, link.lead
        if self._continuation and lead and (ours := lead.group):
            rate = float(self._continuation.rates(ours)[0])
            state = converted(lead.state, ours.rule, rule, step_of(link), (rate, rate * link.scale))
            if "v" in names and FACTORS[0] in state:
                axes = matrix_axes(ours.rule, lead.source_shape)
                state["v"] = lead.part_of(expanded(state, axes))
        if all(name in state for name in names):
            return state
        value = (lead.value if lead else link.value()).astype(dtype) + link.shift
        first, zeros = rule._init_leaf(np, "", value), np.zeros_like(value)
        return {RESIDUAL: zeros, **first, **({"v": zeros} if FACTORS[0] in first else {}), **state}

    def _refusal(self, problems: list[str], inexact: list[str], of_optimizer: bool) -> PortError:
        if problems:
            return refusal(
                "The run does not fit the target, which is unchanged:", problems + inexact
            )
        rule = self._exact_rule() if of_optimizer else None
        ending = "Pass approximate=True to continue regardless."
        if rule is not None:
            code = as_code(rule)
            shown = f": {code}" if len(code) <= _LONGEST_CODE else "."
            if any(x.group and x.group.sample for x in self.run.held.values()):
                shown += "\nThe formula of the run's schedule is not known: give it as the lr."
            ending = f"This rule, the error's .rule, has the run's own settings{shown}\n{ending}"
        error = refusal("The target, which is unchanged, cannot continue exactly:", inexact, ending)
        error.rule = rule
        return error

    def _exact_rule(self) -> Rule | None:
        """The run's optimizer in terms of the target's tensors, if one of our rules can say it."""
        assert self._optimizer is not None
        rules: dict[str, Rule | None] = {}
        for tensor, links in self._links.items():
            shape = self._model.tensors[tensor].shape
            rule, *others = {_own_rule(link, shape) for link in links}
            if others or (rule and not same_matrices(links, rule, shape)):
                return None
            if tensor in self._groups or rule:
                rules[self._optimizer.pattern(tensor)] = rule
        return joined(rules)


def _own_rule(link: Link, shape: Shape) -> Rule | None:
    """The run's rule for a piece, at the rate that it needs in a tensor of the target."""
    if link.lead is None or link.group is None:
        return None
    rule = link.group.rule
    return rescaled(rule, link.scale * muon_ratio(rule, link.lead.source_shape, rule, shape))


def _has_factors(state: dict[str, np.ndarray], shapes: dict[str, Shape | None]) -> bool:
    return all(name in state and state[name].shape == shapes[name] for name in FACTORS)


def _aligned(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Zeros on a 64-byte boundary, which JAX and TensorFlow can take over uncopied."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
