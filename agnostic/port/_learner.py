"""Moving a run into a `Learner` or a bound optimizer, and out of one, on any backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from agnostic import optim
from agnostic.backend import convert
from agnostic.backend._internal import describe_array, dtype_name, is_array, placed_like, widened
from agnostic.errors import PortError
from agnostic.optim import Rule
from agnostic.optim._internal import classes_in
from agnostic.port._continuation import joined, rescaled
from agnostic.port._describe import Modules, describe, modules_of, tree_units
from agnostic.port._findings import Findings, Remarks
from agnostic.port._forms import Unit, usual_form
from agnostic.port._graph._model import PortedModel
from agnostic.port._matrices import muon_ratio
from agnostic.port._model import OFFSET, UNKNOWN, Model, Spec, ported_model
from agnostic.port._optimizer import Group, OptimizerInfo, rule_groups
from agnostic.port._plan import ImportPlan
from agnostic.port._rates import ListedRates, upcoming
from agnostic.port._run import ExportedRun, read_run, write_run
from agnostic.port._traits import family
from agnostic.tree import flatten, format_path, parse_path, to_paths
from agnostic.tree._internal import Key, Tree

Namer = Callable[[tuple[Key, ...], bool], str]
"""The name of the tensor under some keys of the parameters or, if not, of the buffers."""


@runtime_checkable
class Continuing(Protocol):
    """What `ag.train.Learner`, which this package may not import, offers to an import."""

    def _standing(self) -> tuple[Rule, Tree, Tree, Tree]:
        """The rule, and the parameters, buffers and state that it has reached."""

    def _continue_from(self, params: Tree, buffers: Tree, state: Tree, updates: int) -> None:
        """Load these, as if `updates` updates had been made."""


def is_learner(x: Any) -> bool:
    """Whether `x` is an `ag.train.Learner`."""
    return isinstance(x, Continuing)


class Trainer:
    """A learner or a bound optimizer, as the target of an import."""

    def __init__(self, target: Any, namer: Namer) -> None:
        self._target = target
        if isinstance(target, Continuing):
            self.rule, *self._trees, self._state = target._standing()
        elif isinstance(target, optim.Optimizer):
            self.rule, self._trees = target.rule, [target.params, None]
            self._state = self._target.state_dict()
        else:
            raise PortError(
                "Expected an ag.train.Learner or what rule.bind gives, but got "
                f"{describe_array(target)}. A framework's model goes to its adapter's import_run."
            )
        self.leaves = [
            (keys := parse_path(path), namer(keys, not side), x, not side)
            for side, tree in enumerate(self._trees)
            for path, x in to_paths(tree).items()
            if is_array(x)
        ]
        self._paths = {name: format_path(keys) for keys, name, _, own in self.leaves if own}
        self._namer = namer
        self.specs = {
            name: Spec(tuple(x.shape), dtype_name(x.dtype), own) for _, name, x, own in self.leaves
        }

    def optimizer(self, model: Model, problems: Remarks) -> OptimizerInfo:
        """Its optimizer, for the tensors of `model`."""
        paths = {name: path for name, path in self._paths.items() if name in model.tensors}
        groups, caveats = rule_groups(self.rule, paths, self._state["shared"], problems)
        self._trained = list(groups)
        name, leaves = family(self.rule), self._state["leaves"]
        return OptimizerInfo(
            name, groups, lambda x: leaves[paths[x]], pattern=paths.__getitem__, caveats=caveats
        )

    def load(self, plan: ImportPlan) -> None:
        """Take on all that `plan` has."""
        planned, trees = set(plan.tensors), []
        for side, tree in enumerate(self._trees):
            leaves, structure = flatten(tree)
            for at, path in enumerate(structure.paths()):
                if (
                    is_array(old := leaves[at])
                    and (name := self._namer(parse_path(path), not side)) in planned
                ):
                    leaves[at] = placed_like(plan.value(name), old, copy=False)
            trees.append(structure.unflatten(leaves))
        slots = {self._paths[name]: plan.slots(name, residual=True) for name in self._trained}
        state = {
            "shared": plan.rule_shared(self._state["shared"]),
            "leaves": {**self._state["leaves"], **slots},
        }
        if isinstance(self._target, Continuing):
            self._target._continue_from(trees[0], trees[1], state, plan.run.step or 0)
        else:
            self._target.load_state_dict(state)
            self._target.params = trees[0]


def import_run(
    run: Any, target: Any, *, names: Any = None, roles: Any = None, approximate: bool = False
) -> None:
    """Continue `run`, or the snapshot at that path, in a `Learner` or a bound optimizer.

    The target's trees are the `params` and `buffers` of a model that was ported from the run's
    source, or those of `unpack`, or are named and laid out as in Flax. The other arguments are
    those of each adapter's `import_run`.
    """
    trainer = Trainer(target, lambda keys, own: ("" if own else "buffers: ") + format_path(keys))
    source, findings = read_run(run, classes_in(trainer.rule)), Findings()
    if names is None and roles is None and _is_ported(trainer, source):
        trainer = Trainer(target, _flat_name)
        model = ported_model(trainer.specs)
    else:
        modules = modules_of((keys, name) for keys, name, _, _ in trainer.leaves)
        units = tree_units(modules, trainer.specs, _unpacked_units(source, modules))
        model = describe("jax", units, trainer.specs, roles, findings.problems, ordered=False)
    optimizer = trainer.optimizer(model, findings.problems)
    trainer.load(
        ImportPlan(source, model, optimizer, findings, names=names, approximate=approximate)
    )


def export_run(trainer: Any) -> Tree:
    """The run of a `Learner` or a bound optimizer that trains a ported model.

    The `import_run` of the source's adapter gives it back to the source model and its optimizer.
    """
    found, findings = Trainer(trainer, _flat_name), Findings()
    if nested := [format_path(keys) for keys, *_ in found.leaves if not _is_flat(keys)]:
        raise PortError(
            "Expected the flat params and buffers of a ported model, keyed by name, but got a "
            f"tensor at {nested[0]!r}."
        )
    model, arrays = ported_model(found.specs), {name: x for _, name, x, _ in found.leaves}
    return write_run(model, arrays.__getitem__, found.optimizer(model, findings.problems), findings)


def rule_of(run: Any, model: PortedModel | None = None) -> Rule:
    """The rule of `run`, with its schedule and parameter groups, for a port of its source.

    Pass the ported `model` if its export froze parameters that the source itself does not. Of a
    schedule whose formula is unknown the rule has the rates that the run lists, with a warning.
    """
    if not isinstance(model, PortedModel | None):
        raise PortError(f"Expected a ported model, but got {describe_array(model)}.")
    source, findings, left_out = read_run(run), Findings(), set(model.frozen if model else ())

    @functools.cache
    def scheduled(group: Group) -> Rule:
        if group.sample is None:
            return group.rule
        lr = ListedRates(upcoming(group), group.count or 0)
        findings.notes.add(
            f"The formula of the run's schedule is not known. The rule has its next "
            f"{len(lr.rates):,} rates, and then stays at the last. For a longer run, give the rule "
            "the schedule."
        )
        return group.rule.replace(lr=lr)

    rules = {}
    for layer, role, piece in source.model.pieces():
        held, spec = source.held[layer.name, role], source.model.tensors[piece.tensor]
        if held.source not in left_out and (held.group or (spec.parameter and not spec.frozen)):
            rules[format_path([held.source])] = scheduled(held.group) if held.group else None
    if (rule := joined(rules)) is None:
        raise PortError("The run has no optimizer. Pass it to export_run, beside the model.")
    findings.report()
    return rule


def _flat_name(keys: tuple[Key, ...], own: bool) -> str:
    return str(keys[0]) if keys else ""


def _is_flat(keys: tuple[Key, ...]) -> bool:
    return len(keys) == 1 and isinstance(keys[0], str)


def _is_ported(trainer: Trainer, run: ExportedRun) -> bool:
    """Whether the trees are flat, with keys that can only be the names of the run's source."""
    if not all(_is_flat(keys) for keys, *_ in trainer.leaves):
        return False
    names = {str(keys[0]) for keys, _, _, own in trainer.leaves if own}
    sources = {held.source for held in run.held.values()}
    return run.model.ported or names <= sources or any("." in x for x in names & sources)


