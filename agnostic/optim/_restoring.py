"""Fitting a saved state, or that of a rule with other settings, to a bound optimizer."""

from __future__ import annotations

from agnostic.backend import Backend
from agnostic.backend._arrays import HALF, Array, describe_array, dtype_name, is_array
from agnostic.backend._stepper import Leaf, Slots
from agnostic.optim._codes import decoded, encoded
from agnostic.optim._counts import CLEARED_AT, step_slot
from agnostic.optim._parameters import RESIDUAL, Parameters
from agnostic.optim._rule import Rule
from agnostic.optim._state import slot_error, split_state
from agnostic.tree._path import describe
from agnostic.tree._structure import Tree

State = tuple[list[Slots], Slots]


def fitting(rule: Rule, tree: Parameters, state: Tree, current: Tree) -> State:
    """The slots of `state`, if each is like that in `current`, which `rule` made for `tree`."""
    states, shared = split_state(rule, tree, state)

    def check(where: str, slots: Slots, like: Slots, dtype: str) -> None:
        for name, x in slots.items():
            if name.endswith(CLEARED_AT):
                wanted = ["int32[]", f"{'float32' if dtype in HALF else dtype}[]"]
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
        device = backend.device_of(p)
        return {
            name: backend.stop_gradient(backend.wrap(backend.asarray(x, device=device, copy=copy)))
            for name, x in slots.items()
        }

    states = [beside(*pair) for pair in zip(state[0], arrays, strict=True)]
    return states, beside(state[1], arrays[0])


def migrated(backend: Backend, arrays: list[Array], fresh: State, old: State) -> State:
    """The slots of `fresh`, with their values in `old` where it has them."""
    xp = backend.xp

    def kept(p: Array, like: Slots, slots: Slots) -> Slots:
        slots = decoded(xp, p, {name: backend.wrap(x) for name, x in slots.items()})
        new = decoded(xp, p, like)
        result = dict(new)
        for name, x in new.items():
            step = step_slot(name)
            if name in slots and describe_array(slots[name]) == describe_array(x):
                result.update({k: slots[k] for k in (name, name + CLEARED_AT) if k in slots})
            elif step in slots and name != RESIDUAL and dtype_name(x.dtype) != "int32":
                result[name + CLEARED_AT] = xp.astype(slots[step], xp.int32, copy=True)
        return encoded(xp, result, like, new)

    leaves = [kept(*row) for row in zip(arrays, fresh[0], old[0], strict=True)]
    return leaves, kept(None, fresh[1], old[1])


def overwritten(backend: Backend, leaves: list[Leaf], arrays: list[Array]) -> list[Slots]:
    """The state once the parameters are `arrays`. A changed entry loses its residual."""

    def state(leaf: Leaf, p: Array) -> Slots:
        if RESIDUAL not in leaf.state:
            return leaf.state
        return {**leaf.state, RESIDUAL: backend.xp.where(leaf.p == p, leaf.state[RESIDUAL], 0.0)}

    return [state(*pair) for pair in zip(leaves, arrays, strict=True)]
