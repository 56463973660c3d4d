"""The generated file: `apply`, the layers from the top down, what they need, and the constants."""

from __future__ import annotations

import ast
import base64
import dataclasses
import functools
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agnostic.backend._internal import FLOATING, dtype_name
from agnostic.port._graph import _indexing
from agnostic.port._graph._nodes import Graph, Node, mapped, nodes_in
from agnostic.port._graph._sizes import SYMBOL, Size
from agnostic.port._graph._source import _runtime
from agnostic.port._graph._source._expressions import Expressions, Globals
from agnostic.port._graph._source._function import function_lines
from agnostic.port._graph._source._layers import Definition, definitions
from agnostic.port._graph._source._lowering import lowered
from agnostic.port._graph._source._modes import merged
from agnostic.port._graph._source._statements import Variable
from agnostic.port._graph._source._text import (
    INDENT,
    WIDTH,
    Code,
    bracketed,
    identifier,
    quoted,
)

LISTED = 256
"""A constant with more entries is written in base64."""
_DOCSTRING = '''"""A model on `agnostic.nn`, which runs and trains on any backend.

    saved = agnostic.snapshot.load("model.safetensors", backend="jax")
    outputs, buffers = apply(saved["params"], saved["buffers"], args, kwargs, train=True, key=key)

Each function is a kind of layer. Its first argument is a `Scope`: `m["weight"]` is a weight of that
layer, and `m.at("mlp")` the scope of a sublayer.
"""'''
_IMPORTS = {
    "base64": "import base64",
    "copy": "import copy",
    "math": "import math",
    "struct": "import struct",
    "Mapping": "from collections.abc import Mapping",
    "Any": "from typing import Any",
}
_FROM_AGNOSTIC = ("PortError", "get_backend", "nn", "random", "special", "tree")
_OWN = ("params", "buffers", "args", "kwargs", "train", "key", "inputs", "expected", "arrays")
"""The variables of `apply`."""


def source(
    graphs: Mapping[str, Graph],
    arguments: Sequence[str],
    weights: Mapping[str, Any],
    constants: Mapping[str, np.ndarray],
) -> str:
    """The Python for a model. `arguments` are the names of those that may go by position."""
    shapes: dict[Any, Any] = {("weight", name): tuple(x.shape) for name, x in weights.items()}
    shapes |= {("constant", name): x.shape for name, x in constants.items()}
    block = lowered(graphs["eval"], shapes, fuse=False)
    if graphs.get("train", graphs["eval"]) is not graphs["eval"]:
        block = merged(lowered(graphs["train"], shapes, fuse=True), block)
    layers = definitions(block)
    file = Globals({*_helpers(), *_IMPORTS, *_FROM_AGNOSTIC, "apply"})
    _name_axes(file, graphs)
    ordered = list(_top_down(layers[-1], {}))
    _name_functions(file, ordered)
    texts = {layer: function_lines(layer, file, top=layer is layers[-1]) for layer in layers}
    pieces = [_apply(file, graphs, arguments, ordered[0]), *(texts[x] for x in ordered)]
    tables = [line for x, name in file.tables.items() for line in _table(name, constants[x.name])]
    code, ending = "\n\n\n".join(map("\n".join, pieces)), ["\n".join(tables)] * bool(tables)
    used = _used(code) | _used("table" * bool(tables))
    helpers = [text for name, (text, _) in _helpers().items() if name in used]
    head = f"{_DOCSTRING}\n\n{_imports(used)}"
    return "\n\n\n".join([head, code, "# What any ported model needs.", *helpers, *ending]) + "\n"


def _top_down(layer: Definition, seen: dict[Definition, None]) -> Iterator[Definition]:
    if layer not in seen:
        seen[layer] = None
        yield layer
        for statement in layer.block.walk():
            if statement.callee:
                yield from _top_down(statement.callee, seen)


