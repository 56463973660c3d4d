"""What to call each variable, judging by what makes it and what reads it."""

from __future__ import annotations

import re

from agnostic.port._graph._source._statements import Block, Statement, Variable, variables_in

_BY_OPERATION = {
    name: hint
    for hint, names in {
        "mask": "equal not_equal less less_equal greater greater_equal logical_and logical_not",
        "keep": "bernoulli",
        "positions": "arange",
        "indices": "argmax argmin argsort",
        "probs": "softmax",
        "total": "sum",
        "noise": "normal uniform",
        "parts": "unstack",
        "key": "draw",
        "fill": "full",
        "x": "linear embedding matmul einsum scaled_dot_product_attention",
        **{name: name for name in ("cos", "sin", "mean", "var", "std")},
    }.items()
    for name in names.split()
}
_PROJECTION = re.compile(r"(?:^|\.)(q|k|v|qkv|query|key|value|gate|up)(?:_proj|_lin)?$")
_EMBEDDING = re.compile(r"(?:^|\.)(\w*(?:bias|pos|type|wpe)\w*)$")
_GENERIC = ("x", "fill")


def give_hints(block: Block) -> None:
    """Name what has no name yet. An operand's hint carries over to what is computed from it."""
    statements = list(block.walk())
    for statement in statements:
        if len(statement.results) == 1 and not statement.results[0].hint:
            statement.results[0].hint = _hint(statement)
    makers = {x: statement for statement in statements for x in statement.results}
    for statement in statements:
        if statement.op == "nn.scaled_dot_product_attention":
            operands = *statement.args, statement.kwargs["attn_mask"]
            for x, role in zip(operands, ("q", "k", "v", "mask"), strict=True):
                while isinstance(x, Variable) and x.hint in _GENERIC and x in makers:
                    x.hint, maker = role, makers[x]
                    x = maker.args[0] if maker.op in ("xp.permute_dims", "xp.reshape") else None


def _hint(statement: Statement) -> str:
    name, layer = statement.op.rpartition(".")[2], statement.scope[-1:]
    pattern = _EMBEDDING if name == "embedding" else _PROJECTION
    if layer and (role := pattern.search(layer[0].path[-80:])):
        return role[1]
    if name in _BY_OPERATION:
        return _BY_OPERATION[name]
    operands = variables_in(statement.args[name == "where" :])
    hints = {x.hint for x in operands} - {"fill"}
    if name == "astype" and "positions" in hints:
        return "x"
    return hints.pop() if len(hints) == 1 else "x"
