"""Calls, branches on sizes, and loops of a known length, which become scans."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from agnostic.port._internal import Node, formula, noted
from agnostic_tensorflow._export._lengths import Length, never_negative, simplified
from agnostic_tensorflow._export._lowering import MISSING, RULES, GraphLowering, lowers, names
from agnostic_tensorflow._export._rules._state import assign
from agnostic_tensorflow._export._values import (
    HostTensor,
    NeedsValues,
    NotLowered,
    StackedList,
    Value,
    sizes,
)

_ON_VALUES = "(control flow that depends on values)"
_MIRRORED = {
    "Less": "Greater",
    "LessEqual": "GreaterEqual",
    "Greater": "Less",
    "GreaterEqual": "LessEqual",
}


@lowers("PartitionedCall", "StatefulPartitionedCall")
def _call(t: GraphLowering, *inputs: Any, op: Any) -> list[Any]:
    return t.call(t.subgraph(op, "f"), inputs)


@lowers("If", "StatelessIf")
def _if(t: GraphLowering, condition: Any, *inputs: Any, op: Any) -> list[Any]:
    if condition is MISSING:
        return [MISSING] * len(op.outputs)
    if not isinstance(condition, HostTensor):
        raise NeedsValues(_ON_VALUES)
    taken = t.lengths.decided(condition.values.item())
    return t.call(t.subgraph(op, "then_branch" if taken else "else_branch", 1), inputs)


# Lists of tensors


def _rows(found: StackedList) -> Value:
    if found.rows is None:
        raise NotLowered("of a list to which nothing was written")
    return found.rows


@lowers("TensorListSetItem")
def _set_item(t: GraphLowering, found: StackedList, position: Value, x: Value) -> StackedList:
    if found.length == 1:
        return StackedList(1, t.reshape(x, (1, *x.shape)))
    rows = t.g.full((found.length, *x.shape), 0, x.dtype) if found.rows is None else found.rows
    written = t.g.call("index_put", t.node(rows), (t.node(position),), t.node(x))
    return StackedList(found.length, t.like(written, rows))


RULES.update(
    TensorListFromTensor=lambda t, x, _: StackedList(x.shape[0], x),
    TensorListGetItem=lambda t, found, position, _: t.row(_rows(found), t.operand(position)),
    TensorListLength=lambda t, found: HostTensor.of(found.length, "int32"),
    TensorListReserve=lambda t, _, length: StackedList(sizes(length)),
    TensorListStack=lambda t, found, _: _rows(found),
)


# Loops


class LoopCounter(NamedTuple):
    """A variable of a loop that changes by the same amount in each step."""

    start: Length
    step: int

    def direction(self, count: Length, length: Length) -> int:
        """1 or -1 if `count` steps visit all of a list in that direction, and else 0."""
        whole = count == length and self.start == (0 if self.step > 0 else simplified(length - 1))
        return self.step if whole and abs(self.step) == 1 else 0


def _origin(x: Any) -> Any:
    while x.op.type in ("Identity", "Squeeze"):
        x = x.op.inputs[0]
    return x


@lowers("While", "StatelessWhile")
def _while(t: GraphLowering, *inputs: Any, op: Any) -> list[Any]:
    if any(x is MISSING for x in inputs):
        body = t.subgraph(op, "body")
        t.run(body, dict.fromkeys(names(body.inputs), MISSING), body.outputs)
        return [MISSING] * len(inputs)
    return _WhileScan(t, op, inputs).results()


class _WhileScan:
    """Sorts the variables of a loop, by their position, into the parts of a scan."""

    def __init__(self, t: GraphLowering, op: Any, inputs: tuple[Any, ...]) -> None:
        self._t, self._inputs, self._body = t, inputs, t.subgraph(op, "body")
        self._before, self._after = self._body.inputs, list(map(_origin, self._body.outputs))
        self._positions = {name: at for at, name in enumerate(names(self._before))}
        self._variables = t.written(op, dict(zip(names(op.inputs), inputs, strict=True)))
        changing = [at for at, x in enumerate(self._before) if self._after[at] is not x]
        self._counters = {at: found for at in changing if (found := self._counter(at))}
        condition = t.subgraph(op, "cond")
        fixed = [MISSING if at in changing else x for at, x in enumerate(inputs)]
        self._count = self._steps(condition, condition.outputs[0], fixed)
        if not t.lengths.ordered(1, self._count):
            raise NotLowered("that takes no step")
        empty = [at for at in changing if getattr(inputs[at], "rows", ...) is None]
        self._filled = {at: self._direction_of_writes(at) for at in empty}
        self._carried = [at for at in changing if at not in (*self._counters, *empty)]

    def results(self) -> list[Any]:
        t, count = self._t, self._count
        wanted = [self._after[at] for at in self._carried]
        wanted += [self._after[at].op.inputs[2] for at in self._filled]
        given, columns = dict(zip(names(self._before), self._inputs, strict=True)), self._columns()
        plan = t.plan(self._body, given | columns, wanted)
        used = {*names(wanted), *(x.name for _, _, inputs in plan for x in inputs)}
        for at, (start, change) in self._counters.items():
            steps = t.arange(count, self._inputs[at].dtype)
            columns[self._before[at].name] = t.like(steps * change + start, steps)
        columns = {name: x for name, x in columns.items() if name in used}
        firsts = [self._inputs[at] for at in self._carried] + [x.value for x in self._variables]
        starts, shown = [self._array(x) for x in firsts], list[Node]()

        def step(carry: list[Node], xs: list[Node]) -> tuple[list[Node], list[Node]]:
            values = given | dict(zip(columns, xs, strict=True))
            values |= {self._before[at].name: x for at, x in self._restored(carry).items()}
            found = t.run(self._body, values, wanted)
            if any(x is MISSING for x in found):
                raise NotLowered("around the operations above")
            held = len(self._carried)
            last = [self._array(x) for x in (*found[:held], *(x.value for x in self._variables))]
            for old, new in zip(starts, last, strict=True):
                [t.lengths.same(*pair) for pair in zip(old.shape, new.shape, strict=True)]
            shown.extend(map(t.node, found[held:]))
            return last, shown

        last, stacked = t.g.scan(step, starts, list(columns.values()), count)
        results = dict(enumerate(self._inputs))
        results |= self._restored([t.like(*pair) for pair in zip(last, starts, strict=True)])
        for at, (start, change) in self._counters.items():
            results[at] = HostTensor.of(simplified(start + count * change), results[at].dtype)
        for (at, direction), rows, x in zip(self._filled.items(), stacked, shown, strict=True):
            rows = noted(rows, (count, *x.shape), x.dtype)
            rows = t.part(rows, 0, count - 1, 1) if not direction else rows
            results[at] = StackedList(rows.shape[0], t.flip(rows, 0) if direction < 0 else rows)
        return list(results.values())

    def _array(self, x: Any) -> Node:
        if not isinstance(x := x.rows if isinstance(x, StackedList) else x, Node | HostTensor):
            raise NotLowered("that carries something other than tensors")
        return self._t.node(x)

    def _restored(self, carry: list[Node]) -> dict[int, Any]:
        """The loop's own variables in `carry`. The rest of it is assigned to the model's."""
        for variable, x in zip(self._variables, carry[len(self._carried) :], strict=True):
            assign(variable, x)
        return {
            at: StackedList(x.shape[0], x) if isinstance(self._inputs[at], StackedList) else x
            for at, x in zip(self._carried, carry, strict=False)
        }

    def _counter(self, at: int) -> LoopCounter | None:
        op, first = self._after[at].op, self._inputs[at]
        if op.type not in ("AddV2", "Sub") or op.inputs[0] is not self._before[at]:
            return None
        step = tf.get_static_value(op.inputs[1])
        if not isinstance(first, HostTensor) or first.ndim or "int" not in first.dtype or not step:
            return None
        return LoopCounter(sizes(first), int(step) * (1 if op.type == "AddV2" else -1))

    def _steps(self, graph: Any, test: Any, fixed: list[Any]) -> Length:
        """For how many steps `test` holds, if it compares counters with what does not change."""
        op, arguments = _origin(test).op, names(graph.inputs)
        if op.type == "LogicalAnd":
            a, b = (self._steps(graph, x, fixed) for x in op.inputs)
            if never_negative(b - a) or never_negative(a - b):
                return a if never_negative(b - a) else b
            return formula("min({}, {})", a, b)
        counters = {arguments[at]: x for at, x in self._counters.items()}
        sides = (
            [(op.type, *op.inputs), (_MIRRORED[op.type], *op.inputs[::-1])]
            if op.type in _MIRRORED
            else []
        )
        for kind, x, limit in sides:
            (bound,) = self._t.run(graph, dict(zip(arguments, fixed, strict=True)), [limit])
            if (counter := counters.get(_origin(x).name)) and isinstance(bound, HostTensor):
                sign = 1 if kind.startswith("Less") else -1
                room = sign * (sizes(bound) - counter.start) - (not kind.endswith("Equal"))
                if sign * counter.step > 0:
                    return simplified(room // abs(counter.step) + 1)
        raise NeedsValues(_ON_VALUES)

    def _direction(self, position: Any, length: Length) -> int:
        counter = self._counters.get(self._positions.get(_origin(position).name, -1))
        return counter.direction(self._count, length) if counter else 0

    def _direction_of_writes(self, at: int) -> int:
        """The order in which a new list is filled; 0 if its one entry is always replaced."""
        op, length = self._after[at].op, self._inputs[at].length
        only_written = op.type == "TensorListSetItem" and self._before[at].consumers() == [op]
        if only_written and ((direction := self._direction(op.inputs[1], length)) or length == 1):
            return direction
        raise NotLowered("that does not fill a tf.TensorArray in order")

    def _columns(self) -> dict[str, Node]:
        """What is read from a list in order, by the name of the tensor that is read."""
        found = {}
        for op in self._body.get_operations():
            at = self._positions.get(op.inputs[0].name) if op.type == "TensorListGetItem" else None
            if at is not None and self._after[at] is self._before[at]:
                rows = self._t.node(_rows(self._inputs[at]))
                if direction := self._direction(op.inputs[1], rows.shape[0]):
                    found[op.outputs[0].name] = rows if direction > 0 else self._t.flip(rows, 0)
        return found
