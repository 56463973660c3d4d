"""The run: a snapshot tree that holds all that training has learned. Its format is permanent."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from agnostic import snapshot
from agnostic._internal import check_version
from agnostic.backend._internal import backend_of, describe_array, dtype_name, is_array, is_sharded
from agnostic.errors import AgnosticError, PortError, SnapshotError
from agnostic.optim._internal import from_config, to_config
from agnostic.port._findings import Findings, refusal
from agnostic.port._flatten import UNCLEAR
from agnostic.port._matrices import FACTORS, slot_shapes, takes_matrices
from agnostic.port._model import KINDS, OFFSET, Layer, Layout, Model, Piece, Shape, Spec, host, join
from agnostic.port._optimizer import Group, OptimizerInfo, Sample
from agnostic.port._rates import by_shape, has_formula, rate_of, upcoming
from agnostic.tree import leaves
from agnostic.tree._internal import Tree

FORMAT, VERSION = "agnostic.run", 2
DAMAGE = AgnosticError, AttributeError, LookupError, OverflowError, TypeError, ValueError
"""What reading a tree raises if it holds the wrong things."""
_CHECKPOINTS = (
    "A framework's own checkpoint is read by load_run of agnostic_torch (Trainer), agnostic_jax "
    "(Orbax) or agnostic_keras (.keras)."
)


@dataclass(eq=False)
class Held:
    """One canonical tensor of a run, with what the optimizer holds for it."""

    value: np.ndarray
    source: str
    """The tensor of the framework that it is, or is part of."""
    group: Group | None = None
    """None if it is not trained."""
    step: int | None = None
    state: dict[str, np.ndarray] = field(default_factory=dict)
    layout: Layout | None = None
    """Where it lies in `source`. Version 1 does not say."""
    source_shape: Shape = ()
    turned: bool = False
    """Whether it is the transpose of what `layout` gives, as a tied tensor may be."""

    def transposed(self) -> Held:
        state = {name: x if name in FACTORS else x.T for name, x in self.state.items()}
        return replace(self, value=self.value.T, state=state, turned=not self.turned)

    def part_of(self, native: np.ndarray) -> np.ndarray:
        """Its part of an array that is laid out like `source`."""
        assert self.layout is not None
        part = self.layout.read(native)
        return part.T if self.turned else part


@dataclass
class ExportedRun:
    """A run that has been read and checked. Its arrays may be those of the tree."""

    model: Model
    held: dict[tuple[str, str], Held]
    """By layer and role."""
    optimizer: OptimizerInfo | None
    """Only its name and remarks: the groups and state are in `held`."""
    step: int | None


def write_run(
    model: Model, read: Callable[[str], Any], optimizer: OptimizerInfo | None, findings: Findings
) -> Tree:
    """The tree for a model, whose tensors `read` gives by name. All arrays are copies."""
    if not model.layers and not findings.problems.lines():
        findings.problems.add("The model has no tensors.")
    if problems := findings.problems.lines():
        raise refusal("The run cannot be exported:", problems)
    findings.report()
    if optimizer is not None:
        optimizer.groups = by_shape(optimizer.groups, model.tensors)
    groups = list(dict.fromkeys(optimizer.groups.values())) if optimizer else []
    layers: dict[str, Any] = {}
    for layer, role, piece in model.pieces():
        described = {name: getattr(layer, name) for name in ("kind", "channels", "channels_first")}
        entry = layers.setdefault(layer.name, {**described, "settings": dict(layer.settings)})
        if piece.tied:
            turned = (
                piece.layout.order != model.layers[piece.tied[0]].pieces[piece.tied[1]].layout.order
            )
            tensor = {"tied": list(piece.tied), "transposed": turned}
        else:
            tensor = _tensor(piece, model.tensors[piece.tensor], read, optimizer, groups)
        entry.setdefault("tensors", {})[role] = tensor
    steps = [x.get("step") for layer in layers.values() for x in layer["tensors"].values()]
    known = [x for x in (*steps, *[group.count for group in groups]) if x is not None]
    return {
        "format": FORMAT,
        "version": VERSION,
        "framework": model.framework,
        "step": max(known, default=None),
        "ordered": model.ordered,
        "ported": model.ported,
        "layers": layers,
        "optimizer": optimizer
        and {
            "name": optimizer.name,
            "caveats": list(optimizer.caveats),
            "sees_clipping": optimizer.sees_clipping,
            "groups": [_group(group) for group in groups],
        },
    }


def _tensor(
    piece: Piece,
    spec: Spec,
    read: Callable[[str], Any],
    optimizer: OptimizerInfo | None,
    groups: list[Group],
) -> Tree:
    def copied(x: Any) -> np.ndarray:
        x = _whole(x)
        return np.array(piece.layout.read(x) if x.shape == spec.shape else x, order="C")

    tensor = {
        "value": copied(read(piece.tensor)),
        "source": piece.tensor,
        "layout": {
            "shape": list(spec.shape),
            "factors": list(piece.layout.factors),
            "slices": [[x.start, x.stop, x.step] for x in piece.layout.slices],
            "order": piece.layout.order and list(piece.layout.order),
        },
        "parameter": spec.parameter,
        "frozen": spec.frozen,
    }
    if optimizer is None or piece.tensor not in optimizer.groups:
        return tensor
    slots = dict(optimizer.slots(piece.tensor))
    step, group = slots.pop("step", None), optimizer.groups[piece.tensor]
    shapes, state = slot_shapes(group.rule, spec.shape), {}
    for name, x in sorted(slots.items()):
        if name not in shapes:
            state[name] = copied(x)
        elif (shape := shapes[name]) is not None:
            state[name] = np.array(_whole(x)).reshape(shape)
    step = None if step is None else int(step)
    return {**tensor, "group": groups.index(group), "step": step, "state": state}


def _whole(x: Any) -> np.ndarray:
    """An export asks for all of a sharded array, and so is made by every process."""
    return host(backend_of(x)._gathered(x) if is_sharded(x) else x)


def _group(group: Group) -> Tree:
    rule, rates = group.rule, None
    if rate_of(group) is not None and not has_formula(group):
        rates = upcoming(group)
        rule = rule.replace(lr=float(rates[0]))
    return {"rule": to_config(rule), "count": group.count, "rates": rates, "shared": group.shared}


def read_run(run: Any, classes: Iterable[type] = ()) -> ExportedRun:
    """Check a run, or the snapshot file of one. Its rules may be of the unregistered `classes`."""
    try:
        tree = snapshot.load(run) if isinstance(run, str | os.PathLike) else run
    except SnapshotError as error:
        raise PortError(
            f"Expected the snapshot of a run; a pickle is never loaded. {error} {_CHECKPOINTS}"
        ) from error
    if not isinstance(tree, Mapping) or str(tree.get("format")) != FORMAT:
        got = "a dict without that mark" if isinstance(tree, Mapping) else describe_array(tree)
        raise PortError(
            f"Expected a run, as export_run gives it, or the path of its snapshot, but got {got}. "
            + _CHECKPOINTS
        )
    check_version("The run", tree.get("version"), VERSION, PortError)
    try:
        return _parsed(tree, classes)
    except DAMAGE as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise PortError(f"The run cannot be read: {fault}. Export it again.") from error


def _parsed(tree: Tree, classes: Iterable[type]) -> ExportedRun:
    given, optimizer, groups = tree["optimizer"], None, []
    if given is not None:
        optimizer = OptimizerInfo(str(given["name"]), {}, lambda tensor: {})
        optimizer.caveats = [str(x) for x in given["caveats"]]
        optimizer.sees_clipping = bool(given["sees_clipping"])
        groups = [_parsed_group(x, classes) for x in given["groups"]]
    model = Model(str(tree["framework"]), {}, {}, bool(tree["ordered"]))
    model.ported = tree["version"] > 1 and bool(tree["ported"])
    held: dict[tuple[str, str], Held] = {}
    for name, layer in tree["layers"].items():
        if layer["kind"] not in KINDS or not layer["tensors"]:
            raise ValueError(f"layer {name!r} is empty or of an unknown kind, {layer['kind']!r}")
        for role, x in layer["tensors"].items():
            if "tied" not in x:
                held[name, role] = one = _parsed_tensor(join(name, role), x, groups)
                flags = bool(x["parameter"]), bool(x.get("frozen"))
                spec = Spec(one.value.shape, dtype_name(one.value.dtype), *flags)
                model.tensors[join(name, role)] = spec
    _check_sources(held.values())
    for name, layer in tree["layers"].items():
        pieces = {}
        for role, x in layer["tensors"].items():
            owner = (x["tied"][0], x["tied"][1]) if "tied" in x else None
            if owner:
                held[name, role] = held[owner].transposed() if x["transposed"] else held[owner]
            shape = held[name, role].value.shape
            pieces[role] = Piece(join(*owner or (name, role)), Layout(shape, shape), owner)
        channels = None if layer["channels"] is None else max(int(layer["channels"]), UNCLEAR)
        settings, first = dict(layer["settings"]), bool(layer["channels_first"])
        if not isinstance(name, str) or any(map(is_array, leaves(settings))):
            raise ValueError(f"the name or settings of layer {name!r} are not plain values")
        if settings.get(OFFSET, 0) not in (0, 1):
            raise ValueError(f"the {OFFSET} of layer {name!r} is neither 0 nor 1")
        model.layers[name] = Layer(name, layer["kind"], pieces, settings, name, channels, first)
    return ExportedRun(model, held, optimizer, _count(tree["step"]))


def _parsed_tensor(place: str, given: Tree, groups: list[Group]) -> Held:
    held = Held(value := _numbers(given["value"]), str(given["source"]))
    if "layout" in given:
        held.layout, held.source_shape = _parsed_layout(place, given["layout"], value.shape)
    if "group" not in given:
        return held
    held.group, held.step = groups[given["group"]], _count(given["step"])
    held.state = state = {str(name): _numbers(x) for name, x in given["state"].items()}
    rule = held.group.rule
    if takes_matrices(rule) and held.layout is None:
        raise KeyError(f"layout of {place}")
    # A small stand-in shows which slots the rule keeps for each entry, and which as one number.
    first = rule._init_leaf(np, "", np.zeros([min(n, 2) for n in value.shape], np.float32))
    special = slot_shapes(rule, held.source_shape)
    for name, x in state.items():
        wide = np.ndim(first.get(name, x)) > 0 or (name == "v" and takes_matrices(rule))
        if x.shape != special.get(name, value.shape if wide else ()):
            raise ValueError(f"{place!r} is {list(value.shape)}, and its {name!r} {list(x.shape)}")
    used = [x for x in rule._leaf_slots("") if x != "step" and special.get(x, ()) is not None]
    if (lacking := [x for x in used if x not in state]) and (state or held.step):
        raise KeyError(f"{lacking[0]} of {place}")
    return held


def _parsed_layout(place: str, given: Tree, shape: Shape) -> tuple[Layout, Shape]:
    whole, factors = (tuple(map(operator.index, given[x])) for x in ("shape", "factors"))
    order = None if given["order"] is None else tuple(given["order"])
    layout = Layout(shape, factors, tuple(slice(*x) for x in given["slices"]), order)
    try:
        layout.read(np.broadcast_to(np.int8(0), whole))
    except DAMAGE as error:
        raise ValueError(f"the layout of {place!r} does not fit its value") from error
    return layout, whole


def _check_sources(held: Iterable[Held]) -> None:
    """Each tensor of the source must be there in full."""
    left: dict[tuple[str, Shape], int] = {}
    for x in held:
        if x.layout is not None:
            key = x.source, x.source_shape
            left[key] = left.get(key, math.prod(x.source_shape)) - x.value.size
    if partial := [source for (source, _), size in left.items() if size > 0]:
        raise KeyError(f"a part of {partial[0]}")


def _parsed_group(given: Tree, classes: Iterable[type]) -> Group:
    shared = {str(name): _numbers(x).reshape(()) for name, x in given["shared"].items()}
    sample = None if given["rates"] is None else _listed(_numbers(given["rates"]).reshape(-1))
    return Group(from_config(given["rule"], classes), _count(given["count"]), sample, shared)


def _numbers(x: Any) -> np.ndarray:
    if not is_array(x) or (values := host(x)).dtype.kind in "OSUMm":
        raise ValueError(f"it has {describe_array(x)} in place of an array of numbers")
    return values


def _listed(rates: np.ndarray) -> Sample:
    if not len(rates):
        raise ValueError("its list of learning rates is empty")
    return lambda start, length: rates[:length]


def _count(x: Any) -> int | None:
    if x is not None and not 0 <= int(x) < 2**31:
        raise ValueError(f"it has a step count of {x}")
    return None if x is None else int(x)
