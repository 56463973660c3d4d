"""A loop as Python source, compiled by Numba."""

from __future__ import annotations

from functools import cache
from typing import Any

import numba

from agnostic.backend._arrays import HALF
from agnostic.errors import BackendError
from agnostic_trace.fusion._cache import compile_cached
from agnostic_trace.fusion._loop import OPERATORS, Line, Loop

_SIGNATURE = "void(CPointer(int64))"

_EXPRESSIONS = OPERATORS | {
    "where": "choose({}, {}, {})",
    "maximum": "choose(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "choose(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "round": "np.rint({})",
}
_FOLDS = {
    "sum": "add_in_any_order({}, {})",
    "max": _EXPRESSIONS["maximum"],
    "min": _EXPRESSIONS["minimum"],
}

_TEMPLATE = """\
import numpy as np

from agnostic_trace.fusion._intrinsics import *


def kernel(job):
    tensors, chunk_count = job[1], job[2]
    addresses, scalars = pointer(job[3], np.int64), pointer(job[4], np.float64)
    chunks, partials = pointer(job[5], np.int64), pointer(job[6], np.float64)
    while True:
        chunk = claim(job)
        if chunk >= chunk_count:
            return
        tensor, start, count = chunks[3 * chunk], chunks[3 * chunk + 1], chunks[3 * chunk + 2]
        {before}
        for i in range(start, start + count):
            {body}
        {after}
"""


@cache
def compile_loop(loop: Loop) -> Any:
    """The kernel for `loop`, a C function at `.address`. It takes chunks until none is left.

    Its argument points to the next chunk's number, the numbers of tensors and chunks, and the
    addresses of the four tables.
    """
    try:
        return compile_cached(source(loop), _SIGNATURE)
    except numba.core.errors.NumbaError as error:
        names = ", ".join(sorted({line.op for line in loop.lines} - {"load", "scalar"}))
        raise BackendError(f"Numba cannot compile a loop of {names}") from error


def source(loop: Loop) -> str:
    """The text of a module that defines `kernel`."""
    before = [
        f"a{row} = pointer(addresses[{row} * tensors + tensor], {_type(dtype)})"
        for row, dtype in enumerate(loop.arrays)
    ]
    body: list[str] = []
    after = []
    for number, line in enumerate(loop.lines):
        (before if line.op == "scalar" else body).append(f"v{number} = {_expression(loop, line)}")
    body += [f"a{row}[i] = v{number}" for row, number in loop.stores]
    for row, (kind, number) in enumerate(loop.reductions):
        dtype = loop.lines[number].dtype
        before.append(f"r{row} = {_type(dtype)}({_identity(kind, dtype)})")
        body.append(f"r{row} = " + _FOLDS[kind].format(f"r{row}", f"v{number}"))
        after.append(f"partials[{row} * chunk_count + chunk] = r{row}")
    return _TEMPLATE.format(
        before="\n        ".join(before),
        body="\n            ".join(body),
        after="\n        ".join(after),
    )


def _expression(loop: Loop, line: Line) -> str:
    if line.op == "load":
        return f"a{line.args[0]}[i]"
    if line.op == "scalar":
        text, source = f"scalars[{line.args[0]} * tensors + tensor]", "float64"
    else:
        names, source = [f"v{arg}" for arg in line.args], loop.lines[line.args[-1]].dtype
        form = _EXPRESSIONS.get(line.op) or f"np.{line.op}({', '.join(['{}'] * len(names))})"
        text = form.format(*names)
    if line.op == "where":
        return text
    if line.dtype in HALF:
        return f"to_{line.dtype}(np.float32({text}))"
    # Numba widens small integers, and the cast costs nothing where the type is right already.
    return f"from_{source}({text})" if source in HALF else f"{_type(line.dtype)}({text})"


def _type(dtype: str) -> str:
    """Half-precision values are carried as their bits."""
    return "np.uint16" if dtype in HALF else "np.bool_" if dtype == "bool" else f"np.{dtype}"


def _identity(kind: str, dtype: str) -> str:
    if kind == "sum":
        return "0"
    if dtype.startswith("int"):
        return f"np.iinfo(np.{dtype}).{'min' if kind == 'max' else 'max'}"
    return "-np.inf" if kind == "max" else "np.inf"