def _name_functions(file: Globals, layers: list[Definition]) -> None:
    """By its class, and if that has variants, by the part of its paths that the fewest share."""
    words: dict[Definition, list[str]] = {}
    for layer in layers:
        first, *others = [re.findall(r"[A-Za-z]+(?:_[A-Za-z]+)*", path) for path in layer.paths]
        new = [x for x in first if x.replace("_", "").lower() not in layer.kind.lower()]
        words[layer] = [x for x in new if all(x in other for other in others)]
    variants = Counter(layer.kind for layer in layers)
    sharing = Counter((layer.kind, x) for layer in layers for x in set(words[layer]))
    for layer in layers:
        own = [x for x in words[layer] if sharing[layer.kind, x] < variants[layer.kind]]
        word = min(own, key=lambda x: sharing[layer.kind, x], default="")
        file.functions[layer] = identifier(f"{layer.kind or 'forward'} {word}", file.taken, _OWN)
        file.taken.add(file.functions[layer])


def _name_axes(file: Globals, graphs: Mapping[str, Graph]) -> None:
    """The first axis of the first input is `batch`, and the second of token ids a `length`."""
    free: list[set[str]] = []
    for graph in graphs.values():
        free.append(set())
        for number, node in enumerate(nodes_in(graph.inputs)):
            path, shape, dtype = node.args
            for axis, n in enumerate(shape):
                if _is_axis(n):
                    free[-1].add(n.text)
                if _is_axis(n) and n.text not in file.axes:
                    hint = "batch" if number == axis == 0 else n.text
                    if (axis, len(shape)) == (1, 2) and "int" in dtype:
                        hint = f"{re.sub('(input_)?ids$', '', path) if number else ''} length"
                    file.axes[n.text] = identifier(hint, file.taken, _OWN)
                    file.taken.add(file.axes[n.text])
    file.shared_axes = set.intersection(*free)


def _is_axis(n: Any) -> bool:
    return isinstance(n, Size) and bool(SYMBOL.fullmatch(n.text))


def _apply(
    file: Globals, graphs: Mapping[str, Graph], arguments: Sequence[str], top: Definition
) -> list[str]:
    """The entry, which checks a call as `PortedModel.apply` does."""
    used = [at for at, name in enumerate(arguments) if nodes_in(graphs["eval"].inputs.get(name))]
    names = bracketed("[", map(quoted, arguments[: max(used, default=-1) + 1]))
    checks = {mode: _checks(file, graph) for mode, graph in graphs.items()}
    if "train" not in checks:
        lines = ['require(not train, "train=False: only evaluation could be exported")']
        lines += checks["eval"]
    elif checks["train"] != checks["eval"]:
        lines = ["if train:", *(INDENT + x for x in checks["train"])]
        lines += ["else:", *(INDENT + x for x in checks["eval"])]
    else:
        lines = checks["eval"]
    return [
        "def apply(params, buffers, args=(), kwargs=None, *, train=False, key=None):",
        f'{INDENT}"""The outputs and the new buffers. In training, dropout draws from `key`."""',
        *bracketed("inputs = by_keyword(", [names, Code("args"), Code("kwargs")]).lines(INDENT),
        f"{INDENT}m = Scope(params, buffers, train, key, inputs)",
        *(INDENT + line for line in lines),
        f"{INDENT}with no_warnings():",
        f"{2 * INDENT}return m.results({file.functions[top]}(m, *arrays))",
    ]


