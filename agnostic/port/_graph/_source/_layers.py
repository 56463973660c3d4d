"""A function for each kind of layer.

Calls of a class share a function if their statements have the same `Pattern`, wiring and all. The
literals in which they then differ become its settings.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from agnostic.port._graph._nodes import Frame
from agnostic.port._graph._operations import OPERATIONS
from agnostic.port._graph._sizes import Size
from agnostic.port._graph._source._loops import rolled
from agnostic.port._graph._source._modes import guarded
from agnostic.port._graph._source._shapes import common_shape
from agnostic.port._graph._source._statements import (
    NAMED,
    SLIGHT,
    Block,
    Mode,
    Pattern,
    Place,
    Statement,
    Variable,
    common_mode,
    filled,
    rewritten,
    spelling,
    variables_in,
)

_LAYOUTS = ("xp.permute_dims", "xp.reshape")
_LABELS = {
    "xp.reshape": "size",
    "xp.broadcast_to": "size",
    "xp.full": "size",
    "xp.multiply": "scale",
    "xp.divide": "divisor",
    "xp.add": "offset",
    "xp.permute_dims": "axis",
    "xp.astype": "dtype",
    "special.einsum": "subscripts",
    "getitem": "index",
    "constant": "values",
    "dropout": "p",
    "draw": "skip",
    "random.fold": "stream",
    "item": "choices",
    "for": "count",
    **dict.fromkeys((*NAMED, "format"), "name"),
}


@dataclass(eq=False)
class Definition:
    """A function. It takes a `Scope`, the arguments of its block, and then its settings."""

    kind: str
    paths: list[str]
    """The layers that it stands for."""
    block: Block
    settings: dict[str, Variable]
    mode: Mode
    draws: bool


@dataclass(eq=False)
class _Instance:
    """One call of a layer."""

    frame: Frame
    block: Block
    mode: Mode
    height: int
    """How deep the calls below it go."""
    has_weights: bool
    definition: Definition | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def definitions(block: Block) -> list[Definition]:
    """The functions of a program, each after those that it calls. The last is the whole model."""
    tops = {x.scope[0] for x in block.walk() if x.scope}
    skipped = int(len(tops) == 1 and not min(tops).path)
    block.results = _packed(block.results, block.statements)
    nesting = _Nesting(block)
    body = Block(block.arguments, nesting.nested(block.statements, skipped), block.results)
    nesting.add(min(tops) if skipped else Frame("", ""), body)
    return [x for _, level in sorted(nesting.levels.items()) for x in _defined(level)]


def _packed(outputs: Any, statements: list[Statement]) -> Any:
    """Make a long tuple of outputs, such as hidden states, in the layer that has them all."""
    places = {x: at for at, statement in enumerate(statements) for x in statement.results}
    after: dict[int, list[Statement]] = defaultdict(list)

    def packed(x: Any, top: bool = False) -> Any:
        if isinstance(x, dict):
            return {key: packed(item) for key, item in x.items()}
        if not isinstance(x, tuple | list):
            return x
        made = [places[y] for y in x if isinstance(y, Variable) and y in places]
        if top or len(made) < 3 or not all(isinstance(y, Variable) for y in x):
            return type(x)(map(packed, x))
        scope, at = tuple(_shared_start([statements[at].scope for at in made])), max(made)
        sublayer = statements[at].scope[: len(scope) + 1]
        while sublayer != scope and at + 1 < len(statements):  # so that its call stays whole
            if statements[at + 1].scope[: len(sublayer)] != sublayer:
                break
            at += 1
        after[at].append(Statement("pack", (x,), {}, (Variable("states"),), scope=scope))
        return after[at][-1].results[0]

    outputs = packed(outputs, top=True)
    statements[:] = [y for at, x in enumerate(statements) for y in (x, *after[at])]
    return outputs


class _Nesting:
    """Turns each run of statements inside one layer into a call."""

    def __init__(self, block: Block) -> None:
        self._reads = Counter(Statement("", block=block).reads())
        self.levels: dict[int, list[_Instance]] = defaultdict(list)

    def add(self, frame: Frame, block: Block, mode: Mode = None) -> _Instance:
        height = max((x.callee.height + 1 for x in block.walk() if x.callee), default=0)
        weights = any(x.callee.has_weights if x.callee else x.op in NAMED for x in block.walk())
        self.levels[height].append(_Instance(frame, block, mode, height, weights))
        return self.levels[height][-1]

    def nested(self, statements: list[Statement], depth: int) -> list[Statement]:
        found = []
        for frames, run in itertools.groupby(statements, lambda x: x.scope[depth : depth + 1]):
            if frames:
                found += self._call(frames[0], list(run), depth + 1)
                continue
            for statement in run:
                if statement.block:
                    statement.block.statements = self.nested(statement.block.statements, depth)
                found.append(statement)
        return found

    def _call(self, frame: Frame, run: list[Statement], depth: int) -> list[Statement]:
        reads, mode = Counter(x for statement in run for x in statement.reads()), common_mode(run)
        results = [x for statement in run for x in statement.results if self._reads[x] > reads[x]]
        results.sort(key=lambda x: x.hint != "x")
        if frame.path.endswith("encoder") and [x.hint for x in results] == ["x"]:
            results[0].hint = "encoded"
        own = {
            x
            for statement in Block((), run, ()).walk()
            for x in (*statement.results, *(statement.block.arguments if statement.block else ()))
        }
        arguments = [x for x in reads if x not in own]
        inner, outer = self.nested(run, depth), list[Statement]()
        if _is_trivial(inner):
            return inner
        frame = Frame(_home(frame.path, inner), frame.kind)
        given = [guarded(x, outer) if mode is None else x for x in arguments]
        returned = [guarded(x, inner) if mode is None else x for x in results]
        callee = self.add(frame, Block(tuple(arguments), inner, tuple(returned)), mode)
        args = frame.path, *given
        return [*outer, Statement("call", args, {}, tuple(results), mode, callee=callee)]


def _is_trivial(statements: list[Statement]) -> bool:
    """Whether a layer is one call, beside transposing its weights, and so best written in place."""
    weights, computed = set[Variable](), set[Variable]()
    for statement in statements:
        reads = set(statement.reads())
        if statement.op in SLIGHT or (statement.op in _LAYOUTS and reads <= weights):
            weights.update(statement.results)
        elif statement.block or (computed and (reads & computed or statement.op != "nn.linear")):
            return False
        else:
            computed.update(statement.results or [Variable()])
    return True


def _home(path: str, statements: list[Statement]) -> str:
    """A layer's path, or where its weights are if none is under that."""
    homes = [
        x.args[0] if x.callee else x.args[0].rpartition(".")[0]
        for x in Block((), statements, ()).walk()
        if x.op in NAMED and (not x.callee or x.callee.has_weights)
    ]
    if not homes or any(f"{home}.".startswith(f"{path}.") for home in homes):
        return path
    return ".".join(_shared_start([home.split(".") for home in homes]))


