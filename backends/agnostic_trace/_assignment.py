"""`x[key] = value` on a tape, which no memory is written for.

The object `x` takes the place of a new node, and a twin takes its old place. NumPy would also
change each view of `x`, so those become stale: any further use of one is an error.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from agnostic_trace._indexing import updated
from agnostic_trace._names import VIEWS
from agnostic_trace._tape import OPEN, Recorded, concrete, unsupported

_COPY = "Assign to a copy, from xp.asarray(x, copy=True), or use xp.where."


def assign(x: Recorded, key: Any, value: Any, stale: type[Recorded]) -> None:
    """`x[key] = value`. Views of the same memory become instances of `stale`."""
    root = x
    while _is_view(root):
        root = root.args[0]
    if root.op is None or x.tape.stage is not None:
        raise unsupported(
            "Assigning to x[...]",
            f"Here x is an argument, a view of one, or made outside cond or checkpoint. {_COPY}",
        )
    new = updated(x.tape.backend.xp, x, key, value)
    if not isinstance(new, Recorded):
        raise unsupported("Assigning to x[...]", _COPY)
    twins = {id(root): root}
    for node in _since(root):
        if node.tape is x.tape and _is_view(node) and id(node.args[0]) in twins:
            twins[id(node)] = node
    aliases = list(twins.values())
    twins = {at: move(node, object.__new__(type(node))) for at, node in twins.items()}
    for node in _since(root):
        node.args = tuple([twins.get(id(arg), arg) for arg in node.args])
        node.value = twins.get(id(node.value), node.value)
    move(new, x)
    for node in aliases:
        if node is not x:
            node.__class__ = stale


def move(node: Recorded, to: Recorded) -> Recorded:
    """Put the object `to` in the place of `node` on its tape."""
    for name in Recorded.__slots__:
        setattr(to, name, getattr(node, name))
    node.tape.nodes[node.index] = to
    return to


def _since(node: Recorded) -> Iterator[Recorded]:
    """The nodes that may refer to `node`: later ones of its tape, and those of tapes inside it."""
    yield from node.tape.nodes[node.index :]
    tape = OPEN.get()
    while tape is not None and tape is not node.tape:
        yield from tape.nodes
        tape = tape.outer


def _is_view(node: Recorded) -> bool:
    if node.op is None or not (node.args and node.tape.holds(node.args[0])):
        return False
    if node.op.name == "getitem":
        return len(node.args) == 1 and not isinstance(concrete(node), np.generic)
    return node.op.name in (*VIEWS, "real") and not node.options.get("copy")


def refuse_stale(x: Any) -> NoReturn:
    raise unsupported("Using an array after an assignment to one that shares its memory", _COPY)
