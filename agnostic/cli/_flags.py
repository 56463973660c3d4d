"""Respelling the library's messages for people who use the command."""

import ast
import re
import shlex

_FLAGS = {
    name: f"--{name.replace('_', '-')}"
    for name in (
        *("layer", "raw", "genome", "feature_type", "features_in_rows", "header", "row_names"),
        *("fractions", "likelihood", "levels", "batch", "backend", "device", "epochs", "seed"),
        *("minibatch_size", "learning_rate", "hidden", "refine_steps", "resume"),
        "anchor_weight",
    )
} | {"n_topics": "--topics", "modality_weights": "--weight", "anchors": "--anchor"}

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# Quoted text comes first, and is passed over: it holds the user's own names.
_MENTION = re.compile(
    rf"(?<![\w=])(?:{_QUOTED})|(?<![\w/.=-])(?P<name>{'|'.join(_FLAGS)})(?![\w/])"
    rf"(?P<given>=(?P<value>True|False|-?\d+(?:\.\d+)?|{_QUOTED})?)?"
)


def with_flags(message: str) -> str:
    """`message` with keyword arguments spelled as options.

    >>> with_flags("Give layer='raw counts', or header=False. Row 'raw=True' is empty.")
    "Give --layer 'raw counts', or --no-header. Row 'raw=True' is empty."
    """
    return _MENTION.sub(_respelled, message)


def _respelled(match: re.Match[str]) -> str:
    name, value = match["name"], match["value"]
    # A word such as "layer" is an argument's name only before "=", or at the start of a message.
    if name is None or not (match["given"] or "_" in name or match.start() == 0):
        return match[0]
    flag = _FLAGS[name]
    if value in (None, "True"):
        return flag
    if value == "False":
        return f"--no-{flag[2:]}"
    try:
        return f"{flag} {shlex.quote(str(ast.literal_eval(value)))}"
    except (SyntaxError, ValueError):
        return f"{flag} {value}"