def _shared_start(sequences: list[Any]) -> list[Any]:
    columns = itertools.takewhile(lambda x: len(set(x)) == 1, zip(*sequences, strict=False))
    return [column[0] for column in columns]


def _defined(instances: list[_Instance]) -> list[Definition]:
    """The functions for calls of one height, whose own calls all have theirs."""
    groups: dict[Any, list[tuple[_Instance, Pattern]]] = defaultdict(list)
    for instance in instances:
        for statement in instance.block.walk():
            if statement.op in NAMED:
                path, *rest = statement.args
                statement.args = _relative(path, instance.frame.path, statement.callee), *rest
            if callee := statement.callee:
                statement.callee, statement.kwargs = callee.definition, callee.settings
        instance.block = rolled(instance.block)
        pattern = Pattern(instance.block)
        groups[instance.frame.kind, instance.mode, pattern.form].append((instance, pattern))
    return [_shared(*zip(*group, strict=True)) for group in groups.values()]


def _relative(path: str, layer: str, callee: _Instance | None) -> str | None:
    """How a function of `layer` names `path`, which `Scope` reads back. None is itself."""
    prefix = f"{layer}." if layer else ""
    inside = path.startswith(prefix) and not path.startswith(f"{prefix}/")
    if callee and (path == layer or not (inside or callee.has_weights)):
        return None
    return path.removeprefix(prefix) if inside else f"/{path}"


