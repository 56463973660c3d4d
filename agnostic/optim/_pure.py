"""The pure form of a rule: from users' trees to leaves and back.

This code runs inside `jax.jit`, `tf.function` and `torch.compile`, so it keeps to plain Python.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import (
    HALF,
    Array,
    Leaf,
    Namespace,
    Slots,
    Total,
    compute_dtype,
    dtype_name,
    is_array,
    plain_total,
)
from agnostic.errors import OptimError
from agnostic.optim._base import BaseRule
from agnostic.optim._changing import map_arrays
from agnostic.optim._parameters import RESIDUAL, Parameters
from agnostic.optim._precision import keeps_residual, narrow_leaf, wide_leaf
from agnostic.optim._settings import suggest
from agnostic.optim._state import read_state, state_tree
from agnostic.optim._step import (
    LIMIT,
    Outcome,
    StepContext,
    leaves_of,
    map_leaves,
    scalar_beside,
    with_room,
)
from agnostic.tree._internal import Tree


def init(rule: BaseRule, params: Tree) -> Tree:
    tree = Parameters(rule, params)
    rule = tree.rule
    tree.introduce(rule)
    arrays = [tree.backend.stop_gradient(p) for p in tree.arrays]
    return state_tree(tree, *first_state(rule, tree.backend, tree.paths, arrays), tree.returned)


def update(
    rule: BaseRule, params: Tree, grads: Tree, state: Tree, inputs: dict[str, Any]
) -> tuple[Tree, Tree]:
    tree = Parameters(rule, params)
    backend, rule = tree.backend, tree.rule
    states, shared = read_state(rule, tree, state)
    omitted = grads is None and needs_no_gradients(rule)
    given = [None] * len(states) if omitted else tree.gradients(grads)
    leaves = [Leaf(*row) for row in zip(tree.paths, tree.arrays, given, states, strict=True)]
    inputs = {name: x.item() if isinstance(x, np.generic) else x for name, x in inputs.items()}
    if (agreement := backend._agreement(tree.arrays)) is not None:
        inputs = agreement(step_inputs(rule, {}), inputs)
    inputs = {
        name: backend.wrap(x) if backend.owns(x) else x
        for name, x in step_inputs(rule, inputs).items()
    }
    try:
        leaves, shared = stepped(rule, tree, leaves, shared, inputs)
    except (RuntimeError, ValueError):
        backend._refuse_deleted((params, grads, state))
        raise
    new_state = state_tree(tree, [leaf.state for leaf in leaves], shared, tree.returned)
    return tree.rebuild([tree.returned(leaf.p) for leaf in leaves]), new_state


def eval_params(rule: BaseRule, params: Tree, state: Tree) -> Tree:
    tree = Parameters(rule, params)
    backend, xp, rule = tree.backend, tree.backend.xp, tree.rule

    def evaluated(leaf: Leaf) -> Leaf:
        p = xp.astype(rule._evaluated(xp, wide_leaf(xp, leaf)), leaf.p.dtype)
        return Leaf(leaf.path, p, None, {})

    leaves = leaves_of(tree.paths, tree.arrays, read_state(rule, tree, state)[0])
    return tree.rebuild([tree.returned(x.p) for x in map_leaves(backend, evaluated, leaves)])


def first_state(
    rule: BaseRule, backend: Backend, paths: list[str], arrays: list[Array]
) -> tuple[list[Slots], Slots]:
    """The first state of each leaf, and the first shared state."""
    xp, given = backend.xp, leaves_of(paths, arrays, [{} for _ in paths])

    def first(leaves: list[Leaf], shared: Slots, others: None) -> Outcome:
        states = [Leaf(x.path, None, None, first_leaf(rule, xp, x.path, x.p)) for x in leaves]
        return states, first_shared(rule, xp, [x.p for x in leaves])

    # Compiled, sharded state is made in its parts. A user's `init_leaf` might read a value.
    ours = True not in [part._any_shape for part in rule._walk()]
    leaves, shared = backend._keeping_shardings(first, given, compile=ours)(given, {}, None)
    return [leaf.state for leaf in leaves], shared


def first_leaf(rule: BaseRule, xp: Namespace, path: str, p: Array) -> Slots:
    if dtype_name(p.dtype) not in HALF:
        return rule._init_leaf(xp, path, p)
    wide = xp.astype(p, xp.float32)
    slots = rule._init_leaf(xp, path, wide)
    residual = keeps_residual(dtype_name(p.dtype), slots)
    return {**slots, RESIDUAL: xp.zeros_like(wide)} if residual else slots


def first_shared(rule: BaseRule, xp: Namespace, arrays: list[Array]) -> Slots:
    dtype = getattr(xp, compute_dtype(arrays))
    return {
        name: scalar_beside(xp, arrays[0], value, xp.int32 if isinstance(value, int) else dtype)
        for name, value in rule._shared_slots().items()
    }


def stepped(
    rule: BaseRule, tree: Parameters, leaves: list[Leaf], shared: Slots, inputs: dict[str, Any]
) -> Outcome:
    """`advance` by the backend's own calls."""
    xp = tree.backend.xp

    def step(leaves: list[Leaf], shared: Slots, others: Any) -> Outcome:
        inputs, settings = {**others[0], "parameters": tree}, list(others[1])
        whole = map_arrays(rule, lambda x: settings.pop(0)) if settings else rule
        return advance(whole, xp, plain_total(xp), leaves, shared, inputs)

    arrays: list[Array] = []
    kept = tree.backend._keeping_shardings(step, leaves)
    if kept is not step:  # it must be given every array that meets the leaves
        map_arrays(rule, arrays.append)
    return kept(leaves, shared, (inputs, arrays))


