"""Where each tensor of a target gets its values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic.backend._internal import dtype_name, widened
from agnostic.port._findings import Findings
from agnostic.port._flatten import reorder
from agnostic.port._forms import ASK_ROLE
from agnostic.port._model import NORMS, OFFSET, UNKNOWN, Layer, Model, Piece, Spec, join
from agnostic.port._optimizer import Group
from agnostic.port._run import ExportedRun, Held

_SIDES = ("input_", "hidden_")
_DECISIVE = {"reset_after": "Keras's GRU needs reset_after=True to compute what the others do"}


@dataclass
class Link:
    """One piece of a target's tensor, and its origin in the run."""

    piece: Piece
    parts: tuple[Held, ...]
    """Its value is their sum."""
    lead: Held | None
    """The tensor whose training it carries on. None for a part that the run does not have."""
    scale: float = 1.0
    """The factor on the rate at which it moves as the run would: one bias for two needs 2."""
    rows: Callable[[np.ndarray], np.ndarray] = lambda x: x
    shift: float = 0
    """What is added to the value, where only one of two norms multiplies by 1 + its scale."""
    verbatim: bool = False
    """Whether the target's tensor is the source's own, in the same layout."""

    @property
    def group(self) -> Group | None:
        """How the run trains it, if it does."""
        return self.lead.group if self.lead else None

    def value(self) -> np.ndarray:
        """The canonical value."""
        if not self.parts:
            return np.zeros(self.piece.layout.shape, np.int8)
        value = self.rows(functools.reduce(np.add, [part.value for part in self.parts]))
        return value.astype(widened(dtype_name(value.dtype))) + self.shift if self.shift else value


def link_tensors(
    run: ExportedRun,
    target: Model,
    pairs: dict[str, str],
    trained: Container[str],
    findings: Findings,
) -> dict[str, list[Link]]:
    """The links of each tensor of `target`, of which its optimizer steps those in `trained`."""
    links: dict[str, list[Link]] = {}
    for ours in run.model.layers.values():
        stated = ours.name in pairs and target.layers[pairs[ours.name]].kind in ("array", UNKNOWN)
        if ours.kind == UNKNOWN and not (stated or ours.borrows):
            findings.problems.add(
                f"unknown role. Export the run again with it {ASK_ROLE}", ours.name
            )
    for name, other in pairs.items():
        ours, theirs = run.model.layers[name], target.layers[other]
        if not _comparable(ours, theirs, findings):
            continue
        shift = _shift(ours, theirs, findings)
        rows = reorder(run.model, ours, target, theirs, findings.problems)
        for role, link in _layer_links(run, ours, theirs, trained, findings):
            place, wanted = join(other, role), link.piece.layout.shape
            if wrong := [x.value.shape for x in link.parts if x.value.shape != wanted]:
                findings.problems.add(
                    f"the shape is {list(wanted)}, but in the run's {name!r} it is "
                    f"{list(wrong[0])} (both in the run's layout).",
                    place,
                )
            elif not link.piece.tied:
                link.rows = functools.partial(rows, role)
                link.shift = 0 if role == "bias" else shift
                _check_dtype(link, target.tensors[link.piece.tensor].dtype, place, findings)
                links.setdefault(link.piece.tensor, []).append(link)
    _check_ties(run.model, target, pairs, bool(trained), findings)
    return links


def doubts_left(source: Model, target: Model, pairs: dict[str, str]) -> list[str]:
    """The roles that `target` must be asked for. A tensor of the source's own class needs none."""
    owners = {other: source.layers[name].settings.get("owner") for name, other in pairs.items()}
    same = {k for k, x in owners.items() if x and x == target.layers[k].settings.get("owner")}
    return target.doubts.without(same).lines()


