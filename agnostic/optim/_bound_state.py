"""`BoundState`: the parameters and state of a rule, held by the stepper that suits them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from agnostic.backend._internal import (
    HALF,
    Array,
    Commit,
    Commits,
    Leaf,
    Namespace,
    Slots,
    StepFunction,
    Stepper,
    StepSpec,
    Total,
    Tuning,
)
from agnostic.errors import OptimError
from agnostic.optim import _pure
from agnostic.optim._base import BaseRule
from agnostic.optim._changing import (
    Label,
    SplitRule,
    count_hyperparams,
    split_rule,
    with_settings,
)
from agnostic.optim._execution import Assign, CallStepper, Execution, choose
from agnostic.optim._parameters import Parameters, kept_sharding
from agnostic.optim._rates import read_back, with_rates
from agnostic.optim._state import (
    fitting,
    overwritten,
    placed,
    split_state,
    state_tree,
)
from agnostic.optim._step import Outcome, leaves_of
from agnostic.tree import flatten
from agnostic.tree._internal import Tree, describe_mismatch


class BoundState:
    """Reads and loads them. A load starts a stepper, or hands the arrays to the present one.

    With `assign`, which writes one array into another, the given arrays are the parameters for
    good, on every path. A call that raises an error has changed nothing, and one that is
    interrupted has changed all or nothing. No step runs while another thread holds `lock`.
    """

    rates: list[float]
    """The learning rates that are numbers, in the order of `Rule._walk`. They may be set."""
    _rule: BaseRule
    _rule_rates: list[float]
    execution: Execution
    _stepper: Stepper
    _skeleton: BaseRule = BaseRule()
    """The rule without its rates, which is what the stepper runs."""
    _changing: frozenset[Label] = frozenset()
    """The other settings that `_skeleton` lacks. The step is given them as `_numbers`."""
    _numbers: list[float]
    tuning: Tuning | None = None

    def __init__(
        self,
        rule: BaseRule,
        params: Tree,
        *,
        donate: bool = False,
        compile: bool = True,
        assign: Assign | None = None,
    ) -> None:
        self.tree = tree = Parameters(read_back(rule), params)
        rule = tree.rule
        self.backend = tree.backend
        tree.introduce(rule)
        self._compile, self._assign = compile, assign
        self.lock, self._commits = threading.RLock(), Commits()
        arrays = tree.arrays if assign else tree.joined(tree.take(donate=donate))
        self.tree.release()
        self._start(rule, arrays, *self._first_state(rule, arrays))

    @property
    def rule(self) -> Any:
        """The rule, with the learning rates that are in force."""
        if self._rule_rates != self.rates:
            with self.lock:
                rates = list(self.rates)
                self._rule, self._rule_rates = with_rates(self._rule, rates), rates
        return self._rule

    # Parameters and state

    def params(self) -> Tree:
        """The parameter tree. Its arrays are valid until the next step."""
        with self.lock:
            return self.tree.rebuild(self._settled().params())

    def param_leaves(self) -> list[Any]:
        """The leaves of `params()`, for the thread that steps."""
        leaves = self.tree.frame.copy()
        for position, p in zip(self.tree.positions, self._stepper.params(), strict=True):
            leaves[position] = p
        return leaves

    def holds(self, params: Tree) -> bool:
        """Whether `params` are the very arrays that `params()` gives."""
        (given, structure), (own, expected) = flatten(params), flatten(self.params())
        return structure == expected and all(a is b for a, b in zip(given, own, strict=True))

    def set_params(self, params: Tree) -> None:
        """Load a copy of other values for the same parameters, keeping the state."""
        with self.lock:
            arrays, reframe = self._taken(params, donate=False)
            if any(dtype in HALF for _, dtype in self.tree.expected):
                leaves, shared = self.leaves()
                states = overwritten(self.backend, leaves, arrays)
                self._start(self.rule, arrays, states, shared, reframe)
            else:
                self._commits.finish(partial(self._write, arrays, reframe))

    def _write(self, arrays: list[Array], reframe: Commit) -> None:
        self._stepper.write(arrays)
        reframe()

    def _taken(self, params: Tree, *, donate: bool) -> tuple[list[Array], Commit]:
        """The trained arrays among new `params`, and the call that puts the others in place."""
        tree = Parameters(self.rule, params)
        if mismatch := describe_mismatch(self.tree.all_paths, tree.all_paths):
            raise OptimError(f"The new parameters must have the old ones' paths: {mismatch}.")
        self.tree.check(tree.arrays)
        arrays = list(map(kept_sharding, tree.take(donate=donate), self._settled().params()))
        by_path = dict(zip(tree.all_paths, tree.release(), strict=True))
        frame = list(map(kept_sharding, map(by_path.get, self.tree.all_paths), self.tree.frame))
        return arrays, partial(setattr, self.tree, "frame", frame)

    def state(self) -> Tree:
        """The state tree. Its arrays are valid until the next step."""
        with self.lock:
            return state_tree(self.tree, *self._settled().state(), lambda x: x)

    def shared(self) -> Slots:
        """The shared state alone, which is quick to read."""
        with self.lock:
            return self._settled()._shared()

    def shared_slot(self, name: str) -> Array:
        """One entry of the shared state."""
        return self._stepper._shared_slot(name)

    def shared_number(self, name: str) -> Any:
        """`shared_slot`, or its value as a Python number if that needs no wait for a device."""
        return self._stepper._shared_number(name)

    def _settled(self) -> Stepper:
        """The stepper, between two steps even for a signal's handler that runs within one."""
        if self._commits.pending is not None:
            self._commits.pending()
        return self._stepper

    def load_state(self, state: Tree) -> None:
        """Load a copy of `state`, whose arrays may be of any backend."""
        with self.lock:
            arrays, given = self._arrays(), fitting(self.rule, self.tree, state, self.state())
            self._start(self.rule, arrays, *placed(self.backend, arrays, given, copy=True))

    def take_over(self, params: Tree, state: Tree) -> None:
        """Load these, which fit and whose arrays are donated. It allocates none of its own.

        The present parameters' memory is reused or freed, since whoever donated it may hold on.
        """
        with self.lock:
            values, reframe = self._taken(params, donate=True)
            arrays, given = self._arrays(), split_state(self.rule, self.tree, state)
            states, shared = placed(self.backend, arrays, given, copy=False)
            self._start(self.rule, arrays, states, shared, partial(self._write, values, reframe))
            self._stepper._discard(arrays)

    @contextmanager
    def without_state(self) -> Iterator[None]:
        """Free the state, to make room for `take_over`. Failing that, the state is reset."""
        with self.lock:
            arrays = self._arrays()
            spec = self._spec(self._skeleton, self._kinds, arrays, [{} for _ in arrays], {})
            bare = CallStepper(self.backend, spec, self._assign)
            try:
                self._stepper, self._skeleton = bare, BaseRule()
                yield
            finally:
                if self._stepper is bare:
                    self.reset_state()

    def reset_state(self) -> None:
        """Forget all steps, and keep the parameters."""
        with self.lock:
            arrays = self._arrays()
            self._start(self.rule, arrays, *self._first_state(self.rule, arrays))

    def leaves(self) -> Outcome:
        """The wrapped parameters with their state, and the shared state."""
        with self.lock:
            arrays, (states, shared) = self._arrays(), self._stepper.state()
        return [
            Leaf(path, self.backend.stop_gradient(p), None, self._wrapped(slots))
            for path, p, slots in zip(self.tree.paths, arrays, states, strict=True)
        ], self._wrapped(shared)

    def restart(self, edit: Callable[[], tuple[BaseRule, list[Leaf], Slots]]) -> None:
        """Load the rule, leaves and shared state that `edit` makes from `leaves()`."""
        with self.lock:
            rule, leaves, shared = edit()
            values, states = [leaf.p for leaf in leaves], [leaf.state for leaf in leaves]
            if self._assign is None:
                self._start(rule, values, states, shared)
            else:
                arrays = self._arrays()
                self._start(rule, arrays, states, shared, partial(self._assign, arrays, values))

    # Starting

    def _start(
        self,
        rule: BaseRule,
        arrays: list[Array],
        states: list[Slots],
        shared: Slots,
        also: Commit = lambda: None,
        trial: frozenset[Label] = frozenset(),
    ) -> bool:
        """Start from these. `also` is a change that must be made together with that, or not.

        The settings in `trial` become hyperparameters. If the step cannot then run as it does now,
        nothing changes and the result is false.
        """
        defaults, finish = _pure.step_inputs(rule, {}), self._commits.finish
        kinds = [rule._kind(path) for path in self.tree.paths]
        split = split_rule(rule, trial or self._changing)
        spec = self._spec(split.skeleton, kinds, arrays, states, shared)

        def commit(stepper: Stepper, execution: Execution) -> bool:
            self._stepper, self.execution = stepper, execution
            also()
            self._hold(rule, split)
            self._kinds, self._defaults = kinds, defaults
            return True

        def reloaded() -> bool:
            return self._stepper._reload(spec) and commit(self._stepper, self.execution)

        if split.skeleton == self._skeleton and finish(reloaded):
            return True
        if split.labels and not trial:
            split = split_rule(rule, frozenset())
            spec = self._spec(split.skeleton, kinds, arrays, states, shared)
        try:
            new, path = choose(self.backend, rule, spec, compile=self._compile, assign=self._assign)
        except Exception:
            if not trial:
                raise
            return False
        if trial and (path, path.engine) != (self.execution, self.execution.engine):
            return False
        if self.tuning is not None:
            new._tune(self.tuning)
        return finish(partial(commit, new, path))

    def _hold(self, rule: BaseRule, split: SplitRule) -> None:
        self._rule, self._skeleton, self._changing = rule, split.skeleton, split.labels
        self.rates, self._rule_rates, self._numbers = split.rates, list(split.rates), split.numbers

    def _spec(
        self,
        skeleton: BaseRule,
        kinds: Any,
        arrays: list[Array],
        states: list[Slots],
        shared: Slots,
    ) -> StepSpec:
        return StepSpec(
            leaves_of(self.tree.paths, arrays, states),
            shared,
            sum(count_hyperparams(skeleton)) + len(_pure.step_inputs(skeleton, {})),
            self.tree.validate,
            self.backend.xp,
            self._function(skeleton),
            kinds,
            self._commits.finish,
        )

    def _function(self, skeleton: BaseRule) -> StepFunction:
        names, tree = list(_pure.step_inputs(skeleton, {})), self.tree
        rates, numbers = count_hyperparams(skeleton)

        def function(
            xp: Namespace, total: Total, leaves: list[Leaf], shared: Slots, hyperparams: list[Any]
        ) -> Outcome:
            split = rates + numbers
            inputs = {**dict(zip(names, hyperparams[split:], strict=True)), "parameters": tree}
            rule = with_rates(skeleton, hyperparams[:rates])
            rule = with_settings(rule, xp, hyperparams[rates:split])
            return _pure.advance(rule, xp, total, leaves, shared, inputs)

        return function

    def _first_state(self, rule: BaseRule, arrays: list[Array]) -> tuple[list[Slots], Slots]:
        detached = [self.backend.stop_gradient(p) for p in arrays]
        return _pure.first_state(rule, self.backend, self.tree.paths, detached)

    def _arrays(self) -> list[Array]:
        params = self._settled().params()
        self.tree.check(params)
        return [self.backend.wrap(p) for p in params]

    def _wrapped(self, slots: Slots) -> Slots:
        return {name: self.backend.wrap(x) for name, x in slots.items()}