def advance(
    rule: BaseRule,
    xp: Namespace,
    total: Total,
    leaves: list[Leaf],
    shared: Slots,
    inputs: dict[str, Any],
) -> Outcome:
    """One step on leaves of any floating dtype. Every way of running a rule comes through here."""
    dtype = getattr(xp, compute_dtype([leaf.p for leaf in leaves]))
    step = StepContext(xp, total, shared[min(shared)], dtype, inputs)
    before = [wide_leaf(xp, leaf) for leaf in leaves]
    if rule._counts:
        period = min(rule._period(), LIMIT // 2)
        before = [Leaf(x.path, x.p, x.g, with_room(xp, x.state, period)) for x in before]
    after, shared = rule._apply(step, before, shared)
    return [narrow_leaf(xp, *row) for row in zip(leaves, before, after, strict=True)], shared


def rule_compiles(rule: BaseRule) -> bool:
    """Whether a step reads no value back, so that it can be traced."""
    return all([part._compiles for part in rule._walk()])  # noqa: C419 (for torch.compile)


def needs_no_gradients(rule: BaseRule) -> bool:
    """Whether a step takes the loss function, from which it can find the gradients itself."""
    return True in ["fn" in part._inputs() for part in rule._walk()]


def step_inputs(rule: BaseRule, given: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a step, with defaults for those not given."""
    inputs = {name: x for part in rule._walk() for name, x in part._inputs().items()}
    for name, value in given.items():
        if name not in inputs:
            raise OptimError(
                f"A step of {type(rule).__name__} takes no argument {name!r}. "
                f"{suggest(name, inputs)}"
            )
        amount = name == "weight" or isinstance(inputs[name], bool)
        if is_array(value):
            fits = tuple(value.shape) == ()
        else:
            fits = isinstance(value, (int, float)) and (not amount or 0 <= value < float("inf"))
        if isinstance(inputs[name], (int, float)) and not fits:
            wanted = "one finite number that is not negative" if amount else "one number"
            raise OptimError(f"A step needs {name} to be {wanted}, but got {value!r}.")
    return {**inputs, **given}