def link_by_name(run: ExportedRun, target: Model, findings: Findings) -> dict[str, list[Link]]:
    """The links between a ported model and its source, which have the same names and layouts."""
    links: dict[str, list[Link]] = {}
    sources = {}
    for layer, role, piece in run.model.pieces():
        held = run.held[layer.name, role]
        sources[held.source], spec = (
            run.model.tensors[piece.tensor],
            target.tensors.get(held.source),
        )
        if held.layout is None:
            findings.problems.add(
                "A run of version 1 does not say how its source laid out its tensors. Import it "
                "into the source model, and export it again."
            )
            return {}
        if spec and spec.shape != held.source_shape:
            shapes = f"{list(spec.shape)}, but in the run it is {list(held.source_shape)}"
            findings.problems.add(f"the shape is {shapes}.", held.source)
        elif spec and not piece.tied:
            link = Link(Piece(held.source, held.layout), (held,), held, verbatim=True)
            _check_dtype(link, spec.dtype, held.source, findings)
            links.setdefault(held.source, []).append(link)
    # A ported model also holds the buffers that its source does not save.
    extra = {
        k: x for k, x in sources.items() if k not in target.tensors and k not in target.unsaved
    }
    _report_lacking("target", target, extra, findings)
    lacking = {k: x for k, x in target.tensors.items() if k not in sources}
    _report_lacking(
        "run",
        run.model,
        {k: x for k, x in lacking.items() if x.parameter or not target.ported},
        findings,
    )
    return links


def _report_lacking(who: str, model: Model, lacking: dict[str, Spec], findings: Findings) -> None:
    """Only what is trained must be on both sides, since an optimizer alone holds nothing else."""
    alone = model.ported and all(x.parameter and not x.frozen for x in model.tensors.values())
    for name, spec in lacking.items():
        if not spec.parameter:
            findings.notes.add(
                f"not moved, as the {who} has no such buffer. export_model and import_weights move "
                "all buffers.",
                name,
            )
        elif not (spec.frozen and alone):
            findings.problems.add(
                f"the {who} lacks this tensor. A ported model shares runs only with its source, "
                "and with other ports of that source.",
                name,
            )


def _shift(ours: Layer, theirs: Layer, findings: Findings) -> float:
    shift = ours.settings.get(OFFSET, 0) - theirs.settings.get(OFFSET, 0)
    if shift and {ours.kind, theirs.kind} & {"array", "norm"}:
        findings.notes.add(
            f"the {'run' if shift > 0 else 'target'}'s norm multiplies by 1 + its scale, and the "
            "other is taken to do the same. Give it the role 'rms_norm:1+scale' if it does, and "
            "'rms_norm' if it does not.",
            theirs.name,
        )
        return 0
    return shift


def _comparable(ours: Layer, theirs: Layer, findings: Findings) -> bool:
    kinds = {ours.kind, theirs.kind}
    if UNKNOWN in kinds:  # its role is asked for, unless the target takes it as it is
        return kinds <= {UNKNOWN, "array"}
    if len(kinds) > 1 and not ("norm" in kinds and kinds <= set(NORMS)) and not _lone(ours, theirs):
        findings.problems.add(
            f"it is a {theirs.kind} layer, but the run's {ours.name!r} is a {ours.kind} layer. "
            "Correct names=, or say what it is in roles=.",
            theirs.name,
        )
        return False
    differing = setting_differences(ours, theirs)
    for name, text in differing.items():
        if name in _DECISIVE:
            findings.problems.add(f"{text}: {_DECISIVE[name]}.", theirs.name)
        else:
            findings.notes.add(f"{text}.", theirs.name)
    return not set(differing) & set(_DECISIVE)


def setting_differences(ours: Layer, theirs: Layer) -> dict[str, str]:
    """A sentence for each setting that both layers show, and in which they differ."""
    meant = {
        "momentum": "momentum, as the weight of the new value,",
        "padding": "padding, as far as the layer itself shows it,",
    }
    return {
        name: f"{meant.get(name, name)} is {x} in the run and {y} in the target"
        for name, x in ours.settings.items()
        if not _agree(x, y := theirs.settings.get(name, x))
    }


def _agree(a: Any, b: Any) -> bool:
    if "explicit" in (a, b):  # all that a run of version 1 says of a padding by cells
        return "same" not in (a, b)
    both = isinstance(a, float) and isinstance(b, float)
    return bool(np.isclose(a, b, rtol=1e-6, atol=0) if both else a == b)


def _lone(ours: Layer, theirs: Layer) -> tuple[str, str] | None:
    """The two roles, if one layer is a bare array and the other owns only one tensor."""
    owned = [[k for k, x in layer.pieces.items() if not x.tied] for layer in (ours, theirs)]
    arrays = "array" in (ours.kind, theirs.kind)
    flat = all(len(x) == 1 for x in owned) and len(ours.pieces[owned[0][0]].layout.shape) < 2
    fits = all(len(x) == 1 for x in owned) and (flat or "embedding" in (ours.kind, theirs.kind))
    return (owned[0][0], owned[1][0]) if arrays and fits else None


