"""Describing a model as layers: from an adapter's units, or from the names in a bare tree."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from agnostic.optim._internal import suggest
from agnostic.port._findings import Remarks
from agnostic.port._forms import ASK_ROLE, FORMS, Unit, usual_form
from agnostic.port._model import GATES, UNKNOWN, Layer, Model, Piece, Spec, join
from agnostic.port._names import checked, matches, most_specific_first
from agnostic.tree._internal import Key

SKIP = "skip"
_FLATTEN = "flatten:"
_KINDS = dict.fromkeys(name.partition(":")[0] for name in FORMS if name != UNKNOWN)
_ROLES = (*_KINDS, "flatten:CHANNELS", SKIP)


def describe(
    framework: str,
    units: Iterable[Unit],
    tensors: dict[str, Spec],
    roles: Any,
    problems: Remarks,
    *,
    ordered: bool = True,
    lenient: bool = False,
) -> Model:
    """The model that `units` make up. What cannot be understood goes to `problems`.

    If `lenient`, a tensor whose role is not known is kept as it is, with the model's `doubts`.
    """
    doubts = Remarks() if lenient else problems
    chosen = _Roles(checked("roles", roles), framework, problems, doubts)
    known = [part for given in units for part in chosen.apply(given, tensors)]
    layers, misfits = _layers(framework, known, tensors, problems if roles else doubts)
    if misfits:
        kept = [{k: x for k, x in unit.tensors.items() if x not in misfits} for unit in known]
        known = [dataclasses.replace(x, tensors=own) for x, own in zip(known, kept, strict=True)]
        known += [Unit(name, UNKNOWN, {"value": name}) for name in misfits]
        layers, _ = _layers(framework, known, tensors, problems)
    chosen.report_unused()
    used = {piece.tensor for layer in layers.values() for piece in layer.pieces.values()}
    specs = {name: x for name, x in tensors.items() if name in used}
    return Model(framework, layers, specs, ordered, doubts=doubts if lenient else Remarks())


def _layers(
    framework: str, units: list[Unit], tensors: dict[str, Spec], problems: Remarks
) -> tuple[dict[str, Layer], list[str]]:
    """The layers of units whose forms are settled, and the tensors that do not fit theirs."""
    layers: dict[str, Layer] = {}
    misfits = []
    for unit in units:
        form = FORMS[str(unit.form)]
        first = framework == "torch" if unit.channels_first is None else unit.channels_first
        module = unit.name if unit.module is None else unit.module
        settings = {**unit.settings, **form.settings}
        for local, tensor in unit.tensors.items():
            found = list(form.split(unit, form.roles[local], tensors[tensor].shape))
            if not found:
                shape = list(tensors[tensor].shape)
                problems.add(f"its shape {shape} does not fit the role {unit.form!r}.", tensor)
                misfits.append(tensor)
            for name, role, layout in found:
                blank = Layer(name, form.kind, {}, settings, module, unit.channels, first)
                layer = layers.setdefault(name, blank)
                if role in layer.pieces or layer.kind != form.kind:
                    problems.add(f"two tensors would be the {role} of {name!r}.", tensor)
                    misfits.append(tensor)
                else:
                    layer.pieces[role] = Piece(tensor, layout)
    misfits += _mark_ties(Model(framework, layers, tensors), problems)
    return layers, list(dict.fromkeys(misfits))


class _Roles:
    """The user's word on layers and tensors, by name or pattern."""

    def __init__(
        self, roles: Mapping[str, str], framework: str, problems: Remarks, doubts: Remarks
    ) -> None:
        self._roles, self._framework = roles, framework
        self._problems, self._doubts = problems, doubts
        self._patterns, self._used = most_specific_first(roles), set[str]()
        self._names: list[str] = []

    def apply(self, unit: Unit, tensors: dict[str, Spec]) -> Iterator[Unit]:
        """`unit` with a known form, and a unit for each tensor that is no part of that form."""
        self._names.append(unit.name)
        own = {local: self._find(join(unit.name, local)) for local in unit.tensors}
        role = self._find(unit.name)
        for local in {"weight", "kernel"} & set(own):  # the layer's main tensor stands for it
            if own[local] not in (None, SKIP, "array"):
                role, own[local] = own[local], None
        if role == "array":
            unit, own = dataclasses.replace(unit, form=None), dict.fromkeys(own, role) | _given(own)
        elif role is not None:
            unit = self._changed(unit, role)
        if unit.form == SKIP:
            return
        known = FORMS[unit.form].roles if unit.form else {}
        kept = {k: x for k, x in unit.tensors.items() if k in known and own[k] is None}
        if kept:
            yield dataclasses.replace(unit, tensors=kept)
        for local, tensor in unit.tensors.items():
            if local not in kept:
                module = unit.name if unit.module is None else unit.module
                alone = Unit(join(unit.name, local), None, {}, module=module, layer=unit.layer)
                yield from self._single(alone, tensor, own[local], tensors[tensor])

    def _single(self, unit: Unit, tensor: str, role: str | None, spec: Spec) -> Iterator[Unit]:
        if role is None and len(spec.shape) > 1:
            self._doubts.add(
                f"unknown role, and a shape cannot tell. Give it {ASK_ROLE}", unit.name
            )
            unit = dataclasses.replace(unit, form=UNKNOWN, settings=_owner(unit))
        else:
            unit = self._changed(unit, role or "array")
        if unit.form not in (None, SKIP):
            main = next(iter(FORMS[str(unit.form)].roles))
            yield dataclasses.replace(unit, tensors={main: tensor})

    def _find(self, name: str) -> str | None:
        found = [
            pattern
            for pattern in self._patterns
            if matches(pattern, name, subtree=self._roles[pattern] == SKIP)
        ]
        self._used.update(found)
        return self._roles[found[0]] if found else None

    def _changed(self, unit: Unit, role: str) -> Unit:
        kind, channels = role, 0 if role.startswith("dense") else None
        if role.startswith(_FLATTEN) and role.removeprefix(_FLATTEN).isdecimal():
            channels = int(role.removeprefix(_FLATTEN))
            if unit.form is not None:
                return dataclasses.replace(unit, channels=channels)
            kind = "dense"
        # A kind alone keeps the layout that the layer is known to have.
        seen, _, layout = (unit.form or "").partition(":")
        same = seen == kind or (seen, kind) == ("dense", "qkv")
        form = f"{kind}:{layout}" if same and layout else usual_form(kind, self._framework)
        if form not in (*FORMS, SKIP) or form == UNKNOWN:
            self._problems.add(f"unknown role {role!r}. {suggest(role, _ROLES)}", unit.name)
            form = SKIP
        return dataclasses.replace(unit, form=form, channels=channels)

    def report_unused(self) -> None:
        for pattern in self._roles:
            if pattern not in self._used:
                near = suggest(pattern, self._names).partition("Choose")[0]
                self._problems.add(f"roles= has {pattern!r}, which matches nothing. {near}".strip())


