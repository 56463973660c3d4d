"""`LaunchPlan`: a recipe laid out as scalar arithmetic on small arrays, with loops in between.

Scalars, such as the learning rate or a bias correction, are computed by NumPy for all tensors of a
batch at once. Only the work for each element is compiled, so a new schedule or a new setting needs
no new kernel. `StepPlan` and `StepEngine` are what a GPU, which keeps its scalars, has in common.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from agnostic.backend._internal import Commit, Tuning, finish
from agnostic.extend import Array, numpy_dtype
from agnostic_trace.fusion._loop import Loop, Pass
from agnostic_trace.fusion._passes import rounds
from agnostic_trace.fusion._recipe import GRAD, REDUCTIONS, Recipe, Value


class Scalars:
    """The scalar state: each slot of the leaves as one array over all leaves, and the shared."""

    def __init__(self, leaves: dict[tuple[str, str], Array], shared: dict[str, Array]) -> None:
        self.leaves, self.shared = leaves, shared


Combiner = Callable[[Sequence[tuple[str, int]]], Callable[[Array], None]]
"""Given the kind and the leaf of some reductions, it makes the call that turns this process's
results into those of the whole tensors, in place. They come as the 64-bit words of float64."""


class StepPlan(ABC):
    """One recipe, ready to run on certain tensors."""

    recipe: Recipe

    @abstractmethod
    def tune(self, hyperparams: int, constants: Sequence[float]) -> None:
        """Take the recipe's constants, which follow this many hyperparameters."""

    @abstractmethod
    def point(self, gradients: np.ndarray) -> None:
        """Take the address of each leaf's gradient."""

    @abstractmethod
    def prepare(self, hyperparams: Sequence[Any]) -> Commit:
        """Do what changes nothing of a step, and return the rest."""


class StepEngine(ABC):
    """Runs recipes on one device."""

    name: str
    tuning: Tuning | None = None
    """One of `tunings`, for the plans that are made from now on."""
    combiner: Combiner | None = None
    """Set if the tensors are parts of ones that are split among processes."""

    @abstractmethod
    def plan(
        self, recipe: Recipe, sizes: np.ndarray, addresses: dict[str, np.ndarray], state: Scalars
    ) -> StepPlan:
        """The plan for tensors of `sizes` whose arrays are at `addresses`, by name.

        Raises `BackendError` if the recipe cannot be compiled.
        """

    def keep(self, x: np.ndarray) -> Array:
        """`x` where the scalars are computed."""
        return x

    def vector_bits(self, loop: Loop) -> int | None:
        """As `Stepper._vector_bits`, for one loop."""
        return None

    def tunings(self) -> list[Tuning]:
        """As `Stepper._tunings`."""
        return []


class Launch(ABC):
    """A loop over some tensors, with the tables that it reads."""

    scalars: np.ndarray
    """float64 [scalar, tensor]"""

    @abstractmethod
    def point(self, row: int, addresses: np.ndarray) -> None:
        """Fill one row of the address table."""

    @abstractmethod
    def reduced(self, row: int) -> np.ndarray:
        """One of the loop's reductions, for each tensor, once the loop has run."""


class Launcher(StepEngine):
    """An engine that runs only the loops."""

    def plan(
        self, recipe: Recipe, sizes: np.ndarray, addresses: dict[str, np.ndarray], state: Scalars
    ) -> StepPlan:
        return LaunchPlan(recipe, self, sizes, addresses, state)

    @abstractmethod
    def prepare(self, loop: Loop, sizes: np.ndarray) -> Launch:
        """A launch for tensors of these sizes. Raises `BackendError` if the loop cannot compile."""

    @abstractmethod
    def job(self, launches: Sequence[Any]) -> Commit:
        """The call that runs independent launches. Called again, it does only what is left."""


