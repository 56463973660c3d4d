"""The fused step on a GPU: a few launches for any number of tensors, and no wait for the device.

Each round of a recipe is a launch for its scalars, one for its loops, and one that gathers their
reductions. The step counts and all other scalars of the state stay on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import Commit, finish
from agnostic.extend import Array, StepSpec
from agnostic_trace.cuda._driver import Gpu, KernelCall
from agnostic_trace.cuda._loops import CHUNK, TABLES, Round
from agnostic_trace.cuda._scalars import PAGE_WORDS, ScalarProgram, Slot
from agnostic_trace.cuda._source import PRELUDE, THREADS
from agnostic_trace.fusion import (
    GRAD,
    Combiner,
    InPlaceStepper,
    Memory,
    Recipe,
    Scalars,
    StepEngine,
    StepPlan,
    chunk_table,
    rounds,
)


class CudaStepper(InPlaceStepper):
    """`stream()` gives the handle of the stream that the framework is using on `gpu`."""

    def __init__(
        self, backend: Backend, spec: StepSpec, memory: Memory, gpu: Gpu, stream: Callable[[], int]
    ) -> None:
        engine = CudaEngine(backend, backend.device_of(spec.leaves[0].p), memory, gpu, stream)
        super().__init__(backend, spec, memory, engine)


class CudaEngine(StepEngine):
    name = "cuda"

    def __init__(
        self, backend: Backend, device: str, memory: Memory, gpu: Gpu, stream: Callable[[], int]
    ) -> None:
        self._backend, self._device = backend, device
        self.addresses, self.gpu, self.stream = memory.addresses, gpu, stream
        self._chunked: dict[int, tuple[Array, list[int]]] = {}

    def keep(self, x: np.ndarray) -> Array:
        return self._backend.from_host(x, self._device, copy=True)

    def plan(
        self, recipe: Recipe, sizes: np.ndarray, addresses: dict[str, np.ndarray], state: Scalars
    ) -> StepPlan:
        return _CudaPlan(recipe, self, sizes, addresses, state)

    def upload(self, *tables: np.ndarray) -> tuple[Array, list[int]]:
        """One array in which `tables` follow each other, and their addresses."""
        array = self.keep(np.concatenate(tables).astype(np.int64))
        sizes = (8 * x.size for x in tables[:-1])
        return array, list(accumulate(sizes, initial=self.addresses([array])[0]))

    def chunked(self, sizes: np.ndarray, reductions: int) -> list[int]:
        """The first words of `Tables`. These tables are large, so all plans share them."""
        if reductions not in self._chunked:
            chunks, firsts = chunk_table(sizes, CHUNK)
            tables = sizes, np.append(firsts, len(chunks)), chunks[:, 0], chunks[:, 1]
            array, addresses = self.upload(*tables, _room(reductions * len(chunks)))
            self._chunked[reductions] = array, [sizes.size, len(chunks), *addresses]
        return self._chunked[reductions][1]

    def flag_address(self, x: Any) -> int:
        """Where a hyperparameter is, if it is an array on the device, and else 0."""
        backend = self._backend
        if type(x) in (float, int, bool) or not backend.owns(x):
            return 0
        return self.addresses([x])[0] if backend.device_of(x) == self._device else 0


class _CudaPlan(StepPlan):
    _calls: list[KernelCall]

    def __init__(
        self,
        recipe: Recipe,
        engine: CudaEngine,
        sizes: np.ndarray,
        addresses: dict[str, np.ndarray],
        state: Scalars,
    ) -> None:
        self.recipe, self._engine = recipe, engine
        names, all_rounds = sorted(addresses), rounds(recipe)
        loops = [Round(at, passes, [GRAD, *names]) for at, passes in enumerate(all_rounds)]
        widths = [max((len(x.reductions) for x in passes), default=0) for passes in all_rounds]
        first_rows = [0, *accumulate(widths)]
        results = {
            index: first + row
            for first, passes in zip(first_rows, all_rounds, strict=False)
            for made in passes
            for row, index in enumerate(made.reductions)
        }
        arrays: dict[Slot, Array] = dict([*state.shared.items(), *state.leaves.items()])
        slots = dict(zip(arrays, engine.addresses(list(arrays.values())), strict=True))
        scalars = ScalarProgram(recipe, all_rounds, results, slots)

        numbers = 1 + max((x.detail for x in recipe.values if x.op == "number"), default=-1)
        self._inbox = _room(2 * numbers + sizes.size)
        self._numbers = self._inbox[: 2 * numbers].reshape(numbers, 2)
        kinds = np.full((len(loops), sizes.size), -1)
        for row, loop in zip(kinds, loops, strict=True):
            for batch, kind in loop.kinds.items():
                row[list(recipe.batches[batch])] = kind
        read = max((len(x.made.scalars) for passes in all_rounds for x in passes), default=0)
        self._tables, own = engine.upload(
            _room(2 * numbers),
            np.concatenate([_room(sizes.size), *(addresses[name] for name in names)]),
            kinds.ravel(),
            *(_room(rows * sizes.size) for rows in (first_rows[-1], read)),
            *(_room(len(x)) for x in (scalars.phases, state.shared)),
            *scalars.tables(),
        )
        self._list_launches(scalars, loops, first_rows, engine.chunked(sizes, max(widths)) + own)
        self._early: list[tuple[list[KernelCall], Callable[[], None]]] = []
        """On parts of tensors: the launches of each round, and what combines its reductions."""
        if engine.combiner is not None:
            self._divide(
                engine.combiner, results, first_rows, self._tables[(own[3] - own[0]) // 8 :]
            )

    def _divide(
        self, combiner: Combiner, results: dict[int, int], first_rows: list[int], table: Array
    ) -> None:
        """Move all rounds but the last to `_early`. `table` starts with the `results`."""
        values, batches = self.recipe.values, self.recipe.batches
        leaves = range(sum(map(len, batches)))
        kinds = {
            (row, leaf): values[index].op
            for index, row in results.items()
            for leaf in batches[values[index].batch or 0]
        }
        calls = iter(self._calls)
        for (first, end), count in zip(pairwise(first_rows), self._counts[:-1], strict=False):
            cells = [(kinds.get((r, x), "sum"), x) for r in range(first, end) for x in leaves]
            rows = table[first * len(leaves) : end * len(leaves)]
            self._early.append((list(islice(calls, count)), partial(combiner(cells), rows)))
        self._calls = list(calls)

    def _list_launches(
        self, scalars: ScalarProgram, loops: list[Round], first_rows: list[int], tables: list[int]
    ) -> None:
        """Write the kernels, and list the launches of a step."""
        (tensors, chunks), name = tables[:2], "agnostic_scalars"
        lines = [PRELUDE, TABLES, *scalars.source(name)]
        launches: list[tuple[str, int, list[int]]] = []

        def run_scalars(phases: Sequence[int], start: int = 0, count: int = 0) -> None:
            launches.append((name, 1, [*tables, *phases, start, count, *[0] * PAGE_WORDS]))

        parts = np.split(self._inbox, range(PAGE_WORDS, self._inbox.size, PAGE_WORDS))
        for at, part in enumerate(parts):
            phases = scalars.starts[:2] if part is parts[-1] else (0, 0)
            run_scalars(phases, at * PAGE_WORDS, part.size)
        self._counts: list[int] = []
        """How many launches each round has."""
        for at, loop in enumerate(loops):
            if at:
                run_scalars(scalars.starts[at : at + 2])
            if loop.kinds:
                launches.append((f"agnostic_loop_{at}", chunks, tables))
                lines += loop.loop(launches[-1][0])
            if first_rows[at + 1] > first_rows[at]:
                launches.append((f"agnostic_gather_{at}", tensors, tables))
                lines += loop.gather(launches[-1][0], first_rows[at])
            self._counts.append(len(launches) - sum(self._counts))
        function = partial(self._engine.gpu.function, "\n".join(lines))
        self._calls = [
            KernelCall(function(x), blocks, THREADS, words) for x, blocks, words in launches
        ]
        self._pages = [
            (np.ctypeslib.as_array(call.words)[-PAGE_WORDS:][: part.size], part)
            for call, part in zip(self._calls, parts, strict=False)
        ]

    def tune(self, hyperparams: int, constants: Sequence[float]) -> None:
        own = self._numbers[hyperparams:, 0]
        own[:] = np.array(constants[: own.size], np.float64).view(np.int64)

    def point(self, gradients: np.ndarray) -> None:
        self._inbox[self._numbers.size :] = gradients

    def prepare(self, hyperparams: Sequence[Any]) -> Commit:
        engine, values = self._engine, self._numbers.view(np.float64)
        for at, x in enumerate(hyperparams[: len(values)]):
            flag = self._numbers[at, 1] = engine.flag_address(x)
            values[at, 0] = 0.0 if flag else float(x)
        for page, part in self._pages:
            page[:] = part
        for calls, combine in self._early:
            finish(engine.gpu.job(calls, engine.stream()))
            combine()
        return engine.gpu.job(self._calls, engine.stream())


def _room(words: int) -> np.ndarray:
    return np.zeros(words, np.int64)
