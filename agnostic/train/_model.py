"""`ModelState`: parameters, buffers and their optimizer on a device, behind an engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Slots, compute_dtype, describe_array, is_array, is_sharded
from agnostic.distributed import Communicator
from agnostic.distributed._internal import (
    agree,
    first_ranks,
    layout_of,
    on_every_rank,
    rank_device,
)
from agnostic.errors import DataError, OptimError
from agnostic.optim import Accumulate, Clip, Execution, LossScale, Rule
from agnostic.optim._internal import (
    Parameters,
    fitting,
    flag,
    metric_followers,
    needs_no_gradients,
    observed,
    rule_compiles,
    whole_number,
)
from agnostic.phase import DeterministicPhaseConfig
from agnostic.train._checkpoints import like
from agnostic.train._division import Division
from agnostic.train._engine import Engine
from agnostic.train._frozen import same_bits
from agnostic.train._fused_engine import FusedEngine
from agnostic.train._joining import JoinedBatches
from agnostic.train._mesh import MeshPlace, MeshSetup
from agnostic.train._metrics import MetricFunctions
from agnostic.train._more_passes import lowers_scale, taken_over
from agnostic.train._parallel import DataParallel, Devices, Ranks
from agnostic.train._phases import Phases
from agnostic.train._pure_engine import PureEngine, is_small
from agnostic.train._sharded_ranks import ShardedRanks
from agnostic.train._source import Place, ShardedPlace, Source
from agnostic.train._steps import TrainStep
from agnostic.train._train_step import Setup, TrainState
from agnostic.tree import Structure, flatten, to_paths
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree, describe


class ModelState:
    """What a `TrainLoop` trains. It runs on the backend and device of `params`.

    `custom` says that steps have an `optimize` of their own, which the bound optimizer cannot run.
    """

    sharded: bool
    """Whether the framework has spread a parameter or a buffer over a mesh."""
    place: Place
    """Where sources put their batches. On a mesh of several processes, `divided` takes them on."""

    def __init__(
        self,
        params: Tree,
        rule: Rule,
        *,
        buffers: Tree = None,
        metrics: MetricFunctions | None = None,
        accumulate: int = 1,
        devices: Sequence[str] | None = None,
        phases: DeterministicPhaseConfig | None = None,
        custom: bool = False,
        hessian_step: TrainStep | None = None,
        compile: bool = True,
        donate: bool = False,
        communicator: Communicator | None = None,
    ) -> None:
        self.communicator = world = communicator or Communicator()
        accumulate = whole_number("accumulate", accumulate, least=1)
        if not isinstance(rule, Rule):
            raise OptimError(
                f"Expected a rule, such as ag.optim.AdamW(lr=1e-3), but got {describe_array(rule)}."
            )
        rule, more = taken_over(rule, hessian_step)
        guarded = _guarded(rule, accumulate)
        # The state alone does not tell Adam from Adamax, whose slots have the same names.
        kinds = sorted({type(x).__name__ for x in guarded._walk() if not x._parts()})
        self.settings: dict[str, Any] = {"accumulate": accumulate, "rule": ", ".join(kinds)}
        tree = Parameters(guarded, params)
        backend, guarded = tree.backend, guarded._for_shapes(tree.shapes)
        if isinstance(devices, str):
            raise DataError(f"devices must be a list of names, such as [{devices!r}].")
        _check_buffers(buffers)
        given = to_paths({"params": params, "buffers": buffers})
        spread = {path: x for path, x in given.items() if is_sharded(x)}
        self.sharded = bool(spread)
        names = _devices(world, backend, devices, backend.device_of(tree.arrays[0]))
        if world.world_size > 1:
            layout = {**layout_of("parameter", params), **layout_of("buffer", buffers)}
            agree(world, layout, rule=guarded, phases=phases, devices=len(names), sharded=[*spread])
            if len(names) > 1:
                raise DataError(
                    "A rank trains on one device. Start one rank for each, without devices=."
                )
        self.place, on_mesh = Place(backend, names[0]), None
        if spread:
            _check_sharded(devices, phases)
            self.place = ShardedPlace(backend, backend.device_of(next(iter(spread.values()))))
            on_mesh = MeshPlace.of(self.place, spread, world)
        self._ways_back = {} if on_mesh is None else on_mesh.ways_back(given)
        if on_mesh is not None and world.world_size == 1:
            self.place = on_mesh
        self.phases = None
        if phases is not None:
            if isinstance(rule, LossScale):
                raise OptimError(
                    "Phase training predicts gradients from earlier ones, whose scale LossScale "
                    "changes. Train without one of the two."
                )
            self.phases = Phases(
                phases, guarded, tree, self.place, compile=flag("compile", compile)
            )
            guarded = self.phases.rule
        kind, place = (Setup, self.place) if on_mesh is None else (MeshSetup, on_mesh)
        log_dtype, copy = compute_dtype(tree.arrays), not flag("donate", donate)
        setup = kind(place, guarded, metrics or {}, flag("compile", compile), log_dtype, more)
        self.setup = setup
        if world.world_size > 1:
            # First to the rank's own device, but not yet onto a mesh, where it would be sharded.
            model = (params, buffers) if on_mesh else self._taken((params, buffers), copy=False)
            params, buffers = _first_ranks(world, model)
            copy &= self.sharded
        params, buffers = self._taken((params, buffers), copy=copy)
        parallel: DataParallel | None = None
        if on_mesh is not None:
            pass  # the compiler divides the work
        elif spread:
            parallel = ShardedRanks(setup, world, custom=custom)
        elif world.world_size > 1:
            parallel = Ranks(setup, world)
        elif len(names) > 1:
            self.settings["devices"] = len(names)
            parallel = Devices(setup, names, keep_each=custom)
        state = TrainState(params, buffers, None)
        self.engine = _engine_for(setup, state, parallel, self.phases, custom=custom)

    @property
    def execution(self) -> Execution:
        """How the optimizer runs, unless the model had to be run eagerly."""
        usual, reason = self.engine.execution, self.setup.fallback.reason
        if reason is None:
            return usual
        execution = Execution("eager")
        execution.engine, execution.reason = usual.engine, f"the model runs eagerly: {reason}"
        return execution

    def divided(self, source: Source) -> Division:
        """`source`, as this process of several goes through it."""
        if isinstance(place := self.setup.place, MeshPlace):
            return JoinedBatches(source, self.communicator, place)
        return Division(source, self.communicator, collective=self.sharded)

    def state(self) -> TrainState:
        """Everything, as the framework's own arrays, valid until the next step."""
        return tree_map(self.place.backend.unwrap, self.engine.state())

    def evaluated(self) -> tuple[Tree, Tree]:
        """The parameters to evaluate and the buffers, valid until the next step."""
        params, buffers, state = self.state()
        return self.setup.rule.eval_params(params, state), buffers

    def copied(self, tree: Tree) -> Tree:
        """A copy of `tree` on the model's device, as the framework's own arrays."""
        return tree_map(self.place.backend.unwrap, self._taken(tree, copy=True))

    def exported(self, params: Tree, buffers: Tree) -> tuple[Tree, Tree]:
        """A copy for the user, in which each array lies where the one that was given did."""
        leaves, structure = flatten(self.copied({"params": params, "buffers": buffers}))
        for at, path in enumerate(structure.paths() if self._ways_back else ()):
            if path in self._ways_back and leaves[at] is not None:
                leaves[at] = self._ways_back[path](leaves[at])
        found = structure.unflatten(leaves)
        return found["params"], found["buffers"]

    def load(self, saved: TrainState) -> None:
        """Load a copy of `saved`. An error changes nothing."""
        self._checked(saved)
        self.adopt(*flatten(self._taken(saved, copy=True, like=self.state())))

    def adopt(self, leaves: list[Any], structure: Structure) -> None:
        """`load` of a flattened `TrainState` whose arrays are donated.

        The list is emptied, so that an array which has to be converted is freed before the next is.
        """
        state = self._checked(structure.unflatten(leaves))
        (arrays, structure), seen = flatten(state), set[int]()
        del state, leaves[:]
        # The present arrays say how the new ones are sharded, so they have to stay for now.
        now = to_paths(self.state()) if self.sharded else {}
        with nullcontext() if self.sharded else self.engine.making_room():
            for at, path in enumerate(structure.paths()):
                if is_array(x := arrays[at]):
                    # Two paths are two arrays, even if they were saved as one.
                    model = {path: now.get(path)}
                    arrays[at] = self._taken({path: x}, copy=id(x) in seen, like=model)[path]
                    seen.add(id(x))
                    self.place.backend.wait(arrays[at])
            self.engine.load(structure.unflatten(arrays))

    def _checked(self, saved: TrainState) -> TrainState:
        """`saved` in the containers of this model, with the frozen arrays that are the same."""
        now, rule = self.state(), self.setup.rule
        params, buffers = self._like(saved.params, saved.buffers)
        tree = Parameters(rule, now.params)
        fitting(rule, tree, saved.opt_state, now.opt_state)
        leaves = flatten(params)[0]
        for at, (path, old) in enumerate(zip(tree.all_paths, tree.frame, strict=True)):
            if is_array(old) and not rule._trains(path) and same_bits(old, leaves[at]):
                leaves[at] = old
        return TrainState(tree.structure.unflatten(leaves), buffers, saved.opt_state)

    def fitted(self, params: Tree, buffers: Tree) -> tuple[Tree, Tree]:
        """A wrapped copy of saved parameters and buffers, in the containers of this model's."""
        return self._taken(self._like(params, buffers), copy=True, like=self.state()[:2])

    def _like(self, params: Tree, buffers: Tree) -> tuple[Tree, Tree]:
        now = self.engine.state()
        return like(now.params, params, "parameters"), like(now.buffers, buffers, "buffers")

    def observe(self, metric: Callable[[], float]) -> None:
        """Report an epoch's metric to the schedules that follow one, if there are any."""
        if metric_followers(self.setup.rule):
            state, value = self.engine.state().opt_state, metric()
            shared = {name: self.place.backend.to_numpy(x) for name, x in state["shared"].items()}
            numbers = {name: x.item() for name, x in shared.items()}
            for name, x in observed(self.setup.rule, numbers, value).items():
                shared[name] = np.asarray(x, shared[name].dtype)
            self.engine.load_opt_state({**state, "shared": shared})

    def repeat_accumulated(self, times: int) -> None:
        """Have each batch of an open group of `Accumulate` count so many `times`."""
        groups = [x for x in self.setup.rule._walk() if isinstance(x, Accumulate)]

        def scaled(slots: Slots, slot: str) -> Slots:
            sums = {x._name(slot) for x in groups}  # which a rule around them may give a prefix
            return {k: x * times if k.rpartition("/")[2] in sums else x for k, x in slots.items()}

        if groups:
            state = self.engine.state().opt_state
            leaves = {path: scaled(x, "gradient_sum") for path, x in state["leaves"].items()}
            shared = scaled(state["shared"], "weight_sum")
            self.engine.load_opt_state({"shared": shared, "leaves": leaves})

    def lowers_scale(self) -> bool:
        """Whether a step that is skipped with a finite loss is the loss scale finding its level."""
        to_host, slot = self.place.backend.to_host, self.engine._shared_slot
        return lowers_scale(self.setup.rule, lambda name: to_host(slot(name)))

    def _taken(self, tree: Tree, *, copy: bool, like: Tree = None) -> Tree:
        backend = self.place.backend
        moved = self.setup.place.put(tree, "the model", copy=copy, like=like)
        return tree_map(lambda x: backend.stop_gradient(x) if backend.owns(x) else x, moved)