def _unpacked_units(run: ExportedRun, modules: Modules) -> dict[str, Unit]:
    """The layers that have the names and roles of the run's, and so its layout."""
    units = {}
    for name, layer in run.model.layers.items():
        if name in modules and set(modules[name]) <= set(layer.pieces):
            conv = layer.kind.startswith("conv")
            form = f"{layer.kind}:window,in,out" if conv else usual_form(layer.kind, "jax")
            form = "array" if layer.kind == UNKNOWN else form  # which `unpack` left as it was
            settings = {k: x for k, x in layer.settings.items() if k != OFFSET}
            units[name] = Unit(name, form, {}, settings, channels_first=layer.channels_first)
    return units


def unpack(
    run: Any, backend: Any = "numpy", *, device: str | None = None
) -> tuple[Tree, Tree, Any]:
    """The parameters and buffers of `run` as ``{layer: {role: array}}``, and its rule.

    They are what a `Learner` is made from; `import_run` then gives it the optimizer's state. The
    rule is None if the run has no optimizer. Where the formula of the run's schedule is unknown,
    the rule has the next rate as a number, and `import_run` will ask for the schedule.
    """
    source = read_run(run)
    trees: tuple[Tree, Tree] = {}, {}
    rules: dict[str, Rule | None] = {}
    for layer, role, piece in source.model.pieces():
        if not piece.tied and role != "count":
            held = source.held[layer.name, role]
            own = held.group is not None or source.model.tensors[piece.tensor].parameter
            value, rule = held.value, held.group.rule if held.group else None
            if role == "scale" and layer.settings.get(OFFSET):
                value = value.astype(widened(dtype_name(value.dtype))) + 1
            if rule is not None:
                rule = rescaled(rule, muon_ratio(rule, held.source_shape, rule, value.shape))
            trees[not own].setdefault(layer.name, {})[role] = value
            if own:
                rules[format_path([layer.name, role])] = rule
    params, buffers = convert(trees, backend, device=device)
    return params, buffers or None, joined(rules)