class LaunchPlan(StepPlan):
    def __init__(
        self,
        recipe: Recipe,
        engine: Launcher,
        sizes: np.ndarray,
        addresses: dict[str, np.ndarray],
        state: Scalars,
    ) -> None:
        self.recipe, self._engine, self._state = recipe, engine, state
        self._members = [np.array(batch) for batch in recipe.batches]
        self._sizes = sizes
        values, depths = recipe.values, recipe.depths()
        needed = recipe.needed(index for _, _, index in recipe.stores)
        self._gradient_rows: list[tuple[Launch, int, np.ndarray]] = []
        scalars = [
            i for i in needed if not values[i].per_element and values[i].op not in REDUCTIONS
        ]
        self._rounds = [
            (
                [index for index in scalars if depths[index] == depth],
                [
                    (self._launch(made, batch, addresses), made, ends)
                    for batch, made, ends in passes
                ],
            )
            for depth, passes in enumerate(rounds(recipe))
        ]

    def _launch(self, made: Pass, batch: int, addresses: dict[str, np.ndarray]) -> Launch:
        members = self._members[batch]
        launch = self._engine.prepare(made.loop, self._sizes[members])
        for row, name in enumerate(made.arrays):
            if name == GRAD:
                self._gradient_rows.append((launch, row, members))
            else:
                launch.point(row, addresses[name][members])
        return launch

    def tune(self, hyperparams: int, constants: Sequence[float]) -> None:
        """Work out, once, all that depends on the constants alone."""
        values = self.recipe.values
        self._hyperparams: list[float] = []
        self._known: list[Any] = [None] * len(values)
        self._program = []
        for scalars, passes in self._rounds:
            calls = []
            for index in scalars:
                value = values[index]
                if value.op == "number" and value.detail >= hyperparams:
                    value = value._replace(
                        op="literal", detail=constants[value.detail - hyperparams]
                    )
                function = self._function(value)
                operands = [self._known[arg] for arg in value.args]
                if value.op in ("load", "number") or any(x is None for x in operands):
                    calls.append((index, function, _picker(value.args)))
                else:
                    with np.errstate(all="ignore"):
                        self._known[index] = function(*operands)
            fills = []
            for launch, made, _ in passes:
                for row, index in enumerate(made.scalars):
                    if self._known[index] is None:
                        fills.append((launch.scalars[row], index))
                    else:
                        launch.scalars[row] = self._known[index]
            results = [
                (index, launch, row, numpy_dtype(values[index].dtype))
                for launch, _, reductions in passes
                for row, index in enumerate(reductions)
            ]
            launches, read = [x[0] for x in passes], self._reader(results)
            self._program.append((calls, fills, launches, results, read))

    def _reader(self, results: list[Any]) -> Callable[[], list[np.ndarray]]:
        """The call that gives a round's reductions, of the whole tensors."""

        def read() -> list[np.ndarray]:
            return [launch.reduced(row) for _, launch, row, _ in results]

        if self._engine.combiner is None or not results:
            return read
        values, batches = [self.recipe.values[x[0]] for x in results], self.recipe.batches
        members = [batches[value.batch or 0] for value in values]
        pairs = zip(values, members, strict=True)
        combine = self._engine.combiner([(x.op, leaf) for x, leaves in pairs for leaf in leaves])
        ends = np.cumsum([len(leaves) for leaves in members])[:-1]

        def combined() -> list[np.ndarray]:
            joined = np.concatenate(read())
            combine(joined.view(np.int64))
            return np.split(joined, ends)

        return combined

    def point(self, gradients: np.ndarray) -> None:
        for launch, row, members in self._gradient_rows:
            launch.point(row, gradients[members])

    def prepare(self, hyperparams: Sequence[float]) -> Commit:
        """Run a step up to its last round, the only one that writes, and return that."""
        known, self._hyperparams[:] = self._known.copy(), hyperparams
        with np.errstate(all="ignore"):
            for calls, fills, launches, results, read in self._program:
                for index, function, operands in calls:
                    known[index] = function(*operands(known))
                for row, index in fills:
                    row[...] = known[index]
                job = self._engine.job(launches)
                if results:
                    finish(job)  # or its threads could still be at work in the next step
                    for (index, _, _, dtype), x in zip(results, read(), strict=True):
                        known[index] = x.astype(dtype)
        return functools.partial(self._commit, known, job)

    def _commit(self, known: list[Any], job: Commit) -> None:
        for batch, name, index in self.recipe.stores:
            value = self.recipe.values[index]
            if batch is None:
                self._state.shared[name] = known[index]
            elif not value.per_element:
                self._state.leaves[name, value.dtype][self._members[batch]] = known[index]
        job()

    def _function(self, value: Value) -> Callable[..., Any]:
        """It does not refer to the plan, which would then wait for the cycle collector."""
        dtype, detail = numpy_dtype(value.dtype), value.detail
        hyperparams, state, sizes = self._hyperparams, self._state, self._sizes
        if value.op == "literal":
            return lambda: np.asarray(detail).astype(dtype)
        if value.op == "number":  # a flag may be an array of the framework
            return lambda: np.asarray(float(hyperparams[detail]), dtype)
        if value.op == "astype":
            return lambda x: x.astype(dtype)
        if value.op == "total":
            counts = [self._count(self.recipe.values[arg]) for arg in value.args]
            return functools.partial(_total, counts)
        if value.op not in ("load", "size"):
            return getattr(np, value.op)
        if value.batch is None:
            return lambda: state.shared[detail]
        members = self._members[value.batch]
        if value.op == "size":
            return lambda: sizes[members].astype(dtype)
        return lambda: state.leaves[detail, value.dtype][members]

    def _count(self, value: Value) -> int:
        return 1 if value.batch is None else len(self._members[value.batch])


def _picker(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """The quickest function from a list to the sequence of its items at `positions`."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _total(counts: list[int], *parts: Array) -> Array:
    first, *others = [x.sum() if x.ndim else x * n for x, n in zip(parts, counts, strict=True)]
    return sum(others, first)
