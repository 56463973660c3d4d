"""`Model`: parameters, buffers and their optimizer on a device, behind the engine that fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from agnostic._fingerprint import digest
from agnostic.backend import Backend
from agnostic.backend._arrays import Array, describe_array, dtype_name, is_array
from agnostic.backend._registry import backend_of
from agnostic.distributed import Communicator
from agnostic.errors import DataError, OptimError
from agnostic.optim import Accumulate, Clip, Rule, Schedule
from agnostic.optim._execution import Execution
from agnostic.optim._parameters import Parameters
from agnostic.optim._pure import needs_no_gradients, rule_compiles
from agnostic.optim._restoring import fitting
from agnostic.optim._step import scoped
from agnostic.phase import DeterministicPhaseConfig
from agnostic.train._checkpoints import like
from agnostic.train._checks import flag, whole_number
from agnostic.train._devices import DevicesEngine
from agnostic.train._engine import Engine, StagedEngine
from agnostic.train._metrics import MetricFunctions, Names
from agnostic.train._passes import Held, Setup
from agnostic.train._phases import Phases
from agnostic.train._shares import RanksEngine, agreed_start
from agnostic.train._source import Batch, Place
from agnostic.train._step_optimizer import rated
from agnostic.train._steps import TrainStep
from agnostic.train._updates import BoundUpdate, PureUpdate
from agnostic.train._whole import WholeEngine, is_small
from agnostic.tree._path import describe
from agnostic.tree._structure import Structure, Tree, flatten, to_paths
from agnostic.tree._structure import map as tree_map


class Model:
    """What a `Loop` trains. It runs on the backend and device of `params`.

    `custom` says that steps have an `optimize` of their own, which the bound optimizer cannot run.
    """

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
        compile: bool = True,
        donate: bool = False,
        communicator: Communicator | None = None,
    ) -> None:
        self.communicator = world = communicator or Communicator()
        accumulate = whole_number("accumulate", accumulate, least=1)
        guarded = _guarded(rule, accumulate)
        # The state alone does not tell Adam from Adamax, whose slots have the same names.
        kinds = sorted({type(x).__name__ for x in guarded._walk() if not x._parts()})
        self.settings: dict[str, Any] = {"accumulate": accumulate, "rule": ", ".join(kinds)}
        tree = Parameters(guarded, params)
        backend = tree.backend
        if isinstance(devices, str):
            raise DataError(f"devices must be a list of names, such as [{devices!r}].")
        names = [backend.resolve_device(x) for x in devices or [backend.device_of(tree.arrays[0])]]
        self.place = Place(backend, names[0])
        self.phases = None
        if phases is not None:
            self.phases = Phases(
                phases, guarded, tree, self.place, compile=flag("compile", compile)
            )
            guarded = self.phases.rule
        wide = any(dtype_name(p.dtype) == "float64" for p in tree.arrays)
        log_dtype = "float64" if wide else "float32"
        setup = Setup(self.place, guarded, metrics or {}, flag("compile", compile), log_dtype)
        self.setup = setup
        self._untouched = True
        """Whether the optimizer's state is the first one, which can be made again."""
        self._prepared: dict[tuple[int, ...], Any] = {}
        _check_buffers(buffers)
        params, buffers = self._taken((params, buffers), copy=not flag("donate", donate))
        if world.world_size > 1:
            shared = {"rule": guarded, "phases": phases, "devices": len(names)}
            params, buffers = self._taken(agreed_start(world, params, buffers, shared), copy=False)
        held = Held(params, buffers, None)

        update = PureUpdate if custom else BoundUpdate
        one_call = compile and backend.compiles_to_kernels and rule_compiles(guarded)
        self._engine: Engine
        if world.world_size > 1:
            self._engine = RanksEngine(setup, held, update, self.phases, communicator=world)
        elif len(names) > 1:
            self.settings["devices"] = len(names)
            self._engine = DevicesEngine(setup, held, update, self.phases, devices=names)
        elif one_call and phases is None and (custom or is_small(backend, held)):
            self._engine = WholeEngine(setup, held)
        else:
            self._engine = StagedEngine(setup, held, update, self.phases)

    @property
    def execution(self) -> Execution:
        """How the optimizer runs, unless the model had to be run eagerly."""
        usual, reason = self._engine.execution, self.setup.fallback.reason
        if reason is None:
            return usual
        execution = Execution("eager")
        execution.engine, execution.reason = usual.engine, f"the model runs eagerly: {reason}"
        return execution

    def begin(self, step: int, index: int, key: np.ndarray) -> None:
        """Start a pass at its batch `index`. `key` is the root of its batches' keys."""
        clock = self._prepared.pop((step, index, *key.tolist()), None)
        self._engine.begin(self.setup.new_clock(step, index, key) if clock is None else clock)

    def prepare(self, step: int, key: np.ndarray) -> None:
        """Do some of the work of beginning the next pass, while the device is busy with this."""
        self._prepared = {(step, 0, *key.tolist()): self.setup.new_clock(step, 0, key)}

    def steps(self, step: TrainStep, batch: Batch, most: int, room: int) -> tuple[Names, int]:
        """See `Engine.steps`."""
        inputs = {"weight": batch.rows, "last": batch.last} if self.setup.accumulates else {}
        self._untouched = False
        return self._engine.steps(step, batch, inputs, most, room)

    def log(self) -> np.ndarray:
        return self._engine.log()

    def held(self) -> Held:
        """Everything, as the framework's own arrays, valid until the next step."""
        return tree_map(self.place.backend.unwrap, self._engine.held())

    def evaluated(self) -> tuple[Tree, Tree]:
        """The parameters to evaluate and the buffers, valid until the next step."""
        params, buffers, state = self.held()
        return self.setup.rule.eval_params(params, state), buffers

    def copied(self, tree: Tree) -> Tree:
        """A copy of `tree` on the model's device, as the framework's own arrays."""
        return tree_map(self.place.backend.unwrap, self._taken(tree, copy=True))

    def load(self, saved: Held) -> None:
        """Go on from a copy of `saved`. An error changes nothing."""
        self._checked(saved)
        self.adopt(*flatten(self._taken(saved, copy=True)))

    def adopt(self, leaves: list[Any], structure: Structure) -> None:
        """`load` of a flattened `Held` whose arrays are donated.

        The list is emptied, so that an array which has to be converted is freed before the next is.
        """
        held = self._checked(structure.unflatten(leaves))
        (arrays, structure), seen = flatten(held), set[int]()
        del held, leaves[:]
        with self._engine.without_state() if self._untouched else nullcontext():
            for at, path in enumerate(structure.paths()):
                if is_array(x := arrays[at]):
                    # Two paths are two arrays, even if they were saved as one.
                    arrays[at] = self._taken({path: x}, copy=id(x) in seen)[path]
                    seen.add(id(x))
                    self.place.backend.wait(arrays[at])
            self._engine.load(structure.unflatten(arrays))
            self._untouched = False

    def _checked(self, saved: Held) -> Held:
        """`saved` in the containers of this model, with the frozen arrays that are the same."""
        now, rule, backend = self.held(), self.setup.rule, self.place.backend
        params, buffers = self._like(saved.params, saved.buffers)
        tree = Parameters(rule, now.params)
        fitting(rule, tree, saved.state, now.state)
        leaves = flatten(params)[0]
        for at, (path, old) in enumerate(zip(tree.all_paths, tree.frame, strict=True)):
            if is_array(old) and not rule._trains(path) and _same(backend, old, leaves[at]):
                leaves[at] = old
        return Held(tree.structure.unflatten(leaves), buffers, saved.state)

    def fitted(self, params: Tree, buffers: Tree) -> tuple[Tree, Tree]:
        """A wrapped copy of saved parameters and buffers, in the containers of this model's."""
        return self._taken(self._like(params, buffers), copy=True)

    def _like(self, params: Tree, buffers: Tree) -> tuple[Tree, Tree]:
        now = self._engine.held()
        return like(now.params, params, "parameters"), like(now.buffers, buffers, "buffers")

    def observe(self, metric: Callable[[], float]) -> None:
        """Report an epoch's metric to the schedules that follow one, if there are any."""
        followers = [
            (prefix, lr)
            for _, prefix, lr in rated(self.setup.rule)
            if isinstance(lr, Schedule) and lr._slots()
        ]
        if followers:
            state, value = self._engine.held().state, metric()
            shared = {name: self.place.backend.to_numpy(x) for name, x in state["shared"].items()}
            for prefix, schedule in followers:
                numbers = {name: x.item() for name, x in scoped(prefix, shared).items()}
                for name, x in schedule._observe(numbers, value).items():
                    shared[prefix + name] = np.asarray(x, shared[prefix + name].dtype)
            self._engine.load_state({**state, "shared": shared})

    def _taken(self, tree: Tree, *, copy: bool) -> Tree:
        backend = self.place.backend
        moved = self.place.put(tree, "the model", copy=copy)
        return tree_map(lambda x: backend.stop_gradient(x) if backend.owns(x) else x, moved)


def _guarded(rule: Any, accumulate: int) -> Clip:
    """The guard goes outermost, so that a bad batch does not spoil an accumulated sum."""
    if not isinstance(rule, Rule):
        raise OptimError(
            f"Expected a rule, such as ag.optim.AdamW(lr=1e-3), but got {describe_array(rule)}."
        )
    if needs_no_gradients(rule):
        raise OptimError(
            f"{type(rule).__name__} evaluates the loss by itself, so it cannot train on batches "
            "here. Use rule.bind(params) and step it with the loss function."
        )
    if accumulate > 1:
        rule = Accumulate(rule, accumulate)
    return rule if isinstance(rule, Clip) else Clip(rule)


def _same(backend: Backend, ours: Array, saved: Array) -> bool:
    """Whether two arrays of one shape and dtype hold the same bits."""
    return digest(backend.to_host(ours)) == digest(backend_of(saved).to_host(saved))


def _check_buffers(buffers: Tree) -> None:
    for path, x in to_paths(buffers).items():
        if x is not None and not is_array(x):
            raise DataError(
                f"Buffers must be arrays, but {describe(path)} is {describe_array(x)}. "
                "Convert it with be.asarray."
            )