def _layer_links(
    run: ExportedRun, ours: Layer, theirs: Layer, trained: Container[str], findings: Findings
) -> Iterator[tuple[str, Link]]:
    held = {role: run.held[ours.name, role] for role in ours.pieces}
    wanted = dict(theirs.pieces)
    if lone := _lone(ours, theirs):
        held = {lone[1]: held[lone[0]]}
    for role in [x for x in wanted if x in held]:
        yield role, Link(wanted.pop(role), (held[role],), held.pop(role))
    for role in [x for x in wanted if all(side + x in held for side in _SIDES)]:
        yield role, _merged(wanted.pop(role), tuple(held.pop(side + role) for side in _SIDES))
    for role in [x for x in held if all(side + x in wanted for side in _SIDES)]:
        pieces = {side + role: wanted.pop(side + role) for side in _SIDES}
        yield from _divided(held.pop(role), pieces, trained)
    for role, piece in wanted.items():
        if role == "hidden_bias_n":  # NNX's GRU has none, which is the same as zeros
            yield role, Link(piece, (), None)
        elif role != "count" and not piece.tied:
            findings.problems.add(f"the run has no {role} for this layer.", theirs.name)
    for role, extra in held.items():
        if role == "hidden_bias_n" and not extra.value.any():
            if extra.group and trained:
                findings.inexact.add(
                    f"the run trains a {role}, which the target lacks.", theirs.name
                )
        elif role != "count" and not ours.pieces[role].tied:
            hint = " For Linen, pass all the variables." if role == "mean" else ""
            findings.problems.add(f"it has no place for the run's {role}.{hint}", theirs.name)


def _merged(piece: Piece, parts: tuple[Held, ...]) -> Link:
    """Two biases that are only ever added get one gradient, and so have one state."""
    moving = [part for part in parts if part.group]
    return Link(piece, parts, (*moving, *parts)[0], max(len(moving), 1))


def _divided(
    whole: Held, pieces: dict[str, Piece], trained: Container[str]
) -> Iterator[tuple[str, Link]]:
    moving = [role for role, piece in pieces.items() if piece.tensor in trained]
    carrier = (*moving, *pieces)[0]
    for role, piece in pieces.items():
        lead = whole if role in (*moving, carrier) else None
        yield role, Link(piece, (whole,) if role == carrier else (), lead, 1 / max(len(moving), 1))


def _check_dtype(link: Link, dtype: str, place: str, findings: Findings) -> None:
    for value in [link.value()] if link.shift else [part.value for part in link.parts]:
        given = dtype_name(value.dtype)
        if given != dtype and not np.can_cast(value.dtype, dtype):
            with np.errstate(all="ignore"):
                kept = value.astype(dtype).astype(value.dtype)
            if not np.array_equal(kept, value, equal_nan=True):
                findings.inexact.add(f"{given} values would be rounded to {dtype}.", place)


def _check_ties(
    source: Model, target: Model, pairs: dict[str, str], trains: bool, findings: Findings
) -> None:
    back = {other: name for name, other in pairs.items()}
    for layer, role, piece in target.pieces():
        ours = source.layers[back[layer.name]].pieces.get(role) if layer.name in back else None
        if ours is None:
            continue
        if piece.tied:
            owner = source.layers.get(back.get(piece.tied[0], ""))
            theirs = owner and owner.pieces.get(piece.tied[1])
            if theirs and theirs.tensor != ours.tensor:
                problem = f"it is tied to {piece.tied[0]!r}, but the run has two tensors."
                findings.problems.add(problem, join(layer.name, role))
        elif ours.tied and not _owner_is_tied(target, pairs, ours.tied, piece):
            remarks = findings.inexact if trains else findings.notes
            remarks.add(f"in the run it is tied to {ours.tied[0]!r}.", join(layer.name, role))


def _owner_is_tied(
    target: Model, pairs: dict[str, str], owner: tuple[str, str], piece: Piece
) -> bool:
    """Whether the target has the same tie, with the other layer as the owner."""
    other = target.layers[pairs[owner[0]]].pieces.get(owner[1]) if owner[0] in pairs else None
    return other is not None and other.tensor == piece.tensor
