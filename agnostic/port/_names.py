"""Matching layers by name. In the patterns of `names` and `roles`, `*` stands for any text."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from agnostic._internal import match_stars
from agnostic.errors import PortError
from agnostic.port._findings import Remarks
from agnostic.port._model import NORMS, UNKNOWN, Layer, Model, join
from agnostic.tree._internal import describe_all

MOST_STARS = 4


def checked(argument: str, given: Any) -> dict[str, str]:
    """`given`, which must be None or a dict from patterns to text. A slash stands for a dot."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(x, str) for pair in given.items() for x in pair
    ):
        raise PortError(f"{argument} must be a dict from names to text, but got {given!r}.")
    if any(key.count("*") > MOST_STARS for key in given):
        raise PortError(f"A pattern in {argument} may hold at most {MOST_STARS} stars.")
    return {key.replace("/", "."): x.replace("/", ".") for key, x in given.items()}


def most_specific_first(patterns: Iterable[str]) -> list[str]:
    """`patterns`, from the one that spells out most."""
    return sorted(patterns, key=lambda x: (-len(x.replace("*", "")), x.count("*")))


def matches(pattern: str, name: str, *, subtree: bool = True) -> tuple[list[str], str] | None:
    """What each star stands for, and the rest of `name` if `pattern` is only a prefix of it."""
    if not pattern:
        return ([], name) if subtree or not name else None
    if subtree and (stars := match_stars(pattern + ".*", name)) is not None:
        return stars[:-1], stars[-1]
    return None if (stars := match_stars(pattern, name)) is None else (stars, "")


def filled(pattern: str, stars: list[str]) -> str:
    """`pattern` with its stars replaced in turn. Those left over stay."""
    source = iter(stars)
    return re.sub(r"\*", lambda _: next(source, "*"), pattern)


Layers = list[Layer]


class Names(NamedTuple):
    """The name in the target of each layer of the source."""

    pairs: dict[str, str]
    proposed: dict[str, str]
    """The pairs of different names that were worked out, and so must be shown."""


def match_names(source: Model, target: Model, names: Any, problems: Remarks) -> Names:
    """Pair the layers by `names`, and the others by what they are. Failures go to `problems`."""
    given, failures = checked("names", names), (Remarks(), Remarks())
    found = _matched(source, target, given, failures[0])
    if failures[0].lines():  # a norm's counterpart may be of a class that is not known
        (ours, back), (theirs, forth) = _norms_as_arrays(source), _norms_as_arrays(target)
        bare = _matched(ours, theirs, given, failures[1])
        if not failures[1].lines():
            return Names({back[a]: forth[b] for a, b in bare.pairs.items()}, bare.proposed)
    problems.extend(failures[0])
    return found


def _norms_as_arrays(model: Model) -> tuple[Model, dict[str, str]]:
    """`model` with each norm of PyTorch that is one vector as an array, and the former names."""
    layers, former = {}, {}
    for name, layer in model.layers.items():
        if model.framework == "torch" and layer.kind in NORMS and list(layer.pieces) == ["scale"]:
            layer = dataclasses.replace(layer, name=join(name, "weight"), kind="array")
        layers[layer.name], former[layer.name] = layer, name
    return dataclasses.replace(model, layers=layers), former


def _matched(source: Model, target: Model, names: dict[str, str], problems: Remarks) -> Names:
    given, scopes = _renamed(source, target, names, problems)
    pairs = dict(given)
    for name, count in Counter(given.values()).items():
        if count > 1:
            problems.add(
                f"names= sends them all to {name!r}.", *[k for k in given if given[k] == name]
            )
    unclear: list[tuple[Layers, Layers]] = []

    def free(scope: str) -> Layers:
        taken = set(pairs.values())
        return [x for x in target.layers.values() if x.name not in taken and matches(scope, x.name)]

    # Narrow scopes choose first, and a layer that only borrows takes what is left.
    for borrows in (False, True):
        for scope in sorted(set(scopes.values()), key=lambda x: (-len(x), x)):
            ours = [source.layers[name] for name in scopes if scopes[name] == scope]
            ours = [x for x in ours if x.borrows == borrows]
            theirs = [x for x in free(scope) if borrows or not x.borrows]
            pairs.update(_propose(ours, theirs, unclear))

    for ours, theirs in unclear:
        in_order = {a.name: b.name for a, b in zip(ours, theirs, strict=True)}
        problems.add(
            f"ambiguous: each is a {_shown(ours[0])}, as are {describe_all(in_order.values())} in "
            f"the target. If they are in the same order, pass names={in_order}.",
            *in_order,
        )
    told = [{x.name for both in unclear for x in both[side]} for side in (0, 1)]
    left = {x.name: x for x in free("") if x.name not in told[1]}
    for name in scopes:
        if name not in pairs and name not in told[0]:
            if left.pop(name, None):  # comparing the two will say how they differ
                pairs[name] = name
            elif _is_missed(source.layers[name]):
                problems.add(f"the target lacks this {_shown(source.layers[name])}.", name)
    for layer in left.values():
        if _is_missed(layer):
            problems.add(f"the run lacks this {_shown(layer)} of the target.", layer.name)
    pairs = {name: pairs[name] for name in source.layers if name in pairs}
    return Names(pairs, {a: b for a, b in pairs.items() if a not in given and a != b})


