"""The text of one function: which values get a line of their own, and what they are called."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from agnostic.port._graph._source._expressions import Expressions, Globals
from agnostic.port._graph._source._layers import Definition, has_draws
from agnostic.port._graph._source._statements import (
    Block,
    Mode,
    Statement,
    Variable,
    variables_in,
)
from agnostic.port._graph._source._text import (
    INDENT,
    WIDTH,
    Code,
    bracketed,
    escaped,
    identifier,
)

NESTED = 78
"""A value that is read once is written where it is read, up to this length of the expression."""
_MINOR = ("draw", "choice", "item", "length")
"""These are nested beyond that length, if they are short themselves."""
_ALWAYS = ("weight", "constant", "key", "affine", "format")


def function_lines(definition: Definition, file: Globals, *, top: bool) -> list[str]:
    """The function, whose callees have been written. The `top` one returns the model's outputs."""
    return _Writer(definition, file).lines(top)


class _Writer(Expressions):
    def __init__(self, definition: Definition, file: Globals) -> None:
        super().__init__(file)
        self._definition = definition
        self._reads = Counter(Statement("", block=definition.block).reads())
        self._held: set[str] = set()
        """The names of the variables that are still to be read."""
        self._wishes: dict[Variable, str] = {}
        self.optional = [x for x in definition.block.arguments if x.mode and not definition.mode]
        loops = [x for x in definition.block.walk() if x.op == "for"]
        self.lists = {x for loop in loops for x in loop.results[len(loop.args[2]) :]}

    def lines(self, top: bool) -> list[str]:
        definition, block = self._definition, self._definition.block
        arguments = [Code("m"), *(Code(self._name(x)) for x in block.arguments)]
        settings = {key: self._name(x) for key, x in definition.settings.items()}
        self.file.settings[definition] = settings
        arguments += map(Code, ["*"] * bool(settings) + list(settings.values()))
        results = block.results
        if not top:
            results = results[0] if len(results) == 1 else results or None
        body = self._body(
            Block(block.arguments, block.statements, results), INDENT, definition.mode
        )
        returned = self.value(results)
        bare = not top and isinstance(results, tuple) and len(returned.text) < NESTED
        body += (Code(returned.text[1:-1]) if bare else returned).after("return ").lines(INDENT)
        return [
            *bracketed(f"def {self.file.functions[definition]}(", arguments).lines("", ":"),
            *self._docstring(),
            *[f"{INDENT}xp = m.xp"] * any("xp." in line for line in body),
            *self._sizes(),
            *body,
        ]

    def _docstring(self) -> list[str]:
        first, *others = self._definition.paths
        more = f", and {len(others)} more" if others else ""
        text = f"{escaped(self._definition.kind)}: {escaped(first) or 'the whole model'}{more}."
        text = text if self._definition.kind else "The whole model."
        return [f'{INDENT}"""{text}"""'] * (len(text) <= WIDTH - 10)

    def _sizes(self) -> Iterator[str]:
        """The free axes that the body needs, from the shape of an argument if one surely has it."""
        found: dict[str, str] = {}
        for x in self._definition.block.arguments:
            for at, symbol in enumerate(x.shape or ()):
                found.setdefault(symbol, f"{self.names[x]}.shape[{at}]")
        needed = [(symbol, name) for symbol, name in self.file.axes.items() if symbol in self.axes]
        pairs = [(name, found.get(symbol, f'm.sizes["{name}"]')) for symbol, name in needed]
        line = INDENT + " = ".join(map(", ".join, zip(*pairs, strict=True)))
        line = re.sub(r"= (\w+)\.shape\[0\], \1\.shape\[1\]$", r"= \1.shape[:2]", line)
        if len(line) > WIDTH:
            yield from (f"{INDENT}{name} = {value}" for name, value in pairs)
        elif pairs:
            yield line

    def _name(self, x: Variable) -> str:
        wish = self._wishes.get(x)
        if wish is None or wish in self._held:
            wish = identifier(x.hint, self.file.taken, self._held)
        self.names[x] = wish
        self._held.add(wish)
        return wish

    def _release(self, variables: Any) -> None:
        self._held.difference_update(self.names[x] for x in variables)

    def _inline(self, block: Block, mode: Mode, returns: bool) -> None:
        """Choose what to nest. Draws keep their order: only the latest may move, to its reader."""
        once: dict[Variable, Statement] = {}
        drawing: set[Statement] = set()
        latest = None
        last = [Statement("return", (block.results,), mode=mode)] * returns
        for statement in block.statements + last:
            whole = statement.args[0] if statement.op == "return" else None
            contexts = [statement.mode] * len(statement.args)
            contexts = [True, False] if statement.op == "choice" else contexts
            operands = [
                x
                for argument, context in zip(
                    (*statement.args, statement.kwargs), (*contexts, statement.mode), strict=True
                )
                for x in variables_in(argument)
                if x in once and (once[x].mode == context or once[x].op in _ALWAYS)
            ]
            self.inlined.update({x: once[x] for x in operands if once[x].op in _ALWAYS})
            draws = has_draws(Block((), [statement], ()))
            operands = [x for x in operands if x not in self.inlined and not statement.block]
            length = len((self.value(whole) if statement in last else self._code(statement)).text)
            sizes = {x: len(self.statement(once[x]).text) for x in operands}
            for x in sorted(operands, key=sizes.__getitem__):
                longer = length + sizes[x] - len(self.value(x).text)
                slight = x is whole or (sizes[x] < 40 and once[x].op in _MINOR)
                if once[x] in drawing and once[x] is not latest:
                    continue
                if slight or (longer <= NESTED and not _stands_alone(once[x], statement)):
                    self.inlined[x], length, draws = once[x], longer, draws or once[x] in drawing
            if draws:
                drawing.add(latest := statement)
            if len(statement.results) == 1 and not statement.block:
                once.update({x: statement for x in statement.results if self._reads[x] == 1})

    def _code(self, statement: Statement) -> Code:
        return Code("") if statement.block else self.statement(statement)

    def _needs(self, x: Any) -> Iterator[Variable]:
        """The named variables that some readings come to."""
        for variable in x:
            if variable in self.inlined:
                yield from self._needs(self.inlined[variable].reads())
            else:
                yield variable

    def _body(self, block: Block, indent: str, mode: Mode, returns: bool = True) -> list[str]:
        """The statements of a block whose arguments have names. What it gives stays held."""
        self._inline(block, mode, returns)
        statements = [x for x in block.statements if not self.inlined.keys() & x.results]
        own = {*block.arguments, *(x for statement in statements for x in statement.results)}
        last = {x: statement for statement in statements for x in self._needs(statement.reads())}
        kept = set(self._needs(variables_in(block.results)))
        spent: dict[Statement, list[Variable]] = {statement: [] for statement in statements}
        for x, statement in last.items():
            if x in own and x not in kept:
                spent[statement].append(x)
        lines, current, opening = [], mode, ""
        for statement in statements:
            if statement.mode not in (current, mode):
                test = "if m.train:" if statement.mode else "if not m.train:"
                opening = test if current == mode or opening == "else:" else "else:"
                lines.append(indent + opening)
            current = statement.mode
            inner = indent + INDENT * (current != mode)
            write = {"for": self._loop, "scan": self._scan}.get(statement.op, self._assignment)
            lines += write(statement, spent[statement], inner)
        return lines

    def _targets(self, statement: Statement) -> str:
        names = [self._name(x) if self._reads[x] else "_" for x in statement.results]
        if not set(names) - {"_"}:
            return ""
        return (
            f"({names[0]},) = " if statement.block and len(names) == 1 else f"{', '.join(names)} = "
        )

    def _assignment(self, statement: Statement, spent: list[Variable], indent: str) -> list[str]:
        code = self.statement(statement)
        self._release(spent)
        return code.after(self._targets(statement)).lines(indent)

    def _scan(self, statement: Any, spent: list[Variable], indent: str) -> list[str]:
        held, block = set(self._held), statement.block
        step = self._name(Variable("step"))
        head = bracketed(f"def {step}(", [Code(self._name(x)) for x in block.arguments])
        body = self._body(block, indent + INDENT, statement.mode)
        body += self.value(block.results).after("return ").lines(indent + INDENT)
        options = {k: x for k, x in statement.kwargs.items() if k == "length" or x is not False}
        call = self.call("m.scan", [Code(step), *map(self.value, statement.args)], options)
        self._held = held
        self._release(spent)
        call = call.after(self._targets(statement))
        return ["", *head.lines(indent, ":"), *body, "", *call.lines(indent)]

    def _loop(self, statement: Any, spent: list[Variable], indent: str) -> list[str]:
        (start, stop, initial), block = statement.args, statement.block
        (index, *carry), count = block.arguments, len(initial)
        inside = set(self._needs(Statement("", block=block).reads()))
        values = list(map(self.value, initial))
        taken_over = [x for x in initial if x in spent and x not in inside]
        self._release(taken_over)
        before = set(self._held)
        for x, first in zip(carry, initial, strict=True):
            if first in taken_over:
                self._wishes[x] = self.names[first]
        names = list(map(self._name, carry))
        lists = list(map(self._name, statement.results[count:]))
        self._wishes.update(zip(block.results, names, strict=False))
        lines = _assigned(names, values, indent) + [f"{indent}{name} = []" for name in lists]
        bounds = [self.value(x) for x in (start, stop)[isinstance(start, int) and start == 0 :]]
        lines += bracketed(f"for {self._name(index)} in range(", bounds).lines(indent, ":")
        inner = indent + INDENT
        lines += self._body(block, inner, statement.mode, returns=False)
        values = list(map(self.value, block.results))
        for name, value in zip(lists, values[count:], strict=True):
            lines += bracketed(f"{name}.append(", [value]).lines(inner)
        lines += _assigned(names, values[:count], inner)
        self.names.update(zip(statement.results, names, strict=False))
        self._held = before
        self._release(x for x in spent if x not in taken_over)
        self._held.update(self.names[x] for x in statement.results if self._reads[x])
        return lines


def _stands_alone(inner: Statement, outer: Statement) -> bool:
    """A layer reads best with one array before it and one after."""
    return _is_layer(inner) and _is_layer(outer) and outer.op != "dropout"


def _is_layer(statement: Statement) -> bool:
    return statement.op == "call" or (statement.op[:3] == "nn." and len(statement.args) > 1)


def _assigned(names: list[str], values: list[Code], indent: str) -> list[str]:
    """One assignment of all that change, so that none sees another's new value."""
    pairs = [(name, x.text) for name, x in zip(names, values, strict=True) if name != x.text]
    return [indent + " = ".join(map(", ".join, zip(*pairs, strict=True)))] * bool(pairs)