def _engine_for(
    setup: Setup,
    state: TrainState,
    parallel: DataParallel | None,
    phases: Phases | None,
    *,
    custom: bool,
) -> Engine:
    """The fastest engine. `custom` says that steps have an `optimize`, which cannot be fused."""
    one_call = setup.compile and setup.backend.compiles_to_kernels and rule_compiles(setup.rule)
    whole = one_call and parallel is None and phases is None
    if custom or (whole and is_small(setup.backend, state)):
        return PureEngine(setup, state, parallel, phases, whole=whole)
    return FusedEngine(setup, state, parallel, phases)


def _devices(
    world: Communicator, backend: Backend, named: Sequence[str] | None, current: str
) -> list[str]:
    """Where to train. Parameters that every rank left on its default device were not placed."""
    if on_every_rank(world, bool(named) or current == backend.resolve_device(None)) and not named:
        return [rank_device(backend, None)]
    return [rank_device(backend, name) for name in named or [current]]


def _guarded(rule: Rule, accumulate: int) -> Clip:
    """The guard goes outermost, so that a bad batch does not spoil an accumulated sum."""
    if needs_no_gradients(rule):
        raise OptimError(
            f"{type(rule).__name__} evaluates the loss by itself, so it cannot train on batches "
            "here. Use rule.bind(params) and step it with the loss function."
        )
    if accumulate > 1 and isinstance(rule, LossScale):
        return rule.replace(rule=Accumulate(rule.rule, accumulate))
    if accumulate > 1:
        rule = Accumulate(rule, accumulate)
    return rule if isinstance(rule, Clip) else Clip(rule)


def _check_sharded(devices: Sequence[str] | None, phases: DeterministicPhaseConfig | None) -> None:
    if devices:
        raise DataError(
            "The parameters are sharded, so their mesh says where to train. Leave out devices=."
        )
    if phases is not None:
        raise OptimError(
            "Phase training keeps whole gradients on one device, so it cannot train sharded "
            "parameters. Leave out phases=, or do not shard the model."
        )


def _first_ranks(world: Communicator, tree: Tree) -> Tree:
    """Rank 0's values, but for sharded arrays, of which each rank has its own part."""
    leaves, structure = flatten(tree)
    whole = {path: x for path, x in to_paths(tree).items() if is_array(x) and not is_sharded(x)}
    first = first_ranks(world, whole)
    return structure.unflatten([*map(first.get, structure.paths(), leaves)])


def _check_buffers(buffers: Tree) -> None:
    for path, x in to_paths(buffers).items():
        if x is not None and not is_array(x):
            raise DataError(
                f"Buffers must be arrays, but {describe(path)} is {describe_array(x)}. "
                "Convert it with be.asarray."
            )
