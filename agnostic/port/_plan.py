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
from agnostic.port._continuation import Continuation, as_code, joined, rescaled, step_of
from agnostic.port._findings import Findings, refusal
from agnostic.port._links import Link, link_tensors
from agnostic.port._model import Model, host
from agnostic.port._names import match_names
from agnostic.port._optimizer import Group, OptimizerInfo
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
            optimizer.groups = {k: x for k, x in optimizer.groups.items() if k in model.tensors}
        self._groups = optimizer.groups if optimizer else {}
        classes = classes_in(tuple(group.rule for group in set(self._groups.values())))
        self.run = run if isinstance(run, ExportedRun) else read_run(run, classes)
        self._model, self._optimizer = model, optimizer
        mapping = match_names(self.run.model, model, names, findings.problems)
        self._links = link_tensors(self.run, model, mapping.pairs, self._groups, findings)
        self._continuation: Continuation | None = None
        before = len(findings.inexact.lines())
        if self._groups and self.run.optimizer is None:
            findings.problems.add("The run has no optimizer. Leave the target's out as well.")
        elif optimizer and self.run.optimizer and self._groups:
            self._continuation = Continuation(self.run.optimizer, optimizer, self._links, findings)
        problems, inexact = findings.problems.lines(), findings.inexact.lines()
        if problems or (inexact and not approximate):
            raise self._refusal(problems, [] if approximate else inexact, len(inexact) > before)
        if mapping.proposed:
            print(f"Layers were matched as names={mapping.proposed!a}", file=sys.stderr)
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
        wide = widened(spec.dtype)
        names = [x for x in theirs.rule._leaf_slots("") if x != "step"]
        names += [RESIDUAL] if residual and spec.dtype in HALF else []
        slots = {"step": np.asarray(self.counter(self._optimizer.counter(tensor)), np.int32)}
        for link in self._links[tensor]:
            state = self._state(link, theirs, names, wide)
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
        state, rule = {}, theirs.rule
        if self._continuation and link.lead and (ours := link.lead.group):
            rate = float(self._continuation.rates(ours)[0])
            state = converted(
                link.lead.state, ours.rule, rule, step_of(link), (rate, rate * link.scale)
            )
        if all(name in state for name in names):
            return state
        value = (link.lead.value if link.lead else link.value()).astype(dtype)
        return {RESIDUAL: np.zeros_like(value), **rule._init_leaf(np, "", value), **state}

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
            own = {rescaled(x.group.rule, x.scale) if x.group else None for x in links}
            if len(own) > 1:
                return None
            if tensor in self._groups or own != {None}:
                rules[self._optimizer.pattern(tensor)] = own.pop()
        return joined(rules)


def _aligned(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX and TensorFlow can take over uncopied."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
