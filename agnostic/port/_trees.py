"""The layers of a bare tree of arrays, read from the names that Flax gives to layers and leaves."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from agnostic.port._forms import Unit
from agnostic.port._model import GATES, Spec, join
from agnostic.tree._internal import Key

Modules = dict[str, dict[str, str]]
"""For each dotted path, the names of the tensors directly under it, by their last key."""

_CLASSES = {
    "Conv": "conv:window,in,out",
    "ConvTranspose": "conv_transpose:flipped,in,out",
    "BatchNorm": "batch_norm",
    "LayerNorm": "layer_norm",
    "GroupNorm": "group_norm",
    "RMSNorm": "rms_norm",
}
_PROJECTIONS = ("query", "key", "value", "out")
_SIDES = {"i": "input", "h": "hidden"}


def modules_of(leaves: Iterable[tuple[tuple[Key, ...], str]]) -> Modules:
    """Group tensors, each given by its keys and its name, under their parents."""
    modules: Modules = {}
    for keys, name in leaves:
        *parents, last = [str(key) for key in keys] or ["value"]
        modules.setdefault(join(*parents), {})[last] = name
    return modules


def tree_units(modules: Modules, tensors: dict[str, Spec], seen: dict[str, Unit]) -> Iterator[Unit]:
    """A unit for each module. `seen` has those whose class is known, without their tensors."""
    cells = {path: cell for path in _parents(modules) if (cell := _cell(path, modules, tensors))}
    for path in [*[x for x in seen if x in modules], *[x for x in modules if x not in seen]]:
        parent, _, last = path.rpartition(".")
        if parent in cells and last in cells[parent][1]:
            if last == cells[parent][1][0]:
                yield cells[parent][0]
            continue
        unit = seen.get(path) or Unit(path, _form(path, modules[path], tensors), {})
        unit.tensors = modules[path]
        if last in _PROJECTIONS and (heads := _heads(parent, modules, tensors)):
            unit.form, unit.input_axes = "dense:in,out", 2 if last == "out" else 1
            unit.settings = {"heads": heads}
        yield unit


def _form(path: str, own: dict[str, str], tensors: dict[str, Spec]) -> str | None:
    named = re.fullmatch(r"(.*\.)?([A-Za-z]+)_\d+", path)
    if named and named[2] in _CLASSES:
        return _CLASSES[named[2]]
    if "kernel" in own:
        # Every kernel of Flax ends in (in, out). A layer that is not what this takes it for is
        # caught when it meets its counterpart, whose kind or shape then differs.
        flat = len(tensors[own["kernel"]].shape) == 2
        return "dense:in,out" if flat else "conv:window,in,out"
    if "embedding" in own:
        return "embedding"
    if "mean" in own and {"var", "variance"} & set(own):
        return "batch_norm"
    return "norm" if "scale" in own and set(own) <= {"scale", "bias"} else None


def _parents(modules: Modules) -> set[str]:
    return {path.rpartition(".")[0] for path in modules}


def _heads(path: str, modules: Modules, tensors: dict[str, Spec]) -> int:
    """The number of heads, if `path` holds the projections of an attention layer."""
    kernels = [modules.get(join(path, name), {}).get("kernel") for name in _PROJECTIONS]
    shapes = [tensors[name].shape if name else () for name in kernels]
    return shapes[0][1] if all(len(shape) == 3 for shape in shapes) else 0


def _cell(path: str, modules: Modules, tensors: dict[str, Spec]) -> tuple[Unit, list[str]] | None:
    """The recurrent cell at `path` and its children: dense layers for each gate, or for all."""
    packed = {"dense_i": ("input", ""), "dense_h": ("hidden", "")}
    for kind, gates in GATES.items():
        split = {side + gate: (_SIDES[side], f"_{gate}") for side in _SIDES for gate in gates}
        if join(path, "if_") in modules and "if" in split:
            split["if_"] = split.pop("if")
        for children in (split, packed):
            held = {name: modules.get(join(path, name), {}) for name in children}
            if not all("kernel" in own and set(own) <= {"kernel", "bias"} for own in held.values()):
                continue
            if children is packed:
                shape = tensors[held["dense_h"]["kernel"]].shape
                if shape != (shape[0], len(gates) * shape[0]):
                    continue
            biased = [children[name][1] for name in children if "bias" in held[name]]
            found = {}
            for name, (side, gate) in children.items():
                found[f"{side}_kernel{gate}"] = held[name]["kernel"]
                if "bias" in held[name]:
                    role = f"{side}_bias" if biased.count(gate) > 1 else "bias"
                    found[role + gate] = held[name]["bias"]
            settings = {"reset_after": True} if kind == "gru" else {}
            return Unit(path, f"{kind}:in,out", found, settings), list(children)
    return None