def _shared(instances: tuple[_Instance, ...], patterns: tuple[Pattern, ...]) -> Definition:
    """One function for calls of the same form."""
    first, literals, lengths = instances[0], [], _lengths(instances)
    settings: dict[str, Variable] = {}
    by_values: dict[tuple[str, ...], Variable] = {}
    labels: Counter[str] = Counter()
    before: list[Statement] = []
    for place, *column in zip(patterns[0].places, *(x.literals for x in patterns), strict=True):
        values, label = tuple(map(spelling, column)), _label(place)
        if len(set(values)) > 1 and values not in by_values:
            if label == "size" and values in lengths:
                hint = "length" if isinstance(column[0], Size) else label
                before += _reading(*lengths[values], by_values.setdefault(values, Variable(hint)))
            else:
                labels[label] += 1
                name = label if labels[label] == 1 else f"{label} {labels[label]}"
                settings[name] = by_values[values] = Variable(name)
                for instance, x in zip(instances, column, strict=True):
                    instance.settings[name] = x
        literals.append(by_values.get(values, column[0]))
    variables = {}
    for column in map(list, zip(*(x.variables for x in patterns), strict=True)):
        hints, modes = {x.hint for x in column}, {x.mode for x in column}
        shape = common_shape(column) if modes == {None} else None
        mode = modes.pop() if len(modes) == 1 else None
        variables[column[0]] = Variable(hints.pop() if len(hints) == 1 else "x", mode, shape)
    block = filled(first.block, literals, lambda x: x)
    block.statements[:0] = [dataclasses.replace(x, mode=first.mode) for x in before]
    block = rewritten(block, lambda x, _: variables.get(x, x) if isinstance(x, Variable) else x)
    paths = list(dict.fromkeys(x.frame.path for x in instances))
    definition = Definition(first.frame.kind, paths, block, settings, first.mode, has_draws(block))
    for instance in instances:
        instance.definition = definition
    return definition


def _lengths(instances: tuple[_Instance, ...]) -> dict[tuple[str, ...], tuple[Any, int]]:
    """An argument or a weight's path, and an axis, by the length that it has in each call."""
    found: dict[tuple[str, ...], tuple[Any, int]] = {}
    arrays = [(x[0], x) for x in zip(*(y.block.arguments for y in instances), strict=True)]
    for column in zip(*(y.block.statements for y in instances), strict=True):
        if column[0].op == "weight" and len({x.args for x in column}) == 1:
            arrays.append((column[0].args[0], tuple([x.results[0] for x in column])))
    for array, column in arrays:
        if all(x.mode is None and x.shape for x in column):
            for axis, lengths in enumerate(zip(*(x.shape or () for x in column), strict=False)):
                spelled = [f"Size {n}" if isinstance(n, str) else spelling(n) for n in lengths]
                found.setdefault(tuple(spelled), (array, axis))
    return found


def _reading(array: Any, axis: int, length: Variable) -> list[Statement]:
    """What sets `length` from the shape of an argument, or of the weight at a path."""
    if isinstance(array, Variable):
        return [Statement("length", (array, axis), {}, (length,))]
    weight = Variable("weight")
    return [Statement("weight", (array,), {}, (weight,)), *_reading(weight, axis, length)]


def has_draws(block: Block) -> bool:
    """Whether running `block` may move on the count of keys."""
    return any(x.op in ("draw", "dropout") or (x.callee and x.callee.draws) for x in block.walk())


def _label(place: Place) -> str:
    """What to call a setting that is used there."""
    statement, at = place
    if isinstance(at, str) or statement is None:
        return str(at).partition(" ")[0]
    if statement.op.startswith("nn.") and not variables_in(statement.args[at]):
        return list(OPERATIONS[statement.op].signature.parameters)[at]
    return _LABELS.get(statement.op, "value")
