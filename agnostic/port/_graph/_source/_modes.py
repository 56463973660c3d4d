"""One program for both modes.

Statements that look alike are paired, and a `choice` stands wherever a pair's arguments differ. The
others run in one mode only. So each mode computes just what its graph does, however poor the pairs.
"""

from __future__ import annotations

import dataclasses
import difflib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from agnostic.port._graph._nodes import mapped
from agnostic.port._graph._source._shapes import common_shape
from agnostic.port._graph._source._statements import (
    Block,
    Mode,
    Statement,
    Variable,
    rewritten,
    spelling,
)

WINDOW = 256
"""The statements that are compared at a time, which bounds the cost."""


def merged(train: Block, evaluation: Block) -> Block:
    """Two blocks with the same arguments as one. Both are used up."""
    return _Merger().block(train, evaluation, ())


class _Merger:
    def __init__(self) -> None:
        self._twins: dict[Variable, Variable] = {}
        """For a variable of evaluation, the one of training that holds both."""
        self._makers: dict[Variable, Statement] = {}
        self._order: dict[Variable, int] = {}
        self._choices: dict[tuple[Variable, Variable], Variable] = {}
        self._after: dict[Statement, list[Statement]] = defaultdict(list)

    def block(self, train: Block, evaluation: Block, scope: Any) -> Block:
        statements: list[Statement] = []
        self._pair(train.arguments, evaluation.arguments)
        self._order.update(dict.fromkeys(train.arguments, len(self._order)))
        for ours, theirs in _aligned(train.statements, evaluation.statements):
            if ours and theirs:
                both = (ours.args, ours.kwargs), (theirs.args, theirs.kwargs)
                ours.args, ours.kwargs = self._either(*both, statements, ours.scope)
                if ours.block and theirs.block:
                    ours.block = self.block(ours.block, theirs.block, ours.scope)
                self._pair(ours.results, theirs.results)
                statements.append(ours)
            else:
                statements.append(self._alone(ours or theirs, theirs is None))
            for x in statements[-1].results:
                self._makers[x], self._order[x] = statements[-1], len(self._order)
        results = self._either(train.results, evaluation.results, statements, scope)
        statements = [y for x in statements for y in (x, *self._after.get(x, ()))]
        return Block(train.arguments, statements, results)

    def _pair(self, ours: tuple[Variable, ...], theirs: tuple[Variable, ...]) -> None:
        for x, y in zip(ours, theirs, strict=True):
            self._twins[y], x.shape = x, common_shape([x, y])

    def _twin(self, x: Any) -> Any:
        return self._twins.get(x, x) if isinstance(x, Variable) else x

    def _alone(self, statement: Any, mode: Mode) -> Statement:
        block = rewritten(Block((), [statement], ()), lambda x, _: self._twin(x))
        for inner in block.walk():
            inner.mode = mode
            for x in (*inner.results, *(inner.block.arguments if inner.block else ())):
                x.mode = mode
        return block.statements[0]

    def _either(self, x: Any, y: Any, statements: list[Statement], scope: Any) -> Any:
        """An argument that is `x` in training and `y` in evaluation."""
        if type(x) is type(y) and isinstance(x, tuple | list) and len(x) == len(y):
            return type(x)([self._either(*z, statements, scope) for z in zip(x, y, strict=True)])
        if isinstance(x, dict) and isinstance(y, dict) and list(x) == list(y):
            return {key: self._either(x[key], y[key], statements, scope) for key in x}
        y = mapped(self._twin, y)
        if _spelled(x, id) == _spelled(y, id):
            return x
        if isinstance(x, Variable) and isinstance(y, Variable):
            if (x, y) not in self._choices and (x.mode, y.mode) != (None, None):
                self._choose_early(x, y)
            if (x, y) in self._choices:
                return self._choices[x, y]
        statements.append(_choice(x, y, scope))
        return statements[-1].results[0]

    def _choose_early(self, x: Variable, y: Variable) -> None:
        """Choose in the layer that makes the difference, so that its callers see none."""
        last = self._makers.get(max(x, y, key=self._order.__getitem__))
        if last is None or last.mode is None:
            return
        if last.op == "dropout" and self._twin(last.args[0]) is y:
            last.mode = x.mode = None
            self._choices[x, y] = x
        else:
            self._after[last].append(_choice(x, y, last.scope))
            self._choices[x, y] = self._after[last][-1].results[0]


def _choice(x: Any, y: Any, scope: Any) -> Statement:
    result = Variable()
    if isinstance(x, Variable) and isinstance(y, Variable):
        result = Variable(y.hint, shape=common_shape([x, y]))
    return Statement("choice", (x, y), {}, (result,), scope=scope)


def guarded(x: Variable, statements: list[Statement]) -> Variable:
    """`x`, or if one mode lacks it, a variable that is None there, which `statements` now set."""
    if x.mode is None:
        return x
    statements.append(_choice(x, None, ()) if x.mode else _choice(None, x, ()))
    statements[-1].results = (dataclasses.replace(x, mode=None, shape=None),)
    return statements[-1].results[0]


def _spelled(x: Any, variable: Any) -> str:
    return repr(mapped(lambda y: variable(y) if isinstance(y, Variable) else spelling(y), x))


def _likeness(x: Statement) -> tuple[Any, ...]:
    """Statements pair up only if this is equal. Options of `ag.nn` may differ, and nothing else."""
    options = list(x.kwargs) if x.op.startswith("nn.") else x.kwargs
    arguments = _spelled((x.args, options), lambda _: 0)
    return x.op, x.scope, arguments, len(x.results)


def _is_chance(train: list[Statement], at: int) -> bool:
    """Whether a lone pair is likely two different steps of a layer that differs between modes."""
    around = train[max(at - 1, 0) : at + 2]
    return all(x.scope == train[at].scope and x.op.startswith(("xp.", "weight")) for x in around)


def _aligned(train: list[Statement], evaluation: list[Statement]) -> Iterator[tuple[Any, Any]]:
    """The statements of both in their order, in pairs or beside None."""
    ours, theirs = list(map(_likeness, train)), list(map(_likeness, evaluation))
    i = j = 0
    while i < len(ours) or j < len(theirs):
        if ours[i : i + 1] == theirs[j : j + 1]:
            runs = [(i, j, 1)]
        else:
            windows = ours[i : i + WINDOW], theirs[j : j + WINDOW]
            *found, _ = difflib.SequenceMatcher(None, *windows, False).get_matching_blocks()
            near = [x for x in found if max(x.a, x.b) < WINDOW // 2] or found[:1]
            runs = [(i + a, j + b, count) for a, b, count in near]
            runs = [(a, b, n) for a, b, n in runs if n > 1 or not _is_chance(train, a)] or runs[-1:]
        if not runs and len(ours) - i > len(theirs) - j:
            runs = [(min(i + WINDOW // 2, len(ours)), j, 0)]
        for a, b, count in runs or [(i, min(j + WINDOW // 2, len(theirs)), 0)]:
            yield from zip(itertools.repeat(None), evaluation[j:b])
            yield from zip(train[i:a], itertools.repeat(None))
            i, j = a + count, b + count
            yield from zip(train[a:i], evaluation[b:j], strict=True)
