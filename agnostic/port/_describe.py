"""From what an adapter finds, and the user's `roles`, to a `Model`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from agnostic.optim._internal import suggest
from agnostic.port._findings import Remarks
from agnostic.port._forms import FORMS, Unit, usual_form
from agnostic.port._model import Layer, Model, Piece, Spec, join
from agnostic.port._names import checked, matches, most_specific_first

SKIP = "skip"
_FLATTEN = "flatten:"
_ROLES = (*dict.fromkeys(name.partition(":")[0] for name in FORMS), "flatten:CHANNELS", SKIP)


def describe(
    framework: str,
    units: Iterable[Unit],
    tensors: dict[str, Spec],
    roles: Any,
    problems: Remarks,
    *,
    ordered: bool = True,
) -> Model:
    """The model that `units` make up. What cannot be understood goes to `problems`."""
    chosen = _Roles(checked("roles", roles), framework, problems)
    layers: dict[str, Layer] = {}
    for unit in [part for given in units for part in chosen.apply(given, tensors)]:
        form = FORMS[str(unit.form)]
        first = framework == "torch" if unit.channels_first is None else unit.channels_first
        module = unit.name if unit.module is None else unit.module
        for local, tensor in unit.tensors.items():
            found = list(form.split(unit, form.roles[local], tensors[tensor].shape))
            if not found:
                shape = list(tensors[tensor].shape)
                problems.add(f"its shape {shape} does not fit the role {unit.form!r}.", tensor)
            for name, role, layout in found:
                blank = Layer(name, form.kind, {}, unit.settings, module, unit.channels, first)
                layer = layers.setdefault(name, blank)
                if role in layer.pieces or layer.kind != form.kind:
                    problems.add(f"two tensors would be the {role} of {name!r}.", tensor)
                layer.pieces[role] = Piece(tensor, layout)
    chosen.report_unused()
    used = {piece.tensor for layer in layers.values() for piece in layer.pieces.values()}
    model = Model(framework, layers, {k: x for k, x in tensors.items() if k in used}, ordered)
    _mark_ties(model, problems)
    return model


class _Roles:
    """The user's word on layers and tensors, by name or pattern."""

    def __init__(self, roles: Mapping[str, str], framework: str, problems: Remarks) -> None:
        self._roles, self._framework, self._problems = roles, framework, problems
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
                alone = Unit(join(unit.name, local), None, {}, module=module)
                yield from self._single(alone, tensor, own[local], tensors[tensor])

    def _single(self, unit: Unit, tensor: str, role: str | None, spec: Spec) -> Iterator[Unit]:
        if role is None and len(spec.shape) > 1:
            self._problems.add(
                "unknown role, and a shape cannot tell. Give it in roles=, as 'array' to move it "
                "as it is, 'skip' to leave it, or a kind such as 'dense:in,out'.",
                unit.name,
            )
            return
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
        if form not in (*FORMS, SKIP):
            self._problems.add(f"unknown role {role!r}. {suggest(role, _ROLES)}", unit.name)
            form = SKIP
        return dataclasses.replace(unit, form=form, channels=channels)

    def report_unused(self) -> None:
        for pattern in self._roles:
            if pattern not in self._used:
                near = suggest(pattern, self._names).partition("Choose")[0]
                self._problems.add(f"roles= has {pattern!r}, which matches nothing. {near}".strip())


def _given(roles: dict[str, str | None]) -> dict[str, str | None]:
    return {name: role for name, role in roles.items() if role is not None}


def _mark_ties(model: Model, problems: Remarks) -> None:
    """Give each shared tensor one owner: an embedding if there is one, else the first layer."""
    owners: dict[tuple[str, str], tuple[Layer, str]] = {}
    for layer, role, piece in sorted(model.pieces(), key=lambda x: x[0].kind != "embedding"):
        cut = [x for x in piece.layout.slices if x.start is not None]
        owner, its_role = owners.setdefault((piece.tensor, repr(cut)), (layer, role))
        if (owner.name, its_role) != (layer.name, role):
            theirs = owner.pieces[its_role].layout
            if piece.layout != theirs and {len(theirs.shape), len(piece.layout.shape)} != {2}:
                problems.add(f"it is tied to {owner.name!r} in another layout.", layer.name)
            layer.pieces[role] = piece._replace(tied=(owner.name, its_role))
