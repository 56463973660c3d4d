"""Finding statements that repeat, and making loops of them.

Repeats must have one `Pattern`. Each value that they read must be the same in all, or come from the
repeat before, and each literal must be the same in all, or follow from the repeat's number.
"""

from __future__ import annotations

import bisect
import dataclasses
import re
from collections import defaultdict
from itertools import pairwise
from typing import Any

from agnostic.port._graph._source._modes import guarded
from agnostic.port._graph._source._statements import (
    NAMED,
    SLIGHT,
    Block,
    Pattern,
    Statement,
    Variable,
    common_mode,
    filled,
    spelling,
    variables_in,
)

PERIODS, EFFORT = 16, 40
"""The lengths that are tried at each statement, and how often a block may be read in all."""
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")


def rolled(block: Block) -> Block:
    """`block` with loops, in the scans inside it too."""
    for statement in block.statements:
        statement.block = statement.block and rolled(statement.block)
    return Block(block.arguments, _Roller(block).statements(), block.results)


class _Roller:
    def __init__(self, block: Block) -> None:
        self._statements = statements = block.statements
        self._effort = EFFORT * len(statements) + 10_000
        self._last_read = {x: at for at, y in enumerate(statements) for x in y.reads()}
        self._last_read.update(dict.fromkeys(variables_in(block.results), len(statements)))
        self._looks = [hash(_look(x)) for x in statements]
        self._named = [at for at, x in enumerate(statements) if x.op in NAMED]
        self._places: dict[int, list[int]] = defaultdict(list)
        for at in self._named:
            self._places[self._looks[at]].append(at)

    def statements(self) -> list[Statement]:
        found, start = [], 0
        while start < len(self._statements):
            best, covered = self._statements[start : start + 1], 1
            for period in self._periods(start):
                repeats = self._repeats(start, period) if period >= covered else None
                if repeats and period * len(repeats.patterns) > covered and repeats.is_loop():
                    covered = period * len(repeats.patterns)
                    best = repeats.loop(lambda x, end=start + covered: self._is_read(x, end))
            found += best
            start += covered
        return found

    def _is_read(self, x: Variable, start: int) -> bool:
        return self._last_read.get(x, -1) >= start

    def _periods(self, start: int) -> list[int]:
        """A loop has a weight or a layer: the distances from the next one to others like it."""
        index = bisect.bisect_left(self._named, start)
        if index == len(self._named) or self._effort < 0:
            return []
        first = self._named[index]
        places = self._places[self._looks[first]]
        index = bisect.bisect_right(places, first)
        return [at - first for at in places[index : index + PERIODS] if at - first > first - start]

    def _repeats(self, start: int, period: int) -> _Repeats | None:
        repeats, looks = None, self._looks
        for at in range(start + period, len(looks) - period + 1, period):
            if (
                looks[at] != looks[start]
                or looks[at : at + period] != looks[start : start + period]
            ):
                break
            self._effort -= period
            repeats = repeats or _Repeats(self._statements[start : start + period])
            if not repeats.add(self._statements[at : at + period]):
                break
        return repeats


def _look(x: Statement) -> tuple[Any, ...]:
    """What is equal in repeats, and quick to compare."""
    path = x.args[0] if x.op in NAMED else None
    return x.op, x.callee, x.mode, path and _NUMBER.sub("0", path)


