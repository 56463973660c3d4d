"""`flatten` and `unflatten` for one known structure, as straight code that is many times faster.

Keys and classes enter the code as objects, never as text.
"""

from collections.abc import Callable, Sequence
from typing import Any

from agnostic.tree._structure import Structure, Tree, children_of, rebuild


class _Source:
    """The body of a function of `n0`, and the objects that it names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"children_of": children_of, "rebuild": rebuild}
        self.variables = 0

    def constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def variable(self) -> str:
        self.variables += 1
        return f"n{self.variables}"

    def function(self, result: str) -> Any:
        body = "\n    ".join(["def unrolled(n0):", *self.lines, f"return {result}"])
        exec(compile(body, "<tree>", "exec"), self.scope)
        return self.scope.pop("unrolled")


def flattener(structure: Structure) -> Callable[[Tree], list[Any] | None]:
    """A function from a tree to its leaves, or to `None` if its containers are not `structure`'s.

    Whatever stands where `structure` has a leaf is taken for one.
    """
    source = _Source()

    def visit(node: Structure, name: str) -> list[str]:
        if node.kind is None:
            return [name]
        source.lines.append(f"if type({name}) is not {source.constant(node.kind)}: return None")
        if node.kind is dict:
            differs, values = f"tuple({name}) != {source.constant(node.keys)}", f"{name}.values()"
        elif issubclass(node.kind, (list, tuple)):
            differs, values = f"len({name}) != {len(node.keys)}", name
        else:
            source.lines.append(f"keys, values = children_of({name})")
            differs, values = f"keys != {source.constant(node.keys)}", "values"
        names = [source.variable() for _ in node.children]
        source.lines += [f"if {differs}: return None", f"[{', '.join(names)}] = {values}"]
        return [leaf for pair in zip(node.children, names, strict=True) for leaf in visit(*pair)]

    return source.function(f"[{', '.join(visit(structure, 'n0'))}]")


def filler(structure: Structure, frame: Sequence[Any], gap: Any) -> Callable[[Sequence[Any]], Tree]:
    """A function from values to the tree whose leaves are `frame`, with a value for each `gap`."""
    source, leaves = _Source(), iter(frame)
    gaps: list[str] = []

    def visit(node: Structure) -> str:
        if node.kind is None:
            leaf = next(leaves)
            if leaf is not gap:
                return source.constant(leaf)
            gaps.append(source.variable())
            return gaps[-1]
        values = [visit(child) for child in node.children]
        if node.kind is dict:
            items = zip(map(source.constant, node.keys), values, strict=True)
            return "{" + ", ".join(f"{key}: {value}" for key, value in items) + "}"
        listed = "".join(f"{value}, " for value in values)
        if node.kind in (list, tuple):
            return f"[{listed}]" if node.kind is list else f"({listed})"
        return f"rebuild({source.constant(node.kind)}, {source.constant(node.keys)}, [{listed}])"

    result = visit(structure)
    source.lines.append(f"[{', '.join(gaps)}] = n0")
    return source.function(result)
