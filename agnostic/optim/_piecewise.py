"""A step that is taken one tensor at a time, and the trial that tells whether a rule allows it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from agnostic.backend._internal import (
    Array,
    Commit,
    Leaf,
    ParametersMoved,
    Slots,
    StepFunction,
    Stepper,
)
from agnostic.optim import _pure
from agnostic.optim._binding import Binding
from agnostic.optim._execution import choose
from agnostic.optim._rates import with_rates
from agnostic.optim._state import placed
from agnostic.optim._step import Outcome
from agnostic.tree import flatten


class PiecewiseStepper(Stepper):
    """A stepper for each tensor of a binding, each with a copy of the shared state.

    While `early` is set, `step` takes only the tensors that are given a gradient. The next `step`
    without it takes all the others, and so ends what is one step for the rule.
    """

    early = False

    @classmethod
    def of(cls, binding: Binding) -> PiecewiseStepper:
        """The stepper of `binding`, which becomes one of these if it is not."""
        with binding.lock:
            if not isinstance(binding._stepper, cls):
                binding._stepper = cls(binding)
            return binding._stepper

    def __init__(self, binding: Binding) -> None:
        self.engine, self._backend, self._tree = (
            binding.execution.engine,
            binding.backend,
            binding.tree,
        )
        self._rule, self._options = binding.rule, (binding._compile, binding._assign)
        arrays, (states, shared) = binding._arrays(), binding._stepper.state()
        self._spec = binding._spec(
            binding._skeleton, binding._kinds, arrays, [{}] * len(states), {}
        )
        self._done: set[int] = set()
        self._before = shared
        self._pieces = [self._piece(index, slots, shared) for index, slots in enumerate(states)]

    def _piece(self, index: int, slots: Slots, shared: Slots) -> Stepper:
        whole, done, (compile, assign) = self._spec, self._done, self._options
        leaf = whole.leaves[index]

        def noted(commit: Commit) -> None:
            commit()
            done.add(index)

        spec = dataclasses.replace(
            whole,
            leaves=[leaf._replace(state={k: self._backend.wrap(x) for k, x in slots.items()})],
            shared=placed(self._backend, [leaf.p], ([{}], shared), copy=True)[1],
            validate=self._tree.only(index).validate,
            _kinds=[whole._kinds[index]],
            _finish=lambda commit: whole._finish(partial(noted, commit)),
        )
        return choose(self._backend, self._rule, spec, compile=compile, assign=assign)[0]

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        if not self._done:
            self._before = self._shared()
        for index, g in enumerate(grads):
            if (g is not None or not self.early) and index not in self._done:
                try:
                    self._pieces[index].step([g], hyperparams)
                except ParametersMoved:
                    self._tree.check(self.params())
                    (slots,), shared = self._pieces[index].state()
                    self._pieces[index] = self._piece(index, slots, shared)
                    self._pieces[index].step([g], hyperparams)
        if not self.early:
            self._done.clear()

    def params(self) -> list[Array]:
        return [piece.params()[0] for piece in self._pieces]

    def state(self) -> tuple[list[Slots], Slots]:
        return [piece.state()[0][0] for piece in self._pieces], self._shared()

    def _shared(self) -> Slots:
        return self._before if self._done else self._pieces[0]._shared()

    def write(self, params: list[Array]) -> None:
        for piece, p in zip(self._pieces, params, strict=True):
            piece.write([p])

    def _retune(self, function: StepFunction) -> None:
        for piece in self._pieces:
            piece._retune(function)
        self._spec = dataclasses.replace(self._spec, _function=function)


_SCALES = (1e-6, 1.0, 1.0, None, 1.0, 1e6)
"""Of the gradients in each round of the trial. At `None` the first tensor has no gradient."""
_LATE = 720720 * 2000 - 2
"""A step count just before one that is past any warm-up, and a multiple of any usual period."""


class _Coupled(Exception):
    """Ends the trial with its verdict."""


def coupling(binding: Binding) -> str | None:
    """Why the rule of `binding` cannot step one tensor at a time, if it cannot.

    The rule is tried on small stand-ins, both all together and each alone.
    """
    rule = with_rates(binding.rule, [rate or 1e-3 for rate in binding.rates])
    if None in _pure.step_inputs(rule, {}).values():
        return "it evaluates the loss itself"
    try:
        _Trial(binding, rule).run()
    except _Coupled as verdict:
        return str(verdict)
    except Exception as error:
        if any(part._across_leaves for part in rule._walk()):  # else it sees one tensor at a time
            return f"it sees all tensors, and could not be tried on small ones ({error!r})"
    return None


class _Trial:
    def __init__(self, binding: Binding, rule: Any) -> None:
        self._backend, self._rule, self._rng = binding.backend, rule, np.random.default_rng(0)
        self._inputs = {**_pure.step_inputs(rule, {}), "parameters": binding.tree}
        alike: dict[Hashable, list[tuple[str, tuple[int, ...]]]] = {}
        for path, (shape, _) in zip(binding.tree.paths, binding.tree.expected, strict=True):
            small = tuple([min(length, 4) for length in shape])
            alike.setdefault((rule._kind(path), len(shape)), []).append((path, small))
        self._shapes = dict(sorted(pair for pairs in alike.values() for pair in pairs[:2]))

    def run(self) -> None:
        paths, arrays = list(self._shapes), [self._drawn(x, 0.01) for x in self._shapes.values()]
        states, first = _pure.first_state(self._rule, self._backend, paths, arrays)
        for count in (0, _LATE):
            rows, shared = zip(paths, arrays, states, strict=True), _at(count, first)
            leaves = [Leaf(path, p, None, _at(count, slots)) for path, p, slots in rows]
            for scale in _SCALES:
                leaves, shared = self._compared(leaves, shared, scale)
        with suppress(ArithmeticError, RuntimeError, ValueError):  # `eigh` and others raise on NaN
            self._compared(leaves, shared, np.nan)

    def _compared(self, leaves: list[Leaf], shared: Slots, scale: float | None) -> Outcome:
        """A step in which the first gradient has this scale, and the others one near it."""
        scales = [scale, *[scale if scale and scale > 0 else 1.0] * (len(leaves) - 1)]
        leaves = [
            x._replace(g=size and self._drawn(self._shapes[x.path], size))
            for x, size in zip(leaves, scales, strict=True)
        ]
        together, new = self._step(leaves, shared)
        for leaf, wanted in zip(leaves, together, strict=True):
            (alone,), own = self._step([leaf], shared)
            results = [flatten([x.p, x.state, y])[0] for x, y in ((alone, own), (wanted, new))]
            for pair in zip(*results, strict=True):
                a, b = [self._backend.to_numpy(x).astype(np.float64) for x in pair]
                if not np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True):
                    raise _Coupled("its step for one tensor depends on the others")
        return together, new

    def _step(self, leaves: list[Leaf], shared: Slots) -> Outcome:
        def total(values: list[Array]) -> Array:
            raise _Coupled("it sums over all tensors, as for a global norm or a check for NaN")

        return _pure.advance(self._rule, self._backend.xp, total, leaves, shared, self._inputs)

    def _drawn(self, shape: tuple[int, ...], scale: float) -> Array:
        values = np.asarray(scale * self._rng.normal(size=shape), np.float32)
        return self._backend.wrap(self._backend.asarray(values, device="cpu"))


def _at(count: int, slots: Slots) -> Slots:
    counts = [name for name in slots if name.rpartition("/")[2] in ("step", "count")]
    return {**slots, **{name: slots[name] + count for name in counts}}
