"""Importing a run into a `Learner` or a bound optimizer, on any backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from agnostic import optim
from agnostic.backend import convert, get_backend
from agnostic.backend._internal import describe_array, dtype_name, is_array
from agnostic.errors import PortError
from agnostic.optim import Rule
from agnostic.optim._internal import classes_in
from agnostic.port._continuation import joined
from agnostic.port._describe import Modules, describe, modules_of, tree_units
from agnostic.port._findings import Findings, Remarks
from agnostic.port._forms import Unit, usual_form
from agnostic.port._model import Model, Spec
from agnostic.port._optimizer import OptimizerInfo, rule_groups
from agnostic.port._plan import ImportPlan
from agnostic.port._run import ExportedRun, read_run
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

    def optimizer(self, model: Model, problems: Remarks) -> OptimizerInfo:
        """Its optimizer, for the tensors of `model`."""
        paths = {name: path for name, path in self._paths.items() if name in model.tensors}
        groups, caveats = rule_groups(self.rule, paths, self._state["shared"], problems)
        self._trained = list(groups)
        return OptimizerInfo(
            "", groups, lambda name: {}, pattern=paths.__getitem__, caveats=caveats
        )

    def load(self, plan: ImportPlan) -> None:
        """Take on all that `plan` has."""
        backend = get_backend(self.leaves[0][2])
        planned, trees = set(plan.tensors), []
        for side, tree in enumerate(self._trees):
            leaves, structure = flatten(tree)
            for at, path in enumerate(structure.paths()):
                if (
                    is_array(old := leaves[at])
                    and (name := self._namer(parse_path(path), not side)) in planned
                ):
                    leaves[at] = backend.asarray(
                        plan.value(name), None, backend.device_of(old), copy=False
                    )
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

    The target's trees are those of `unpack`, or are named and laid out as in Flax. The other
    arguments are those of each adapter's `import_run`.
    """
    trainer = Trainer(target, lambda keys, own: ("" if own else "buffers: ") + format_path(keys))
    source, findings = read_run(run, classes_in(trainer.rule)), Findings()
    specs = {
        name: Spec(tuple(x.shape), dtype_name(x.dtype), own) for _, name, x, own in trainer.leaves
    }
    modules = modules_of((keys, name) for keys, name, _, _ in trainer.leaves)
    units = tree_units(modules, specs, _unpacked_units(source, modules))
    model = describe("jax", units, specs, roles, findings.problems, ordered=False)
    optimizer = trainer.optimizer(model, findings.problems)
    trainer.load(
        ImportPlan(source, model, optimizer, findings, names=names, approximate=approximate)
    )


def _unpacked_units(run: ExportedRun, modules: Modules) -> dict[str, Unit]:
    """The layers that have the names and roles of the run's, and so its layout."""
    units = {}
    for name, layer in run.model.layers.items():
        if name in modules and set(modules[name]) <= set(layer.pieces):
            conv = layer.kind.startswith("conv")
            form = f"{layer.kind}:window,in,out" if conv else usual_form(layer.kind, "jax")
            units[name] = Unit(name, form, {}, layer.settings, channels_first=layer.channels_first)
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
            trees[not own].setdefault(layer.name, {})[role] = held.value
            if own:
                rules[format_path([layer.name, role])] = held.group.rule if held.group else None
    params, buffers = convert(trees, backend, device=device)
    return params, buffers or None, joined(rules)
