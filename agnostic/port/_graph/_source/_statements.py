"""A program in which each variable is assigned once, and the comparison of its pieces."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from agnostic.port._graph._nodes import Frame, mapped, parts

Mode = bool | None
"""True for what exists only in training, False for only in evaluation, and None for both."""
NAMED = ("weight", "update", "call")
"""The first argument of these is the path of a weight or a layer."""
SLIGHT = ("weight", "constant", "key", "draw", "random.fold", "choice")
"""These only provide the arguments of others."""


@dataclass(eq=False, repr=False)
class Variable:
    """A value. `hint` is what it would like to be called, and is not yet a safe name."""

    hint: str = "x"
    mode: Mode = None
    shape: tuple[Any, ...] | None = None
    """If the rank is known: for each axis an integer, the name of a free axis, or None."""


@dataclass(frozen=True)
class Table:
    """A constant array as an argument."""

    name: str


@dataclass(eq=False)
class Block:
    """The body of a function, a scan or a loop."""

    arguments: tuple[Variable, ...]
    statements: list[Statement]
    results: Any

    def walk(self) -> Iterator[Statement]:
        """Every statement, each before those inside it."""
        for statement in self.statements:
            yield statement
            if statement.block:
                yield from statement.block.walk()


@dataclass(eq=False)
class Statement:
    """``results = op(*args, **kwargs)``. Beside the operations of a graph, `op` may be:

    - ``weight(path)``, ``constant(table)``, ``key()``, and ``update(path, value)`` of a buffer;
    - ``draw(skipped, *steps)``, the next key; ``dropout(x, p)``, which draws only in training;
    - ``choice(in training, in evaluation)``, which reads only one of the two;
    - ``call(path, *arrays, **settings)`` of `callee`;
    - ``for(start, stop, carry)``, whose block takes the index and the carry, and gives the
      new carry and then what is collected in lists;
    - ``pack(items)``, a tuple of the outputs;
    - ``length(x, axis)``, ``affine(index, factor, offset)``, and ``format(*pieces)`` of a path.
    """

    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tuple[Variable, ...] = ()
    mode: Mode = None
    scope: tuple[Frame, ...] = ()
    block: Block | None = None
    callee: Any = None

    def reads(self) -> Iterator[Variable]:
        """The variable of each reading, those inside its block too."""
        yield from variables_in((self.args, self.kwargs))
        if self.block:
            for statement in self.block.statements:
                yield from statement.reads()
            yield from variables_in(self.block.results)


def variables_in(x: Any) -> list[Variable]:
    """The variables in an argument."""
    return [part for part in parts(x) if isinstance(part, Variable)]


def common_mode(statements: Iterable[Statement]) -> Mode:
    """The one mode in which `statements` run, if they do not run in both."""
    modes = {statement.mode for statement in statements}
    return modes.pop() if len(modes) == 1 else None


Place = tuple[Statement | None, int | str]
"""A statement, and the position or the name of one of its arguments."""


def rewritten(block: Block, change: Callable[[Any, Place], Any]) -> Block:
    """A copy in which `change` has replaced each variable and each literal, in a fixed order."""

    def changed(x: Any, place: Place = (None, 0)) -> Any:
        return mapped(lambda y: y if y is None or y is ... else change(y, place), x)

    def copy(old: Statement) -> Statement:
        return dataclasses.replace(
            old,
            args=tuple([changed(x, (old, at)) for at, x in enumerate(old.args)]),
            kwargs={name: changed(x, (old, name)) for name, x in old.kwargs.items()},
            block=old.block and rewritten(old.block, change),
            results=changed(old.results),
        )

    arguments = changed(block.arguments)
    return Block(arguments, list(map(copy, block.statements)), changed(block.results))


class Pattern:
    """A block without its literals. Two of one `form` compute alike, but for those."""

    def __init__(self, block: Block) -> None:
        self.literals: list[Any] = []
        self.places: list[Place] = []
        self.variables: dict[Variable, int] = {}
        """In the order in which they first appear."""
        self.form = _form(rewritten(block, self._token))

    def _token(self, x: Any, place: Place) -> int:
        if isinstance(x, Variable):
            return self.variables.setdefault(x, len(self.variables))
        self.literals.append(x)
        self.places.append(place)
        return -1


def _form(block: Block) -> tuple[Any, ...]:
    statements = [
        (x.op, x.callee, x.mode, repr((x.args, x.kwargs, x.results)), x.block and _form(x.block))
        for x in block.statements
    ]
    return repr((block.arguments, block.results)), *statements


def filled(block: Block, literals: Iterable[Any], variables: Callable[[Variable], Any]) -> Block:
    """A copy with other `literals`, in the order of its pattern's, and other variables."""
    each = iter(literals)
    return rewritten(block, lambda x, _: variables(x) if isinstance(x, Variable) else next(each))


def spelling(literal: Any) -> str:
    """Equal only for the same literal: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    return f"{type(literal).__name__} {literal!r}"
