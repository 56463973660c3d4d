"""The state tree that users hold: writing it, checking it, and fitting it to a bound optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agnostic.backend import Backend
from agnostic.backend._internal import (
    Array,
    Leaf,
    Slots,
    blocked_shape,
    describe_array,
    dtype_name,
    is_array,
    placed_like,
    widened,
)
from agnostic.errors import OptimError
from agnostic.optim._base import BaseRule
from agnostic.optim._codes import decoded, encoded
from agnostic.optim._parameters import RESIDUAL, Parameters
from agnostic.optim._precision import keeps_residual, seed_slot, wide_slots
from agnostic.optim._step import CLEARED_AT, Outcome, leaves_of, prefixed, scoped, step_slot
from agnostic.tree._internal import Tree, describe, describe_mismatch


def state_tree(
    tree: Parameters, states: list[Slots], shared: Slots, each: Callable[[Array], Array]
) -> Tree:
    """The state as users see it, with `each` applied to every array."""
    return {
        "shared": {name: each(shared[name]) for name in sorted(shared)},
        "leaves": {
            path: {name: each(slots[name]) for name in sorted(slots)}
            for path, slots in zip(tree.paths, states, strict=True)
        },
    }


def split_state(rule: BaseRule, tree: Parameters, state: Tree) -> tuple[list[Slots], Slots]:
    """The slots of each leaf and the shared ones, once their paths and names are right."""
    check_names(rule, "the state", ("shared", "leaves"), state)
    check_names(rule, "the shared state", rule._shared_slots(), state["shared"])
    check_names(rule, "the state's parameters", tree.paths, state["leaves"])
    states = [state["leaves"][path] for path in tree.paths]
    for path, slots, (_, dtype) in zip(tree.paths, states, tree.expected, strict=True):
        names = list(rule._leaf_slots(path))
        names += [RESIDUAL] if keeps_residual(dtype, names) else []
        if isinstance(slots, Mapping):
            names += [name + CLEARED_AT for name in names if name + CLEARED_AT in slots]
        check_names(rule, f"the state of {describe(path)}", names, slots)
    return states, state["shared"]


def read_state(rule: BaseRule, tree: Parameters, state: Tree) -> tuple[list[Slots], Slots]:
    """`split_state`, with each array checked against its parameter and wrapped."""
    states, shared = split_state(rule, tree, state)
    any_shape = True in [part._any_shape or not part._elementwise for part in rule._walk()]

    def read(where: str, slots: Slots, shape: Any, dtypes: tuple[str, ...]) -> Slots:
        dtypes += () if seed_slot(slots) is None else ("bfloat16",)
        for name, x in slots.items():
            if not tree.backend.owns(x):
                raise OptimError(
                    f"The state must hold {tree.backend.name} arrays, like the parameters, but "
                    f"{name!r} of {where} does not. Use ag.convert(state, {tree.backend.name!r})."
                )
            dtype = dtype_name(x.dtype)
            fits = shape is None or tuple(x.shape) in ((), shape)
            blocked = tuple(x.shape) == blocked_shape(name, dtype, shape or tuple(x.shape))
            if not blocked and not (fits and dtype in (*dtypes, "int32")):
                wanted = f"{dtypes[0]}{'' if shape is None else list(shape)}"
                raise slot_error(where, name, wanted, x)
        return {name: tree.backend.wrap(x) for name, x in slots.items()}

    states = [
        read(describe(path), slots, None if any_shape else shape, (widened(dtype),))
        for path, slots, (shape, dtype) in zip(tree.paths, states, tree.expected, strict=True)
    ]
    return states, read("the shared state", shared, (), ("float32", "float64"))


def layout(rule: BaseRule, paths: Iterable[str]) -> Any:
    """Something that is equal for two rules if they keep the same state for `paths`, alike."""
    leaves = [(rule._kind(path), rule._leaf_slots(path)) for path in paths]
    return [part._form() for part in rule._walk()], list(rule._shared_slots()), leaves


def slot_error(where: str, name: str, wanted: str, got: Any) -> OptimError:
    """The error for a slot of the wrong shape or dtype."""
    return OptimError(
        f"The state does not match the parameters: {name!r} of {where} must be {wanted}, but it "
        f"is {describe_array(got)}. Use the state that was made for these parameters."
    )


def check_names(rule: BaseRule, what: str, names: Iterable[str], given: Any) -> None:
    if not isinstance(given, Mapping):
        mismatch = f"expected a dict, but got {describe_array(given)}"
    elif set(names) == set(given):
        return
    else:
        mismatch = describe_mismatch(names, [str(name) for name in given])
    raise OptimError(
        f"In {what}: {mismatch}. Use a state that the same kind of rule "
        f"({type(rule).__name__}) made for these parameters."
    )


State = tuple[list[Slots], Slots]


def fitting(rule: BaseRule, tree: Parameters, state: Tree, current: Tree) -> State:
    """The slots of `state`, if each is like that in `current`, which `rule` made for `tree`."""
    states, shared = split_state(rule, tree, state)

    def check(where: str, slots: Slots, like: Slots, dtype: str) -> None:
        for name, x in slots.items():
            if name.endswith(CLEARED_AT):
                wanted = ["int32[]", f"{widened(dtype)}[]"]
            else:
                wanted = [describe_array(like[name])]
            if not is_array(x) or describe_array(x) not in wanted:
                raise slot_error(where, name, wanted[0], x)

    for path, slots, (_, dtype) in zip(tree.paths, states, tree.expected, strict=True):
        check(describe(path), slots, current["leaves"][path], dtype)
    check("the shared state", shared, current["shared"], "")
    return states, shared


def placed(backend: Backend, arrays: list[Array], state: State, *, copy: bool) -> State:
    """`state`, wrapped and beside the parameters `arrays`."""

    def beside(slots: Slots, p: Array) -> Slots:
        return {
            name: backend.stop_gradient(backend.wrap(placed_like(x, p, copy=copy)))
            for name, x in slots.items()
        }

    states = [beside(*pair) for pair in zip(state[0], arrays, strict=True)]
    return states, beside(state[1], arrays[0])


def migrated(backend: Backend, arrays: list[Array], fresh: State, old: State) -> State:
    """The slots of `fresh`, with their values in `old` where it has them."""
    xp = backend.xp

    def kept(p: Array, like: Slots, slots: Slots) -> Slots:
        slots = {name: backend.wrap(x) for name, x in slots.items()}
        slots, new = [decoded(xp, p, wide_slots(xp, p, x)) for x in (slots, like)]
        result = dict(new)
        for name, x in new.items():
            step = step_slot(name)
            if name in slots and describe_array(slots[name]) == describe_array(x):
                result.update({k: slots[k] for k in (name, name + CLEARED_AT) if k in slots})
            elif step in slots and name != RESIDUAL and dtype_name(x.dtype) != "int32":
                result[name + CLEARED_AT] = xp.astype(slots[step], xp.int32, copy=True)
        result = encoded(xp, result, like, new)
        narrow = [name for name, x in like.items() if x.dtype != result[name].dtype]
        return {**result, **{name: xp.astype(result[name], like[name].dtype) for name in narrow}}

    def both(leaves: list[Leaf], shared: Slots, others: None) -> Outcome:
        # The slots of `fresh` are marked, so that the two states can travel as one.
        def state(p: Array, slots: Slots) -> Slots:
            return kept(p, scoped("new ", slots), scoped("old ", slots))

        leaves = [Leaf(x.path, None, None, state(x.p, x.state)) for x in leaves]
        return leaves, state(None, shared)

    def joined(like: Slots, slots: Slots) -> Slots:
        return prefixed("new ", like) | prefixed("old ", slots)

    given = leaves_of([""] * len(arrays), arrays, list(map(joined, fresh[0], old[0])))
    leaves, shared = backend._keeping_shardings(both, given)(given, joined(fresh[1], old[1]), None)
    return [leaf.state for leaf in leaves], shared


def overwritten(backend: Backend, leaves: list[Leaf], arrays: list[Array]) -> list[Slots]:
    """The state once the parameters are `arrays`. A changed entry loses its residual."""

    def state(leaf: Leaf, p: Array) -> Slots:
        if RESIDUAL not in leaf.state:
            return leaf.state
        return {**leaf.state, RESIDUAL: backend.xp.where(leaf.p == p, leaf.state[RESIDUAL], 0.0)}

    return [state(*pair) for pair in zip(leaves, arrays, strict=True)]
