"""Two recordings side by side: each tensor of A beside its counterpart, in the layout of B."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from agnostic.optim import Clip, Rule
from agnostic.optim._internal import innermost
from agnostic.port._diff._numbers import arranged, rms, wide
from agnostic.port._diff._recording import Key, RecordedStep
from agnostic.port._findings import Findings, refusal
from agnostic.port._links import link_tensors
from agnostic.port._model import GATES, NORMS, Layer, Shape, join
from agnostic.port._names import match_names
from agnostic.port._run import ExportedRun

Rows = Callable[[np.ndarray], np.ndarray]
_SPATIAL = ("conv", "conv_transpose", "batch_norm", "group_norm")
_HALVES = ("input_", "hidden_")


class Moment(NamedTuple):
    """A tensor at one time, with what the optimizer holds for it."""

    value: np.ndarray
    state: dict[str, np.ndarray]
    steps: int
    rule: Rule | None
    """Without its wrappers. None if the tensor is not trained, or the optimizer is unknown."""


@dataclass
class Course:
    """What one step did to one tensor of one recording."""

    before: Moment
    after: Moment
    gradient: np.ndarray | None
    received: np.ndarray | None
    """The gradient as the loop handed it to the optimizer."""
    applied: np.ndarray | None
    """That gradient after the optimizer's own clipping."""
    moving: int
    """How many trained tensors it is the sum of."""

    @property
    def change(self) -> np.ndarray:
        return wide(self.after.value) - wide(self.before.value)


@dataclass
class Pair:
    """A tensor of both models. Each side is a sum of tensors, of which the first is trained."""

    layer: str
    role: str
    keys: tuple[list[Key], list[Key]]
    rows: Rows
    parameter: bool
    shift: float
    """What A's value lacks, where only one of two norms multiplies by 1 + its scale."""

    @property
    def name(self) -> str:
        return self.layer if self.role == "value" else join(self.layer, self.role)


class Matched(NamedTuple):
    """A tensor and its course in each recording."""

    pair: Pair
    a: Course
    b: Course


class Signal(NamedTuple):
    """The input or output of a layer in each recording, with channels last."""

    layer: str
    end: str
    a: np.ndarray
    b: np.ndarray

    @property
    def name(self) -> str:
        return join(self.layer, self.end)


class Alignment:
    """Which layer and tensor of one recording is which of the other."""

    def __init__(self, a: RecordedStep, b: RecordedStep, names: Any) -> None:
        findings, ours, theirs = Findings(), a.before, b.before
        mapping = match_names(ours.model, theirs.model, names, findings.problems)
        trained = {join(*key) for key, x in theirs.held.items() if x.group}
        links = link_tensors(ours, theirs.model, mapping.pairs, trained, findings)
        if problems := findings.problems.lines():
            raise refusal("The models do not match (A is the run, and B the target):", problems)
        self.proposed = mapping.proposed
        order = {name: position for position, name in enumerate(a.layers)}
        self.layers: dict[str, tuple[Layer, Layer]] = {
            name: (ours.model.layers[name], theirs.model.layers[mapping.pairs[name]])
            for name in sorted(mapping.pairs, key=lambda name: order.get(name, -1))
        }
        """By the name in A, in the order of A's calls."""
        own = {(x.name, role) for x, role, piece in ours.model.pieces() if not piece.tied}
        keys = {id(ours.held[key]): key for key in sorted(ours.held, key=own.__contains__)}
        self.pairs: list[Pair] = []
        for name, (layer, other) in self.layers.items():
            for role, piece in sorted(other.pieces.items(), key=lambda x: _place(x[0])):
                for link in [] if piece.tied or role == "count" else links.get(piece.tensor, []):
                    parts = [keys[id(x)] for x in sorted(link.parts, key=lambda x: not x.group)]
                    whole, roles = _sum_of(role, layer)
                    both = parts, [(other.name, x) for x in roles]
                    parameter = theirs.model.tensors[piece.tensor].parameter
                    if parts:
                        self.pairs.append(Pair(name, whole, both, link.rows, parameter, link.shift))

    def tensors(self, a: RecordedStep, b: RecordedStep) -> list[Matched]:
        """Each pair, and what these steps did to it."""
        ours, theirs = _Side(a), _Side(b)
        return [
            Matched(x, ours.course(x.keys[0], x.rows, x.shift), theirs.course(x.keys[1]))
            for x in self.pairs
        ]

    def signals(self, a: RecordedStep, b: RecordedStep) -> list[Signal]:
        """The inputs and outputs that both steps show, and whose shapes can be reconciled."""
        rows = {x.layer: x.rows for x in self.pairs if x.role in ("kernel", "scale")}
        found = []
        for name, (ours, theirs) in self.layers.items():
            for end in ("input", "output"):
                x, y = _seen(a, ours, end), _seen(b, theirs, end)
                if x is None or y is None:
                    continue
                flat = x.ndim == 2 and x.shape[1:] == ours.size[:1] and name in rows
                if flat and (end == "input" or ours.kind in NORMS):
                    x = rows[name](x.T).T
                if ours.kind in GATES and x.ndim != y.ndim:
                    continue  # one is a whole sequence, and the other a single time
                if x.ndim > y.ndim and (fitted := arranged(x, y)) is not None:
                    found.append(Signal(name, end, fitted, y))
                elif (fitted := arranged(y, x)) is not None:
                    found.append(Signal(name, end, x, fitted))
        return found

    def misshapen(self, a: RecordedStep, b: RecordedStep) -> dict[str, tuple[Shape, Shape]]:
        """The shapes of each convolution's two outputs, where their sizes differ."""
        found = {}
        for name, (ours, theirs) in self.layers.items():
            x, y = _seen(a, ours, "output"), _seen(b, theirs, "output")
            if (
                ours.kind.startswith("conv")
                and x is not None
                and y is not None
                and x.size != y.size
            ):
                found[name] = x.shape, y.shape
        return found