class _Repeats:
    """Runs of statements that one loop can stand for."""

    def __init__(self, first: list[Statement]) -> None:
        self._body, self._mode = Block((), first, ()), common_mode(first)
        self.patterns = [Pattern(self._body)]
        self._variables = [list(self.patterns[0].variables)]
        """Those of each repeat. Equal forms give a variable the same number in each."""
        self._made = [self.patterns[0].variables[x] for y in first for x in y.results]
        inner = [x for y in self._body.walk() if y.block for x in y.block.arguments]
        own = {*inner, *(x for y in self._body.walk() for x in y.results)}
        self._read = [at for x, at in self.patterns[0].variables.items() if x not in own]
        self._carried: dict[int, int] = {}
        """For what is read from the repeat before, the number that it has there."""
        self._seen = [{spelling(x)} for x in self.patterns[0].literals]

    def add(self, run: list[Statement]) -> bool:
        """Take one more repeat, if `run` is one."""
        pattern, last = Pattern(Block((), run, ())), self.patterns[-1]
        if pattern.form != last.form:
            return False
        variables, made = (
            list(pattern.variables),
            {self._variables[-1][at]: at for at in self._made},
        )
        carried = {at: made[variables[at]] for at in self._read if variables[at] in made}
        if len(self.patterns) > 1 and carried != self._carried:
            return False
        for at in self._read:
            x, first = variables[at], self._variables[0][at]
            if not ({x.mode, first.mode} <= {None, self._mode} if at in carried else x is first):
                return False
        if not all(self._follows(at, x) for at, x in enumerate(pattern.literals)):
            return False
        self._carried = carried
        self.patterns.append(pattern)
        self._variables.append(variables)
        for seen, x in zip(self._seen, pattern.literals, strict=True):
            seen.add(spelling(x))
        return True

    def _follows(self, at: int, x: Any) -> bool:
        """A literal stays the same, or is a path that counts, or is another in every repeat."""
        count, seen, first = len(self.patterns), self._seen[at], self.patterns[0].literals[at]
        if isinstance(x, str) or isinstance(first, str):
            second = self.patterns[1].literals[at] if count > 1 else x
            pieces = _counting(first, second)
            return pieces is not None and x == "".join(
                y if isinstance(y, str) else str(y[0] + count * y[1]) for y in pieces
            )
        return len(seen) == (1 if spelling(x) in seen else count)

    def is_loop(self) -> bool:
        """Two layers with other settings read better as two calls, and so do three in parallel."""
        literals = zip(self._seen, self.patterns[0].literals, strict=True)
        listed = any(len(seen) > 1 and not isinstance(x, str) for seen, x in literals)
        computes = any(x.op not in SLIGHT for x in self._body.statements)
        return computes and len(self.patterns) > (3 if not self._carried else 2 if listed else 1)

    def loop(self, is_read: Any) -> list[Statement]:
        """The loop, and what unpacks its lists. `is_read` tells which variables outlive it."""
        first, last, mode = self._variables[0], self._variables[-1], self._mode
        fresh = {x: dataclasses.replace(x) for x in first}
        fresh.update({first[at]: first[at] for at in self._read if at not in self._carried})
        index, before = Variable("i", mode), list[Statement]()
        steps, literals = self._literals(index, before)
        statements = before + filled(self._body, literals, fresh.__getitem__).statements
        finals: dict[Variable, None] = {}
        for at in self._carried.values():
            finals[dataclasses.replace(last[at]) if last[at] in finals else last[at]] = None
        results, lists, items = [fresh[first[at]] for at in self._carried.values()], [], []
        for at in self._made:
            column = [(n, x[at]) for n, x in enumerate(self._variables)]
            if kept := [(n, x) for n, x in column if is_read(x) and x not in finals]:
                x = fresh[first[at]]
                results.append(x if mode is not None else guarded(x, statements))
                lists.append(Variable(f"all {x.hint}", mode))
                items += [Statement("item", (lists[-1], n), {}, (x,), mode) for n, x in kept]
        carry = tuple([first[at] for at in self._carried])
        for x, result in zip(carry, results, strict=False):
            fresh[x].hint = result.hint
        block = Block((index, *map(fresh.__getitem__, carry)), statements, tuple(results))
        args = steps.start, steps.stop, carry
        return [Statement("for", args, {}, (*finals, *lists), mode, block=block), *items]

    def _literals(self, index: Variable, before: list[Statement]) -> tuple[range, list[Any]]:
        """The range of `index`, and each literal in its terms. `before` gets what computes them."""

        def computed(op: str, *args: Any) -> Variable:
            before.append(Statement(op, args, {}, (Variable("n", self._mode),), self._mode))
            return before[-1].results[0]

        def number(first: int, step: int) -> Variable:
            if (first, step) == (start, 1):
                return index
            return computed("affine", index, step, first - step * start)

        columns = list(zip(*(x.literals for x in self.patterns), strict=True))
        counts = [y for x in columns for y in _counting(*x[:2]) or () if isinstance(y, tuple)]
        start = next((first for first, step in counts if step == 1), 0)
        literals = []
        for column, seen in zip(columns, self._seen, strict=True):
            if len(seen) == 1:
                literals.append(column[0])
            elif pieces := _counting(*column[:2]):
                pieces = [x if isinstance(x, str) else number(*x) for x in pieces]
                literals.append(computed("format", *pieces))
            elif {type(x) for x in column} == {int} and len(
                {y - x for x, y in pairwise(column)}
            ) == 1:
                literals.append(number(column[0], column[1] - column[0]))
            else:
                literals.append(computed("item", column, number(0, 1)))
        return range(start, start + len(self.patterns)), literals


def _counting(first: Any, second: Any) -> list[Any] | None:
    """Two paths that differ only in numbers, as pieces of text and ``(first number, step)``."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return None
    ours, theirs = _NUMBER.split(first), _NUMBER.split(second)
    if ours[::2] != theirs[::2]:
        return None
    pieces: list[Any] = [""]
    for x, y in zip(ours, theirs, strict=True):
        if x == y:
            pieces[-1] += x
        else:
            pieces += [(int(x), int(y) - int(x)), ""]
    return pieces
