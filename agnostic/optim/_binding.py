"""`Binding`: stepping a rule's bound state, and changing its settings between steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from agnostic.backend._internal import (
    Array,
    ParametersMoved,
    Tuning,
    is_array,
)
from agnostic.errors import BackendError, OptimError
from agnostic.optim import _pure
from agnostic.optim._base import BaseRule
from agnostic.optim._bound_state import BoundState
from agnostic.optim._changing import (
    Label,
    edited,
    split_rule,
)
from agnostic.optim._rates import read_back
from agnostic.optim._state import (
    layout,
    migrated,
)
from agnostic.tree import Structure
from agnostic.tree._internal import Tree, flattener


class Binding(BoundState):
    """What every stateful optimizer and native drop-in is a view of."""

    _edited: frozenset[Label] | None = frozenset()
    """The settings that have changed, or `None` if the step could not be given them."""

    def __init__(self, rule: BaseRule, params: Tree, **options: Any) -> None:
        super().__init__(rule, params, **options)
        self._bool = self.backend.xp.bool
        self._agreement = self.backend._agreement(self._stepper.params())
        self._expect(self.tree.structure, self.tree.positions)

    # Stepping

    def step(self, grads: Tree, inputs: dict[str, Any]) -> None:
        """Take one step with a tree of gradients."""
        with self.lock:
            if (found := self._flatten(grads)) is None:
                found, structure, positions = self.tree.locate(grads)
                self._expect(structure, positions)
            inputs = self.agreed(inputs)
            try:
                self.step_leaves([found[i] for i in self._picks], inputs)
            except OptimError:
                self.tree.locate(grads)  # a subtree in place of a leaf is best named by its paths
                raise

    def step_leaves(self, grads: Sequence[Array | None], inputs: dict[str, Any]) -> None:
        """Take one step with a gradient, or `None`, for each of `tree.paths`."""
        if self.backend._tracing():  # traced values would take the place of the state for good
            raise OptimError(
                "A bound optimizer cannot step inside jax.jit, tf.function, a CUDA graph or "
                "another transformation. Call opt.step(grads) outside it, or use rule.update "
                "inside."
            )
        with self.lock:
            hyperparams = self._hyperparams(inputs)
            try:
                self._stepper.step(grads, hyperparams)
            except ParametersMoved:
                self.load_state(self.state())
                self._stepper.step(grads, hyperparams)

    def agreed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A user's keywords for `step_leaves`, as all ranks that hold shards are to take them."""
        return inputs if self._agreement is None else self._agreement(self._defaults, inputs)

    def _expect(self, structure: Structure, positions: list[int]) -> None:
        """Read gradients quickly if they come in this tree, whose keys may be in any order."""
        self._flatten, self._picks = flattener(structure), positions

    @property
    def input_names(self) -> list[str]:
        """The keyword arguments that a step takes."""
        return list(self._defaults)

    def _hyperparams(self, inputs: dict[str, Any]) -> list[Any]:
        """The rates and the step's inputs. Arrays are read back and checked, except for flags."""
        backend, values = self.backend, self._defaults.copy()
        for name, x in inputs.items():
            flag = type(values.get(name)) is bool
            if flag and type(x) is bool:
                values[name] = x
            elif flag and backend.owns(x) and x.dtype == self._bool and x.shape == ():
                values[name] = backend.unwrap(x) if backend._wraps else x
            else:
                given = {name: backend.to_numpy(x).tolist() if is_array(x) else x}
                values[name] = _pure.step_inputs(self._skeleton, given)[name]
        return [*self.rates, *self._numbers, *values.values()]

    # Settings

    def set_rule(self, rule: BaseRule) -> None:
        """Change the settings. Slots that come with them start afresh."""
        with self.lock:
            rule = read_back(rule)._for_shapes(self.tree.shapes)
            if not self._kept_state(rule):
                arrays = self._arrays()
                if any(rule._trains(x) != self._rule._trains(x) for x in self.tree.all_paths):
                    raise OptimError("A setting cannot change which parameters are frozen.")
                fresh, old = self._first_state(rule, arrays), self._stepper.state()
                self._start(rule, arrays, *migrated(self.backend, arrays, fresh, old))

    def _kept_state(self, rule: BaseRule) -> bool:
        """Whether `rule` has been taken on with the state as it is, as if only numbers differ."""
        split = split_rule(rule, self._changing)
        same = split.skeleton == self._skeleton
        if not same or split.numbers != self._numbers:
            paths = dict(zip(self._kinds, self.tree.paths, strict=True)).values()  # one of a kind
            alike = layout(rule, paths) == layout(self._rule, paths)
            if not alike or len(split.rates) != len(self.rates):
                return False
        if not same and self._handed_over(rule):
            return True

        def retuned() -> bool:
            try:
                if not same:
                    self._stepper._retune(self._function(split.skeleton))
            except BackendError:
                return False
            self._hold(rule, split)
            return True

        return (same or not self._changing) and self._commits.finish(retuned)

    def _handed_over(self, rule: BaseRule) -> bool:
        """Whether the settings that have changed before are now hyperparameters of the step.

        That costs one new stepper, and spares a recording at each later change.
        """
        users = any(x._users_update for x in rule._walk())  # it might ask for a setting's type
        if self._edited is None or self.execution == "plain" or users:
            return False
        now = edited(self._rule, rule)
        labels, self._edited = self._changing | (now & self._edited), self._edited | now
        if not labels:
            return False
        leaves, shared = self.leaves()
        if not self._start(rule, self._arrays(), [x.state for x in leaves], shared, trial=labels):
            self._edited = None
        return self._edited is not None

    def tune(self, tuning: Tuning) -> None:
        """Share out the work in this way from now on, whatever settings change."""
        with self.lock:
            self._commits.finish(partial(self._tune, tuning))

    def _tune(self, tuning: Tuning) -> None:
        self._stepper._tune(tuning)
        self.tuning = tuning

    def adopt(self, other: Binding) -> None:
        """Become `other`, which is not used again. Views of this binding stay live."""
        with self.lock:
            vars(self).update({**vars(other), "lock": self.lock, "tuning": other.tuning})
