"""`Binding`: a rule together with the parameters and state that it steps."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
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
    ParametersMoved,
    Slots,
    StepFunction,
    Stepper,
    StepSpec,
    Total,
    Tuning,
    is_array,
)
from agnostic.errors import BackendError, OptimError
from agnostic.optim import _pure
from agnostic.optim._base import BaseRule
from agnostic.optim._changing import (
    Label,
    SplitRule,
    count_hyperparams,
    edited,
    split_rule,
    with_settings,
)
from agnostic.optim._execution import Assign, CallStepper, Execution, choose
from agnostic.optim._parameters import Parameters, kept_sharding
from agnostic.optim._rates import read_back, with_rates
from agnostic.optim._state import (
    fitting,
    layout,
    migrated,
    overwritten,
    placed,
    split_state,
    state_tree,
)
from agnostic.optim._step import Outcome
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import Tree, describe_mismatch, flattener


class Binding:
    """What every stateful optimizer and native drop-in is a view of.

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
    _edited: frozenset[Label] | None = frozenset()
    """The settings that have changed, or `None` if the step could not be given them."""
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
        self.backend, self._bool = tree.backend, tree.backend.xp.bool
        tree.introduce(rule)
        self._compile, self._assign = compile, assign
        self.lock, self._commits = threading.RLock(), Commits()
        arrays = tree.arrays if assign else tree.joined(tree.take(donate=donate))
        self.tree.release()
        self._expect(tree.structure, tree.positions)
        self._start(rule, arrays, *self._first_state(rule, arrays))

    # Stepping

    def step(self, grads: Tree, inputs: dict[str, Any]) -> None:
        """Take one step with a tree of gradients."""
        with self.lock:
            if (found := self._flatten(grads)) is None:
                found, structure, positions = self.tree.locate(grads)
                self._expect(structure, positions)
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

    # Settings

    @property
    def rule(self) -> Any:
        """The rule, with the learning rates that are in force."""
        if self._rule_rates != self.rates:
            with self.lock:
                rates = list(self.rates)
                self._rule, self._rule_rates = with_rates(self._rule, rates), rates
        return self._rule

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

    def _hold(self, rule: BaseRule, split: SplitRule) -> None:
        self._rule, self._skeleton, self._changing = rule, split.skeleton, split.labels
        self.rates, self._rule_rates, self._numbers = split.rates, list(split.rates), split.numbers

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

    def _spec(
        self,
        skeleton: BaseRule,
        kinds: Any,
        arrays: list[Array],
        states: list[Slots],
        shared: Slots,
    ) -> StepSpec:
        rows = zip(self.tree.paths, arrays, states, strict=True)
        return StepSpec(
            [Leaf(path, p, None, slots) for path, p, slots in rows],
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
