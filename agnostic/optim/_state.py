"""The state tree that users hold: writing it, and checking it against a rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from agnostic.backend._arrays import HALF, Array, describe_array, dtype_name
from agnostic.backend._blocks import blocked_shape
from agnostic.backend._stepper import Slots
from agnostic.errors import OptimError
from agnostic.optim._counts import CLEARED_AT
from agnostic.optim._parameters import RESIDUAL, Parameters
from agnostic.tree._path import describe, describe_mismatch
from agnostic.tree._structure import Tree

if TYPE_CHECKING:
    from agnostic.optim._rule import Rule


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


def split_state(rule: Rule, tree: Parameters, state: Tree) -> tuple[list[Slots], Slots]:
    """The slots of each leaf and the shared ones, once their paths and names are right."""
    check_names(rule, "the state", ("shared", "leaves"), state)
    check_names(rule, "the shared state", rule._shared_slots(), state["shared"])
    check_names(rule, "the state's parameters", tree.paths, state["leaves"])
    states = [state["leaves"][path] for path in tree.paths]
    for path, slots, (_, dtype) in zip(tree.paths, states, tree.expected, strict=True):
        names = [*rule._leaf_slots(path), *([RESIDUAL] if dtype in HALF else [])]
        if isinstance(slots, Mapping):
            names += [name + CLEARED_AT for name in names if name + CLEARED_AT in slots]
        check_names(rule, f"the state of {describe(path)}", names, slots)
    return states, state["shared"]


def read_state(rule: Rule, tree: Parameters, state: Tree) -> tuple[list[Slots], Slots]:
    """`split_state`, with each array checked against its parameter and wrapped."""
    states, shared = split_state(rule, tree, state)
    any_shape = False in [part._elementwise for part in rule._walk()]

    def read(where: str, slots: Slots, shape: Any, dtypes: tuple[str, ...]) -> Slots:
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
        read(describe(path), slots, None if any_shape else shape, (_wide(dtype),))
        for path, slots, (shape, dtype) in zip(tree.paths, states, tree.expected, strict=True)
    ]
    return states, read("the shared state", shared, (), ("float32", "float64"))


def layout(rule: Rule, paths: Iterable[str]) -> Any:
    """Something that is equal for two rules if they keep the same state for `paths`, alike."""
    leaves = [(rule._kind(path), rule._leaf_slots(path)) for path in paths]
    return [part._form() for part in rule._walk()], list(rule._shared_slots()), leaves


def slot_error(where: str, name: str, wanted: str, got: Any) -> OptimError:
    """The error for a slot of the wrong shape or dtype."""
    return OptimError(
        f"The state does not match the parameters: {name!r} of {where} must be {wanted}, but it "
        f"is {describe_array(got)}. Use the state that was made for these parameters."
    )


def _wide(dtype: str) -> str:
    return "float32" if dtype in HALF else dtype


def check_names(rule: Rule, what: str, names: Iterable[str], given: Any) -> None:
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