def _checks(file: Globals, graph: Graph) -> list[str]:
    """What takes the inputs of one mode, and refuses the sizes that it does not hold for."""
    writer = Expressions(dataclasses.replace(file, shared_axes=set(file.axes)))
    conditions: list[Code] = []

    def described(x: Any) -> Any:
        if not isinstance(x, Node):
            return x
        axes = [
            file.axes[n.text] if _is_axis(n) else None if isinstance(n, Size) else n
            for n in x.args[1]
        ]
        for axis, n in enumerate(x.args[1]):
            if axes[axis] is None:
                length = f"arrays[{len(writer.names)}].shape[{axis}]"
                conditions.append(Code(f"{length} == ({writer.size(n).text})"))
        code = bracketed("Input(", map(writer.value, (x.args[2], *axes)))
        writer.names[variable := Variable()] = code.text
        return variable

    lines = writer.value(mapped(described, graph.inputs)).after("expected = ").lines(2 * INDENT)
    lines = [line.removeprefix(2 * INDENT) for line in lines]
    lines.append("arrays = input_arrays(m, expected, inputs)")
    conditions += map(writer.size, graph.conditions)
    names = [name for symbol, name in file.axes.items() if symbol in writer.axes]
    lines += [f'{name} = m.sizes["{name}"]' for name in names]
    for condition in conditions:
        divides = re.search(r"[/%] [^1-9]", condition.text)
        test = Code(f"holds(lambda: {condition.text})") if divides else condition
        call = bracketed("require(", [test, quoted(condition.text), Code("m.sizes")])
        lines += [line.removeprefix(2 * INDENT) for line in call.lines(2 * INDENT)]
    return lines


@functools.cache
def _helpers() -> dict[str, tuple[str, set[str]]]:
    """Each function and class that a file may need: its text, and the names that it reads."""
    found = {}
    for module in (_runtime, _indexing):
        lines = (text := inspect.getsource(module)).splitlines()
        for x in ast.parse(text).body:
            if isinstance(x, ast.FunctionDef | ast.ClassDef):
                names = {y.id for y in ast.walk(x) if isinstance(y, ast.Name)}
                found[x.name] = "\n".join(lines[x.lineno - 1 : x.end_lineno]), names
    return found


def _used(code: str) -> set[str]:
    """The names that generated code reads outside its strings, and those that its helpers do."""
    fresh, used = set(re.findall(r'"(?:\\.|[^"\\])*"|[.\w]\w*', code)), set[str]()
    while fresh:
        used |= fresh
        fresh = {y for x in fresh & set(_helpers()) for y in _helpers()[x][1]} - used
    return used


def _imports(used: set[str]) -> str:
    ours = ", ".join(x for x in _FROM_AGNOSTIC if x in used)
    lines = [*(line for name, line in _IMPORTS.items() if name in used), ""]
    return "\n".join([*lines, f"from agnostic import {ours}"])


def _table(name: str, x: np.ndarray) -> list[str]:
    """The assignment of a constant, with every bit of its numbers."""
    dtype, writer = dtype_name(x.dtype), Expressions(Globals(set()))
    flat = x.astype(np.float32 if dtype == "bfloat16" else x.dtype).reshape(-1)
    head = f"{name} = table({quoted(dtype).text}, {x.shape}, "
    if x.size > LISTED:
        data = base64.b64encode(flat.astype(flat.dtype.newbyteorder("<")).tobytes()).decode()
        code = {"l": "q", "L": "Q"}.get(flat.dtype.char, flat.dtype.char)
        rows = [f'{INDENT}"{data[at : at + 92]}"' for at in range(0, len(data), 92)]
        return [f'{head}("{code}",', *rows, "))"]
    values = list(map(_shortest, flat)) if dtype in FLOATING else flat.tolist()
    text = ", ".join(writer.value(y).text for y in values)
    if len(head + text) + 3 <= WIDTH:
        return [f"{head}[{text}])"]
    rows = textwrap.wrap(
        text, WIDTH, initial_indent=INDENT, subsequent_indent=INDENT, break_on_hyphens=False
    )
    return [f"{head}[", *rows, "])"]


def _shortest(x: np.floating) -> float:
    """`x` in the fewest digits that give it back."""
    with np.errstate(over="ignore"):
        return float(str(x)) if type(x)(float(str(x))) == x else float(x)