def _is_missed(layer: Layer) -> bool:
    """Whether to report that `layer` has no counterpart. Of an unknown one, the role is asked."""
    return not layer.borrows and layer.kind != UNKNOWN


def _renamed(
    source: Model, target: Model, names: dict[str, str], problems: Remarks
) -> tuple[dict[str, str], dict[str, str]]:
    """The pairs that `names` settles, and for other layers the part of the target to look in."""
    patterns, used = most_specific_first(names), set[str]()
    pairs, scopes = {}, {}
    for name, layer in source.layers.items():
        found = {pattern: x for pattern in patterns if (x := matches(pattern, name))}
        used.update(found)
        if not found:
            scopes[name] = ""
            continue
        pattern, (stars, rest) = next(iter(found.items()))
        scope = filled(names[pattern], stars)
        if join(scope, rest) in target.layers:
            pairs[name] = join(scope, rest)
        elif any(matches(scope, other) for other in target.layers):
            scopes[name] = scope
        elif not layer.borrows:
            problems.add(
                f"names= sends it to {scope!r}, which the target lacks. "
                f"It has {describe_all(target.layers)}.",
                name,
            )
    for pattern in names:
        if pattern not in used:
            problems.add(
                f"names= has {pattern!r}, which matches no layer of the run. "
                f"It has {describe_all(source.layers)}."
            )
    return pairs, scopes


def _propose(ours: Layers, theirs: Layers, unclear: list[tuple[Layers, Layers]]) -> dict[str, str]:
    if {x.name for x in ours} == {x.name for x in theirs}:
        return {x.name: x.name for x in ours}
    pairs: dict[str, str] = {}
    for alike in _split(ours, theirs, _signature):
        pairs.update(_among_alike(*alike, unclear))
    return pairs


def _among_alike(
    ours: Layers, theirs: Layers, unclear: list[tuple[Layers, Layers]]
) -> dict[str, str]:
    """Pair layers of one kind and size, as far as their names tell them apart."""
    if not ours or not theirs:
        return {}
    if len(ours) == len(theirs) and _are_numbered(ours) and _are_numbered(theirs):
        ours, theirs = sorted(ours, key=_numbers), sorted(theirs, key=_numbers)
        return {a.name: b.name for a, b in zip(ours, theirs, strict=True)}
    for clue in _CLUES:
        for a, b in _split(ours, theirs, clue):
            if len(a) == len(b) < max(len(ours), len(theirs)):
                rest = [x for x in ours if clue(x) != clue(a[0])]
                others = [x for x in theirs if clue(x) != clue(a[0])]
                return _among_alike(a, b, unclear) | _among_alike(rest, others, unclear)
    if len(ours) == len(theirs):
        unclear.append((ours, theirs))
    return {}


def _split(
    ours: Layers, theirs: Layers, key: Callable[[Layer], Hashable]
) -> list[tuple[Layers, Layers]]:
    parts: dict[Hashable, tuple[Layers, Layers]] = {}
    for side, layers in enumerate((ours, theirs)):
        for layer in layers:
            parts.setdefault(key(layer), ([], []))[side].append(layer)
    return list(parts.values())


def _signature(layer: Layer) -> Hashable:
    own = [x for x in layer.pieces.values() if not x.tied]
    if layer.kind in ("array", UNKNOWN) or (len(own) == 1 < len(layer.pieces)):
        return "array", own[0].layout.shape if own else ()  # such as the bias of a tied head
    return "norm" if layer.kind in NORMS else layer.kind, layer.size


def _stem(layer: Layer) -> str:
    """The name without its numbers. Keras leaves out the first: dense, dense_1."""
    return re.sub(r"_?\d+", "", layer.name).lower()


def _numbers(layer: Layer) -> list[list[int]]:
    return [[int(x[:18]) for x in re.findall(r"\d+", part)] for part in layer.name.split(".")]


def _are_numbered(layers: Layers) -> bool:
    return len(set(map(_stem, layers))) == 1


_CLUES: tuple[Callable[[Layer], Hashable], ...] = (
    _stem,
    lambda layer: _stem(layer).rpartition(".")[2],
    lambda layer: layer.kind if layer.kind != "norm" else "layer_norm",
    lambda layer: bool(re.search("reverse|backward", layer.name)),
)


def _shown(layer: Layer) -> str:
    return f"{layer.kind} layer of size {list(layer.size)}"