def _owner(unit: Unit) -> dict[str, str]:
    """The class and attribute that hold a tensor. A framework's containers could hold anything."""
    cls = type(unit.layer)
    if cls.__module__.partition(".")[0] in ("builtins", "torch", "keras", "flax"):
        return {}
    return {"owner": f"{cls.__module__}.{cls.__qualname__}.{unit.name.rpartition('.')[2]}"}


def _given(roles: dict[str, str | None]) -> dict[str, str | None]:
    return {name: role for name, role in roles.items() if role is not None}


def _mark_ties(model: Model, problems: Remarks) -> Iterator[str]:
    """Give each shared tensor one owner: an embedding if there is one, else the first layer.

    Yields those that cannot be shared.
    """
    owners: dict[tuple[str, str], tuple[Layer, str]] = {}
    for layer, role, piece in sorted(model.pieces(), key=lambda x: x[0].kind != "embedding"):
        cut = [x for x in piece.layout.slices if x.start is not None]
        owner, its_role = owners.setdefault((piece.tensor, repr(cut)), (layer, role))
        if (owner.name, its_role) != (layer.name, role):
            theirs = owner.pieces[its_role].layout
            if piece.layout != theirs and {len(theirs.shape), len(piece.layout.shape)} != {2}:
                problems.add(f"it is tied to {owner.name!r} in another layout.", layer.name)
                yield piece.tensor
            layer.pieces[role] = piece._replace(tied=(owner.name, its_role))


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