def _place(role: str) -> tuple[int, str]:
    """An order of roles that is the same for every framework: weights, biases, statistics."""
    return 2 if role in ("mean", "variance") else int("bias" in role), role


def _sum_of(role: str, ours: Layer) -> tuple[str, list[str]]:
    """A's name for a role of B, and the roles of B that add up to it."""
    whole = role.partition("_")[2]
    if role.startswith(_HALVES) and role not in ours.pieces and whole in ours.pieces:
        return whole, sorted([x + whole for x in _HALVES], key=lambda x: x != role)
    return role, [role]


def _seen(step: RecordedStep, layer: Layer, end: str) -> np.ndarray | None:
    x = getattr(step.layers.get(layer.name), end, None)
    if x is None or not x.size or not x.ndim:
        return None
    first = layer.channels_first and layer.kind in _SPATIAL and x.ndim > 2
    return np.moveaxis(x, 1, -1) if first else x


class _Side:
    """One step of one recording."""

    def __init__(self, step: RecordedStep) -> None:
        self._step, self._received = step, {**step.gradients, **step.received}

    @functools.cached_property
    def _norm(self) -> float:
        trained = [x for key, x in self._received.items() if self._step.after.held[key].group]
        return float(np.sqrt(sum(rms(x) ** 2 * x.size for x in trained)))

    def course(self, keys: list[Key], rows: Rows = lambda x: x, shift: float = 0) -> Course:
        step, lead = self._step, keys[0]
        given = step.gradients.get(lead), self._received.get(lead), self._applied(lead)
        gradient, received, applied = (None if x is None else rows(x) for x in given)
        known = step.after.optimizer is not None
        moving = sum(bool(step.after.held[x].group) if known else x in step.gradients for x in keys)
        before, after = (_moment(run, keys, rows, shift) for run in (step.before, step.after))
        return Course(before, after, gradient, received, applied, moving)

    def _applied(self, key: Key) -> np.ndarray | None:
        g, group = self._received.get(key), self._step.after.held[key].group
        for clip in group.rule._walk() if group else ():
            if g is not None and isinstance(clip, Clip):
                if clip.value:
                    g = np.clip(wide(g), -clip.value, clip.value)
                elif limit := clip.global_norm or clip.tensor_norm:
                    norm = self._norm if clip.global_norm else rms(g) * g.size**0.5
                    g = wide(g) * (limit / max(norm, limit))
        return g


def _moment(run: ExportedRun, keys: list[Key], rows: Rows, shift: float) -> Moment:
    lead = run.held[keys[0]]
    value = rows(functools.reduce(np.add, [run.held[key].value for key in keys]))
    value = (wide(value) + shift).astype(value.dtype) if shift else value
    state = {name: rows(x) for name, x in lead.state.items()}
    if lead.group is None:
        return Moment(value, state, 0, None)
    steps = next((x for x in (lead.step, lead.group.count) if x is not None), int(bool(state)))
    return Moment(value, state, steps, innermost(lead.group.rule))
